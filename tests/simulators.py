"""Envs as users write them, with state outside themselves. A process that imports this needs no TensorFlow."""

import functools
import itertools
import os
import socket
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

PRICE = UNNAMED = 1.0
CONFIG = {"discount": 0.0}
LOCK = threading.Lock()
EVENTS = []
DRAWN = []
TABLE = None
PORT = None
GENERATOR = np.random.default_rng(0)


class Shop(gym.Env):
    """Each step pays the price. An episode has `length` steps and one more for each 1 of its last action."""

    observation_space, action_space = Box(0, 1000, (2,)), Discrete(3)
    tax, length = 0.0, 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.observe(), {}

    def step(self, action):
        self.elapsed += 1
        return self.observe(), self.pay(action), self.elapsed >= self.length + action, False, self.info()

    def observe(self):
        return np.float32([self.np_random.random(), self.elapsed])

    def pay(self, action):
        with LOCK:
            return PRICE - CONFIG["discount"] - self.tax

    def info(self):
        return {"pid": os.getpid(), "unsendable": lambda: None}

    def action_masks(self):
        return np.arange(3) != self.elapsed % 3


@functools.cache
def connection():
    return socket.create_connection(("127.0.0.1", PORT))


class Client(Shop):
    """It pays 1 if the server's echo is of its own message."""

    def pay(self, action):
        connection().sendall(message := os.urandom(8))
        return float(connection().recv(8) == message)


@functools.cache
def scenarios():
    return itertools.count()


class FromIterator(Shop):
    def pay(self, action):
        return float(next(scenarios()))


@functools.cache
def pile():
    return list(range(100_000))


class FromPile(Shop):
    def pay(self, action):
        return float(pile().pop())


class Counted(Shop):
    made = 0

    def __init__(self):
        Counted.made += 1


class Eventful(Shop):
    def __init__(self):
        self.steps = 0

    def pay(self, action):
        self.steps += 1
        if self.steps == 150:
            EVENTS.append(os.getpid())
        return 0.0


class Mapped(Shop):
    def pay(self, action):
        return float(TABLE[1])

    def info(self):
        return {"is_mapped": isinstance(TABLE.base, np.memmap)}


class Unseeded(Shop):
    """It ignores its seed in every way."""

    def __init__(self):
        self.own = np.random.default_rng()

    def observe(self):
        return np.float32([self.own.random() < 0.01, self.elapsed])

    def pay(self, action):
        return PRICE * self.own.integers(2)

    def info(self):
        DRAWN.append((GENERATOR.random(), np.random.random()))
        return {}


class Hidden(Unseeded):
    """Its first observation depends on a global that its code does not name."""

    def observe(self):
        return super().observe() if self.elapsed else np.float32([0, globals()["UNNAMED"]])

    def pay(self, action):
        return 0.0


class Recorded(Shop):
    """It has a file in `folder`, and is slow to write its steps there as it closes."""

    def __init__(self, folder, on_step=None, closing=0.0):
        self.path, self.on_step, self.closing, self.steps = Path(folder, os.urandom(8).hex()), on_step, closing, 0
        self.path.touch()

    def pay(self, action):
        self.steps += 1
        if self.on_step and self.steps == 150:
            self.on_step()
        return 0.0

    def close(self):
        time.sleep(self.closing * (self.steps >= 150))
        self.path.write_text(str(self.steps))


class Slow(Shop):
    def pay(self, action):
        time.sleep(5e-4)
        return 0.0
