"""Running statistics, and the step from raw observations to floats that a network can take."""

from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from tfagents_lite import spaces
from tfagents_lite.distributions import join
from tfagents_lite.trajectory import Nest


class RunningMoments(keras.Layer):
    """The mean and variance of all that `update` has seen, as float64 weights."""

    def __init__(self, shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        fixed = {"dtype": "float64", "trainable": False, "autocast": False}
        self.mean = self.add_weight(shape=shape, initializer="zeros", name="mean", **fixed)
        self.variance = self.add_weight(shape=shape, initializer="ones", name="variance", **fixed)
        self.count = self.add_weight(shape=(), initializer="zeros", name="count", **fixed)
        self.built = True

    def update(self, batch: tf.Tensor) -> None:
        """Merges in a batch `[N, *shape]` (Chan, Golub and LeVeque 1979)."""
        batch = tf.cast(batch, tf.float64)
        size = tf.cast(tf.shape(batch)[0], tf.float64)
        mean, variance = tf.nn.moments(batch, axes=[0])
        share = size / (self.count + size)
        gap = mean - self.mean
        self.variance.assign((1 - share) * (self.variance + share * tf.square(gap)) + share * variance)
        self.mean.assign_add(share * gap)
        self.count.assign_add(size)

    def standardize(self, values: tf.Tensor, limit: float, least_std: float = 1e-4) -> tf.Tensor:
        """`(values - mean) / std` as float32, clipped to `limit`. Constant inputs have no std to divide by."""
        scale = tf.math.rsqrt(tf.cast(self.variance.value, tf.float32) + least_std**2)
        centred = tf.cast(values, tf.float32) - tf.cast(self.mean.value, tf.float32)
        return tf.clip_by_value(centred * scale, -limit, limit)


class Preprocessor(keras.Layer):
    """Makes every leaf of a batch of observations float32, and keeps their structure.

    Discrete and MultiDiscrete leaves become one-hot. Bounded images are scaled to [0, 1]. With `normalize`,
    the other Box leaves, and small images, are standardised with running statistics instead.
    """

    def __init__(self, space: gym.Space, normalize: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.space = space
        tracked = [leaf for leaf in spaces.leaves(space) if normalize and _needs_statistics(leaf.space)]
        self.moments = [RunningMoments(leaf.space.shape) for leaf in tracked]
        self._tracked = lambda: zip(tracked, self.moments, strict=True)
        self.built = True

    def convert(self, observation: Nest) -> Nest:
        moments = {leaf.path: statistics for leaf, statistics in self._tracked()}

        def convert_leaf(leaf: spaces.Leaf) -> tf.Tensor:
            if leaf.path in moments:
                return moments[leaf.path].standardize(leaf.pick(observation), limit=10.0)
            return as_floats(leaf.space, leaf.pick(observation))

        return spaces.map_leaves(convert_leaf, self.space)

    def update(self, observation: Nest) -> None:
        """Adds a batch `[N, ...]` to the running statistics."""
        for leaf, statistics in self._tracked():
            statistics.update(leaf.pick(observation))


def as_floats(space: Any, value: tf.Tensor) -> tf.Tensor:
    """A batch of one leaf as float32, without running statistics."""
    if isinstance(space, Discrete | MultiDiscrete):
        sizes, starts = spaces.categories(space)
        indices = tf.reshape(tf.cast(value, tf.int64), [-1, len(sizes)]) - starts
        return join([tf.one_hot(indices[:, column], int(size)) for column, size in enumerate(sizes)])
    value = tf.cast(value, tf.float32)
    if _is_bounded_image(space):
        low, high = float(space.low.min()), float(space.high.max())
        if (low, high) != (0, 1) and high > low:
            return (value - low if low else value) * (1 / (high - low))
    return value


def _is_bounded_image(space: Any) -> bool:
    return spaces.image_axes(space) is not None and bool(np.isfinite(spaces.bounds(space)).all())


def _needs_statistics(space: Any) -> bool:
    if not isinstance(space, Box) or space.dtype == np.bool_:
        return False
    return not (spaces.is_screen(space) and _is_bounded_image(space))
