"""sb3-contrib's QR-DQN on MinAtar Breakout. It has its own venv.

The network, the rate, the replay and the target's lag are those of MinAtar's paper. The batch and its pace are ours.
"""

import json
import sys

import torch
from gymnasium.wrappers import TimeLimit
from minatar.gym import BaseEnv
from sb3_contrib import QRDQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Convolution(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16 * 8 * 8)
        self.layer = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, grids):
        return self.layer(grids.permute(0, 3, 1, 2)).relu().flatten(1)


def breakout():
    return TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 5000)


def main(steps, seed):
    torch.set_num_threads(1)
    network = {"features_extractor_class": Convolution, "net_arch": [128], "n_quantiles": 32}
    replay = {"buffer_size": 100_000, "learning_starts": 5000, "batch_size": 64, "train_freq": 4}
    rest = {"learning_rate": 2.5e-4, "target_update_interval": 1000, "exploration_fraction": 0.2}
    agent = QRDQN("MlpPolicy", breakout(), policy_kwargs=network, seed=seed, **replay, **rest).learn(steps)
    env = breakout()
    env.reset(seed=10_000 + 1000 * seed)
    print(json.dumps({"score": float(evaluate_policy(agent, env, 50, warn=False)[0])}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
