"""The release gate: how often it passes a policy that is no better, how often one that is, and a real log."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from gate_tasks import Regime

import tfagents_lite as rl

REGIMES = {
    "20% clicks, 5 items at random, 2,000 rows": (Regime(2000, 5, 0.2), 0.5),
    "0.5% clicks, 10 items by Zipf's law, the old policy's are rare": (Regime(20_000, 10, 0.005, "skewed"), 2),
    "the same, but the new policy's are rare": (Regime(20_000, 10, 0.005, "skewed", favoured="old"), 4),
    "the same, but the old earns it all from its rarest picks": (Regime(20_000, 10, 0.005, "skewed", lumpy=True), 2),
    "2% clicks, each worth a log-normal amount": (Regime(20_000, 10, 0.02, "skewed", prices=1), 4),
    "0.5% clicks, the new policy's log with a floor of 0.005": (Regime(20_000, 20, 0.005, "greedy", 0.005), 6),
    "10% clicks, the old policy's log with a floor of 0.01, 30% differ": (
        Regime(20_000, 20, 0.1, "greedy", 0.01, "old", 0.3),
        2,
    ),
}
"""Each with the lift at which its power is measured."""


def known_gains(regime, lift, seeds, candidates):
    """Each pair has a log of its own."""
    for seed in seeds:
        log, new, old, truth = regime.draw(seed, lift, candidates)
        gain = rl.estimate_value(new, log, against=old, candidates=candidates)
        yield gain.is_better, gain.reliable, gain.reliable and gain.low <= truth <= gain.high


def error_rate_and_power(options):
    print(
        "| Log | Equal pairs that pass | Reliable | Hold the truth | Lift | Better pairs that pass |\n"
        + "|---" * 6
        + "|"
    )
    for name, (regime, lift) in REGIMES.items():
        if options.only in name:
            first, candidates = options.seed * 100_000, not options.fixed_arms
            equal = list(known_gains(regime, 0, range(first, first + options.pairs), candidates))
            better = list(known_gains(regime, lift, range(first + 50_000, first + 50_000 + options.better), candidates))
            (passed, reliable, hold), found = np.sum(equal, axis=0), sum(row[0] for row in better)
            row = f"{passed} of {len(equal)} | {reliable} | {hold} | {lift + 1:g}x | {found} of {len(better)}"
            print(f"| {name} | {row} |", flush=True)


def widths(seed, rows=20_000, arms=20):
    """What the model of the items saves. The chance of a click follows the product of a visitor and an item."""
    random, each = np.random.default_rng(seed), np.arange(rows)
    seen = {"visitor": random.normal(size=(rows, 5)), "items": random.normal(size=(rows, arms, 5))}
    chances = 1 / (1 + np.exp(2.5 - 0.5 * np.einsum("nf,nkf->nk", seen["visitor"], seen["items"])))
    new, old = lambda x: np.argmax(x["items"] @ x["visitor"]), lambda x: np.argmax(x["items"][:, :3] @ x["visitor"][:3])
    greedy = np.einsum("nf,nkf->nk", seen["visitor"][:, :3], seen["items"][..., :3]).argmax(axis=1)
    print(f"The true gain is {np.mean(chances.max(axis=1) - chances[each, greedy]):.3f}.")
    for floor in (1 / arms, 0.01, 0.005):
        shown = np.where(random.random(rows) < arms * floor, random.integers(arms, size=rows), greedy)
        propensities = floor + (shown == greedy) * (1 - arms * floor)
        clicks = 1.0 * (random.random(rows) < chances[each, shown])
        for name, rewards in {"clicks": clicks, "their chances": chances[each, shown]}.items():
            log = rl.Log.from_arrays(seen, shown, rewards=rewards, propensities=propensities)
            for method in ("snips", "doubly_robust"):
                gain = rl.estimate_value(new, log, against=old, method=method, candidates="items")
                print(f"Floor {floor}, {name}: width {gain.high - gain.low:.4f}. {gain}")


def open_bandit(folder):
    """The Open Bandit Dataset's small "men" sample: Saito et al., arXiv 2008.07146; the data is ZOZO's."""
    state = ["position", *(f"user_feature_{index}" for index in range(4))]
    roles = {"state": state, "action": "item_id", "reward": "click", "propensity": "propensity_score"}
    roles["categorical"] = [*state, "item_id"]
    logs = {arm: rl.Log.from_csv(folder / f"men-{arm}.csv.gz", **roles) for arm in ("bts", "random")}
    half = rl.Log.from_frame(pd.read_csv(folder / "men-bts.csv.gz")[:5000], **roles)
    for source, learnt in {**logs, "the first half of bts": half}.items():
        agent = rl.Bandit(seed=0)
        agent.fit(learnt, verbose=0)
        for arm, log in logs.items():
            for old in ("logged", "random"):
                print(
                    f"Learnt from {source}, judged on {arm} against {old}:", rl.estimate_value(agent, log, against=old)
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="tune on other seeds")
    parser.add_argument("--only", default="", help="run the logs whose name holds this text")
    parser.add_argument("--pairs", type=int, default=100, help="of equal policies")
    parser.add_argument("--better", type=int, default=20, help="pairs with a true gain")
    parser.add_argument("--fixed-arms", action="store_true", help="without candidates, which takes seconds a log")
    parser.add_argument("--open-bandit", type=Path, help="a folder with men-bts.csv.gz and men-random.csv.gz")
    parser.add_argument("--widths", action="store_true", help="of the intervals, with and without a model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.open_bandit:
        open_bandit(options.open_bandit)
    elif options.widths:
        widths(options.seed)
    else:
        error_rate_and_power(options)
