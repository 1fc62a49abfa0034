"""Mixtures of action distributions, for logs whose actions have several modes."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ILLEGAL, ActionCodec, ActionDistribution, gumbel, join
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.losses.policy import advantage_weights
from tfagents_lite.models.layers import mlp

LEAST_STD = 0.02
"""Of standardised numbers, or bounds of -1 and 1. Without a floor, a deterministic log's likelihood has no maximum."""
_LIKELY = math.log(0.4)
"""A component counts if its weight is at least this share of the heaviest one's."""
_LIKE = 2.5
"""A choice is like those of a component if its log-probability there is within this of the likeliest one's."""
_SHARPNESS = 8.0
"""Multiplies the logits. Otherwise narrow components draw all the gradient, and a rule's thresholds stay blurred."""
_VALLEY = 2.0
"""Two actions are of different modes if the log-density between them falls so far below both."""


class Mixture:
    """A weighted sum of action distributions.

    Args:
        logits: `[N, modes]`, of the weights.
        outputs: with `log_std`, as for `ActionDistribution`, with the leading axes `[N, modes]`.
        mask: `[N, mask_size]`, or `()`.
    """

    def __init__(self, codec: ActionCodec, logits: tf.Tensor, outputs: tf.Tensor, log_std: Nest, mask: Nest) -> None:
        self._mask = tf.nest.map_structure(tf.convert_to_tensor, mask)
        self.modes = ActionDistribution(codec, outputs, log_std, with_mode_axis(self._mask))
        self.log_weights = tf.nn.log_softmax(logits)

    def log_prob(self, sample: Nest) -> tf.Tensor:
        return tf.reduce_logsumexp(self.log_weights + self.modes.log_prob(with_mode_axis(sample)), axis=1)

    def log_propensity(self, sample: Nest) -> tf.Tensor:
        return tf.reduce_logsumexp(self.log_weights + self.modes.log_propensity(with_mode_axis(sample)), axis=1)

    def choose(self, noise: tf.Tensor) -> Nest:
        """A sample, from uniform noise `[N, codec.width + modes]`."""
        width = self.modes.codec.width
        return self._best_mode(self.log_weights + gumbel(noise[:, width:])).choose(noise[:, :width])

    def mode_of(self, sample: Nest) -> ActionDistribution:
        """The mode that most probably gave each sample."""
        return self._best_mode(self.log_weights + self.modes.log_prob(with_mode_axis(sample)))

    def _best_mode(self, scores: tf.Tensor) -> ActionDistribution:
        best, parameters = tf.argmax(scores, axis=1), (self.modes.outputs, self.modes.log_std)
        outputs, log_std = tf.nest.map_structure(lambda x: tf.gather(x, best, batch_dims=1), parameters)
        return ActionDistribution(self.modes.codec, outputs, log_std, self._mask)


def with_mode_axis(batch: Nest) -> Nest:
    """`[N, ...]` as `[N, 1, ...]`, which broadcasts against all modes."""
    return tf.nest.map_structure(lambda x: x[:, None], batch)


def _are_likely(log_weights: tf.Tensor) -> tf.Tensor:
    return log_weights >= tf.reduce_max(log_weights, axis=1, keepdims=True) + _LIKELY


class ActionModes(keras.Layer):
    """A mixture density network (Bishop 1994) of each state's logged actions.

    An actor has one mode, so where a log swerves either left or right it would learn to drive straight on. A policy
    that has this as its `modes` replaces such an action with the centre of the heaviest component.
    """

    def __init__(self, policy: Any, settings: Any) -> None:
        super().__init__(name="modes")
        if policy.env_spaces.picks:
            raise ValueError("action_modes has no use with candidates, where every choice is a mode: leave it out.")
        codec, count = policy.codec, settings.action_modes
        self._codec, self.count, self._sizes = codec, count, [1, codec.width, codec.continuous_size]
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
        return self._keep(self._mixture(features, mask), sample)

    def around(self, features: tf.Tensor, mask: Nest, greedy: Nest, actor: Any) -> Mixture:
        """What to sample from in place of `keep`, for an exact propensity.

        Numbers are Normal about the kept `greedy` sample, as wide as its mode or the `actor`, whichever is narrower.
        Choices follow the actor, among the values that go together in one mode.
        """
        codec, logged = self._codec, self._mixture(features, mask)
        greedy, log_std = self._keep(logged, greedy), logged.modes.log_std
        if not isinstance(actor, ActionDistribution):
            actor = logged.mode_of(greedy)
        log_stds = tf.nest.map_structure(lambda x: x[..., None, :], actor.log_std)
        free = ActionDistribution(codec, actor.outputs[:, None], log_stds, logged.modes.mask)
        outputs = []
        for (part, own, _), (_, usual, _), piece in zip(
            free.parts, logged.modes.parts, codec.split(greedy), strict=True
        ):
            if part.continuous:
                outputs.append(piece[:, None] + tf.zeros_like(usual))
            else:
                outputs.append(own + part.without_outliers(usual, _LIKE))
        if codec.continuous_size:
            scores = logged.log_weights + logged.modes.log_prob(with_mode_axis(greedy))
            logits = tf.one_hot(tf.argmax(scores, axis=1), self.count, 0.0, ILLEGAL)
            return Mixture(codec, logits, join(outputs), tf.minimum(log_std, log_stds), mask)
        # Each likely mode counts by its weight, and by how much of the actor's probability lies within it.
        narrowed = ActionDistribution(codec, join(outputs), (), free.mask)
        likeliest = narrowed.choose(None)
        logits = logged.log_weights + free.log_prob(likeliest) - narrowed.log_prob(likeliest)
        return Mixture(codec, tf.where(_are_likely(logged.log_weights), logits, ILLEGAL), narrowed.outputs, (), mask)

    def fit(self, features: tf.Tensor, batch: Batch, greedy: Nest, weights: Any = 1.0) -> tuple[tf.Tensor, tf.Tensor]:
        """The mixture's loss; and `[N]`, 1 for each logged action that is of the same mode as the `greedy` one.

        An actor should clone only those. `weights` make the better actions count for more.
        """
        steps = batch.folded()
        mixture = self._mixture(tf.stop_gradient(features), steps.inputs.action_mask)
        own = self._keep(mixture, greedy)
        # The density is probed at 40% of the way between the two, since a third mode often lies halfway.
        between = tf.nest.map_structure(lambda x, y: x + 0.4 * (y - x) if x.dtype.is_floating else x, own, steps.action)
        of_logged, of_own, of_between = map(mixture.log_prob, (steps.action, own, between))
        other_mode = (of_between < tf.minimum(of_logged, of_own) - _VALLEY) & tf.equal(self.applies.value, 1)
        # Clipped, since a few rows that outweighed all others would leave the other states with wrong actions.
        return -batch.mean(tf.clip_by_value(weights, 0.2, 2.0) * of_logged), 1 - tf.cast(other_mode, tf.float32)

    def fit_by_critic(self, policy: Any, features: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """`fit`, with each logged action weighted by its advantage under the policy's `action_values`."""
        steps = batch.folded()
        greedy = self.keep(features, steps.inputs.action_mask, policy.choose(features, steps.inputs, None)[0])
        logged, own = (policy.action_values(features, steps.inputs, x)[:, 0] for x in (steps.action, greedy))
        return self.fit(features, batch, greedy, advantage_weights(logged - own, 1.5, math.log(100)))

    def idle(self) -> tf.Tensor:
        """A loss of 0, for updates in an env: an optimiser refuses weights that no loss depends on."""
        return 0.0 * tf.add_n([tf.reduce_sum(weight) for weight in self.network.weights])

    def _mixture(self, features: tf.Tensor, mask: Nest) -> Mixture:
        outputs = tf.reshape(self.network(features), [-1, self.count, sum(self._sizes)])
        logits, centres = _SHARPNESS * outputs[..., 0], outputs[..., 1 : 1 + self._codec.width] + self.starts.value
        stds = self._codec.continuous_size
        log_std = tf.math.log(0.3 * tf.exp(outputs[..., -stds:]) + LEAST_STD) if stds else ()
        return Mixture(self._codec, logits, centres, log_std, mask)

    def _keep(self, mixture: Mixture, sample: Nest) -> Nest:
        log_weights, components = mixture.log_weights, mixture.modes
        pieces, centres = self._codec.split(sample), self._codec.split(components.choose(None))
        # How far each component's log-density at the sample is below its peak.
        shortfall = 0.0
        for (part, outputs, log_std), piece, centre in zip(components.parts, pieces, centres, strict=True):
            gaps = part.features(centre) - part.features(piece)[:, None]
            shortfall += tf.reduce_sum(
                0.5 * tf.square(gaps / tf.exp(log_std)) if part.continuous else gaps * outputs, 2
            )
        is_like = tf.reduce_any(_are_likely(log_weights) & (shortfall < _LIKE + self._codec.continuous_size), axis=1)
        stays = (is_like | tf.equal(self.applies.value, 0))[:, None]
        heaviest = tf.one_hot(tf.argmax(log_weights, axis=1), self.count)[:, :, None]
        best = [tf.cast(tf.reduce_sum(heaviest * tf.cast(x, tf.float32), axis=1), x.dtype) for x in centres]
        return self._codec.merge([tf.where(stays, piece, x) for piece, x in zip(pieces, best, strict=True)])
