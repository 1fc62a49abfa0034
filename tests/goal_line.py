"""A goal env whose every transition can be checked by eye."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Line(gym.Env):
    """Each step moves one place on, from 100 times the episode's number, and costs 0.25 beside the goal's 1.

    The real goal is never reached. Odd episodes end in a crash, and the others at a time limit.
    """

    place = Box(-1e6, 1e6, (1,))
    observation_space = Dict(observation=place, achieved_goal=place, desired_goal=place)
    action_space, length, fuel = Discrete(2), 5, 0.25

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.at = 100 * int(self.np_random.integers(1000))
        return self._show(), {}

    def step(self, action):
        self.at += 1
        over, crashes = self.at - self.start == self.length, self.start % 200 == 100
        return self._show(), -1 - self.fuel, over and crashes, over, {"is_success": False}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)  # Wrong for a batch, as PointMaze's is.

    def _show(self):
        here = np.float32([self.at])
        return {"observation": here, "achieved_goal": here, "desired_goal": np.float32([-7])}
