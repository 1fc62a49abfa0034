"""A shop that orders stock each week. Deliveries take three weeks, demand has a season, and costs run to thousands."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

WEEKS, LARGEST_ORDER, COST_OF_HOLDING, COST_OF_A_LOST_SALE = 104, 40, 100.0, 900.0


class Inventory(gym.Env):
    observation_space = Dict(stock=Box(0, np.inf, (1,)), pipeline=Box(0, LARGEST_ORDER, (3,)), season=Box(-1, 1, (2,)))

    def __init__(self, box=False, weeks=WEEKS):
        """With `box` an order is a whole number in a Box, for the agents that take no Discrete action."""
        self.weeks = weeks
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
        return self._observation(), -cost, False, self.week - self.first_week == self.weeks, {"lost": lost}

    def _season(self):
        angle = 2 * np.pi * self.week / 52
        return np.sin(angle), np.cos(angle)

    def _observation(self):
        parts = {"stock": [self.stock], "pipeline": self.on_the_way, "season": self._season()}
        return {name: np.float32(values) for name, values in parts.items()}


STATE = ["stock", "due_1", "due_2", "due_3", "sin", "cos"]
ROLES = {"state": STATE, "action": "order", "reward": "profit", "episode": "store", "order": "date"}


def row_of(observation):
    return dict(
        zip(STATE, np.concatenate([observation[x] for x in ("stock", "pipeline", "season")]).tolist(), strict=True)
    )


def order_up_to(level):
    """The rule that tops up the stock and what is on its way to `level`. The shop's own, 92, overstocks."""
    return lambda row: int(np.clip(level - sum(row[name] for name in STATE[:4]), 0, LARGEST_ORDER))


def year_of_orders(stores=100, noise=3.0, seed=0):
    """A generated DataFrame: each store follows the shop's rule for 52 weeks, give or take Normal noise."""
    import pandas as pd

    generator, rule, env, rows = np.random.default_rng(seed), order_up_to(92), Inventory(weeks=52), []
    for store in range(stores):
        row = row_of(env.reset(seed=10_000 * seed + store)[0])
        for date in pd.date_range("2025-01-06", periods=52, freq="7D"):
            order = min(max(rule(row) + round(generator.normal(0, noise)), 0), LARGEST_ORDER)
            observation, profit = env.step(order)[:2]
            rows.append({"store": store, "date": date} | row | {"order": order, "profit": profit})
            row = row_of(observation)
    return pd.DataFrame(rows)


def true_return(policy, episodes=100):
    """The mean over 52 weeks of a function from a row to an order."""
    env, total = Inventory(weeks=52), 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=1000 + episode)
        for _ in range(52):
            observation, profit = env.step(policy(row_of(observation)))[:2]
            total += profit
    return total / episodes
