"""d3rlpy's IQL, or its DiscreteCQL since it has no IQL for choices, with scalers. It runs in its own environment."""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch


def main(path, env_id, updates, seed):
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    env, dataset = gym.make(env_id), d3rlpy.dataset.MDPDataset(**np.load(path))
    scalers = {
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        "reward_scaler": d3rlpy.preprocessing.StandardRewardScaler(),
    }
    if isinstance(env.action_space, gym.spaces.Discrete):
        # Its defaults are for Atari, and would copy the target network once in this budget.
        config = d3rlpy.algos.DiscreteCQLConfig(
            learning_rate=1e-3, batch_size=256, target_update_interval=100, **scalers
        )
    else:
        config = d3rlpy.algos.IQLConfig(**scalers)
    agent, times, total = config.create(), [], 0.0
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    agent.fit(dataset, updates, updates // 10, epoch_callback=lambda *_: times.append(time.process_time()), **quiet)
    for episode in range(20):
        (observation, _), over = env.reset(seed=10_000 + episode), False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(agent.predict(np.float32(observation)[None])[0])
            total, over = total + reward, terminated or truncated
    print(json.dumps({"score": float(total / 20), "speed": 0.9 * updates / (times[-1] - times[0])}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
