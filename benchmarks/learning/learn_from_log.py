"""The agents for logs, and the learnt simulator, on a year of a shop's orders. Scores are true 52-week returns."""

import functools

import numpy as np
import pandas as pd
from harness import Case, main
from inventory import ROLES, Inventory, order_up_to, row_of, true_return, year_of_orders

import tfagents_lite as rl


@functools.cache
def log():
    return rl.Log.from_frame(year_of_orders(), **ROLES)


def truth(agent, episodes=100):
    """As `true_return`, with the episodes side by side."""
    envs = [Inventory(weeks=52) for _ in range(episodes)]
    observations, total = [env.reset(seed=1000 + index)[0] for index, env in enumerate(envs)], 0.0
    for _ in range(52):
        orders = agent.predict(pd.DataFrame(map(row_of, observations)))["order"]
        observations, profits, *_ = zip(*(env.step(x) for env, x in zip(envs, orders, strict=True)), strict=True)
        total += np.mean(profits)
    return total


def learn(kind):
    def run(seed):
        agent = kind(seed=seed)
        agent.fit(log(), verbose=0)
        return {"score": truth(agent)}

    return run


@functools.cache
def simulators(seed):
    gail = rl.GAIL(demonstrations=log(), seed=seed)
    gail.fit(verbose=0)
    return {cautious: gail.simulator(cautious=cautious) for cautious in (True, False)}


@functools.cache
def through_a_simulator(seed, cautious):
    agent, simulator = rl.PPO(seed=seed), simulators(seed)[cautious]
    agent.fit(simulator, verbose=0)
    promised = agent.evaluate(simulator, 100, seed=0)
    true = true_return(lambda row: log().decode(agent.predict(log().encode(row)))["order"])
    return {"true": true, "promised": promised.mean, "share outside the log": promised.strayed}


def simulated(cautious, figure):
    name = f"PPO in the {'cautious' if cautious else 'plain'} simulator, {figure}"
    return Case("Inventory", name, lambda seed: {"score": through_a_simulator(seed, cautious)[figure]})


CASES = [
    Case("Inventory", "the shop's rule", lambda _: {"score": true_return(order_up_to(92))}, seeds=1),
    *(
        Case("Inventory", f"{kind.__name__} on the log", learn(kind), seeds=3)
        for kind in (rl.BC, rl.IQL, rl.TD3, rl.CQL)
    ),
    *(simulated(x, figure) for x in (True, False) for figure in ("true", "promised", "share outside the log")),
]

if __name__ == "__main__":
    main("logs", CASES)
