"""Distributional Q-learning by quantile regression (Dabney et al. 2018)."""

from typing import ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.algorithms.dqn import DQN, ReplayQSettings
from tfagents_lite.algorithms.q_learning import QLearner
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.q_learning import mean_and_quantile_loss
from tfagents_lite.models.q_networks import QNetwork


class QRDQNSettings(ReplayQSettings):
    quantiles: int = setting(10, checks.integer(2, 1000))


class QRDQNLearner(QLearner):
    settings_type = QRDQNSettings

    def make_network(self) -> QNetwork:
        return QNetwork(self.torso, self.settings, self.streams.given_weights, self.settings.quantiles)

    def regression_losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return mean_and_quantile_loss(taken, targets)


@keras.saving.register_keras_serializable("tfagents_lite")
class QRDQN(DQN):
    """DQN that learns `quantiles` of each action's return, and acts on their mean."""

    learner = QRDQNLearner
    profiles: ClassVar[Profiles] = {"screen": {"quantiles": 200}}
