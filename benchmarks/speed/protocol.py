"""What each library's script does: measurements, printed as lines of JSON. It needs only the standard library."""

import json
import os
import resource
import sys
import time

SOLVED, CHECK_EVERY, GIVE_UP = 475, 4096, 300_000


def seconds_since_launch():
    return time.time() - float(os.environ["LAUNCHED_AT"])


def throughput(train, steps, warm_up):
    """`train(steps)` returns how many env steps it took. Its first call pays for compiling and warm-up.

    Then each line on stdin asks for one timed call, so that the libraries can take turns.
    """
    imported = seconds_since_launch()
    train(warm_up)
    report(start_up=imported, first_call=seconds_since_launch() - imported)
    for _ in sys.stdin:
        started = time.perf_counter()
        report(value=train(steps) / (time.perf_counter() - started))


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
            return report(value=seconds_since_launch() - scoring)
    return report(value=float("inf"))


def report(**figures):
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    print(json.dumps(figures | {"peak_mb": kilobytes / 1024}), flush=True)


def main(workloads):
    name, *arguments = sys.argv[1:]
    workloads[name](*map(int, arguments))
