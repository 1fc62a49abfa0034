"""Running statistics."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

FROZEN_COUNT = 1e30
"""After so many values, no further ones move the statistics."""
LIMIT = 10.0
"""Standardised observations are clipped to it."""
TINY = np.float64(1e-300)


class RunningMoments(keras.Layer):
    """The mean and variance of all that `update` has seen, as float64 weights."""

    def __init__(self, shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mean = self._add("mean", shape)
        self.variance = self._add("variance", shape, "ones")
        self.count = self._add("count", ())
        self.least_std = self._add("least_std", ())
        """0, but for an agent from format 1, which learnt with a floor."""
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

    def standardize(self, values: tf.Tensor, limit: float) -> tf.Tensor:
        """`(values - mean) / std` as float32, clipped to `limit`. What has always been the same gives 0."""
        return tf.clip_by_value(self._standardized(values), -limit, limit)

    def centre(self) -> np.ndarray:
        return self.mean.numpy()

    def std(self) -> np.ndarray:
        return np.sqrt(self.variance.numpy())

    def _standardized(self, values: tf.Tensor) -> tf.Tensor:
        scale = tf.minimum(tf.math.rsqrt(self.variance + tf.square(self.least_std.value)), tf.float32.max)
        return (tf.cast(values, tf.float32) - tf.cast(self.mean.value, tf.float32)) * tf.cast(scale, tf.float32)

    def _add(self, name: str, shape: tuple[int, ...], start: str = "zeros", dtype: str = "float64") -> keras.Variable:
        return self.add_weight(shape, start, dtype, trainable=False, autocast=False, name=name)


class WideMoments(RunningMoments):
    """For values that float32 cannot hold, such as timestamps. They are narrowed only once they are standardised.

    The statistics are of `(value - origin) / unit`: from the first value, in units of the farthest one. So
    large integers stay exact, and no square overflows.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        self.origin = self._add("origin", shape, dtype="float64" if dtype.kind == "f" else "int64")
        self.unit = self._add("unit", shape, "ones")

    def update(self, batch: tf.Tensor) -> None:
        is_first = tf.equal(self.count.value, 0)
        self.origin.assign(tf.where(is_first, tf.cast(batch[0], self.origin.dtype), self.origin.value))
        distances, before = self._distances(batch), tf.where(is_first, TINY, self.unit.value)
        unit = tf.maximum(before, tf.reduce_max(tf.abs(distances), axis=0))
        self.mean.assign(self.mean * (before / unit))
        self.variance.assign(self.variance * tf.square(before / unit))
        self.unit.assign(unit)
        super().update(distances / unit)

    def centre(self) -> np.ndarray:
        return self.origin.numpy() + self.mean.numpy() * self.unit.numpy()

    def std(self) -> np.ndarray:
        return self.unit.numpy() * super().std()

    def _standardized(self, values: tf.Tensor) -> tf.Tensor:
        floor = self.least_std / tf.maximum(self.unit.value, 1e-100)
        std = tf.maximum(self.unit * tf.sqrt(self.variance + tf.square(floor)), TINY)
        return tf.cast((self._distances(values) - self.mean * self.unit) * (1 / std), tf.float32)

    def _distances(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(values, self.origin.dtype) - self.origin, tf.float64)


def moments_for(shape: tuple[int, ...], dtype: Any, name: str) -> RunningMoments:
    narrow = np.can_cast(dtype, np.float32)
    return RunningMoments(shape, name=name) if narrow else WideMoments(shape, np.dtype(dtype), name=name)


class MomentsPart:
    """One leaf's columns of statistics that several leaves share. It reads and saves as if it were the leaf's own."""

    def __init__(self, whole: RunningMoments, columns: slice, shape: tuple[int, ...]) -> None:
        self.whole, self._columns, self._shape = whole, columns, shape
        self.weights = {x.name: _WeightPart(x, columns, shape) if x.ndim else x for x in whole.weights}

    def of(self, array: np.ndarray) -> np.ndarray:
        """The leaf's share of `[..., all columns]`."""
        return array[..., self._columns].reshape(array.shape[:-1] + self._shape)

    def centre(self) -> np.ndarray:
        return self.of(self.whole.centre())

    def std(self) -> np.ndarray:
        return self.of(self.whole.std())


class _WeightPart:
    def __init__(self, weight: keras.Variable, columns: slice, shape: tuple[int, ...]) -> None:
        self._weight, self._columns, self.shape, self.name = weight, columns, shape, weight.name

    def numpy(self) -> np.ndarray:
        return self._weight.numpy()[self._columns].reshape(self.shape)

    def assign(self, value: Any) -> None:
        whole = np.array(self._weight.numpy())
        whole[self._columns] = np.reshape(value, self.shape).ravel()
        self._weight.assign(whole)
