"""A sample of a stream of values, and the statistics of it that outliers cannot move."""

import numpy as np
import tensorflow as tf

from tfagents_lite.core.trajectory import shape_of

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
        """Takes `[N, *shape]`. Multiples of the golden ratio stand in for random numbers, so it needs no seed."""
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


def _densest_quarter(ordered: np.ndarray) -> tuple[float, float]:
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
    low, high = _densest_quarter(counted)
    middle = low / 2 + high / 2
    distances = np.abs(values - middle)
    reach = before_a_jump(distances, max(high - middle, middle - low), 2 * FAR)
    is_minority = np.sum(np.abs(counted - middle) > reach) < np.sum(distances <= reach)
    return (distances <= reach) | ~is_minority


def may_be_swamped(ordered: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """A cheap first test of all features at once. It finds every one that `is_swamped`, and some others."""
    quarter, gaps = max(1, len(ordered) // 4), np.diff(ordered, axis=0)
    densest = (ordered[quarter:] - ordered[:-quarter]).min(axis=0, initial=np.inf)
    finest = np.maximum(densest, np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf))
    return np.maximum((ordered[-1] - ordered[0]) / 20, stds / 4) > finest


def is_swamped(values: np.ndarray, std: float, is_early: bool, is_typical: bool) -> bool:
    """Whether dividing by the standard deviation would make most values look alike."""
    std, kept = max(std, values.std()), values[inliers(values)]
    if len(kept) < len(values) and std > 2 * kept.std():
        return True
    # Later on, values also bunch up because a policy has learnt to hold them steady.
    if is_early:
        return _has_heavy_tail(kept, std) and not _is_often_far(kept, std)
    return is_typical and np.ptp(values) < 0.3 * std


def _has_heavy_tail(values: np.ndarray, std: float) -> bool:
    """Whether the middle half spans far less than the 1.35 standard deviations that it would in a Normal."""
    lower, upper = np.quantile(without_repeats(values), [0.25, 0.75])
    return bool(0 < upper - lower < 0.3 * std)


def _is_often_far(values: np.ndarray, std: float) -> bool:
    """Whether far values are common, as for an angle that is mostly held still. Then `std` is a fair scale."""
    common, rare = np.quantile(np.abs(values - np.median(values)), [0.94, 0.995])
    return bool(max(rare, std) < 3 * common)


def robust_centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    kept = values[inliers(values)]
    if not _has_heavy_tail(kept, 2 * kept.std()):
        return kept.mean(), kept.std() / 2  # Half, since squashing shrinks them.
    counted = without_repeats(kept)
    low, high = _densest_quarter(counted)
    # The floor keeps mere rounding noise at a point of rest from taking up the whole range.
    return (low + high) / 2, max(high - low, 5e-4 * np.ptp(np.quantile(counted, [0.1, 0.9])))
