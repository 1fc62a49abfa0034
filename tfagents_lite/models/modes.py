"""What holds a policy from a log to actions like the logged ones."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.batch import Batch
from tfagents_lite.distributions import ActionDistribution
from tfagents_lite.losses.offline import advantage_weights
from tfagents_lite.models.layers import mlp
from tfagents_lite.trajectory import Nest

LEAST_STD = 0.02
"""With the bounds taken as -1 and 1. Without a floor, the likelihood of a deterministic log has no maximum."""
_LIKELY = math.log(0.4)
"""A component counts if its weight is at least this share of the heaviest one's."""
_SHARPNESS = 8.0
"""Multiplies the logits. Otherwise narrow components draw all the gradient, and a rule's thresholds stay blurred."""
_VALLEY = 2.0
"""Two actions are of different modes if the log-density between them falls so far below both."""


class ActionModes(keras.Layer):
    """A mixture density network (Bishop 1994) of each state's logged actions.

    An actor has one mode, so where a log swerves either left or right it would learn to drive straight on. A policy
    that has this as its `modes` replaces such an action with the centre of the heaviest component.
    """

    def __init__(self, policy: Any, settings: Any) -> None:
        super().__init__(name="modes")
        codec, count = policy.codec, settings.action_modes
        self._codec, self._count, self._sizes = codec, count, [1, codec.width, codec.continuous_size]
        units, outputs = settings.hidden_units, count * sum(self._sizes)
        self.network = mlp(policy.feature_size, units, settings.activation, outputs, gain=0.01, name="mixture")
        # Components that start alike would stay alike.
        places = np.tile(np.linspace(-1, 1, count, dtype=np.float32)[:, None], codec.width)
        self.starts = self.add_weight(places.shape, "zeros", "float32", trainable=False, name="starts", autocast=False)
        self.starts.assign(np.random.default_rng(0).permuted(places, axis=0))
        self.applies = self.add_weight((), "ones", "int64", trainable=False, name="applies")
        """1 on a log. 0 in an env, where the policy is free to try other actions."""
        self.built = True

    def keep(self, features: tf.Tensor, mask: Nest, sample: Nest) -> Nest:
        """Each sample that is like the logged actions, and the likeliest logged action in place of any other."""
        return self._keep(*self._mixture(features, mask), sample)

    def fit(self, features: tf.Tensor, batch: Batch, greedy: Nest, weights: Any = 1.0) -> tuple[tf.Tensor, tf.Tensor]:
        """The mixture's loss; and `[N]`, 1 for each logged action that is of the same mode as the `greedy` one.

        An actor should clone only those. `weights` make the better actions count for more.
        """
        steps = batch.folded()
        mixture = self._mixture(tf.stop_gradient(features), steps.inputs.action_mask)
        own = self._keep(*mixture, greedy)
        # Not halfway, where a third mode is apt to be.
        between = tf.nest.map_structure(lambda x, y: x + 0.4 * (y - x) if x.dtype.is_floating else x, own, steps.action)
        of_logged, of_own, of_between = (_log_density(*mixture, x) for x in (steps.action, own, between))
        is_apart = (of_between < tf.minimum(of_logged, of_own) - _VALLEY) & tf.equal(self.applies.value, 1)
        # A few rows that outweighed all others would leave the other states with wrong actions.
        return -batch.mean(tf.clip_by_value(weights, 0.2, 2.0) * of_logged), 1 - tf.cast(is_apart, tf.float32)

    def fit_by_critic(self, policy: Any, features: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """`fit`, with each logged action weighted by its advantage under the policy's `action_values`."""
        steps = batch.folded()
        greedy = self.keep(features, steps.inputs.action_mask, policy.choose(features, steps.inputs, None)[0])
        logged, own = (policy.action_values(features, steps.inputs, x)[:, 0] for x in (steps.action, greedy))
        return self.fit(features, batch, greedy, advantage_weights(logged - own, 1.5, math.log(100)))

    def idle(self) -> tf.Tensor:
        """A loss of 0, for updates in an env: an optimiser refuses weights that no loss depends on."""
        return 0.0 * tf.add_n([tf.reduce_sum(weight) for weight in self.network.weights])

    def _mixture(self, features: tf.Tensor, mask: Nest) -> tuple[tf.Tensor, ActionDistribution]:
        """The components' log-weights `[N, count]`, and their distributions in the same shape."""
        outputs = tf.reshape(self.network(features), [-1, self._count, sum(self._sizes)])
        logits, centres = _SHARPNESS * outputs[..., 0], outputs[..., 1 : 1 + self._codec.width] + self.starts.value
        has_stds = self._codec.continuous_size
        log_std = tf.math.log(0.3 * tf.exp(outputs[..., -has_stds:]) + LEAST_STD) if has_stds else ()
        mask = mask[:, None] if tf.is_tensor(mask) else ()
        return tf.nn.log_softmax(logits), ActionDistribution(self._codec, centres, log_std, mask)

    def _keep(self, log_weights: tf.Tensor, components: ActionDistribution, sample: Nest) -> Nest:
        pieces, centres = self._codec.split(sample), self._codec.split(components.choose(None))
        # How far each component's log-density at the sample is below its peak.
        shortfall = 0.0
        for (part, outputs, log_std), piece, centre in zip(components.parts, pieces, centres, strict=True):
            gaps = part.features(centre) - part.features(piece)[:, None]
            shortfall += tf.reduce_sum(
                0.5 * tf.square(gaps / tf.exp(log_std)) if part.continuous else gaps * outputs, 2
            )
        likely = log_weights >= tf.reduce_max(log_weights, axis=1, keepdims=True) + _LIKELY
        is_like = tf.reduce_any(likely & (shortfall < 2.5 + self._codec.continuous_size), axis=1)
        stays = (is_like | tf.equal(self.applies.value, 0))[:, None]
        heaviest = tf.one_hot(tf.argmax(log_weights, axis=1), self._count)[:, :, None]
        best = [tf.cast(tf.reduce_sum(heaviest * tf.cast(x, tf.float32), axis=1), x.dtype) for x in centres]
        return self._codec.merge([tf.where(stays, piece, x) for piece, x in zip(pieces, best, strict=True)])


def _log_density(log_weights: tf.Tensor, components: ActionDistribution, sample: Nest) -> tf.Tensor:
    return tf.reduce_logsumexp(
        log_weights + components.log_prob(tf.nest.map_structure(lambda x: x[:, None], sample)), 1
    )
