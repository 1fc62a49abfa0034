"""PPO on Atari games with sticky actions. A run that was cut off goes on from its checkpoint."""

import csv
from functools import partial

import keras
from harness import OUTPUT, Case, main

import tfagents_lite as rl

EPOCH, EPISODES = 50_000, 30
NATURE = {"cnn": "nature", "learning_rate": rl.schedules.Linear(4e-4, 1e-4, 1_000_000)}


def ppo(game, steps, stop_at, seed, **arguments):
    env, folder = f"ALE/{game}-v5", OUTPUT / f"{game}-{arguments.get('cnn', 'default')}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, log = folder / "agent.keras", folder / "log.csv"
    agent = rl.load(checkpoint) if checkpoint.exists() else rl.PPO(seed=seed, **arguments)
    if (left := steps - agent.env_steps) > 0:
        callbacks = [keras.callbacks.ModelCheckpoint(checkpoint), keras.callbacks.CSVLogger(log, append=True)]
        callbacks += [rl.StopAtReturn(stop_at)] if stop_at else []
        agent.fit(
            env, left, num_envs=8 if arguments else None, epochs=max(1, left // EPOCH), callbacks=callbacks, verbose=0
        )
    with log.open() as file:
        curve = [(float(row["env_steps"]), float(row["episode_return"])) for row in csv.DictReader(file)]
    print(f"After {agent.env_steps:,} steps, the last 100 games of training have a mean of {curve[-1][1]:.1f}.")
    # Sampled actions, as is usual on Atari: a greedy policy may never serve the next ball.
    return {"score": agent.evaluate(env, EPISODES, seed=10_000, deterministic=False).mean, "curve": curve}


CASES = [
    Case("Pong", "PPO, until +15", partial(ppo, "Pong", 2_000_000, 15), seeds=2),
    Case("Breakout", "PPO, 1M", partial(ppo, "Breakout", 1_000_000, None), seeds=2),
    Case("Breakout", "Nature CNN, 1M", partial(ppo, "Breakout", 1_000_000, None, **NATURE), seeds=2),
]

if __name__ == "__main__":
    main("atari", CASES)
