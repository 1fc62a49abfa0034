"""The race from launch to the score that the RL Baselines3 Zoo publishes, with its tuned settings for the peer."""

import time
from typing import NamedTuple

from protocol import report, seconds_since_launch

CHECKS = 40


class Task(NamedTuple):
    agent: str
    env: str
    steps: int
    score: float
    num_envs: int
    settings: dict


TASKS = {
    "ppo-lander": Task(
        "PPO",
        "LunarLander-v3",
        1_000_000,
        242,
        16,
        {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
    "dqn-lander": Task(
        "DQN",
        "LunarLander-v3",
        100_000,
        154,
        1,
        {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0, "train_freq": 4}
        | {"target_update_interval": 250, "gradient_steps": -1, "policy_kwargs": {"net_arch": [256, 256]}}
        | {"exploration_fraction": 0.12, "exploration_final_eps": 0.1},
    ),
    "ppo-hopper": Task(
        "PPO",
        "Hopper-v5",
        1_000_000,
        2410,
        1,
        {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99, "max_grad_norm": 0.7}
        | {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "vf_coef": 0.835671}
        | {"policy_kwargs": {"net_arch": [256, 256], "log_std_init": -2, "ortho_init": False}},
    ),
}


class Race:
    """Keeps the time that checks take out of the result. A run that never gets there reports infinity."""

    def __init__(self, task):
        self.task, self._scoring, self._seconds, self._best = task, 0.0, float("inf"), float("-inf")

    def is_won(self, act):
        """Whether 10 greedy episodes average the score. It gives up after 3 that average under half of it."""
        import gymnasium as gym

        started, env, total = time.perf_counter(), gym.make(self.task.env), 0.0
        for episode in range(10):
            (observation, _), over = env.reset(seed=episode), False
            while not over:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total, over = total + reward, terminated or truncated
            if episode == 2 and total < 1.5 * self.task.score:
                break
        self._scoring += time.perf_counter() - started
        self._best = max(self._best, total / (episode + 1))
        if won := total >= 10 * self.task.score:
            self._seconds = seconds_since_launch() - self._scoring
        return won

    def finish(self):
        report(value=self._seconds, best_score=self._best, spent=seconds_since_launch() - self._scoring)
