"""`estimate_value` on pairs of a log and a policy whose true return is known, and on a real log."""

import argparse
import dataclasses
import json
import re
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from harness import OUTPUT
from known_returns import LOGS

import tfagents_lite as rl


def judge(kind, name, seed):
    """One model is learnt for the log, and serves all of its policies."""
    log, pairs = LOGS[kind][name](np.random.default_rng([seed, zlib.crc32(name.encode())]))
    for pair in pairs:
        found = rl.estimate_value(pair.policy, log, seed=seed)
        missed = "" if found.low <= pair.truth <= found.high else " (missed)"
        print(f"{name}; {pair.name}; {'fair' if pair.fair else 'unfair'}: true {pair.truth:.4g}{missed}. {found}")
        yield {"kind": kind, "log": name, "policy": pair.name, "truth": pair.truth, "fair": pair.fair} | (
            dataclasses.asdict(found)
        )


def known_truths(seed, only, resume, pairs):
    """The kinds are interleaved, so that a run which stops early has the same share of each."""
    places = {(kind, name): index / len(logs) for kind, logs in LOGS.items() for index, name in enumerate(logs)}
    rows = []
    for kind, name in sorted(places, key=places.get):
        path = OUTPUT / "estimates" / f"{re.sub('[^0-9a-zA-Z]', '_', f'{kind} {name}')}-{seed}.json"
        if re.search(only, f"{kind}: {name}") and len(rows) < pairs:
            if not (resume and path.exists()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(list(judge(kind, name, seed)), default=float))
            rows += json.loads(path.read_text())
    print_table(pd.DataFrame(rows))


def print_table(pairs):
    miss = np.maximum(pairs.low - pairs.truth, pairs.truth - pairs.high)
    counts = {
        "Pairs": True,
        "Reliable": pairs.reliable,
        "Of those, hold the truth": pairs.reliable & (miss <= 0),
        "Miss by over their width": pairs.reliable & (miss > pairs.high - pairs.low),
        "Fair": pairs.fair,
        "Fair and reliable": pairs.fair & pairs.reliable,
    }
    table = pd.DataFrame(counts).groupby(pairs.kind, sort=False).sum()
    table.loc["all"] = table.sum()
    print(f"\n| Kind | {' | '.join(table.columns)} |\n{'|---' * (1 + len(counts))}|")
    for kind, row in table.iterrows():
        print(f"| {kind} | {' | '.join(map(str, row))} |")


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
    parser.add_argument("--seed", type=int, default=0, help="tune on other seeds")
    parser.add_argument("--only", default="", help="run the logs whose 'kind: name' matches this pattern")
    parser.add_argument("--pairs", type=int, default=np.inf, help="begin no further log after so many pairs")
    parser.add_argument("--resume", action="store_true", help="keep the logs that are already judged")
    parser.add_argument("--open-bandit", type=Path, help="a folder with men-bts.csv.gz and men-random.csv.gz")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.open_bandit:
        open_bandit(options.open_bandit)
    else:
        known_truths(options.seed, options.only, options.resume, options.pairs)
