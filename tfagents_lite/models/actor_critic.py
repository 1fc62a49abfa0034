"""The policy of A2C and PPO."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfagents_lite.distributions import ActionDistribution
from tfagents_lite.models.encoders import Trunk, mlp
from tfagents_lite.models.memory import Memory
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import PolicyInput, fold_batch, shape_of, unfold_batch


class ActorCritic(Policy):
    """A shared trunk and optional LSTM, then separate actor and critic networks.

    The critic has one value for each reward stream. With `append_time`, it alone sees the time left.
    """

    def __init__(
        self,
        env_spaces: EnvSpaces,
        trunk: Trunk,
        *,
        hidden_units: Sequence[int],
        activation: str,
        masked: bool = False,
        value_heads: int = 1,
        memory_units: int = 0,
        previous_action_reward: bool = False,
        append_time: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(env_spaces, masked, **kwargs)
        self.trunk, self.append_time, self.uses_reward = trunk, append_time, previous_action_reward
        action_size = self.codec.width if previous_action_reward else 0
        self.memory = Memory(trunk.size, memory_units, action_size) if memory_units else None
        self.state_size = self.memory.state_size if self.memory else 0
        self.feature_size = memory_units or trunk.size
        self.actor = mlp(hidden_units, activation, self.codec.width, gain=0.01, name="actor")
        self.critic = mlp(hidden_units, activation, value_heads, name="critic")
        self.actor.build((None, self.feature_size))
        self.critic.build((None, self.feature_size + append_time))
        if self.codec.continuous_size:
            self.log_std = self.add_weight(shape=(self.codec.continuous_size,), initializer="zeros", name="log_std")
        # Takes the first value head back to the env's reward units.
        self.value_scale = self.add_weight(shape=(), initializer="ones", trainable=False, name="value_scale")
        self.built = True

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        features = self.trunk.encode(inputs.observation)
        if self.memory:
            cells = self.memory.step(features, inputs)
            features = cells[0]
        distribution = self.distribution(features, inputs)
        sample = distribution.choose(noise)
        state = self.memory.next_state(cells, self.codec.features(sample)) if self.memory else ()
        estimates = {"value": self.values(features, inputs)[:, 0] * self.value_scale}
        if (probabilities := distribution.probabilities()) is not None:
            estimates["probabilities"] = probabilities
        return Decision(self.codec.to_env(sample), sample, state, estimates)

    def features(self, inputs: PolicyInput) -> tf.Tensor:
        """The shared features of independent steps `[N, ...]`, each from the state that it carries."""
        features = self.trunk.encode(inputs.observation)
        return self.memory.step(features, inputs)[0] if self.memory else features

    def unroll(self, inputs: PolicyInput) -> tf.Tensor:
        """The shared features of sequences `[T, B, ...]`, folded to `[T * B, feature_size]`."""
        features = self.trunk.encode(fold_batch(inputs.observation))
        if self.memory:
            return fold_batch(self.memory.unroll(unfold_batch(features, *shape_of(inputs.reward)), inputs))
        return features

    def distribution(self, features: tf.Tensor, inputs: PolicyInput) -> ActionDistribution:
        log_std = tf.convert_to_tensor(self.log_std) if self.codec.continuous_size else ()
        return ActionDistribution(self.codec, self.actor(features), log_std, inputs.action_mask)

    def values(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """`[N, value_heads]`, in the units of each stream's scaled rewards."""
        if self.append_time:
            time_left = 1 - tf.cast(inputs.elapsed, tf.float32) / self.env_spaces.time_limit
            features = tf.concat([features, time_left[:, None]], axis=-1)
        return self.critic(features)
