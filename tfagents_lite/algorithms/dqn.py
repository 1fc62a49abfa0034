"""Deep Q-learning from replay (Mnih et al. 2015)."""

from typing import Any

import keras

from tfagents_lite.algorithms.q_learning import QAgent, QLearner, QSettings
from tfagents_lite.learning.settings import ReplaySettings
from tfagents_lite.schedules import Linear
from tfagents_lite.spaces import EnvSpaces


class DQNSettings(QSettings, ReplaySettings):
    n_step: int = 5
    replay_capacity: int = 200_000
    train_every: int = 8


class DQNLearner(QLearner):
    settings_type = DQNSettings


@keras.saving.register_keras_serializable("tfagents_lite")
class DQN(QAgent):
    """Q-learning on n-step transitions from replay, with a Huber loss. It takes one Discrete action."""

    learner = DQNLearner
    _annealing = Linear(1.0, 0.05, 120_000)

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        atari = {"learning_rate": 1e-4, "batch_size": 32, "n_step": 3, "train_every": 4, "replay_capacity": 100_000}
        # A batch of sequences needs more steps to be as varied.
        sequences = {"batch_size": 128} if self.settings.memory else {}
        return super().defaults(env_spaces) | (atari if env_spaces.has_screen else {}) | sequences
