"""The same agents and seeds on Gymnasium's own envs, with and without Ray workers."""

import functools

import gymnasium as gym
from harness import Case, main, train_and_score

import tfagents_lite as rl

TASKS = [
    ("PPO", rl.PPO, "CartPole-v1", 100_000, 475),
    ("DQN", rl.DQN, "CartPole-v1", 150_000, 475),
    ("SAC", rl.SAC, "Pendulum-v1", 20_000, -200),
]
CASES = [
    Case(
        f"{name} on {env}",
        f"{workers} workers",
        train_and_score(agent, functools.partial(gym.make, env), steps, 50, num_envs=8, workers=workers),
        target,
        seeds=3,
    )
    for name, agent, env, steps, target in TASKS
    for workers in (0, 2)
]

if __name__ == "__main__":
    main("workers", CASES)
