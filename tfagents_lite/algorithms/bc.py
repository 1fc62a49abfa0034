"""Behaviour cloning (Pomerleau 1988)."""

import math
from typing import ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.agents.supports import Supports
from tfagents_lite.algorithms.ppo import NATURE_CNN, PPO, PPOLearner, PPOSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.picks import vector_of
from tfagents_lite.core.trajectory import fold_batch
from tfagents_lite.learning.settings import setting
from tfagents_lite.models.mixture import LEAST_STD, ActionModes


class BCSettings(PPOSettings):
    action_modes: int = setting(0, checks.integer(0, 100))


class BCLearner(PPOLearner):
    settings_type = BCSettings

    def setup(self) -> None:
        super().setup()
        if self.settings.action_modes:
            self.policy.modes = ActionModes(self.policy, self.settings)

    def loss(self, batch: Batch) -> tf.Tensor:
        return super().loss(batch) + (self.policy.modes.idle() if self.policy.modes else 0.0)

    def learn_from_log(self, batch: Batch) -> None:
        policy, steps = self.policy, batch.folded()
        target = batch.targets(policy.values(self.torso.encode_successors(batch), fold_batch(batch.successor)))

        def loss() -> tf.Tensor:
            features = self.torso.encode(batch, training=True)
            distribution, modes_loss, same_mode = policy.distribution(features, steps.inputs), 0.0, 1.0
            if policy.modes:
                modes_loss, same_mode = policy.modes.fit(features, batch, distribution.choose(None))
            log_likelihood = batch.mean(same_mode * distribution.log_prob(steps.action))
            # The critic only follows, so that rewards do not change what is cloned.
            detached = tf.stop_gradient(vector_of(features))
            value_loss = batch.mean(tf.square(policy.values(detached, steps.inputs) - target)[:, 0])
            self.log(log_likelihood=log_likelihood, value_loss=value_loss)
            # Only the critic reads the candidates' summary, and an optimiser refuses weights that no loss depends on.
            idle = 0.0 * tf.reduce_sum(vector_of(features)) if self.env_spaces.picks else 0.0
            return self.settings.value_weight * value_loss - log_likelihood + modes_loss + idle

        self.minimize(loss)
        if policy.codec.continuous_size:
            policy.log_std.assign(tf.maximum(policy.log_std, math.log(LEAST_STD)))


@keras.saving.register_keras_serializable("tfagents_lite")
class BC(PPO):
    """Copies a log's actions, by maximum likelihood. It takes any action space, and needs no rewards.

    Its `value` is that of the logged behaviour. In an env afterwards it goes on as PPO.
    """

    learner = BCLearner
    supports = Supports(
        learns_from="log, then env",
        candidates=True,
        refuses={"append_time": "a log has no time limit", "constraints": "a log has no info"}
        | dict.fromkeys(["intrinsic", "auxiliary"], "it needs an env"),
    )
    profiles: ClassVar[Profiles] = {
        "compact cnn": NATURE_CNN,  # The other has been tried only on an env's own rewards.
        "any": {
            "learning_rate": 1e-3,
            "batch_size": 256,
            "rollout_size": 2048,
            "update_epochs": 4,
            "initial_std": 0.5,
            "target_kl": 0.02,
            "activation": "relu",
        },
    }
