"""Tiny envs whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Constant(gym.Env):
    """One observation, and the same reward for ever."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, action_space=None, reward=1.0):
        self.action_space, self.reward = action_space or Discrete(2), reward
        self.steps, self.closed = 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.reward, False, False, {}

    def close(self):
        self.closed = True


def time_limited(limit=5, **options):
    return gym.wrappers.TimeLimit(Constant(**options), limit)


class AnySpaces(gym.Env):
    """Random observations. It refuses an action outside its space, and pays `reward(action)`."""

    def __init__(self, observation_space, action_space, length=4, reward=lambda action: 1.0):
        self.observation_space, self.action_space = observation_space, action_space
        self.length, self.reward = length, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.elapsed = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.elapsed += 1
        return self.observation_space.sample(), self.reward(action), self.elapsed == self.length, False, {}


class Counter(gym.Env):
    """Shows (episode, step), pays the step's number, and ends odd episodes by a time limit."""

    observation_space = Box(0, 1e6, (2,))

    def __init__(self, length=3, action_space=None):
        self.length, self.episode, self.action_space = length, -1, action_space or Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.elapsed = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.elapsed += 1
        over, odd = self.elapsed == self.length, self.episode % 2 == 1
        observation = np.array([self.episode, self.elapsed], np.float32)
        return observation, float(self.elapsed), over and not odd, over and odd, {}


class Masked(gym.Env):
    """A few random actions are legal in each step, and any other is refused.

    `source` is where the mask goes: "info", "method" or "observation".
    """

    def __init__(self, source="info", actions=6, legal=2, length=4):
        self.source, self.legal, self.length = source, legal, length
        self.action_space, self.observation_space = Discrete(actions), Box(0, 1, (2,))
        if source == "observation":
            parts = {"state": self.observation_space, "action_mask": gym.spaces.MultiBinary(actions)}
            self.observation_space = gym.spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self.mask.astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self._show()

    def step(self, action):
        assert self.mask[action], f"action {action} is masked"
        self.elapsed += 1
        observation, info = self._show()
        return observation, float(action == 0), self.elapsed == self.length, False, info

    def _show(self):
        self.mask = np.zeros(self.action_space.n, np.int8)
        self.mask[self.np_random.choice(self.action_space.n, self.legal, replace=False)] = 1
        state = self.np_random.random(2, np.float32)
        if self.source == "observation":
            return {"state": state, "action_mask": self.mask}, {}
        return state, {"action_mask": self.mask} if self.source == "info" else {}
