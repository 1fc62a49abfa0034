"""What each library's script does: one measurement, printed as a line of JSON. It needs only the standard library."""

import json
import os
import resource
import sys
import time

REPEATS = 3
SOLVED, CHECK_EVERY, GIVE_UP = 475, 4096, 300_000


def seconds_since_launch():
    return time.time() - float(os.environ["LAUNCHED_AT"])


def throughput(train, steps, warm_up):
    """`train(steps)` returns how many env steps it took. Its first call pays for compiling and warm-up."""
    imported = seconds_since_launch()
    train(warm_up)
    ready, rates = seconds_since_launch(), []
    for _ in range(REPEATS):
        started = time.perf_counter()
        rates.append(train(steps) / (time.perf_counter() - started))
    return {"values": rates, "start_up": imported, "first_call": ready - imported}


def time_to_solve(train, act):
    """Seconds from launch until 10 greedy episodes of Gymnasium's CartPole average 475, less the scoring."""
    import gymnasium as gym

    scoring, steps = 0.0, 0
    while steps < GIVE_UP:
        steps += train(CHECK_EVERY)
        started, env, missed = time.perf_counter(), gym.make("CartPole-v1"), 0
        for episode in range(10):
            (observation, _), over, missed = env.reset(seed=episode), False, missed + 500
            while not over:
                observation, _, terminated, truncated, _ = env.step(int(act(observation)))
                missed, over = missed - 1, terminated or truncated
            if missed > 10 * (500 - SOLVED):
                break
        scoring += time.perf_counter() - started
        if missed <= 10 * (500 - SOLVED):
            return {"values": [seconds_since_launch() - scoring], "steps": steps}
    return {"values": [float("inf")], "steps": steps}


def main(workloads):
    name, *arguments = sys.argv[1:]
    result = workloads[name](*map(int, arguments))
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    print(json.dumps(result | {"peak_mb": kilobytes / 1024}), flush=True)
