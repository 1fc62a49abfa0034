"""What RND adds to PPO's time per step on deep sea 20, in CPU time on one thread, after compiling."""

import statistics
import time

import tensorflow as tf

import tfagents_lite as rl
from tfagents_lite.envs import DeepSea

STEPS = 40 * 1024


def main():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    env, seconds = DeepSea(20), {}
    agents = {
        "PPO, with the settings that RND brings": rl.PPO(
            seed=0, update_epochs=4, learning_rate=5e-4, gae_lambda=0.95, normalize_rewards=False, entropy_weight=0.01
        ),
        "PPO + RND": rl.PPO(seed=0, intrinsic=rl.RND()),
    }
    for _ in range(4):
        for name, agent in agents.items():
            started = time.process_time()
            agent.fit(env, STEPS, num_envs=32, epochs=1, verbose=0)
            seconds.setdefault(name, []).append(time.process_time() - started)
    costs = {name: statistics.median(times[1:]) / STEPS for name, times in seconds.items()}
    for name, cost in costs.items():
        print(f"{name}: {cost * 1e6:.1f} us a step, {cost / next(iter(costs.values())):.2f}x")


if __name__ == "__main__":
    main()
