"""How the time and memory of an agent with `candidates` follow its lists, and not its action space."""

import functools
import multiprocessing
import resource
import time

import gymnasium as gym
import numpy as np

import tfagents_lite as rl
from tfagents_lite.compiling import shared_programs


class Offers(gym.Env):
    """Each step offers a new list, of one of `lengths` in turn."""

    observation_space = gym.spaces.Sequence(gym.spaces.Box(0, 1, (4,)), stack=True)

    def __init__(self, lengths, places):
        self.lengths, self.action_space, self.steps = lengths, gym.spaces.Discrete(places), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items = self.np_random.random((self.lengths[self.steps % len(self.lengths)], 4), np.float32)
        return self.items, {}

    def step(self, place):
        self.steps += 1
        return self.items, float(self.items[place, 0]), True, False, {}


def training(kind, length, places):
    """Runs in a process of its own, for its peak memory."""
    agent, steps = getattr(rl, kind)(candidates=True, seed=0), 1024 if length > 100 else 8192
    make = functools.partial(Offers, [length], places)
    agent.fit(make, 1024, verbose=0)
    agent.fit(make, 256, verbose=0)  # Past any warm-up, and with its programs compiled.
    before, started = agent.env_steps, time.perf_counter()
    agent.fit(make, steps, epochs=1, verbose=0)
    steps = agent.env_steps - before
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{kind}, {length} of {places:,} places: {1e6 * seconds / steps:,.0f} us a step, {peak:,.0f} MB", flush=True)


def programs(kind, lengths):
    """Counts the functions that are handed to TensorFlow to compile or run as a program."""
    registered, register = [], shared_programs.register
    shared_programs.register = lambda traced: registered.append(traced) or register(traced)
    agent = getattr(rl, kind)(candidates=True, seed=0)
    agent.fit(Offers(lengths, 500), 1100, verbose=0)
    print(f"{kind}, {len(lengths)} lengths: {len(registered)} programs", flush=True)


def acting(kind):
    agent = getattr(rl, kind)(candidates=True, seed=0)
    agent.fit(Offers([10], 10_000), 2048, verbose=0)
    for length in (10, 1000, 10_000):
        items, times = np.random.default_rng(0).random((length, 4), np.float32), []
        for _ in range(200):
            started = time.perf_counter()
            agent.predict(items)
            times.append(time.perf_counter() - started)
        print(f"{kind}, predict on {length:,}: {1000 * np.median(times):.2f} ms", flush=True)


def apart(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    for kind in ("PPO", "DQN"):
        apart(acting, kind)
        apart(programs, kind, range(1, 501))
        for length, places in ((10, 10), (10, 100_000), (500, 500)):
            apart(training, kind, length, places)
