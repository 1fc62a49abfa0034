"""Small tasks, the plain rules that run them, and logs of those rules with noise or with half their actions random."""

import dataclasses
import functools
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Discrete
from inventory import Inventory, row_of

import tfagents_lite as rl


class Greenhouse(gym.Env):
    """Each day's work costs a little. Only the harvest pays, after 40 days, by how well the crop has grown."""

    LABELS = ("wait", "water", "feed", "spray")
    observation_space, action_space = Box(0, np.inf, (5,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.size, self.pests = 0, 0.0, 0.0
        self.water, self.food = self.np_random.uniform(0.4, 0.8, 2)
        return self._observation(), {}

    def step(self, action):
        work, random = self.LABELS[action], self.np_random
        self.water = np.clip(self.water + 0.45 * (work == "water") - random.uniform(0.05, 0.2), 0, 1.5)
        self.food = np.clip(self.food + 0.5 * (work == "feed") - 0.06, 0, 1.5)
        self.pests = 0.0 if work == "spray" else min(1.25 * self.pests + 0.15 * (random.random() < 0.2), 1)
        thrives = np.exp(-(((self.water - 0.6) / 0.4) ** 2) - ((self.food - 0.6) / 0.6) ** 2)
        self.size, self.day = self.size + thrives * (1 - self.pests), self.day + 1
        harvest = 10 * self.size * random.normal(1, 0.05) if self.day == 40 else 0.0
        return self._observation(), harvest - (0, 1, 3, 5)[action], self.day == 40, False, {}

    def _observation(self):
        return np.float32([self.day, self.size, self.water, self.food, self.pests])


def tend(seen):
    _, _, water, food, pests = seen
    return 1 if water < 0.5 else 3 if pests > 0.2 else 2 if food < 0.4 else 0


def tend_late(seen):
    _, _, water, food, pests = seen
    return 1 if water < 0.25 else 3 if pests > 0.6 else 2 if food < 0.15 else 0


class Leads(gym.Env):
    """Each day brings a customer to call or visit. That costs now and pays 12 days on, which no state shows."""

    LABELS = ("nothing", "call", "visit")
    observation_space, action_space = Box(0, 1, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.due = 0, [0.0] * 12
        return self._next_customer(), {}

    def step(self, action):
        self.due.append((0, 3 * self.interest[0], 6 * self.interest[1])[action])
        self.day += 1
        return self._next_customer(), self.due.pop(0) - (0, 1, 3)[action], False, self.day == 100, {}

    def _next_customer(self):
        self.interest = np.float32(self.np_random.random(2))
        return self.interest


def follow_up(seen):
    return int(np.argmax([0, 3 * seen[0] - 1, 6 * seen[1] - 3]))


class Tank(gym.Env):
    """A hot-water tank for a day of 48 steps. Power is dear in the evening, and water under 50 degrees is fined."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.heat = 0, self.np_random.uniform(55, 65)
        return self._observation(), {}

    def step(self, action):
        power, price = float(action[0]), 3 if 34 <= self.time < 42 else 1
        self.heat += 6 * power - 0.06 * (self.heat - 30) - self.np_random.exponential(0.5)
        self.time += 1
        return self._observation(), -price * power - max(50 - self.heat, 0), False, self.time == 48, {}

    def _observation(self):
        angle = 2 * np.pi * self.time / 48
        return np.float32([self.heat, np.sin(angle), np.cos(angle)])


def hold_at_60(seen):
    return [0.4 + 0.1 * (60 - seen[0])]


def swing_up(seen, gain=0.2):
    """Pumps energy in until there is enough to reach the top, and then balances."""
    cos, sin, speed = seen
    if cos > 0.8:
        return [-10 * sin - 2 * speed]
    return [gain * speed * (15 * (1 - cos) - speed**2 / 2)]


def balance(seen):
    return int(seen[2] + 0.5 * seen[3] > 0)


def shop():
    flat = Box(-np.inf, np.inf, (6,))
    return gym.wrappers.TransformObservation(Inventory(True, 52), lambda x: np.float32([*row_of(x).values()]), flat)


def top_up(seen):
    return [92 - seen[:4].sum()]


@dataclasses.dataclass(frozen=True)
class Logged:
    """`noise` is in half-widths of a Box, and `random_share` is the share of actions that are drawn uniformly."""

    env: Callable[[], gym.Env]
    rule: Callable
    episodes: int
    noise: float = 0.0
    random_share: float = 0.0

    def behaviour(self, seed):
        space, random = self.env().action_space, np.random.default_rng(seed)
        space.seed(seed)

        def act(seen):
            if random.random() < self.random_share:
                return space.sample()
            if isinstance(space, Discrete):
                return self.rule(seen)
            action = np.clip(self.rule(seen), space.low, space.high)
            action = action + self.noise * (space.high - space.low) / 2 * random.normal()
            return np.clip(action if space.dtype.kind == "f" else action.round(), space.low, space.high)

        return act

    def frame(self, seed):
        env, act, rows = self.env(), self.behaviour(seed), []
        for episode in range(self.episodes):
            (seen, _), over = env.reset(seed=100_000 * (seed + 1) + episode), False
            while not over:
                action = act(seen)
                after, reward, ended, cut, _ = env.step(action)
                written = env.LABELS[action] if hasattr(env, "LABELS") else np.ravel(action)[0]
                rows.append(_row(seen) | {"action": written, "reward": reward, "ended": ended, "episode": episode})
                seen, over = after, ended or cut
        return pd.DataFrame(rows)

    def log(self, seed):
        frame = self.frame(seed)
        state = [name for name in frame if name.startswith("x")]
        roles = {"action": "action", "reward": "reward", "terminated": "ended", "episode": "episode"}
        return rl.Log.from_frame(frame, state=state, **roles)

    def score(self, act_on_all, episodes=100):
        """The true mean return of a function from a list of observations to their actions."""
        envs, total = [self.env() for _ in range(episodes)], 0.0
        running = {env: env.reset(seed=seed)[0] for seed, env in enumerate(envs)}
        while running:
            for env, action in zip(list(running), act_on_all(list(running.values())), strict=True):
                running[env], reward, ended, cut, _ = env.step(action)
                total += reward
                if ended or cut:
                    del running[env]
        return total / episodes

    def score_of_behaviour(self):
        act = self.behaviour(0)
        return self.score(lambda batch: [act(seen) for seen in batch])

    def score_of(self, agent):
        env = self.env()

        def act(batch):
            written = agent.predict(pd.DataFrame(map(_row, batch)))["action"]
            if hasattr(env, "LABELS"):
                return [env.LABELS.index(label) for label in written]
            return written.to_numpy().reshape(-1, *env.action_space.shape)

        return self.score(act)


def _row(seen):
    return {f"x{place}": float(number) for place, number in enumerate(seen)}


def _pendulum():
    return gym.make("Pendulum-v1")


def _cart_pole():
    return gym.make("CartPole-v1")


LOGS = {
    "Shop, noisy rule": Logged(shop, top_up, 100, noise=0.15),
    "Shop, half random": Logged(shop, top_up, 100, random_share=0.5),
    "Tank, noisy rule": Logged(Tank, hold_at_60, 200, noise=0.1),
    "Tank, half random": Logged(Tank, hold_at_60, 200, random_share=0.5),
    "Pendulum, noisy rule": Logged(_pendulum, swing_up, 75, noise=0.1),
    "Pendulum, half random": Logged(_pendulum, swing_up, 75, random_share=0.5),
    "Pendulum, noisy on-off rule": Logged(_pendulum, functools.partial(swing_up, gain=1e6), 75, noise=0.1),
    "CartPole, a tenth random": Logged(_cart_pole, balance, 30, random_share=0.1),
    "CartPole, half random": Logged(_cart_pole, balance, 60, random_share=0.5),
    "Greenhouse, good rule, half random": Logged(Greenhouse, tend, 400, random_share=0.5),
    "Greenhouse, late rule, half random": Logged(Greenhouse, tend_late, 400, random_share=0.5),
    "Leads, half random": Logged(Leads, follow_up, 150, random_share=0.5),
}
