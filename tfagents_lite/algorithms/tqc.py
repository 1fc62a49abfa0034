"""Truncated quantile critics (Kuznetsov et al. 2020)."""

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.algorithms.sac import SAC, SACLearner, SACSettings
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.q_learning import quantile_loss


class TQCSettings(SACSettings):
    quantiles: int = setting(25, checks.integer(2, 1000))
    dropped_quantiles: int = setting(2, checks.integer(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(f"dropped_quantiles={self.dropped_quantiles} must be below quantiles={self.quantiles}.")


class TQCLearner(SACLearner):
    settings_type = TQCSettings

    def soft_outputs(self) -> int:
        return self.settings.quantiles

    def target_value(self, soft: tf.Tensor) -> tf.Tensor:
        """The highest are dropped from the pool of all critics' quantiles, not from each critic's own."""
        pool = tf.sort(tf.concat(tf.unstack(soft), axis=1), axis=1)
        return pool[:, : soft.shape[0] * (self.settings.quantiles - self.settings.dropped_quantiles)]

    def actor_objective(self, soft: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(soft, axis=[0, 2])

    def soft_losses(self, soft: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.add_n([quantile_loss(quantiles, targets) for quantiles in tf.unstack(soft)]) / self.settings.quantiles


@keras.saving.register_keras_serializable("tfagents_lite")
class TQC(SAC):
    """SAC whose critics each learn `quantiles` of the return. For Box actions.

    In place of the lesser critic, the target leaves out the highest `dropped_quantiles` for each critic.
    """

    learner = TQCLearner
