"""Running statistics, and the normaliser of observations."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.models import outliers
from tfagents_lite.system import private

FROZEN_COUNT = 1e30
"""After so many values, no further ones move the statistics."""
TINY = np.float64(1e-300)
LINEAR_RANGE = 5.0
"""Within so many standard deviations, an ordinary feature is only standardised. Beyond them it is squashed."""
_MOST_PULL = 10.0
"""A new value moves the statistics as if it were at most so many standard deviations out."""
_OLD_CLIP = 10.0
_SAMPLE_SIZE, _EARLY_COUNT = 256, 4096
_MOST_REVIEWED = 5000
"""A leaf with more elements is taken for a picture, whose sample would be costly to keep and to sort."""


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
        """Merges in a batch `[N, *shape]`."""
        self._merge(tf.cast(batch, tf.float64), 1.0)

    def _merge(self, batch: tf.Tensor, moves: Any) -> None:
        """Chan, Golub and LeVeque (1979). Where `moves` is 0, the statistics stay."""
        size = tf.cast(tf.shape(batch)[0], tf.float64)
        mean, variance = tf.nn.moments(batch, axes=[0])
        share = moves * size / (self.count + size)
        gap = mean - self.mean
        self.variance.assign((1 - share) * (self.variance + share * tf.square(gap)) + share * variance)
        self.mean.assign_add(share * gap)
        self.count.assign_add(size)

    def _add(self, name: str, shape: tuple[int, ...], start: str = "zeros", dtype: str = "float64") -> keras.Variable:
        return self.add_weight(shape, start, dtype, trainable=False, autocast=False, name=name)


def squash(standardized: tf.Tensor, heavy_tailed: Any, squashes: Any) -> tf.Tensor:
    """Linear within the range, and doubly logarithmic beyond. So the order of values is kept, and none exceeds 13.

    Args:
        heavy_tailed: 0 for an ordinary feature. For any other, its scale over its standard deviation.
            Its logarithm starts at the centre and is added to the linear part, so that both near and far values differ.
        squashes: 0 for an agent from before format 3, which learnt with clipped values.
    """
    limit, is_heavy = _OLD_CLIP + (LINEAR_RANGE - _OLD_CLIP) * squashes, tf.sign(heavy_tailed)
    linear = tf.minimum(tf.maximum(standardized * (1 - is_heavy + heavy_tailed), -limit), limit)
    beyond = tf.clip_by_value(standardized - linear * (1 - is_heavy), -1e30, 1e30)
    return linear + tf.sign(beyond) * tf.math.log1p(0.5 * tf.math.log1p(tf.abs(beyond))) * (2 * squashes)


class Normalizer(RunningMoments):
    """Standardises each feature by its running moments, unless outliers or a heavy tail would swamp those.

    `review` finds such features in a sample. Their centre and scale are then fixed where most of their values are,
    and they are `squash`ed from the centre on.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any = np.float32, **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        self.heavy_tailed = self._add("heavy_tailed", shape, dtype="float32")
        self.squashes = self._add("squashes", (), "ones", "float32")
        sample_dtype = tf.float32 if np.can_cast(dtype, np.float32) else _wide(dtype)
        is_small = np.prod(shape) <= _MOST_REVIEWED
        self._sample = outliers.Reservoir(_SAMPLE_SIZE, shape, sample_dtype) if is_small else None
        self._count_at_review = 0.0

    def update(self, batch: tf.Tensor) -> None:
        if self._sample:
            self._sample.add(batch)
        self._merge(self._limited(batch), tf.cast(tf.equal(self.heavy_tailed.value, 0), tf.float64))

    def standardize(self, values: tf.Tensor) -> tf.Tensor:
        """As float32. What has always been the same gives 0."""
        return squash(self._standardized(values), self.heavy_tailed.value, self.squashes.value)

    def load_own_variables(self, store: Any) -> None:
        """Keras loads the parts of a user's subclass of RND by position. Before format 3 they had two weights fewer."""
        arrays = [store[str(index)][()] for index in range(len(store.keys()))]
        if len(arrays) == len(self.weights) - 2:
            arrays[4:4] = np.zeros(self.heavy_tailed.shape), np.zeros(())
        self.set_weights(arrays)

    def centre(self) -> np.ndarray:
        return self.mean.numpy()

    def std(self) -> np.ndarray:
        return np.sqrt(self.variance.numpy())

    @np.errstate(over="ignore", invalid="ignore")
    def review(self) -> None:
        """Decides anew which features are heavy-tailed, and where those lie. Call it eagerly, now and then."""
        count = float(self.count)
        if not (self._sample and self._sample.seen and self.trainable and self.squashes > 0 and count < FROZEN_COUNT):
            return
        # After a load, the sample holds only the values seen since, which may not be typical of all.
        is_typical = self._sample.seen >= count / 2
        is_early = is_typical and self._count_at_review < _EARLY_COUNT
        self._count_at_review = count

        rows = np.sort(self._sample.rows(), axis=0)
        medians = rows[len(rows) // 2]
        # Whole numbers are subtracted as such where that cannot overflow, to keep their last digits.
        rough = rows.astype(float) - np.asarray(medians, float)
        rows = np.where(np.abs(rough) < 2**53, rows - medians, rough) if rows.dtype.kind == "i" else rough
        centres, stds, heavy = self.centre() - medians, self.std(), np.array(self.heavy_tailed.numpy())
        for index in map(tuple, np.argwhere((heavy > 0) | outliers.may_be_swamped(rows, stds))):
            values, std = rows[(..., *index)], stds[index]
            if values[0] == values[-1]:
                continue
            centre, scale = outliers.robust_centre_and_scale(values)
            share = np.clip(scale / values.std(), 1e-30, 1)
            if heavy[index] and not is_early:  # A policy has learnt on these, so only a gross change moves them.
                moved = abs(centre - centres[index]) > 8 * max(scale, std) or not std / 8 < scale < 8 * std
                if moved and is_typical:
                    heavy[index] = share
                    self._place(index, medians[index], centre, scale)
            elif outliers.is_swamped(values, 0.0 if heavy[index] else std, is_early, is_typical):
                heavy[index] = share
                self._place(index, medians[index], centre, scale)
            elif heavy[index]:
                heavy[index] = 0
                self._place(index, medians[index], values.mean(), values.std())
        self.heavy_tailed.assign(heavy)

    def _place(self, index: tuple[int, ...], origin: Any, centre: float, scale: float) -> None:
        """Gives one feature a scale, and the centre `origin + centre`."""
        self.mean.value[index].assign(np.float64(origin) + centre)
        self.variance.value[index].assign(scale**2)

    def _limited(self, batch: tf.Tensor) -> tf.Tensor:
        """The batch in the units of the statistics, with no value farther out than it may pull."""
        pull, batch = self._most_pull(), tf.cast(batch, tf.float64)
        return tf.minimum(tf.maximum(batch, self.mean - pull), self.mean + pull)

    def _most_pull(self) -> tf.Tensor:
        has_spread = (self.count > 0) & (self.variance > 0) & (self.squashes > 0)
        return tf.where(has_spread, _MOST_PULL * tf.sqrt(self.variance), np.float64(np.inf))

    def _standardized(self, values: tf.Tensor) -> tf.Tensor:
        scale = tf.minimum(tf.math.rsqrt(self.variance + tf.square(self.least_std.value)), tf.float32.max)
        return (tf.cast(values, tf.float32) - tf.cast(self.mean.value, tf.float32)) * tf.cast(scale, tf.float32)


class WideNormalizer(Normalizer):
    """For values that float32 cannot hold, such as timestamps. They are narrowed only once they are standardised.

    The statistics are of `(value - origin) / unit`: from the first value, in units of the farthest one. So
    large integers stay exact, and no square overflows.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, **kwargs: Any) -> None:
        super().__init__(shape, dtype, **kwargs)
        self.origin = self._add("origin", shape, dtype=_wide(dtype).name)
        self.unit = self._add("unit", shape, "ones")

    def centre(self) -> np.ndarray:
        return self.origin.numpy() + self.mean.numpy() * self.unit.numpy()

    def std(self) -> np.ndarray:
        return self.unit.numpy() * super().std()

    def _place(self, index: tuple[int, ...], origin: Any, centre: float, scale: float) -> None:
        # The median may be a sentinel, from which no distance would keep its digits.
        whole = centre if self.origin.dtype == "float64" else int(centre)
        self.origin.value[index].assign(origin.item() + whole)
        self.unit.value[index].assign(scale)
        super()._place(index, 0, (centre - whole) / scale, 1.0)

    def _limited(self, batch: tf.Tensor) -> tf.Tensor:
        is_first, pull = tf.equal(self.count.value, 0), self._most_pull()
        self.origin.assign(tf.where(is_first, tf.cast(batch[0], self.origin.dtype), self.origin.value))
        low, high = (self.mean - pull) * self.unit, (self.mean + pull) * self.unit
        distances, before = tf.minimum(tf.maximum(self._distances(batch), low), high), self.unit.value
        before = tf.where(is_first, TINY, before)
        unit = tf.maximum(before, tf.reduce_max(tf.abs(distances), axis=0))
        self.mean.assign(self.mean * (before / unit))
        self.variance.assign(self.variance * tf.square(before / unit))
        self.unit.assign(unit)
        return distances / unit

    def _standardized(self, values: tf.Tensor) -> tf.Tensor:
        floor = self.least_std / tf.maximum(self.unit.value, 1e-100)
        std = tf.maximum(self.unit * tf.sqrt(self.variance + tf.square(floor)), TINY)
        return tf.cast((self._distances(values) - self.mean * self.unit) * (1 / std), tf.float32)

    def _distances(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(values, self.origin.dtype) - self.origin, tf.float64)


def normalizer_for(shape: tuple[int, ...], dtype: Any, name: str) -> Normalizer:
    kind = Normalizer if np.can_cast(dtype, np.float32) else WideNormalizer
    return kind(shape, dtype, name=name)


def review_normalizers(layer: keras.Layer) -> None:
    for part in private.layers_in(layer):
        if isinstance(part, Normalizer):
            part.review()


def forget(layer: keras.Layer, memory: float) -> None:
    """All running statistics in a layer go on as if they had seen at most `memory` values."""
    for part in private.layers_in(layer):
        if isinstance(part, RunningMoments) and memory < float(part.count) < FROZEN_COUNT:
            part.count.assign(memory)


def _wide(dtype: Any) -> tf.DType:
    return tf.float64 if np.dtype(dtype).kind == "f" else tf.int64


class NormalizerPart:
    """One leaf's columns of a normaliser that several leaves share. It is saved as if it were the leaf's own."""

    def __init__(self, whole: Normalizer, columns: slice, shape: tuple[int, ...]) -> None:
        self.whole, self._columns, self._shape = whole, columns, shape
        self.weights = {x.name: _WeightPart(x, columns, shape) if x.ndim else x for x in whole.weights}

    def own_columns(self, array: np.ndarray) -> np.ndarray:
        return array[self._columns].reshape(self._shape)


class _WeightPart:
    def __init__(self, weight: keras.Variable, columns: slice, shape: tuple[int, ...]) -> None:
        self._weight, self._columns, self.shape, self.name = weight, columns, shape, weight.name

    def numpy(self) -> np.ndarray:
        return self._weight.numpy()[self._columns].reshape(self.shape)

    def assign(self, value: Any) -> None:
        whole = np.array(self._weight.numpy())
        whole[self._columns] = np.reshape(value, self.shape).ravel()
        self._weight.assign(whole)
