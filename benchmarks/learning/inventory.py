"""A shop that orders stock each week. Deliveries take three weeks, demand has a season, and costs run to thousands."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

WEEKS, LARGEST_ORDER, COST_OF_HOLDING, COST_OF_A_LOST_SALE = 104, 40, 100.0, 900.0


class Inventory(gym.Env):
    observation_space = Dict(stock=Box(0, np.inf, (1,)), pipeline=Box(0, LARGEST_ORDER, (3,)), season=Box(-1, 1, (2,)))

    def __init__(self, box=False):
        """With `box` an order is a whole number in a Box, for the agents that take no Discrete action."""
        self.action_space = Box(0, LARGEST_ORDER, (1,), np.int64) if box else Discrete(LARGEST_ORDER + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.week = self.first_week = int(self.np_random.integers(52))
        self.stock, self.on_the_way = 20, [15, 15, 15]
        return self._observation(), {}

    def step(self, action):
        available = self.stock + self.on_the_way.pop(0)
        self.on_the_way.append(np.asarray(action).item())
        demand = int(self.np_random.poisson(15 + 8 * self._season()[0]))
        self.stock, lost = max(available - demand, 0), max(demand - available, 0)
        self.week += 1
        cost = COST_OF_HOLDING * self.stock + COST_OF_A_LOST_SALE * lost
        return self._observation(), -cost, False, self.week - self.first_week == WEEKS, {}

    def _season(self):
        angle = 2 * np.pi * self.week / 52
        return np.sin(angle), np.cos(angle)

    def _observation(self):
        parts = {"stock": [self.stock], "pipeline": self.on_the_way, "season": self._season()}
        return {name: np.float32(values) for name, values in parts.items()}
