"""XQC (Palenicek et al. 2025): SAC with normalised networks and categorical critics, which learns from fewer steps."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.algorithms.sac import SAC, SACLearner, SACSettings, SoftActorCritic
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import Rollout
from tfagents_lite.learning.rewards.env_reward import ReturnScale
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.q_learning import project
from tfagents_lite.models.normalization import forget
from tfagents_lite.models.normalized import CategoricalCritics, NormalizedNetwork
from tfagents_lite.models.policy import Policy
from tfagents_lite.schedules import OverBudget, Schedule

REACH = 5.0
"""The atoms lie within so many units of 0."""


class XQCSettings(SACSettings):
    """The networks are far smaller than the paper's, and take more and longer steps."""

    learning_rate: float | Schedule | None = 2e-3
    batch_size: int = 128
    gradient_steps: int = 4
    n_step: int = 3
    target_update_rate: float = 0.02
    correlated_noise: bool = False
    actor_units: tuple[int, ...] = setting((128, 128), checks.sequence(checks.integer()))
    atoms: int = setting(51, checks.integer(3, 1000))
    policy_delay: int = setting(2, checks.integer())


class XQCPolicy(SoftActorCritic):
    """The critics learn returns in `unit`s, each of which is so many of the learner's scaled rewards."""

    def make_networks(self, settings: Any, streams: int) -> None:
        size, width, activation = self.torso.size, self.codec.width, settings.activation
        self.unit = unit = self.add_weight((), "ones", "float32", trainable=False, autocast=False, name="unit")
        self.support = support = np.linspace(-REACH, REACH, settings.atoms, dtype=np.float32)
        self.actor = NormalizedNetwork(size, settings.actor_units, activation, 2 * width, "actor")
        self.critics = CategoricalCritics(size + width, settings.hidden_units, activation, support, streams, unit)


class XQCLearner(SACLearner):
    settings_type = XQCSettings
    policy_type = XQCPolicy
    policy: XQCPolicy

    def setup(self) -> None:
        super().setup()
        self.log_temperature.assign(math.log(0.01))
        self.returns = ReturnScale()
        self.least_spread = self.add_weight((), "zeros", "float32", trainable=False, name="least_spread")
        """In the env's units. It rises while values lie beyond the atoms."""

    def optimized(self) -> dict[str, Any]:
        return {"main": [self.torso, self.policy.critics], "actor": [self.policy.actor, self.log_temperature]}

    def collector(self, num_envs: int) -> Policy:
        self.returns.start(num_envs)
        return self.policy

    def receive(self, rollout: Rollout) -> Batch:
        """The unit is the standard deviation of the discounted return."""
        batch, scale = super().receive(rollout), self.policy.value_scale.value
        rewards = self.streams.all[0].bounds.usual(batch.extras["rewards"][..., 0] * scale)
        self.returns.update(rewards, batch.trajectory.ended, self.settings.gamma)
        self.policy.unit.assign(tf.maximum(self.returns.std(), self.least_spread) / scale)
        return batch

    def review(self) -> None:
        scale = float(self.policy.value_scale)
        super().review()
        if float(self.policy.value_scale) != scale:  # A constant or an outlier has been taken out of the rewards.
            self.returns.restart(None)
            self.least_spread.assign(0.0)

    def forget(self, memory: float) -> None:
        super().forget(memory)
        if (count := float(self.returns.moments.count)) > memory:
            forget(self.returns, memory)
            self.least_spread.assign(self.least_spread * memory / count)  # It rises again if values need the room.

    def rescale_values(self, factor: tf.Tensor) -> None:
        """The `unit` takes that up."""

    def temperature(self) -> Any:
        return super().temperature() * (self.policy.unit if self.settings.entropy_weight is None else 1.0)

    def targets(self, batch: Batch, noise: tf.Tensor) -> dict[str, tf.Tensor]:
        policy, critics, rows = self.policy, self.policy.critics, noise.shape[0]
        next_features = self.torso.encode_successors(batch)
        next_action, log_probs = policy.sample(next_features, noise)
        next_action = self.as_taken(next_action, batch.successor)
        # Steps and their successors are normalised together, here and in the loss, so both see the same statistics.
        actions = tf.concat([policy.codec.features(batch.folded().action), next_action], axis=0)
        with self.target.applied():
            features = tf.concat([self.torso.encode(batch), self.torso.encode_successors(batch)], axis=0)
            logits, plain = critics.outputs(features, actions, training=True, rows=slice(rows, None))
        means = critics.mean(logits)
        probabilities = batch.bootstrapped(tf.nn.softmax(tf.where((means[0] < means[1])[:, None], *tf.unstack(logits))))
        soft = policy.unit * policy.support - self.temperature() * log_probs[:, None]
        shifted = batch.targets(soft[:, None])[:, 0] / policy.unit
        self._make_room(tf.reduce_sum(shifted * probabilities, axis=1))
        return {
            "soft_target": project(shifted, probabilities, policy.support),
            "target": batch.targets(tf.reduce_min(plain, axis=0)),
            "next_features": next_features,
            "next_action": next_action,
        }

    def loss(self, batch: Batch) -> tf.Tensor:
        policy, steps = self.policy, batch.folded()
        features = tf.concat([self.torso.encode(batch, training=True), steps.extras["next_features"]], axis=0)
        actions = tf.concat([policy.codec.features(steps.action), steps.extras["next_action"]], axis=0)
        logits, plain = policy.critics.outputs(features, actions, training=True, rows=slice(steps.weight.shape[0]))
        wanted = steps.extras["soft_target"]
        cross_entropies = -tf.reduce_sum(wanted * tf.nn.log_softmax(logits), axis=[0, 2])
        plain_losses = tf.reduce_sum(tf.square((steps.extras["target"] - plain) / policy.unit), axis=[0, 2])
        errors = tf.reduce_sum(wanted * policy.support, axis=1) * policy.unit - policy.critics.mean(logits)
        self.note(td_error=tf.reduce_mean(tf.abs(errors), axis=0))
        self.log(value_loss=(loss := batch.mean(cross_entropies + plain_losses)))
        return loss

    def update(self, batch: Batch) -> None:
        self.minimize(lambda: self.loss(batch))
        for network in self.policy.critics.networks:
            network.project()
        self.target.update(self.settings.target_update_rate)
        self.every(self.settings.policy_delay, lambda: self.update_policy(batch))

    def update_policy(self, batch: Batch) -> None:
        features = self.torso.encode(batch)
        self.minimize(lambda: self.actor_loss(batch, features, self.policy.unit), "actor")
        self.policy.actor.project()

    def usual_entropy(self) -> float:
        return -self.policy.codec.width / 2

    def _make_room(self, targets: tf.Tensor) -> None:
        """Widens the atoms a little if a target is near their end. No true value exceeds `most`."""
        policy, near_end = self.policy, 0.9 * REACH
        most = self.streams.all[0].largest_value(self.settings.gamma)
        widens = (tf.reduce_max(tf.abs(targets)) > near_end) & (near_end * policy.unit < most)
        self.least_spread.assign(tf.where(widens, 1.002 * policy.unit * policy.value_scale, self.least_spread.value))


@keras.saving.register_keras_serializable("tfagents_lite")
class XQC(SAC):
    """SAC that spends more computing on each step, to need fewer of them. For Box actions.

    `hidden_units` are the critics', and each has `atoms` logits for the return. The actor moves at every
    `policy_delay`-th update.
    """

    learner = XQCLearner
    annealing = OverBudget(1.0, 0.1)
    profiles: ClassVar[Profiles] = {
        "any": {"warmup_steps": 1000},
        # With more to coordinate, the actor is what lags.
        "many joints": {
            "actor_units": (256, 256),
            "policy_delay": 1,
            "n_step": 2,
            "warmup_steps": 2000,
            "learning_rate": 3e-3,
            "learning_rate_factor": OverBudget(1.0, 0.3),
        },
        "small": {"actor_units": (64, 64)},
        "short guided": {"warmup_steps": 500},
    }
