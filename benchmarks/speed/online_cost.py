"""How long `act` takes while an agent learns online, and whether memory stays level."""

import argparse
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import tfagents_lite as rl

sys.path.insert(0, str(Path(__file__).parents[1] / "learning"))
from learn_online import serve


def measure(name, env_id, requests):
    env, megabytes = gym.make(env_id), []

    def note_memory(request):
        if (request + 1) % (requests // 5) == 0:
            megabytes.append(f"{psutil.Process().memory_info().rss / 1e6:,.0f}")

    with getattr(rl, name)(seed=0).online(env.observation_space, env.action_space, steps=requests) as live:
        seconds = serve(live, lambda: gym.make(env_id), requests, 0, note_memory)
    times = " | ".join(f"{x:.2f}" for x in 1000 * np.percentile(seconds, [50, 99, 100]))
    print(f"| {name} | {requests:,} | {times} | {', '.join(megabytes)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="for PPO. The others get 20,000")
    print("| Agent | Requests | Median, ms | p99 | Longest | MB after each fifth |\n|---|---|---|---|---|---|")
    measure("PPO", "CartPole-v1", parser.parse_args().requests)
    measure("DQN", "CartPole-v1", 20_000)
    measure("SAC", "Pendulum-v1", 20_000)
