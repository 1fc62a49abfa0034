"""`estimate_value` on pairs of a log and a policy whose true return is known, and on a real log."""

import argparse
import warnings
from pathlib import Path

import gymnasium as gym
import harness  # noqa: F401  It sets the threads.
import numpy as np
import pandas as pd
from inventory import ROLES, order_up_to, true_return, year_of_orders

import tfagents_lite as rl

# Each source yields a log, and for it (a name, a policy, its true return, whether it is far outside the log).


def shop(seed):
    levels = {x: order_up_to(x) for x in (96, 92, 89, 86, 80, 60)} | {"always 0": lambda row: 0}
    policies = [(name, rule, true_return(rule, 1000), name in (60, "always 0")) for name, rule in levels.items()]
    for noise in (3.0, 6.0):
        yield (
            f"inventory, noise {noise:g}",
            rl.Log.from_frame(year_of_orders(noise=noise, seed=seed), **ROLES),
            policies,
        )


def offers(seed):
    """One-step episodes. The third offer is never made to a customer whose score is below 0."""
    generator = np.random.default_rng(seed)

    def chance_of_a_sale(score, offer):
        return 0.15 + 0.1 * np.tanh(score * (offer - 1) * 2) + 0.03 * offer

    score, others = generator.normal(size=20_000), generator.normal(size=20_000)
    odds = np.stack([np.exp(-score / 2), np.ones_like(score), np.exp(score / 2) * (score > 0)], axis=1)
    chances = odds / odds.sum(axis=1, keepdims=True)
    offer = (generator.random((len(score), 1)) > chances.cumsum(axis=1)).sum(axis=1)
    frame = pd.DataFrame({"score": score, "offer": offer, "chance": chances[np.arange(len(score)), offer]})
    frame["sale"] = generator.random(len(score)) < chance_of_a_sale(score, offer)
    rules = {
        "always 0": lambda row: 0,
        "always 1": lambda row: 1,
        "best": lambda row: 2 * (row["score"] > 0),
        "timid": lambda row: 1 + (row["score"] > 1),
        "always 2": lambda row: 2,
    }
    policies = [
        (name, rule, np.mean([chance_of_a_sale(x, rule({"score": x})) for x in others]), name == "always 2")
        for name, rule in rules.items()
    ]
    roles = {"state": "score", "action": "offer", "reward": "sale", "categorical": ["offer"]}
    yield "offers, with propensities", rl.Log.from_frame(frame, propensity="chance", **roles), policies
    yield "offers, without", rl.Log.from_frame(frame, **roles), policies


def prices(seed):
    """One-step episodes with a number as the action, and no propensities."""
    generator = np.random.default_rng([seed, 1])

    def revenue(season, price):
        return price * np.maximum(40 + 8 * season - 2 * price, 0)

    season, others = generator.uniform(-1, 1, (2, 10_000))
    price = 8 + season + generator.normal(0, 1, len(season))
    frame = pd.DataFrame({"season": season, "price": price, "revenue": revenue(season, price)})
    frame["revenue"] += generator.normal(0, 30, len(season))
    lines = [(6.5, 1), (7, 0.5), (8, 0), (8, 1), (8.5, 2), (9, 1), (9.5, 1.5), (14, 1), (2, 0)]
    policies = [
        (f"{a} + {b} season", lambda x, a=a, b=b: a + b * x["season"], revenue(others, a + b * others).mean(), is_far)
        for a, b in lines
        for is_far in [abs(a - 8) > 5]
    ]
    yield "prices", rl.Log.from_frame(frame, state="season", action="price", reward="revenue"), policies


def played(env_id, logging_policy, episodes, rules, far, seed, **options):
    def make_env():
        return gym.make(env_id, **options)

    def truth(rule):
        return rl.Log.record(rule, make_env, 2000, seed=10**6).rewards.sum() / 2000

    log = rl.Log.record(logging_policy, make_env, episodes, seed=seed * 10_000)
    return env_id, log, [(name, rule, truth(rule), name in far) for name, rule in rules.items()]


def gymnasium(seed):
    generator = np.random.default_rng(seed)

    def stick_at(total):
        return lambda hand: int(hand[0] < total)

    def brake(gain):
        return lambda x: np.clip(np.float32([-gain * x[2]]), -2, 2)

    def lean(weight):
        return lambda x: int(x[2] + weight * x[3] > 0)

    def toward(*choices):
        return lambda square: choices[square % len(choices)]

    def noisy_brake(x):
        return np.clip(brake(0.2)(x) + generator.normal(0, 0.7, 1), -2, 2)

    def shaky_lean(x):
        return lean(0.1)(x) if generator.random() < 0.3 else int(generator.integers(2))

    hands = {f"stick at {x}": stick_at(x) for x in (12, 15, 17, 19, 21)}
    yield played("Blackjack-v1", lambda _: int(generator.integers(2)), 10_000, hands, (), seed)
    moves = {str(x): toward(*x) for x in [(1,), (2,), (1, 2), (0, 2, 1)]}
    yield played("FrozenLake-v1", lambda _: int(generator.integers(4)), 3000, moves, (), seed, max_episode_steps=30)
    gains = {f"gain {x}": brake(x) for x in (0.0, 0.1, 0.2, 0.4, -1.0)} | {"full torque": lambda _: np.float32([2])}
    yield played("Pendulum-v1", noisy_brake, 300, gains, ("gain -1.0", "full torque"), seed, max_episode_steps=40)
    leans = {f"lean {x}": lean(x) for x in (0.0, 0.1, 0.5)} | {"always left": lambda _: 0}
    yield played("CartPole-v1", shaky_lean, 400, leans, (), seed, max_episode_steps=50)


def known_truths(seed):
    rows = []
    for source in (shop, offers, prices, gymnasium):
        for name, log, policies in source(seed):
            for label, policy, truth, is_far in policies:
                found = rl.estimate_value(policy, log, seed=seed)
                holds = found.low <= truth <= found.high
                rows.append({"log": name, "reliable": found.reliable, "holds": holds and found.reliable})
                rows[-1] |= {"far": is_far, "far and reliable": is_far and found.reliable}
                print(f"{name}, {label}: true {truth:.4g}{'' if holds else ' (missed)'}. {found}", flush=True)
    table = pd.DataFrame(rows).assign(pairs=1).groupby("log", sort=False).sum()
    print(table, table.sum(), sep="\n")


def open_bandit(folder):
    """The Open Bandit Dataset's small "men" sample: Saito et al., arXiv 2008.07146; the data is ZOZO's."""
    state = ["position", *(f"user_feature_{index}" for index in range(4))]
    roles = {"state": state, "action": "item_id", "reward": "click", "categorical": [*state, "item_id"]}
    log = rl.Log.from_csv(folder / "men-bts.csv.gz", propensity="propensity_score", **roles)
    for method in ("ips", "snips", "auto"):
        print(rl.estimate_value("random", log, method=method))
    print(f"The uniform arm itself earned {rl.Log.from_csv(folder / 'men-random.csv.gz', **roles).rewards.mean():.4f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--open-bandit", type=Path, help="a folder with men-bts.csv.gz and men-random.csv.gz")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    open_bandit(options.open_bandit) if options.open_bandit else known_truths(options.seed)
