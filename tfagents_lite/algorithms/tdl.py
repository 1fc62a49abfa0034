"""Target distribution learning (Zhang, Li and Li 2019, arXiv 1905.11041)."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.algorithms.policy_gradient import ActorCriticLearner, ActorCriticSettings
from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.distributions import ActionCodec, join
from tfagents_lite.losses.target_distribution import direct_shifts, es_shifts, std_factors
from tfagents_lite.losses.value import value_loss
from tfagents_lite.runners.returns import Batch
from tfagents_lite.schedules import Schedule, scheduled
from tfagents_lite.settings import setting
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import PolicyInput, fold_batch, take

LEAST_STD, GREATEST_STD = 1e-4, 1e2
"""Much below the first, float32 cannot tell an action from its mean."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TDLSettings(ActorCriticSettings):
    targets: str = setting("direct", checks.one_of("direct", "es"))
    max_kl: float | Schedule = setting(0.5, scheduled(checks.positive))
    es_step: float | Schedule = setting(1.0, scheduled(checks.positive))
    initial_std: float = setting(0.5, checks.number(LEAST_STD, GREATEST_STD))
    update_epochs: int = setting(10, checks.integer())
    batch_size: int = setting(256, checks.integer())

    def __post_init__(self) -> None:
        for name in ("entropy_weight", "memory", "auxiliary"):
            if getattr(self, name):
                raise ValueError(f"TDL regresses the mean of single steps on targets, so it has no {name}: use PPO.")
        super().__post_init__()


class TDLLearner(ActorCriticLearner):
    rollout_size = 2048

    def __init__(self, settings: TDLSettings, env_spaces: EnvSpaces, context: Context) -> None:
        codec = ActionCodec(env_spaces.action)
        if codec.continuous_size != codec.width:
            raise ValueError(f"TDL needs Box actions, not {env_spaces.action}: use PPO, which takes any space.")
        super().__init__(settings, env_spaces, context)
        # Without a time limit an episode may never end.
        self.whole_episodes = env_spaces.time_limit is not None
        self.policy.log_std.assign(tf.fill([codec.width], math.log(settings.initial_std)))

    def improve(self, batch: Batch) -> None:
        policy, flat = self.policy, fold_batch(batch)
        # The policy has not changed since it acted, so this gives back the means and the noise of the rollout.
        before = policy.distribution(policy.features(flat.inputs), flat.inputs)
        std = tf.exp(before.log_std)
        noise = (join(policy.codec.split(flat.action)) - before.outputs) / std
        rows = (flat.inputs, before.outputs + std * self._shifts(noise, flat.advantage), flat.target)

        # The number of rows varies, but a minibatch has one shape and so is compiled once.
        regress, order = graph.fuse(self._regress, graph.suits_xla(self)), self._minibatches(tf.shape(noise)[0])
        graph.repeat(tf.shape(order)[0], lambda index: regress(*take(rows, tf.gather(order, index))))

        std = tf.clip_by_value(std * std_factors(noise, flat.advantage), LEAST_STD, GREATEST_STD)
        policy.log_std.assign(tf.math.log(std))
        after = policy.distribution(policy.features(flat.inputs), flat.inputs)
        self.context.log(kl=tf.reduce_mean(before.kl_divergence(after)), std=tf.reduce_mean(std))

    def _shifts(self, noise: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
        if self.settings.targets == "es":
            return es_shifts(noise, advantages, self.context.now(self.settings.es_step))
        return direct_shifts(noise, advantages, self.context.now(self.settings.max_kl))

    def _minibatches(self, rows: tf.Tensor) -> tf.Tensor:
        """Row numbers `[minibatches, batch_size]`. An epoch's last minibatch is filled up from its first rows."""
        size = self.settings.batch_size
        shuffled = tf.argsort(self.context.uniform([self.settings.update_epochs, rows]), stable=True)
        places = tf.range((rows + size - 1) // size * size) % rows
        return tf.reshape(tf.gather(shuffled, places, axis=1), [-1, size])

    def _regress(self, inputs: PolicyInput, means: tf.Tensor, returns: tf.Tensor) -> None:
        policy = self.policy

        def total_loss() -> tf.Tensor:
            features = policy.features(inputs)
            distribution = policy.distribution(features, inputs)
            # In units of the std, so that the gradient does not fade as the std shrinks.
            actor_loss = tf.reduce_mean(tf.square((distribution.outputs - means) / tf.exp(distribution.log_std)))
            critic_loss = value_loss(policy.values(features, inputs), returns)
            self.context.log(policy_loss=actor_loss, value_loss=critic_loss)
            return actor_loss + self.settings.value_weight * critic_loss

        self.context.log(loss=self.minimize(total_loss, self._trained(), self.optimizer))

    def _trained(self) -> list[Any]:
        return [weight for weight in self.policy.trainable_weights if weight is not self.policy.log_std]


@keras.saving.register_keras_serializable("tfagents_lite")
class TDL(Agent):
    """A Gaussian policy whose mean is regressed on fixed targets, with no likelihood ratio. For Box actions.

    `targets` is "direct" (toward good actions and away from bad ones, each within `max_kl` of the old policy)
    or "es" (`es_step` of the way to good actions). On an env with a time limit it collects whole episodes,
    and `append_time` is on by default.
    """

    _settings_type = TDLSettings
    _learner_type = TDLLearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        return super()._defaults(env_spaces) | {"append_time": env_spaces.time_limit is not None}
