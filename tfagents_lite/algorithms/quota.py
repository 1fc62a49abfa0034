"""The quantile option architecture (Zhang and Yao 2019)."""

from typing import ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.agents.supports import Supports
from tfagents_lite.algorithms.qrdqn import QRDQN, QRDQNLearner, QRDQNSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import fold_batch
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.q_learning import values_of
from tfagents_lite.models.q_networks import OptionNetwork
from tfagents_lite.schedules import OverBudget, Schedule, scheduled


class QUOTASettings(QRDQNSettings):
    options: int = setting(5, checks.integer())
    termination_probability: float = setting(0.01, checks.number(0, 1))
    option_epsilon: float | Schedule = setting(OverBudget(1.0, 0.05, share=0.25), scheduled(checks.number(0, 1)))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantiles % self.options:
            raise ValueError(
                f"Each option takes an equal block of quantiles, so options={self.options} must divide "
                f"quantiles={self.quantiles}: set both."
            )


class QUOTALearner(QRDQNLearner):
    settings_type = QUOTASettings
    policy: OptionNetwork

    def make_network(self) -> OptionNetwork:
        return OptionNetwork(self.torso, self.settings, self.streams.given_weights)

    def between_rollouts(self) -> None:
        super().between_rollouts()
        self.policy.option_epsilon.assign(self.settings.option_epsilon)

    def targets(self, batch: Batch, target_outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Intra-option Q-learning: at the successor, the option either goes on or gives way to the best one."""
        policy, option = self.policy, self.policy.option_in(fold_batch(batch.successor.state))
        later = policy.option_values(target_outputs)
        best = values_of(later, tf.argmax(policy.mix(later), axis=1))
        ends = tf.where(option < 0, 1.0, self.settings.termination_probability)[:, None]
        option_target = batch.targets(ends * best + (1 - ends) * values_of(later, option))
        return super().targets(batch, target_outputs) | {"option_target": option_target}

    def step_losses(self, outputs: tf.Tensor, steps: Batch) -> tf.Tensor:
        followed = values_of(self.policy.option_values(outputs), self.policy.option_in(steps.extras["state"]))
        losses = 0.5 * tf.reduce_sum(tf.square(steps.extras["option_target"] - followed), axis=1)
        self.log(option_loss=tf.reduce_mean(losses))
        return super().step_losses(outputs, steps) + losses


@keras.saving.register_keras_serializable("tfagents_lite")
class QUOTA(QRDQN):
    """QR-DQN that learns when to act on its pessimistic quantiles and when on its optimistic ones.

    Each of the `options` follows one block of quantiles. An option is chosen `option_epsilon`-greedily at the
    start of an episode, and again with `termination_probability` at each step. The option is state, so play
    with `actor()`, not `predict`.
    """

    learner = QUOTALearner
    supports = Supports(
        actions="discrete",
        candidates=True,
        refuses={"constraints": "its options act on quantiles, and a limit is on a mean: use QRDQN"},
    )
    profiles: ClassVar[Profiles] = {"screen": {"options": 10}}
