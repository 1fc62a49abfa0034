"""Implicit Q-learning (Kostrikov, Nair and Levine 2022)."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.agents.supports import Supports
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution
from tfagents_lite.core.trajectory import Nest, PolicyInput, fold_batch
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.settings import ReplaySettings, setting
from tfagents_lite.losses.policy import advantage_weights, expectile_loss
from tfagents_lite.models import Critics, TargetNetwork
from tfagents_lite.models.actor_critic import ActorCritic
from tfagents_lite.models.layers import flatten
from tfagents_lite.models.mixture import LEAST_STD, ActionModes
from tfagents_lite.models.torso import Torso


class IQLSettings(ReplaySettings):
    max_grad_norm: float | None = None
    hidden_units: tuple[int, ...] = (128, 128)
    activation: str = "relu"
    batch_size: int = 256
    target_update_rate: float = setting(0.02, checks.share)
    expectile: float = setting(0.7, checks.number(0.5, 0.999))
    advantage_weight: float = setting(1.0, checks.number(0))
    action_modes: int = setting(0, checks.integer(0, 100))


class IQLPolicy(ActorCritic):
    """An actor and a value of states, with twin critics of actions beside them."""

    def __init__(self, torso: Torso, settings: Any, streams: int) -> None:
        super().__init__(torso, settings.activation, streams, append_time=False, trains_std=True)
        action_size = self.env_spaces.picks * torso.trunk.item_size if self.env_spaces.picks else self.codec.width
        self.critics = Critics(torso.size + action_size, settings.hidden_units, settings.activation, streams)
        if settings.action_modes:
            self.modes = ActionModes(self, settings)

    def distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Any:
        if self.env_spaces.picks:
            return super().distribution(features, inputs)
        log_std = tf.math.log(0.5 * tf.exp(self.log_std) + LEAST_STD) if self.codec.continuous_size else ()
        return ActionDistribution(self.codec, self.actor(features), log_std, inputs.action_mask)

    def action_values(self, features: tf.Tensor, inputs: PolicyInput, action: Nest) -> tf.Tensor:
        return self.critics.least(*self.critic_inputs(features, inputs, action))

    def critic_inputs(self, features: tf.Tensor, inputs: PolicyInput, action: Nest) -> tuple[tf.Tensor, tf.Tensor]:
        """The state and the action. A pick is known by its item, since its place means nothing."""
        if not self.env_spaces.picks:
            return features, self.codec.features(action)
        found = self.torso.with_items(features, inputs)
        return found.vector, flatten(found.at(tf.reshape(action, [-1, self.env_spaces.picks])))

    def value_outputs(self) -> Any:
        last = self.critic.layers[-1]
        return [(last, np.arange(last.units) == 0), *self.critics.last_layers()]


class IQLLearner(Learner):
    """No value is ever learnt from an action but the one that was taken."""

    settings_type = IQLSettings
    policy: IQLPolicy

    def setup(self) -> None:
        self.policy = IQLPolicy(self.torso, self.settings, self.streams.count)
        self.target = TargetNetwork([self.torso, self.policy.critics])

    def prepare(self, batch: Batch) -> Batch:
        policy, steps = self.policy, batch.folded()
        next_values = policy.values(self.torso.encode_successors(batch), fold_batch(batch.successor))
        with self.target.applied():
            features = self.torso.encode(batch)
            values = {"taken": policy.action_values(features, steps.inputs, steps.action)}
            # A baseline from the same critic cancels its error on the state, which would drown a small change in a
            # number. Among choices it would be 0 in most rows, and blow up the errors in the others.
            if policy.codec.continuous_size:
                usual = policy.distribution(features, steps.inputs).choose(None)
                if policy.modes:
                    usual = policy.modes.keep(features, steps.inputs.action_mask, usual)
                values["usual"] = policy.action_values(features, steps.inputs, usual)
        return batch.with_extras(target=batch.targets(next_values), **values)

    def loss(self, batch: Batch) -> tf.Tensor:
        policy, steps, features = self.policy, batch.folded(), self.torso.encode(batch, training=True)
        taken = policy.critics.values(*policy.critic_inputs(features, steps.inputs, steps.action))
        errors = steps.extras["target"] - tf.stack(taken)
        critic_loss = batch.mean(tf.reduce_sum(tf.square(errors), axis=[0, 2]))
        values = policy.values(features, steps.inputs)
        advantages = steps.extras["taken"] - values
        value_loss = batch.mean(tf.reduce_sum(expectile_loss(advantages, self.settings.expectile), axis=1))
        gains = self.streams.mix(steps.extras["taken"] - steps.extras.get("usual", values))
        weights = advantage_weights(gains, self.settings.advantage_weight, math.log(10_000))
        distribution, modes_loss, same_mode = policy.distribution(features, steps.inputs), 0.0, 1.0
        if policy.modes:
            modes_loss, same_mode = policy.modes.fit(features, batch, distribution.choose(None), weights=weights)
        policy_loss = -batch.mean(same_mode * weights * distribution.log_prob(steps.action))
        self.note(td_error=tf.reduce_mean(tf.abs(errors), axis=[0, 2]))
        self.log(value_loss=value_loss, policy_loss=policy_loss, q_value=batch.mean(values[:, 0]) * policy.value_scale)
        return critic_loss + value_loss + policy_loss + modes_loss

    def update(self, batch: Batch) -> None:
        super().update(batch)
        self.target.update(self.settings.target_update_rate)


@keras.saving.register_keras_serializable("tfagents_lite")
class IQL(Agent):
    """Copies a log's better actions more than its worse ones. It takes any action space: start here with a log.

    A state's value is an upper `expectile` of the values of the logged actions. An action's weight in the cloning
    is the exponential of `advantage_weight` times its advantage, in standard deviations.
    """

    learner = IQLLearner
    supports = Supports(
        learns_from="env or log", candidates=True, refuses={"constraints": "it is made for logs: use PPO, DQN or SAC"}
    )
    profiles: ClassVar[Profiles] = {
        "screen": {"hidden_units": (256,)},
        # The few best rows of a batch can place one number, but not several.
        "one number": {"advantage_weight": 3.0, "batch_size": 512},
    }
