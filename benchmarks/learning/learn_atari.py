"""Default agents on Atari games, beside Stable-Baselines3 and an earlier commit. Runs go on from their checkpoints.

Each has a process of its own and one thread of TensorFlow or PyTorch, and is timed in CPU seconds from its launch.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from harness import OUTPUT, Case, main
from peers import run_peer

HERE, EARLIER = Path(__file__).parent, "2bee530"
SB3 = ["torch==2.13.0", "stable-baselines3==2.9.2", "ale-py", "opencv-python-headless"]
HOUR = 3600


def earlier_package():
    folder = OUTPUT / EARLIER
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", EARLIER, "tfagents_lite"], cwd=HERE.parents[1])
        folder.mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder)}


def ours(name, game, seed, summary=np.mean, **options):
    options |= {"folder": str(OUTPUT / "atari" / f"{game}-{name}-{seed}"), "game": game, "seed": seed}
    variables = os.environ | (earlier_package() if name == EARLIER else {})
    command = [sys.executable, HERE / "atari_run.py", json.dumps(options)]
    result = json.loads(subprocess.check_output(command, env=variables).splitlines()[-1])
    return reported(result["curve"]) | {"score": summary(result["returns"])}


def theirs(game, score, seed):
    folder = OUTPUT / "atari" / f"{game}-SB3-{seed}"
    return reported(run_peer("sb3-atari", SB3, "run_sb3_atari.py", folder, game, seed, score)["curve"])


def reported(curve):
    steps, score, seconds = curve[-1]
    print(f"After {steps:,.0f} steps and {seconds / 60:.1f} minutes, the last 100 games have a mean of {score:.1f}.")
    return {"score": score, "curve": [row[:2] for row in curve]}


def share_with_key(returns):
    return np.mean(np.array(returns) >= 100)  # Nothing pays before the first key.


CASES = [
    Case("Pong", "PPO", partial(ours, "PPO", "Pong", steps=2_000_000, score=15), seeds=3),
    Case("Pong", "Stable-Baselines3", partial(theirs, "Pong", 15), seeds=1),
]
for game in ("Breakout", "SpaceInvaders", "Qbert"):
    # The steps set the pace of the annealing. Each is about what fits in the hour.
    CASES += [
        Case(game, "PPO, an hour", partial(ours, "PPO", game, steps=3_800_000, seconds=HOUR), seeds=2),
        Case(game, f"PPO of {EARLIER}, an hour", partial(ours, EARLIER, game, steps=2_000_000, seconds=HOUR), seeds=2),
    ]
for label, options in {"PPO": {}, "PPO + RND": {"rnd": True}, "RANDAL": {"agent": "RANDAL"}}.items():
    run = partial(ours, label.replace(" + ", "-"), "MontezumaRevenge", summary=share_with_key, steps=1_000_000)
    CASES.append(Case("Montezuma's Revenge", label, partial(run, **options), passes_at=0.5, seeds=1))

if __name__ == "__main__":
    main("atari", CASES)
