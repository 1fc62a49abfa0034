"""Hindsight beside its ablation, with default arguments. Scores are success rates over 100 new episodes."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
from goal_envs import BitFlipping
from harness import Case, main

import tfagents_lite as rl

PARKING_STEPS = 30_000
PEER = Path(__file__).parents[2] / ".peers" / "sb3-her"
PARKING = functools.partial(gym.make, "highway_env:parking-v0", disable_env_checker=True)


def ours(kind, env, steps, hindsight):
    def run(seed):
        agent = kind(seed=seed, hindsight=hindsight)
        logs = agent.fit(env, steps, verbose=0).history
        print(
            f"{logs['steps_per_second'][-1]:,.0f} steps a second; in training",
            [round(x, 2) for x in logs["success_rate"]],
        )
        return {"score": agent.evaluate(env, 100, seed=10_000).success_rate}

    return run


def peer(seed):
    if not (PEER / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        subprocess.run([PEER / "bin/pip", "install", "-q", "stable-baselines3", "highway-env"], check=True)
        (PEER / "installed").touch()
    command = [PEER / "bin/python", Path(__file__).with_name("run_sb3_her.py"), str(PARKING_STEPS), str(seed)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


CASES = [
    Case("15 bits", "DQN with hindsight", ours(rl.DQN, BitFlipping, 200_000, "future"), 0.95, seeds=3),
    Case("15 bits", "DQN without", ours(rl.DQN, BitFlipping, 200_000, None), seeds=3),
    Case("parking-v0", "SAC with hindsight", ours(rl.SAC, PARKING, PARKING_STEPS, "future"), 0.8, seeds=3),
    Case("parking-v0", "SAC without", ours(rl.SAC, PARKING, PARKING_STEPS, None), seeds=3),
    Case("parking-v0", "Stable-Baselines3's SAC with HER", peer, seeds=3),
]

if __name__ == "__main__":
    main("goals", CASES)
