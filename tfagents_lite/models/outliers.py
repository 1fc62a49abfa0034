"""A sample of a stream of values, and the statistics of it that outliers cannot move."""

import numpy as np
import tensorflow as tf

from tfagents_lite.trajectory import shape_of

FAR = 30.0
"""Values are outliers if they are so many times farther out than all the others."""
_GOLDEN = (5**0.5 - 1) / 2


class Reservoir:
    """An even sample of all the rows so far (Vitter 1985). It holds users' raw data, so it is never saved."""

    def __init__(self, size: int, shape: tuple[int, ...], dtype: tf.DType) -> None:
        self._size = size
        self._seen = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        # The spare last row takes the rows that are passed over.
        self._rows = tf.Variable(tf.zeros([size + 1, *shape], dtype), trainable=False)

    def add(self, batch: tf.Tensor) -> None:
        """Takes `[N, *shape]`. Multiples of the golden ratio do for random numbers."""
        count, before = shape_of(batch)[0], self._seen.read_value()
        seen = self._seen.assign_add(tf.cast(count, tf.float64))
        if isinstance(count, int) and count < self._size:  # Each new row draws a slot.
            numbers = before + np.arange(count)
            slots = tf.where(numbers < self._size, numbers, numbers * _GOLDEN % 1 * (numbers + 1))
        else:  # Each slot draws one of all the rows so far, and takes it if that is new.
            slots = np.arange(self._size, dtype=np.float64)
            drawn = (seen + slots) * _GOLDEN % 1 * seen - before
            filling = tf.where(seen < self._size, slots - before, drawn % (seen - before))
            drawn = tf.where(slots < before, drawn, filling)
            batch = tf.gather(batch, tf.clip_by_value(tf.cast(drawn, tf.int32), 0, count - 1))
            slots = tf.where(drawn >= 0, slots, self._size)
        slots = tf.cast(tf.minimum(slots, self._size), tf.int64)
        rows = tf.cast(batch, self._rows.dtype)
        tf.raw_ops.ResourceScatterUpdate(resource=self._rows.handle, indices=slots, updates=rows)

    @property
    def seen(self) -> int:
        return int(self._seen.numpy())

    def rows(self) -> np.ndarray:
        return self._rows.numpy()[: min(self.seen, self._size)]


def without_repeats(values: np.ndarray) -> np.ndarray:
    """Sorted, with no value making up over an eighth of the original count. So a sentinel cannot outvote the rest."""
    distinct, counts = np.unique(values, return_counts=True)
    return np.repeat(distinct, np.minimum(counts, max(2, len(values) // 8)))


def densest_quarter(ordered: np.ndarray) -> tuple[float, float]:
    """The ends of the shortest interval that holds a quarter of the values, and at least two different ones."""
    ends = np.maximum(np.arange(len(ordered)) + len(ordered) // 4, np.searchsorted(ordered, ordered, "right"))
    starts = np.flatnonzero(ends < len(ordered))
    best = starts[np.argmin(ordered[ends[starts]] - ordered[starts])]
    return ordered[best], ordered[ends[best]]


def before_a_jump(sizes: np.ndarray, start: float, factor: float) -> float:
    """Going up from `start`, the last of `sizes` before one that is over `factor` times as large."""
    sizes = np.append(start, np.sort(sizes[sizes > start]))
    jumps = np.flatnonzero(sizes[1:] / factor > sizes[:-1])
    return sizes[jumps[0] if len(jumps) else -1]


def inliers(values: np.ndarray) -> np.ndarray:
    """A mask of the values that no wide gap parts from the densest ones. They must not all be equal."""
    counted = without_repeats(values)
    low, high = densest_quarter(counted)
    middle = low / 2 + high / 2
    distances = np.abs(values - middle)
    reach = before_a_jump(distances, max(high - middle, middle - low), 2 * FAR)
    is_minority = np.sum(np.abs(counted - middle) > reach) < np.sum(distances <= reach)
    return (distances <= reach) | ~is_minority
