"""PPO on ALE/Breakout-v5 for 1M steps, beside a random policy. Run it again to go on from its last checkpoint."""

import csv

import keras
import numpy as np
from harness import OUTPUT, Case, main

import tfagents_lite as rl
from tfagents_lite.envs.opening import open_stepper

ENV, STEPS, EPISODES = "ALE/Breakout-v5", 1_000_000, 30


def small_cnn():
    """The network of Mnih et al. 2013. It has a third of the arithmetic of the default one."""
    return keras.Sequential(
        [
            keras.layers.Permute((2, 3, 1)),
            keras.layers.Conv2D(16, 8, 4, activation="relu", kernel_initializer="he_normal"),
            keras.layers.Conv2D(32, 4, 2, activation="relu", kernel_initializer="he_normal"),
            keras.layers.Flatten(),
            keras.layers.Dense(256, "relu", kernel_initializer="he_normal"),
        ]
    )


def ppo(seed):
    folder = OUTPUT / f"breakout-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, log = folder / "agent.keras", folder / "log.csv"
    if checkpoint.exists():
        agent = rl.load(checkpoint)
    else:
        # Larger steps than the defaults, which are meant for 10M steps.
        rate = rl.schedules.Linear(8e-4, 2e-4, STEPS)
        keras.utils.set_random_seed(seed)
        agent = rl.PPO(seed=seed, encoder=small_cnn(), learning_rate=rate, clip_ratio=0.2, update_epochs=3)
    if (left := STEPS - agent.env_steps) > 0:
        callbacks = [keras.callbacks.ModelCheckpoint(checkpoint), keras.callbacks.CSVLogger(log, append=True)]
        agent.fit(ENV, left, num_envs=16, epochs=max(1, left // 20_000), callbacks=callbacks, verbose=2)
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


if __name__ == "__main__":
    main("breakout", [Case(ENV, "random", random_policy, seeds=1), Case(ENV, "PPO, 1M steps", ppo, 10, seeds=1)])
