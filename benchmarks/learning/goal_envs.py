"""Bit flipping, as in the paper on hindsight (Andrychowicz et al. 2017), and Gymnasium-Robotics' PointMaze."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary


class BitFlipping(gym.Env):
    """An action flips one bit. Each step costs 1 until all match the goal, and there are as many steps as bits."""

    def __init__(self, bits=15):
        self.bits, self.action_space = bits, Discrete(bits)
        self.observation_space = Dict({x: MultiBinary(bits) for x in ("observation", "achieved_goal", "desired_goal")})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        won = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._observation(), won - 1.0, won, self.steps == self.bits, {"is_success": won}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def _observation(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


class _SaysSuccess(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"is_success": info["success"]}


def point_maze():
    return _SaysSuccess(gym.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False))
