"""Envs that return whatever a test gives them, in every arrangement that `fit` takes."""

import functools
from contextlib import closing, contextmanager

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import tfagents_lite as rl
from tfagents_lite.envs.opening import open_stepper

ARRANGEMENTS = {
    "factory": lambda makers: functools.partial(lambda left: next(left)(), iter(makers)),
    "sync": SyncVectorEnv,
    "sync-same-step": functools.partial(SyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP, copy=False),
    "sync-disabled": functools.partial(SyncVectorEnv, autoreset_mode=AutoresetMode.DISABLED),
    "wrapped": lambda makers: gym.vector.VectorWrapper(SyncVectorEnv(makers, copy=False)),
    "async": AsyncVectorEnv,
    "async-same-step": functools.partial(AsyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP, copy=False),
    "async-unshared": functools.partial(AsyncVectorEnv, shared_memory=False),
}


class Scripted(gym.Env):
    """Shows `first`, and then `observation`. Each episode lasts three steps. `reshape` changes a step's result."""

    def __init__(self, space=None, observation=None, first=None, reward=1.0, reshape=None, action_space=None):
        self.observation_space = Box(0, 1, (2,)) if space is None else space
        self.action_space = Discrete(2) if action_space is None else action_space
        self.observation_space.seed(0)
        self.first = self.observation_space.sample() if first is None else first
        self.observation = self.first if observation is None else observation
        self.reward, self.reshape = reward, reshape or (lambda *result: result)

    def reset(self, *, seed=None, options=None):
        self.elapsed = 0
        return self.first, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.elapsed += 1
        return self.reshape(self.observation, self.reward, False, self.elapsed == 3, {})


@contextmanager
def stepping(arrangement, *makers):
    """The envs as `fit` and `evaluate` step them."""
    env = ARRANGEMENTS[arrangement](makers)
    try:
        with closing(open_stepper(env, len(makers), None, masked=False)) as envs:
            yield envs
    finally:
        if not callable(env):
            env.close()


def first_step(arrangement, *makers):
    with stepping(arrangement, *makers) as envs:
        envs.reset(0)
        return envs.step(np.zeros(len(makers), np.int64))


def quick_agent(**arguments):
    return rl.A2C(**{"seed": 0, "hidden_units": (), "rollout_steps": 4, "run_eagerly": True} | arguments)


def quick_fit(env, steps=4, **arguments):
    agent = quick_agent(**arguments)
    agent.fit(env, steps, verbose=0)
    return agent
