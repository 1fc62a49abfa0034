"""Copies of an env that share something. Only a shared simulator spoils their episodes."""

import functools
import types

import gymnasium as gym
import numpy as np
import pytest
from scripted import quick_agent


class Guess(gym.Env):
    """It pays for naming the cue, which lives in `world`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, world=None):
        self.world = world or types.SimpleNamespace()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.world.cue = int(self.np_random.integers(2))
        return np.float32([self.world.cue]), {}

    def step(self, action):
        return np.float32([0]), float(action == self.world.cue), True, False, {}


class OneWorld(Guess):
    world = types.SimpleNamespace()

    def __init__(self):
        pass


def in_a_closure():
    world = types.SimpleNamespace()
    return lambda: Guess(world)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (OneWorld, "OneWorld.world"),
        (in_a_closure(), "<lambda>.world"),
        (functools.partial(Guess, types.SimpleNamespace()), "function holds"),
    ],
    ids=["class", "closure", "partial"],
)
def test_copies_in_one_simulator_are_refused(make, name):
    with pytest.raises(ValueError, match=f"share one state, in .*{name}.*num_envs=1"):
        quick_agent().fit(make, 64, num_envs=2, verbose=0)
    assert quick_agent().fit(make, 32, num_envs=1, verbose=0).history["episodes"][-1] == 32


class Curriculum(Guess):
    steps, made, rewards = 0, 0, []

    def __init__(self):
        super().__init__()
        Curriculum.made += 1

    def step(self, action):
        Curriculum.steps += 1
        Curriculum.rewards.append(reward := Curriculum.steps + np.random.random())
        return np.float32([0]), reward, True, False, {}


def test_a_shared_tally_is_taken_and_counts_only_the_real_steps():
    quick_agent().fit(Curriculum, 64, num_envs=2, verbose=0)
    assert (Curriculum.steps, len(Curriculum.rewards), Curriculum.made) == (64, 64, 2)
