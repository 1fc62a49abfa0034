"""Distributional Q-learning by quantile regression (Dabney et al. 2018)."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.algorithms.dqn import DQN, DQNSettings
from tfagents_lite.algorithms.q_learning import QLearner
from tfagents_lite.losses.quantile import quantile_loss
from tfagents_lite.models.q_networks import QNetwork
from tfagents_lite.settings import setting
from tfagents_lite.spaces import EnvSpaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class QRDQNSettings(DQNSettings):
    quantiles: int = setting(10, checks.integer(2, 1000))


class QRDQNLearner(QLearner):
    def make_network(self, *args: Any, **kwargs: Any) -> QNetwork:
        return QNetwork(*args, quantiles=self.settings.quantiles, **kwargs)

    def losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return quantile_loss(taken, targets)


@keras.saving.register_keras_serializable("tfagents_lite")
class QRDQN(DQN):
    """DQN that learns `quantiles` of each action's return, and acts on their mean."""

    _settings_type = QRDQNSettings
    _learner_type = QRDQNLearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        return super()._defaults(env_spaces) | ({"quantiles": 200} if env_spaces.has_screen else {})
