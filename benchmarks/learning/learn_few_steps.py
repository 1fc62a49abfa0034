"""XQC on MuJoCo in 30,000 steps, beside SAC with twice as many."""

from functools import partial

from harness import Case, main, train_and_score

import tfagents_lite as rl

PUBLISHED = {}

CASES = [
    Case(env, label, train_and_score(make, env, steps, 10), seeds=seeds)
    for env in ("HalfCheetah-v5", "Hopper-v5")
    for label, make, steps, seeds in [
        ("XQC, 30k", rl.XQC, 30_000, 3),
        ("SAC, 60k", rl.SAC, 60_000, 3),
    ]
]

if __name__ == "__main__":
    main("few_steps", CASES)
