"""Soft actor-critic, with a learnt temperature (Haarnoja et al. 2018)."""

import dataclasses
from typing import Any

import gymnasium as gym
import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.context import Context
from tfagents_lite.distributions import ActionCodec, join
from tfagents_lite.learning.off_policy import OffPolicyLearner, OffPolicySettings
from tfagents_lite.losses.value import value_loss
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.soft_actor_critic import SoftActorCritic
from tfagents_lite.models.target import TargetNetwork
from tfagents_lite.replay.buffer import Transitions
from tfagents_lite.schedules import Schedule, scheduled
from tfagents_lite.settings import redefault, setting
from tfagents_lite.spaces import EnvSpaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicySettings):
    learning_rate: float | Schedule | None = redefault(OffPolicySettings, "learning_rate", 3e-4)
    max_grad_norm: float | None = redefault(OffPolicySettings, "max_grad_norm", None)
    hidden_units: tuple[int, ...] = redefault(OffPolicySettings, "hidden_units", (256, 256))
    activation: str = redefault(OffPolicySettings, "activation", "relu")
    batch_size: int = redefault(OffPolicySettings, "batch_size", 256)
    train_every: int = redefault(OffPolicySettings, "train_every", 1)
    target_update_rate: float = setting(0.005, checks.share)
    entropy_weight: float | Schedule | None = setting(None, checks.optional(scheduled(checks.number(0))))
    target_entropy: float | None = setting(None, checks.optional(checks.number()))

    def __post_init__(self) -> None:
        if not self.hidden_units:
            raise ValueError("SAC needs hidden_units: a critic with none is linear in the action.")
        if self.entropy_weight is not None and self.target_entropy is not None:
            raise ValueError("target_entropy steers a learnt entropy_weight: pass one or the other.")


class SACLearner(OffPolicyLearner):
    """The critics, the actor and the temperature each have their own loss, and all take one step together."""

    policy: SoftActorCritic

    def __init__(self, settings: SACSettings, env_spaces: EnvSpaces, context: Context) -> None:
        super().__init__(settings, context)
        codec = ActionCodec(env_spaces.action)
        if codec.continuous_size != codec.width:
            raise ValueError(f"SAC needs Box actions, not {env_spaces.action}: use PPO, or DQN for one Discrete.")
        encoder = settings.encoder or DefaultEncoder(env_spaces.observation)
        self.policy = SoftActorCritic(
            env_spaces,
            Trunk(env_spaces.observation, encoder, settings.normalize_observations),
            hidden_units=settings.hidden_units,
            activation=settings.activation,
            name="policy",
        )
        self.target = TargetNetwork([*self.policy.trunk.trainable_weights, *self._critic_weights()])
        self.target_entropy = -codec.width if settings.target_entropy is None else settings.target_entropy
        self.log_temperature = self.add_weight(
            shape=(), initializer="zeros", trainable=settings.entropy_weight is None, name="log_temperature"
        )
        self.optimizer = self.make_optimizer(self.trainable_weights, keras.optimizers.Adam)
        self.make_replay()

    def update(self, batch: Transitions, weights: tf.Tensor) -> None:
        policy, temperature = self.policy, self.temperature()
        noise = self.context.uniform([2, batch.reward.shape[0], policy.noise_size])
        targets = self.targets(batch, noise[0])

        def total_loss() -> tf.Tensor:
            features = policy.trunk.encode(batch.inputs.observation)
            twins = policy.values(features, join(policy.codec.split(batch.action)))
            critic_loss = tf.add_n([value_loss(values, targets) for values in twins])

            # The actor's loss reaches neither the encoder nor the critics' weights.
            features = tf.stop_gradient(features)
            action, log_probs = policy.sample(features, noise[1])
            with keras.StatelessScope([(x, tf.stop_gradient(x.value)) for x in self._critic_weights()]):
                soft_values = policy.lower_values(features, action)[:, 0]
            actor_loss = tf.reduce_mean(temperature * log_probs - soft_values)

            entropy = -tf.stop_gradient(tf.reduce_mean(log_probs))
            self.context.log(value_loss=critic_loss, policy_loss=actor_loss, entropy=entropy)
            return critic_loss + actor_loss + self.log_temperature * (entropy - self.target_entropy)

        loss = self.minimize(total_loss, self.trainable_weights, self.optimizer)
        self.context.log(loss=loss, entropy_weight=temperature)
        self.target.update(self.settings.target_update_rate)

    def targets(self, batch: Transitions, noise: tf.Tensor) -> tf.Tensor:
        """`[N, 2]`, for the soft value and for the value of rewards alone."""
        policy, observation = self.policy, batch.successor.observation
        action, log_probs = policy.sample(policy.trunk.encode(observation), noise)
        with self.target.applied():
            values = policy.lower_values(policy.trunk.encode(observation), action)
        values -= self.temperature() * log_probs[:, None] * [1.0, 0.0]
        return batch.reward[:, None] + batch.discount[:, None] * values

    def temperature(self) -> Any:
        fixed = self.settings.entropy_weight
        return tf.exp(self.log_temperature.value) if fixed is None else self.context.now(fixed)

    def _critic_weights(self) -> list[Any]:
        return [weight for critic in self.policy.critics for weight in critic.trainable_weights]


@keras.saving.register_keras_serializable("tfagents_lite")
class SAC(Agent):
    """An actor that maximises reward plus entropy under twin critics, from replay. For Box actions.

    `entropy_weight` is the temperature. By default it is learnt, so as to hold the policy's entropy at
    `target_entropy`, which is minus the number of action dimensions unless you set it.
    """

    _settings_type = SACSettings
    _learner_type = SACLearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        observed = gym.spaces.flatdim(env_spaces.observation)
        defaults: dict[str, Any] = {"replay_capacity": 1_000_000} if observed <= 128 else {}
        if observed + gym.spaces.flatdim(env_spaces.action) <= 8:
            defaults |= {"hidden_units": (64, 64), "learning_rate": 1e-3, "target_update_rate": 0.02}
        return defaults

    def _default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 1
