"""`start_from` on a thermostat and a shop: what the episodes of learning cost, beside a start from nothing."""

import gymnasium as gym
import numpy as np
from harness import Case, main
from inventory import LARGEST_ORDER, Inventory, order_up_to, row_of
from thermostat import Thermostat, controller

import tfagents_lite as rl


class Noting(gym.wrappers.RecordEpisodeStatistics):
    """Adds each episode's return to a list that all the envs share."""

    def __init__(self, env, returns):
        super().__init__(env)
        self.returns = returns

    def step(self, action):
        outcome = super().step(action)
        if "episode" in outcome[-1]:
            self.returns.append(outcome[-1].pop("episode")["r"])
        return outcome


def logged_days(seed):
    return rl.Log.record(controller, Thermostat, episodes=30, seed=100 * seed)


def overstocking(observation):
    return order_up_to(92)(row_of(observation))


def case(panel, env, kind, steps, origin, start, stretch=1, seeds=3, passes_at=None, **arguments):
    """`start(agent, seed)` gives the `start_from`. "worst" is the lowest mean of `stretch` episodes in a row."""

    def run(seed):
        agent, returns = kind(seed=seed, **arguments), []
        start_from = start(agent, seed)
        logs = agent.fit(lambda: Noting(env(), returns), steps, start_from=start_from, verbose=0).history
        worst = np.convolve(returns, np.ones(stretch) / stretch, "valid").min()
        freedom = logs.get("freedom", [1])[-1]
        print(f"While learning: mean {np.mean(returns):.4g}, worst {worst:.4g}. Last freedom: {freedom:.2f}.")
        curve = list(zip(np.linspace(0, steps, len(returns)), returns, strict=True))
        score = agent.evaluate(env, 50, seed=1000).mean
        return {"score": score, "mean": np.mean(returns), "worst": worst, "curve": curve}

    return Case(panel, f"{kind.__name__} from {origin}", run, passes_at, seeds)


def room(kind, origin, start, seeds):
    return case("Thermostat", Thermostat, kind, 5000, origin, start, seeds=seeds, passes_at=-44)


def shop(kind, steps, origin, rule):
    return case("Inventory", Inventory, kind, steps, origin, lambda *_: rule, stretch=20)


def after_fit_on_log(agent, seed):
    agent.fit(logged_days(seed), verbose=0)


CASES = [
    room(rl.SAC, "the controller", lambda *_: controller, 10),
    room(rl.SAC, "30 logged days", lambda _, seed: logged_days(seed), 10),
    room(rl.TD3, "its fit on those days", after_fit_on_log, 5),
    room(rl.SAC, "full power", lambda *_: lambda _: np.float32([1]), 3),
    room(rl.SAC, "nothing", lambda *_: None, 3),
    *(
        shop(kind, steps, origin, rule)
        for kind, steps in [(rl.PPO, 200_000), (rl.DQN, 100_000)]
        for origin, rule in [
            ("overstocking", overstocking),
            ("full orders", lambda _: LARGEST_ORDER),
            ("nothing", None),
        ]
    ),
]

if __name__ == "__main__":
    main("rules", CASES)
