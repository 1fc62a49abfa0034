"""Slow envs: the speed-up from processes, from Ray workers, and from overlapping those with the update."""

import statistics
import sys
import time
from unittest import mock

import gymnasium as gym

import tfagents_lite as rl
from tfagents_lite.algorithms.ppo import PPOLearner
from tfagents_lite.sources import ray_cluster


def slow_cartpole():
    """It waits 5 ms in each step, as an env does that asks a server or a device."""
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: time.sleep(0.005) or reward)


class Computing(gym.Wrapper):
    """CartPole that computes for 1 ms in each step."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def rate(env, rounds, update_epochs=10, **options):
    """Steps a second, in the median epoch after the first two."""
    agent = rl.PPO(seed=0, rollout_size=1024, batch_size=256, update_epochs=update_epochs)
    logs = agent.fit(env, rounds * 1024, epochs=rounds, verbose=0, **options).history
    return statistics.median(logs["steps_per_second"][2:-1])


def processes():
    alone, spread = rate(Computing, 8), rate(Computing, 8, processes=2)
    print(f"An env that computes: {alone:.0f} steps/s in one process, and {spread:.0f} in two: {spread / alone:.2f}x")


def workers():
    rates = {count: rate(slow_cartpole, 5, workers=count) for count in (1, 2, 4)}
    for count, speed in rates.items():
        print(f"An env that waits, {count} workers: {speed:.0f} steps/s, {speed / rates[1]:.2f}x", flush=True)


def overlap():
    """The number of epochs is chosen so that an update takes as long as the two workers' rollout."""
    rollout_seconds, update_seconds = 1024 * 0.0053 / 2, 1024 / rate("CartPole-v1", 6, 200) / 200
    epochs = round(rollout_seconds / update_seconds)
    with ray_cluster.connected(2):
        together = rate(slow_cartpole, 7, epochs, workers=2)
        with mock.patch.object(PPOLearner, "tolerates_lag", lambda _: False):
            in_turn = rate(slow_cartpole, 6, epochs, workers=2)
    print(
        f"With {epochs} epochs: {in_turn:.0f} steps/s in turn, and {together:.0f} overlapped: {together / in_turn:.2f}x"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["processes", "workers", "overlap"]:
        globals()[name]()
