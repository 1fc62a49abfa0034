"""A task with a known best score, and numbers as they really come."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Cue(gym.Env):
    """Ten steps, each with a cue of 0 or 1 and a hit for the matching action: chance has 5 hits, and the best 10.

    Args:
        show: `(cue, random)` gives the feature.
        pay: `(hit, action, steps so far)` gives the reward.
        ends: whether the tenth step is an ending, or a time limit.
    """

    observation_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, show=None, pay=None, actions=2, ends=False):
        self.show, self.pay = show or (lambda cue, _: cue), pay or (lambda hit, *_: hit)
        self.action_space = Discrete(actions) if actions else Box(-1, 1, (1,))
        self.ends, self.total = ends, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next(), {}

    def step(self, action):
        choice = int(action[0] > 0) if isinstance(self.action_space, Box) else int(action)
        hit, self.steps, self.total = float(choice == self.cue), self.steps + 1, self.total + 1
        reward, is_last = float(self.pay(hit, choice, self.total)), self.steps == 10
        return self._next(), reward, is_last and self.ends, is_last and not self.ends, {}

    def _next(self):
        self.cue = int(self.np_random.integers(2))
        return np.float32([self.show(self.cue, self.np_random)])


def balance(cue, random):
    return np.exp(4 + 3 * abs(random.normal()) * (2 * cue - 1))


def with_sentinel(cue, random):
    return 1e9 if random.random() < 0.01 else cue


def hits(agent, show=None, actions=2):
    return agent.evaluate(lambda: Cue(show, actions=actions), 50, seed=1).mean


class RareStreak(gym.Env):
    """One episode in 50 shows 1, and then pays 1 or 2 a step, by action. The others pay nothing."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.pays = 0, float(self.np_random.random() < 0.02)
        return np.float32([self.pays]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.pays]), self.pays * (1 + int(action)), False, self.steps == 10, {}
