"""Ray workers: the speed-up on a slow env, and the cost of a round."""

import time

import gymnasium as gym
import tensorflow as tf

import tfagents_lite as rl
from tfagents_lite.runners.workers import RemoteProgram, WorkerPool


def slow_cartpole():
    """It waits 5 ms in each step, as an env does that asks a server or a device."""
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: time.sleep(0.005) or reward)


class Meter:
    """Times the two halves of each round, and counts its bytes."""

    def __init__(self):
        self.collecting, self.rounds = [], []
        collect, advance = WorkerPool.collect, RemoteProgram._advance

        def timed_collect(pool, weights, env_steps):
            started = time.perf_counter()
            reports, replaced = collect(pool, weights, env_steps)
            self.collecting.append(time.perf_counter() - started)
            self.sent, self.received = (sum(x.nbytes for x in tf.nest.flatten(nest)) for nest in (weights, reports))
            return reports, replaced

        def timed_advance(program, until_steps, max_rounds):
            started = time.perf_counter()
            advance(program, until_steps, 1)
            self.rounds.append(time.perf_counter() - started)

        WorkerPool.collect, RemoteProgram._advance = timed_collect, timed_advance


def speed():
    meter, rates = Meter(), {}
    print("| Workers | Steps/s | Speed-up | Collecting, ms | Learning, ms | Bytes to each | Bytes back in all |")
    for workers in (1, 2, 4):
        agent = rl.PPO(seed=0, rollout_size=1024, batch_size=256)
        logs = agent.fit(slow_cartpole, 4 * 1024, epochs=4, workers=workers, verbose=0).history
        rates[workers] = sorted(logs["steps_per_second"][1:])[1]
        collecting, whole = (1000 * sum(seconds[-3:]) / 3 for seconds in (meter.collecting, meter.rounds))
        print(
            f"| {workers} | {rates[workers]:.0f} | {rates[workers] / rates[1]:.2f}x | {collecting:,.0f} | "
            f"{whole - collecting:.0f} | {meter.sent:,} | {meter.received:,} |",
            flush=True,
        )


if __name__ == "__main__":
    speed()
