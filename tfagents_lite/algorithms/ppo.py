"""Proximal policy optimisation (Schulman et al. 2017)."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.algorithms.actor_critic import ActorCriticAgent
from tfagents_lite.algorithms.policy_gradient import ActorCriticLearner, ActorCriticSettings
from tfagents_lite.learning.minibatches import for_each_minibatch
from tfagents_lite.losses.policy import approximate_kl, clipped_surrogate_loss, standardize
from tfagents_lite.runners.returns import Batch
from tfagents_lite.schedules import Schedule, scheduled
from tfagents_lite.settings import redefault, setting
from tfagents_lite.spaces import EnvSpaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(ActorCriticSettings):
    learning_rate: float | Schedule | None = redefault(ActorCriticSettings, "learning_rate", 5e-4)
    gae_lambda: float = redefault(ActorCriticSettings, "gae_lambda", 0.9)
    update_epochs: int = setting(10, checks.integer())
    batch_size: int = setting(256, checks.integer(2))
    clip_ratio: float | Schedule = setting(0.2, scheduled(checks.positive))
    target_kl: float | None = setting(None, checks.optional(checks.positive))


class PPOLearner(ActorCriticLearner):
    rollout_size = 1024

    def improve(self, batch: Batch) -> None:
        for_each_minibatch(
            batch,
            self._update,
            self.context,
            epochs=self.settings.update_epochs,
            batch_size=self.settings.batch_size,
            whole_sequences=self.policy.memory is not None,
        )

    def _update(self, minibatch: Batch) -> tf.Tensor | bool:
        clip_ratio, divergences = self.context.now(self.settings.clip_ratio), []

        def policy_loss(log_probs: tf.Tensor, flat: Batch) -> tf.Tensor:
            log_ratios = log_probs - flat.log_prob
            divergences.append(approximate_kl(log_ratios))
            clipped = tf.cast(tf.abs(tf.exp(log_ratios) - 1) > clip_ratio, tf.float32)
            self.context.log(kl=divergences[0], clip_fraction=tf.reduce_mean(clipped))
            return clipped_surrogate_loss(log_ratios, standardize(flat.advantage), clip_ratio)

        self.gradient_step(minibatch, policy_loss)
        return self.settings.target_kl is None or divergences[0] <= self.settings.target_kl


@keras.saving.register_keras_serializable("tfagents_lite")
class PPO(ActorCriticAgent):
    """Several epochs of clipped policy-gradient steps on each rollout. It takes any space: start here."""

    _settings_type = PPOSettings
    _learner_type = PPOLearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        defaults, settings = super()._defaults(env_spaces), self.settings
        if env_spaces.has_screen:
            return defaults | {"learning_rate": 2.5e-4, "gae_lambda": 0.95, "update_epochs": 4, "clip_ratio": 0.1}
        if settings.memory or settings.intrinsic:
            # Late rewards need longer traces. Larger updates unsettle an LSTM, and fix the policy on a fading bonus.
            defaults |= {"gae_lambda": 0.95, "update_epochs": 4}
        elif settings.auxiliary:
            defaults |= {"gae_lambda": 0.95, "learning_rate": 1e-3}
        if settings.intrinsic:
            defaults["entropy_weight"] = 0.01
        return defaults
