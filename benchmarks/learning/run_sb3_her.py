"""Stable-Baselines3's SAC with HER on PointMaze, with our discount and learning rate. It has its own venv."""

import json
import sys

import torch
from goal_envs import point_maze
from stable_baselines3 import SAC, HerReplayBuffer


def main(steps, seed):
    torch.set_num_threads(1)
    settings = {"gamma": 0.99, "learning_rate": 1e-3, "learning_starts": 2500}
    agent = SAC("MultiInputPolicy", point_maze(), replay_buffer_class=HerReplayBuffer, seed=seed, **settings)
    agent.learn(steps)
    env, successes = point_maze(), 0
    for episode in range(100):
        (observation, _), over = env.reset(seed=10_000 + episode), False
        while not over:
            observation, _, terminated, truncated, info = env.step(agent.predict(observation, deterministic=True)[0])
            over = terminated or truncated
        successes += bool(info["is_success"])
    print(json.dumps({"score": successes / 100}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
