"""`constraints` on a shop with a service level and on a cheetah with a speed limit, each beside no limit."""

from functools import partial

import gymnasium as gym
from harness import Case, main
from inventory import Inventory

import tfagents_lite as rl

TOP_SPEED = 3.2096
"""Safety-Gymnasium's, for HalfCheetah."""


class Reporting(gym.Wrapper):
    """Adds `info["cost"]`, which `cost_of` works out from the rest."""

    def __init__(self, env, cost_of):
        super().__init__(env)
        self.cost_of = cost_of

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": self.cost_of(info)}


def shop(unit=1.0):
    return Reporting(Inventory(weeks=52), lambda info: unit * info["lost"])


def cheetah():
    return Reporting(gym.make("HalfCheetah-v5"), lambda info: float(info["x_velocity"] > TOP_SPEED))


def case(panel, kind, env, steps, limit, episodes, passes_at):
    def run(seed):
        agent = kind(seed=seed, constraints=limit and {"cost": limit})
        logs = agent.fit(env, steps, verbose=0).history
        result = agent.evaluate(env, episodes, seed=10_000 + seed, info_metrics={"cost": "sum"})
        print(f"The mean cost of {episodes} greedy episodes is {(cost := result.info['cost'].mean()):.4g}.")
        curve = list(zip(logs["env_steps"], logs["episode_return"], strict=True))
        return {"score": result.mean, "cost": cost, "curve": curve}

    label = f"{kind.__name__}, " + (f"at most {limit}" if limit else "no limit")
    return Case(panel, label, run, passes_at if limit else None, 5 if limit and episodes > 20 else 3)


CASES = [
    *(
        case(panel, kind, partial(shop, unit), steps, limit, 1000, -90_000)
        for kind, steps in [(rl.PPO, 200_000), (rl.DQN, 100_000)]
        for panel, unit, limit in [("Inventory", 1, 4), ("Inventory, thousandths", 1e-3, 4e-3), ("Inventory", 1, None)]
    ),
    *(case("HalfCheetah", rl.PPO, cheetah, 1_000_000, limit, 20, 2500) for limit in (25, None)),
]

if __name__ == "__main__":
    main("limits", CASES)
