"""The policy of A2C, PPO and TDL."""

from typing import Any

import tensorflow as tf

from tfagents_lite.core.distributions import ActionDistribution
from tfagents_lite.core.picks import vector_of
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.models.layers import mlp
from tfagents_lite.models.policy import Choice, Policy
from tfagents_lite.models.scorer import Scorer
from tfagents_lite.models.torso import Torso


class ActorCritic(Policy):
    """Separate actor and critic networks on one torso.

    The critic has one value for each reward stream. With `append_time`, it alone sees the time left.
    """

    def __init__(self, torso: Torso, activation: str, streams: int, append_time: bool, trains_std: bool) -> None:
        super().__init__(torso)
        self.append_time = append_time
        self.actor: Any
        if self.env_spaces.picks:
            self.actor = Scorer(torso)
        else:
            self.actor = mlp(torso.size, torso.head_units, activation, self.codec.width, gain=0.01, name="actor")
        self.critic = mlp(torso.size + append_time, torso.head_units, activation, streams, name="critic")
        if size := self.codec.continuous_size:
            self.log_std = self.add_weight((size,), "zeros", "float32", trainable=trains_std, name="log_std")

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        distribution = self.distribution(features, inputs)
        estimates = {"value": self.values(features, inputs)[:, 0] * self.value_scale}
        if (probabilities := distribution.probabilities()) is not None:
            estimates["probabilities"] = probabilities
        return Choice(distribution.choose(noise), estimates)

    def distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Any:
        """An `ActionDistribution`, or with candidates `Picks`."""
        if self.env_spaces.picks:
            return self.actor.distribution(self.torso.with_items(features, inputs))
        log_std = tf.convert_to_tensor(self.log_std) if self.codec.continuous_size else ()
        return ActionDistribution(self.codec, self.actor(features), log_std, inputs.action_mask)

    def sampling_distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Any:
        return self.distribution(features, inputs)

    def log_sample_prob(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> tf.Tensor:
        return self.distribution(features, inputs).log_prob(sample)

    def values(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        features = vector_of(features)
        if self.append_time:
            time_left = 1 - tf.cast(inputs.elapsed, tf.float32) / self.env_spaces.time_limit
            features = tf.concat([features, time_left[:, None]], axis=-1)
        return self.critic(features)

    def action_values(self, features: tf.Tensor, inputs: PolicyInput, action: Nest) -> tf.Tensor:
        return self.values(features, inputs)
