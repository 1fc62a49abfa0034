"""Running statistics, and the step from raw observations to floats that a network can take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from tfagents_lite import spaces
from tfagents_lite.distributions import one_hot
from tfagents_lite.trajectory import Nest

FROZEN_COUNT = 1e30
"""After so many values, no further ones move the statistics."""
_TINY = np.float64(1e-300)


class RunningMoments(keras.Layer):
    """The mean and variance of all that `update` has seen, as float64 weights."""

    def __init__(self, shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mean = self._add("mean", shape)
        self.variance = self._add("variance", shape, "ones")
        self.count = self._add("count", ())
        self.least_std = self._add("least_std", ())
        """0, but for an agent from format 1, which learnt with a floor."""
        self.in_float32: Callable[[tf.Tensor], tf.Tensor] | None = None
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
        return tf.clip_by_value((self.in_float32 or self._standardized)(values), -limit, limit)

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
        distances, before = self._distances(batch), tf.where(is_first, _TINY, self.unit.value)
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
        std = tf.maximum(self.unit * tf.sqrt(self.variance + tf.square(floor)), _TINY)
        return tf.cast((self._distances(values) - self.mean * self.unit) * (1 / std), tf.float32)

    def _distances(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(values, self.origin.dtype) - self.origin, tf.float64)


def moments_for(shape: tuple[int, ...], dtype: Any, name: str) -> RunningMoments:
    narrow = np.can_cast(dtype, np.float32)
    return RunningMoments(shape, name=name) if narrow else WideMoments(shape, np.dtype(dtype), name=name)


class Preprocessor(keras.Layer):
    """Makes every leaf of a batch of observations float32, and keeps their structure.

    Discrete and MultiDiscrete leaves become one-hot. Bounded images are scaled to [0, 1]. With `normalize`,
    every Box leaf but a screen of pixels is standardised with running statistics instead. The leaves in
    `raw_inputs` stay as they are.
    """

    pools_goals = False
    """Whether the achieved and the desired goal share their statistics, so that equal goals look equal."""

    def __init__(self, space: gym.Space, normalize: bool, raw_inputs: Any = False) -> None:
        super().__init__(name="preprocessor")
        self.space, raw = space, _raw_paths(space, raw_inputs)
        self.is_raw = lambda leaf: leaf.path in raw
        tracked = [leaf for leaf in spaces.leaves(space) if normalize and _needs_statistics(leaf.space)]
        tracked = [leaf for leaf in tracked if not self.is_raw(leaf)]
        self.moments = [moments_for(x.space.shape, x.space.dtype, f"leaf_{i}") for i, x in enumerate(tracked)]
        self.tracked = lambda: zip(tracked, self.moments, strict=True)
        self.built = True

    def convert(self, observation: Nest) -> Nest:
        moments = {leaf.path: statistics for leaf, statistics in self.tracked()}

        def convert_leaf(leaf: spaces.Leaf) -> tf.Tensor:
            if leaf.path in moments:
                return moments[leaf.path].standardize(leaf.pick(observation), limit=10.0)
            value = leaf.pick(observation)
            return tf.convert_to_tensor(value) if self.is_raw(leaf) else as_floats(leaf.space, value)

        return spaces.map_leaves(convert_leaf, self.space)

    def update(self, observation: Nest) -> None:
        """Adds a batch `[N, ...]` to the running statistics."""
        for leaf, statistics in self.tracked():
            values = leaf.pick(observation)
            if self.pools_goals and leaf.path in [(spaces.ACHIEVED,), (spaces.DESIRED,)]:
                values = tf.concat(
                    [tf.cast(observation[x], values.dtype) for x in (spaces.ACHIEVED, spaces.DESIRED)], 0
                )
            if statistics.trainable:
                statistics.update(values)

    @contextmanager
    def without_64_bits(self, runtime: str) -> Iterator[None]:
        """Inside it, the statistics are float32 constants. Refuses a leaf that float32 would blur."""

        def narrowed(leaf: spaces.Leaf, moments: RunningMoments) -> Callable[[tf.Tensor], tf.Tensor]:
            centre, std = moments.centre(), np.hypot(moments.std(), moments.least_std.numpy())
            resolved = (std == 0) | ((np.abs(centre) * 1e-4 < std) & (np.abs(np.log10(std + _TINY)) < 30))
            if isinstance(moments, WideMoments) and not resolved.all():
                raise ValueError(
                    f"{leaf.name('observation')} needs 64-bit arithmetic, which {runtime} lacks: export another "
                    "format, or bring its values near 0 in the env."
                )
            scale = np.float32(1 / np.maximum(std, 1e-38))
            return lambda values: (tf.cast(values, tf.float32) - np.float32(centre)) * scale

        try:
            for leaf, moments in self.tracked():
                moments.in_float32 = narrowed(leaf, moments)
            yield
        finally:
            for moments in self.moments:
                moments.in_float32 = None

    def changes_values(self, leaf: spaces.Leaf) -> bool:
        """Whether `convert` does more to a leaf than cast it."""
        rescaled = isinstance(leaf.space, Discrete | MultiDiscrete) or is_bounded_image(leaf.space)
        return not self.is_raw(leaf) and (rescaled or any(x.path == leaf.path for x, _ in self.tracked()))


def _raw_paths(space: gym.Space, raw_inputs: Any) -> set[tuple[Any, ...]]:
    paths = [leaf.path for leaf in spaces.leaves(space)]
    if isinstance(raw_inputs, bool):
        return set(paths) if raw_inputs else set()
    keys = sorted({path[0] for path in paths if path})
    for key in raw_inputs:
        if key not in keys:
            remedy = f"Its keys are {keys}." if keys else "It has no keys: use raw_inputs=True."
            raise ValueError(f"raw_inputs names {key!r}, which is not in the observation. {remedy}")
    return {path for path in paths if path and path[0] in raw_inputs}


def as_floats(space: Any, value: tf.Tensor) -> tf.Tensor:
    """A batch of one leaf as float32, without running statistics."""
    if isinstance(space, Discrete | MultiDiscrete):
        sizes, starts = spaces.categories(space)
        indices = tf.reshape(tf.cast(value, tf.int64), [-1, len(sizes)]) - starts
        return one_hot(sizes, indices)
    value = tf.cast(value, tf.float32)
    if is_bounded_image(space):
        low, high = float(space.low.min()), float(space.high.max())
        if (low, high) != (0, 1) and high > low:
            return (value - low if low else value) * (1 / (high - low))
    return value


def is_bounded_image(space: Any) -> bool:
    return spaces.image_axes(space) is not None and bool(np.isfinite(spaces.bounds(space)).all())


def _needs_statistics(space: Any) -> bool:
    return isinstance(space, Box) and space.dtype != np.bool_ and not spaces.has_pixels(space)
