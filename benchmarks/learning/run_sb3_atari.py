"""Stable-Baselines3's PPO with the Zoo's Atari settings, until its last 100 games average a score. It resumes."""

import json
import sys
import time
from pathlib import Path

import ale_py  # noqa: F401  It registers the games.
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

ZOO_STEPS, EPOCH = 10_000_000, 51_200
ZOO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01, "vf_coef": 0.5}
ZOO |= {"learning_rate": lambda left: 2.5e-4 * left, "clip_range": lambda left: 0.1 * left}


def run(folder, game, seed, score):
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    saved, record = folder / "model.zip", folder / "curve.json"
    curve = json.loads(record.read_text()) if record.exists() else []
    earlier_seconds = curve[-1][2] if curve else 0.0
    # Its own wrapper skips the frames. The id's sticky actions stay.
    envs = VecFrameStack(make_atari_env(f"ALE/{game}-v5", 8, seed + 8 * len(curve), env_kwargs={"frameskip": 1}), 4)
    model = PPO.load(saved, envs, "cpu") if curve else PPO("CnnPolicy", envs, seed=seed, device="cpu", **ZOO)

    def goes_on(*_):
        if model.num_timesteps % EPOCH == 0:
            mean = float(np.mean([episode["r"] for episode in model.ep_info_buffer]))
            curve.append([model.num_timesteps, mean, earlier_seconds + time.process_time()])
            model.save(saved)
            record.write_text(json.dumps(curve))
        return not curve or curve[-1][1] < score

    if not curve or curve[-1][1] < score:
        model.learn(ZOO_STEPS - model.num_timesteps, goes_on, reset_num_timesteps=False)
    return {"curve": curve}


print(json.dumps(run(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))))
