"""XQC on MuJoCo in 30,000 steps, beside SAC with twice as many."""

from functools import partial

from harness import Case, main, train_and_score

import tfagents_lite as rl

PUBLISHED = {
    "hidden_units": (512,) * 4,
    "actor_units": (256,) * 4,
    "atoms": 101,
    "batch_size": 256,
    "gradient_steps": 2,
    "policy_delay": 3,
    "n_step": 1,
    "warmup_steps": 1000,
    "target_update_rate": 0.005,
    "learning_rate": 3e-4,
    "learning_rate_factor": rl.schedules.OverBudget(1.0, 0.1),
}

CASES = [
    Case(env, label, train_and_score(make, env, steps, 10), seeds=seeds)
    for env in ("HalfCheetah-v5", "Hopper-v5")
    for label, make, steps, seeds in [
        ("XQC, 30k", rl.XQC, 30_000, 3),
        ("XQC as published, 30k", partial(rl.XQC, **PUBLISHED), 30_000, 1),
        ("SAC, 60k", rl.SAC, 60_000, 3),
    ]
]

if __name__ == "__main__":
    main("few_steps", CASES)
