"""A policy that keeps near its guide, as in conservative policy iteration (Kakade and Langford 2002).

Real numbers stay within the share `freedom` of their range from the guide's. Any other action has no such distance,
so it is the policy's with the probability `freedom`, and otherwise the guide's.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ActionDistribution, join
from tfagents_lite.core.trajectory import Nest, PolicyInput, select
from tfagents_lite.models.guide import Guide
from tfagents_lite.models.policy import Choice, Collector, Policy

_TINY = 1e-3
"""Stands in for a freedom of 0 in a logarithm, and is how near two numbers must be to count as the same."""


class Guided(Collector):
    """With choices, the greedy action is the guide's until the policy has had all its freedom.

    Args:
        spreads: whether the policy's numbers are spread over all that it may do, so that it starts in the middle of
            that. Otherwise they are actions, and the agent goes the share `freedom` of the way to them.
    """

    def __init__(self, policy: Policy, guide: Guide, spreads: bool) -> None:
        super().__init__(policy, extra_noise=0 if guide.blends else 1)
        self.guide, self.blends, self.spreads = guide, guide.blends, spreads

    def around(self, policy: Policy) -> "Guided":
        """The same guide, for another way to explore."""
        return type(self)(policy, self.guide, self.spreads)

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        own = Choice(*self.policy.choose(features, inputs, None if noise is None else self._own(noise)))
        guided, freedom, codec, estimates = self.guide.act(inputs), self.guide.freedom.value, self.codec, own.estimates
        if not self.blends:
            if "probabilities" in estimates and not self.env_spaces.picks:
                pairs = zip(codec.parts, codec.split(guided), strict=True)
                certain = join([part.features(x) for part, x in pairs if not part.continuous])
                estimates = estimates | {"probabilities": certain + freedom * (estimates["probabilities"] - certain)}
            is_free = freedom >= 1 if noise is None else noise[:, -1] < freedom
            return Choice(select(is_free, own.sample, guided), estimates, own.state)
        if type(self.policy).action_values is not Policy.action_values:
            greedy = codec.from_flat(self.blend(self._numbers(self.policy.choose(features, inputs, None)[0]), guided))
            values = self.policy.action_values(features, inputs, greedy)
            estimates = estimates | {"value": values[:, 0] * self.policy.value_scale}
        return Choice(codec.from_flat(self.blend(self._numbers(own.sample), guided)), estimates, own.state)

    def blend(self, numbers: tf.Tensor, guided: Nest) -> tf.Tensor:
        centre, reach = self._frame(guided, self.guide.freedom.value)
        return centre + reach * numbers

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        return self._propensity(
            inputs, sample, lambda x: self.policy.log_propensity(features, inputs, self._own(noise), x)
        )

    def log_drifting_propensity(self, features: tf.Tensor, inputs: PolicyInput, drift: tf.Tensor, sample: Nest) -> Any:
        return self._propensity(
            inputs, sample, lambda x: self.policy.log_drifting_propensity(features, inputs, drift, x)
        )

    def _frame(self, guided: Nest, freedom: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`[N, width]` each: where the policy's 0 lands, and how far its 1 is from there."""
        sides = [np.reshape(spaces.bounds(leaf.space), (2, -1)) for leaf in spaces.leaves(self.env_spaces.action)]
        spreads, numbers = self.spreads & np.isfinite(np.hstack(sides)).all(axis=0), self.codec.features(guided)
        low, high = tf.maximum(numbers - 2 * freedom, -1.0), tf.minimum(numbers + 2 * freedom, 1.0)
        return tf.where(spreads, (low + high) / 2, (1 - freedom) * numbers), tf.where(
            spreads, (high - low) / 2, freedom
        )

    def _own(self, noise: tf.Tensor) -> tf.Tensor:
        return noise[:, : self.policy.noise_size]

    def _numbers(self, sample: Nest) -> tf.Tensor:
        """Clipped to the bounds, so that the distance from the guide is bounded too."""
        return self.codec.features(sample)

    def _propensity(self, inputs: PolicyInput, sample: Nest, own_propensity: Any) -> Any:
        guided, freedom, codec = self.guide.act(inputs), self.guide.freedom.value, self.codec
        if not self.blends:
            if (own := own_propensity(sample)) is None:
                return None
            if spaces.has_floats(self.env_spaces.action):
                return _of_either(own, _are_same(sample, guided), freedom, is_density=True)
            return _of_either(own, _are_same(codec.to_env(sample), codec.to_env(guided)), freedom, is_density=False)
        centre, reach = self._frame(guided, tf.maximum(freedom, _TINY))
        numbers = (codec.features(sample) - centre) / reach
        # A value that the policy clipped has a probability, and not a density that the blend would squeeze.
        pushed = numbers * (1 + _TINY / 10)
        is_clipped = tf.not_equal(bounded := codec.features(codec.from_flat(pushed)), pushed)
        if (own := own_propensity(codec.from_flat(tf.where(is_clipped, bounded, numbers)))) is None:
            return None
        squeezed = tf.reduce_sum(tf.where(is_clipped, 0.0, tf.math.log(reach)), axis=1)
        return tf.where(freedom > 0, tf.cast(own, tf.float32) - squeezed, 0.0)


class GuidedActorCritic(Guided):
    """For an on-policy learner, whose ratios must be those of the policy that acted."""

    def values(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        return self.policy.values(features, inputs)

    def distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Any:
        own, guided = self.policy.distribution(features, inputs), self.guide.act(inputs)
        share = tf.maximum(self.guide.freedom.value, _TINY)
        if not self.blends:
            return _Either(own, guided, share, is_density=bool(self.codec.continuous_size))
        centre, reach = self._frame(guided, share)
        return ActionDistribution(self.codec, centre + reach * own.outputs, own.log_std + tf.math.log(reach))

    def log_sample_prob(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> tf.Tensor:
        return self.distribution(features, inputs).log_prob(sample)

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        if not self.blends:
            return super().log_propensity(features, inputs, noise, sample)
        return self.log_drifting_propensity(features, inputs, (), sample)

    def log_drifting_propensity(self, features: tf.Tensor, inputs: PolicyInput, drift: tf.Tensor, sample: Nest) -> Any:
        logs = self.distribution(features, inputs).log_propensity(sample, drift)
        return tf.where(self.guide.freedom.value > 0, logs, 0.0)

    def _numbers(self, sample: Nest) -> tf.Tensor:
        """Not clipped, so that the blend is Normal too."""
        return tf.concat(self.codec.split(sample), axis=1)


class _Either:
    """The distribution of a sample that is the policy's `own` or the guide's, as far as a policy loss needs it."""

    def __init__(self, own: Any, guided: Nest, freedom: tf.Tensor, is_density: bool) -> None:
        self._own, self._guided, self._freedom, self._is_density = own, guided, freedom, is_density

    def log_prob(self, sample: Nest) -> tf.Tensor:
        return _of_either(self._own.log_prob(sample), _are_same(sample, self._guided), self._freedom, self._is_density)

    def entropy(self) -> tf.Tensor:
        """The policy's share of it. Its gradient shrinks with the freedom, as that of the returns does."""
        return self._freedom * self._own.entropy()


def _of_either(own: tf.Tensor, is_guides: tf.Tensor, freedom: tf.Tensor, is_density: bool) -> tf.Tensor:
    """The log-probability of a sample whose log-probability under the policy alone is `own`."""
    free = tf.math.log(tf.maximum(freedom, 1e-30)) + tf.cast(own, tf.float32)
    guided = tf.math.log(tf.maximum(1 - freedom, 1e-30)) + tf.zeros_like(free)
    both = guided if is_density else tf.reduce_logsumexp([free, guided], axis=0)
    return tf.where(is_guides & (freedom < 1), both, free)


def _are_same(first: Nest, second: Nest) -> tf.Tensor:
    """`[N]`."""
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True)
    near = [tf.abs(x - y) < _TINY if x.dtype.is_floating else tf.equal(x, y) for x, y in pairs]
    return tf.reduce_all([tf.reduce_all(x, axis=list(range(1, len(x.shape)))) for x in near], axis=0)
