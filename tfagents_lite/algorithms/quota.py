"""The quantile option architecture (Zhang and Yao 2019)."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.algorithms.qrdqn import QRDQN, QRDQNLearner, QRDQNSettings
from tfagents_lite.losses.q_learning import values_of
from tfagents_lite.models.q_networks import OptionNetwork
from tfagents_lite.replay.buffer import Transitions
from tfagents_lite.schedules import Linear, Schedule, scheduled
from tfagents_lite.settings import setting
from tfagents_lite.spaces import EnvSpaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class QUOTASettings(QRDQNSettings):
    options: int = setting(5, checks.integer())
    termination_probability: float = setting(0.01, checks.number(0, 1))
    option_epsilon: float | Schedule = setting(Linear(1.0, 0.05, 40_000), scheduled(checks.number(0, 1)))

    def __post_init__(self) -> None:
        if self.quantiles % self.options:
            raise ValueError(
                f"Each option takes an equal block of quantiles, so options={self.options} must divide "
                f"quantiles={self.quantiles}: set both."
            )


class QUOTALearner(QRDQNLearner):
    policy: OptionNetwork

    def make_network(self, *args: Any, **kwargs: Any) -> OptionNetwork:
        own = {name: getattr(self.settings, name) for name in ("quantiles", "options", "termination_probability")}
        return OptionNetwork(*args, **own, **kwargs)

    def prepare(self) -> None:
        super().prepare()
        self.policy.option_epsilon.assign(self.context.now(self.settings.option_epsilon))

    def other_losses(self, outputs: tf.Tensor, batch: Transitions, lagged: tf.Tensor) -> tf.Tensor:
        """Intra-option Q-learning: at the successor, the option either goes on or gives way to the best one."""
        policy, beta = self.policy, self.settings.termination_probability
        later = tf.stop_gradient(policy.option_values(lagged))
        going_on = values_of(later, policy.option_in(batch.successor.state))
        targets = batch.reward + batch.discount * (beta * tf.reduce_max(later, axis=1) + (1 - beta) * going_on)
        losses = 0.5 * tf.square(targets - values_of(policy.option_values(outputs), policy.option_in(batch.state)))
        self.context.log(option_loss=tf.reduce_mean(losses))
        return losses


@keras.saving.register_keras_serializable("tfagents_lite")
class QUOTA(QRDQN):
    """QR-DQN that learns when to act on its pessimistic quantiles and when on its optimistic ones.

    Each of the `options` follows one block of quantiles. An option is chosen `option_epsilon`-greedily at the
    start of an episode, and again with `termination_probability` at each step. The option is state, so play
    with `actor()`, not `predict`.
    """

    _settings_type = QUOTASettings
    _learner_type = QUOTALearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        atari = {"options": 10, "option_epsilon": Linear(1.0, 0.05, 4_000_000)}
        return super()._defaults(env_spaces) | (atari if env_spaces.has_screen else {})
