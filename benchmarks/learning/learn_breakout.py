"""PPO on ALE/Breakout-v5, beside a random policy. Run it again to go on from its last checkpoint."""

import csv
from functools import partial

import keras
import numpy as np
from harness import OUTPUT, Case, main

import tfagents_lite as rl
from tfagents_lite.compiling.devices import emulates_bfloat16
from tfagents_lite.envs.opening import open_stepper

ENV, STEPS, EPISODES = "ALE/Breakout-v5", 1_000_000, 30


def ppo(policy, seed):
    keras.config.set_dtype_policy(policy)
    folder = OUTPUT / f"breakout-{policy}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, log = folder / "agent.keras", folder / "log.csv"
    if checkpoint.exists():
        agent = rl.load(checkpoint)
    else:
        # The default rate is meant for 10M steps.
        agent = rl.PPO(seed=seed, learning_rate=rl.schedules.Linear(4e-4, 1e-4, STEPS))
    if (left := STEPS - agent.env_steps) > 0:
        callbacks = [keras.callbacks.ModelCheckpoint(checkpoint), keras.callbacks.CSVLogger(log, append=True)]
        agent.fit(ENV, left, epochs=max(1, left // 20_000), callbacks=callbacks, verbose=2)
    with log.open() as file:
        curve = [(float(row["env_steps"]), float(row["episode_return"])) for row in csv.DictReader(file)]
    # Sampled actions, as is usual on Atari: a greedy policy may never serve the next ball.
    result = agent.evaluate(ENV, EPISODES, seed=10_000, deterministic=False)
    return {"score": result.mean, "std": result.std, "curve": curve}


def random_policy(seed):
    envs, generator = open_stepper(ENV, EPISODES, None, masked=False), np.random.default_rng(seed)
    envs.reset(10_000)
    scores, playing = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while playing.any():
        outcome = envs.step(generator.integers(envs.env_spaces.action.n, size=EPISODES))
        scores += playing * outcome.reward
        playing &= ~(outcome.terminated | outcome.truncated)
    envs.close()
    return {"score": scores.mean(), "curve": [(0, scores.mean()), (STEPS, scores.mean())]}


CASES = [
    Case(ENV, "random", random_policy, seeds=1),
    Case(ENV, "PPO, float32", partial(ppo, "float32"), 10, seeds=2),
]
if not emulates_bfloat16():  # Emulated, a run takes half a day.
    CASES.append(Case(ENV, "PPO, bfloat16", partial(ppo, "mixed_bfloat16"), 10, seeds=2))

if __name__ == "__main__":
    main("breakout", CASES)
