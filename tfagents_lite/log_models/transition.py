"""A model of what follows a state and an action, for states that mix categories, bits and numbers."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Tuple

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ActionCodec, ActionDistribution, join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.layers import flatten, mlp
from tfagents_lite.models.mixture import LEAST_STD
from tfagents_lite.models.policy import Collector, Decision, Policy


class Scaling(keras.Layer):
    """Standardises each number of the next state: its change where that varies less, and else its value."""

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.carried, self.mean, self.std, self.low, self.high, self.whole = (
            self.add_weight(shape=(size,), initializer="zeros", trainable=False, name=name)
            for name in ("carried", "mean", "std", "low", "high", "whole")
        )
        self.built = True

    def adapt(self, before: np.ndarray, after: np.ndarray) -> None:
        before, after = before.astype(np.float64), after.astype(np.float64)
        carried = (after - before).std(axis=0) < after.std(axis=0)
        rest, both = after - carried * before, np.concatenate([before, after])
        found = (carried, rest.mean(0), rest.std(0), both.min(0), both.max(0), (both % 1 == 0).all(0))
        self.set_weights([values.astype(np.float32) for values in found])

    def standardize(self, before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        return tf.math.divide_no_nan(after - self.carried * before - self.mean, self.std)

    def overshoot(self, before: tf.Tensor, standardized: tf.Tensor) -> tf.Tensor:
        """`[N]`: how far `restore` has to pull a number back, as a share of its logged range."""
        after = self.carried * before + self.mean + self.std * standardized
        beyond = tf.maximum(after - self.high, self.low - after)
        return tf.reduce_max(tf.math.divide_no_nan(beyond, self.high - self.low), axis=1)

    def restore(self, before: tf.Tensor, standardized: tf.Tensor) -> tf.Tensor:
        """Within the logged range, so that a stock stays at 0 or above."""
        after = self.carried * before + self.mean + self.std * standardized
        after = tf.where(self.whole > 0, tf.round(after), after)
        return tf.minimum(tf.maximum(after, self.low), self.high)


class Outcomes(keras.Layer):
    """Turns transitions into what a network can predict, and back, on batches `[N, ...]` of raw observations.

    An *outcome* is a tuple of the next state's categories and bits, then one vector of all its standardised
    numbers. `codec` and `ActionDistribution` treat that as they would an action.
    """

    def __init__(self, env_spaces: EnvSpaces) -> None:
        super().__init__(name="transition_model")
        self.env_spaces = env_spaces
        leaves = spaces.leaves(env_spaces.observation)
        self._boxes = [leaf for leaf in leaves if isinstance(leaf.space, Box)]
        self._choices = [leaf for leaf in leaves if not isinstance(leaf.space, Box)]
        size = sum(math.prod(leaf.space.shape) for leaf in self._boxes)
        numbers = [Box(-np.inf, np.inf, (size,))] if size else []
        self.codec = ActionCodec(Tuple([*(leaf.space for leaf in self._choices), *numbers]))
        if size:
            self.scaling = Scaling(size, name="scaling")
        self.built = True

    def adapt_scaling(self, observations: Nest, next_observations: Nest) -> None:
        """Takes the scaling from the log."""
        if self._boxes:
            self.scaling.adapt(self._numbers(observations).numpy(), self._numbers(next_observations).numpy())

    def outcome(self, observation: Nest, next_observation: Nest) -> Nest:
        """A transition as a member of `codec.space`."""
        choices = tuple(leaf.pick(next_observation) for leaf in self._choices)
        if not self._boxes:
            return choices
        return (*choices, self.scaling.standardize(self._numbers(observation), self._numbers(next_observation)))

    def next_observation(self, observation: Nest, sample: Nest) -> Nest:
        """Where a sample of `distribution` leads."""
        outcome = self.codec.to_env(sample)
        found = {leaf.path: value for leaf, value in zip(self._choices, outcome, strict=False)}
        if self._boxes:
            numbers = self.scaling.restore(self._numbers(observation), outcome[-1])
            pieces = tf.split(numbers, [math.prod(leaf.space.shape) for leaf in self._boxes], axis=-1)
            for leaf, piece in zip(self._boxes, pieces, strict=True):
                found[leaf.path] = tf.cast(tf.reshape(piece, [-1, *leaf.space.shape]), leaf.space.dtype)
        return spaces.map_leaves(lambda leaf: found[leaf.path], self.env_spaces.observation)

    def overshoot(self, observation: Nest, distribution: ActionDistribution) -> Any:
        """`[N]`: how far outside the logged range the expected next state lies, as a share of that range."""
        return self.scaling.overshoot(self._numbers(observation), distribution.choose(None)[-1]) if self._boxes else 0.0

    def _numbers(self, observation: Nest) -> tf.Tensor:
        return join([flatten(tf.cast(leaf.pick(observation), tf.float32)) for leaf in self._boxes])


class TransitionModel(Outcomes):
    """GAIL's P(s' | s, a), for env actions. It is one network, which PPO trains along with the policy."""

    def __init__(self, env_spaces: EnvSpaces, hidden_units: Sequence[int], activation: str) -> None:
        super().__init__(env_spaces)
        self._architecture = lambda: (hidden_units, activation)  # A function, so that Keras does not track them.
        pair = Tuple([env_spaces.observation, env_spaces.action])
        self.trunk = Trunk(pair, DefaultEncoder(pair), normalize=True)
        self.network = mlp(self.trunk.size, hidden_units, activation, self.codec.width, gain=0.01, name="network")
        if size := self.codec.continuous_size:
            self.log_std = self.add_weight(shape=(size,), initializer="zeros", name="log_std")

    def adapt(self, observations: Nest, actions: Nest, next_observations: Nest) -> None:
        self.trunk.preprocessor.adapt((observations, actions))
        self.adapt_scaling(observations, next_observations)

    def distribution(self, observation: Nest, action: Nest) -> ActionDistribution:
        log_std = tf.math.log(tf.exp(self.log_std) + LEAST_STD) if self._boxes else ()
        return ActionDistribution(self.codec, self.network(self.trunk.encode((observation, action))), log_std)

    def copy(self) -> "TransitionModel":
        twin = TransitionModel(self.env_spaces, *self._architecture())
        twin.set_weights(self.get_weights())
        return twin


class JointPolicy(Collector):
    """Chooses an action and then the next state, as if the pair were one action."""

    def __init__(self, policy: Policy, transitions: TransitionModel) -> None:
        super().__init__(policy, transitions.codec.width)
        self.transitions = transitions
        self.codec = ActionCodec(Tuple([policy.env_spaces.action, transitions.codec.space]))

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        width = self.policy.noise_size
        decision = self.policy.step(inputs, None if noise is None else noise[:, :width])
        distribution = self.transitions.distribution(inputs.observation, decision.action)
        sample = distribution.choose(None if noise is None else noise[:, width:])
        next_observation = self.transitions.next_observation(inputs.observation, sample)
        return decision._replace(action=(decision.action, next_observation), sample=(decision.sample, sample))
