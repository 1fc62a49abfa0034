"""A mixture of action distributions, for a policy whose actions have several modes, or depend on each other."""

from typing import Any

import tensorflow as tf

from tfagents_lite.distributions import ActionCodec, ActionDistribution, gumbel
from tfagents_lite.models.transition import LEAST_STD
from tfagents_lite.trajectory import Nest


def distribution(codec: ActionCodec, outputs: tf.Tensor, mask: Nest = ()) -> ActionDistribution:
    """From a network's `[..., codec.width + codec.continuous_size]`: the logits and means, then the deviations."""
    log_std: Any = ()
    if codec.continuous_size:
        log_std = tf.math.log(0.5 * tf.nn.softplus(outputs[..., codec.width :]) + LEAST_STD)
    return ActionDistribution(codec, outputs[..., : codec.width], log_std, mask)


class Mixture:
    """From outputs `[N, modes, size]`, which hold each mode's inputs to `distribution` and then its logit.

    Attributes:
        modes: a distribution with the leading axes `[N, modes]`.
        log_weights: `[N, modes]`.
    """

    def __init__(self, codec: ActionCodec, outputs: tf.Tensor, mask: Nest = ()) -> None:
        self._codec, self._outputs = codec, outputs[..., :-1]
        self._mask = tf.nest.map_structure(tf.convert_to_tensor, mask)
        self.modes = distribution(codec, self._outputs, self.for_each_mode(self._mask))
        self.log_weights = tf.nn.log_softmax(outputs[..., -1])

    def for_each_mode(self, batch: Nest) -> Nest:
        """`[N, ...]` as `[N, modes, ...]`."""
        return tf.nest.map_structure(lambda x: tf.stack([x] * self._outputs.shape[1], axis=1), batch)

    def log_prob(self, sample: Nest) -> tf.Tensor:
        return tf.reduce_logsumexp(self.log_weights + self.modes.log_prob(self.for_each_mode(sample)), axis=1)

    def choose(self, noise: tf.Tensor) -> Nest:
        """A sample, from uniform noise `[N, codec.width + modes]`."""
        width = self._codec.width
        return self._mode(self.log_weights + gumbel(noise[:, width:])).choose(noise[:, :width])

    def mode_of(self, sample: Nest) -> ActionDistribution:
        """The mode that most probably gave each sample."""
        return self._mode(self.log_weights + self.modes.log_prob(self.for_each_mode(sample)))

    def _mode(self, scores: tf.Tensor) -> ActionDistribution:
        return distribution(self._codec, tf.gather(self._outputs, tf.argmax(scores, axis=1), batch_dims=1), self._mask)
