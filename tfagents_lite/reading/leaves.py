"""Reads one array of an observation, or a mask."""

import math
import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.masks import flat_mask, flat_masks
from tfagents_lite.reading.numbers import Rule, all_true, as_numbers, cast
from tfagents_lite.reading.protocol import Source

_SCALARS = frozenset({int, float, bool, np.int32, np.int64, np.float32, np.float64, np.bool_})
_LISTS = frozenset({list, tuple})
_ROWS = 256
"""`RoundingWatch` looks at the first so many observations, and gives a verdict after each so many."""
_EVERY = 251
"""After those, one batch in so many is. A prime does not keep in step with episodes."""
_MOST_ERROR = 0.05
"""The rounding error that is allowed, as a share of the range that the feature has covered."""


class LeafReader:
    """`snapshot` takes one env's value before anything can overwrite it, and `read` checks a batch of those."""

    def __init__(self, leaf: spaces.Leaf, source: Source) -> None:
        self.leaf, self.key, self._source = leaf, leaf.name("observation"), source
        # NumPy's own object for the dtype, which one that was unpickled is not, so that `is` can compare it.
        self.shape, self.dtype = leaf.space.shape, np.dtype(leaf.space.dtype.type)
        self._path, self._is_float = leaf.path, self.dtype.kind == "f"
        self._rule = Rule(leaf.space)
        self._rounding = RoundingWatch(self.dtype) if self._is_float and source.checks_rounding else None

    def snapshot(self, observation: Any, env: int) -> Any:
        """This leaf of one observation, as numbers in the space's shape that the env cannot change."""
        value = pick_leaf(self.leaf, observation, self._source, env) if self._path else observation
        if type(value) is np.ndarray:
            if value.shape == self.shape and value.dtype.kind in "biuf":
                return value.copy()
        elif type(value) in _SCALARS:
            if not self.shape:
                return value
        elif type(value) in _LISTS and (len(value),) == self.shape and _SCALARS.issuperset(map(type, value)):
            return tuple(value)
        return self.shaped(self._numbers(value, env), env).copy()

    def numbers(self, observation: Any, env: int | None) -> np.ndarray:
        """This leaf of an observation or a batch, in whatever shape and dtype it has."""
        value = pick_leaf(self.leaf, observation, self._source, env) if self._path else observation
        return value if type(value) is np.ndarray and value.dtype is self.dtype else self._numbers(value, env)

    def fits_one(self, value: np.ndarray) -> bool:
        """Whether `value` is one observation's. A single number may come in any shape."""
        return value.shape == self.shape or value.size == 1 == math.prod(self.shape)

    def shaped(self, value: np.ndarray, env: int | None) -> np.ndarray:
        if not self.fits_one(value):
            raise self._source.wrong_shape(self.key, env, value.shape, self.shape)
        return value.reshape(self.shape)

    def stack(self, snapshots: list[Any]) -> np.ndarray:
        batch = np.array(snapshots)
        return batch if batch.dtype.kind != "O" else self._numbers(batch, None)

    def read(self, batch: np.ndarray, terminated: Collection[int] = ()) -> np.ndarray:
        """A batch `[B, ...]` in the space's dtype, all finite and among its categories. It may be `batch` itself."""
        result = batch if batch.dtype == self.dtype else self.convert(batch, terminated)
        if self._rule.allows and not all_true(valid := self._rule.allows(result)):
            env = int(valid.reshape(len(valid), -1).all(axis=1).argmin())
            if self._is_float:  # It may have been finite before the cast.
                raise self._source.error(self.key, env, self._rule.why_lost(batch[~valid][0]))
            raise self._source.error(self.key, env, self._rule.why_invalid(result[env]))
        return result

    def convert(self, batch: np.ndarray, terminated: Collection[int] = (), first_env: int = 0) -> np.ndarray:
        """A new batch in the space's dtype. What that cannot hold is refused."""
        result, lost = cast(batch, self.dtype)
        if lost is not None:
            self._refuse_lost(batch, lost, terminated, first_env)
        elif self._rounding and self._rounding.is_due():
            self._check_rounding(batch)
        return result

    def before_batching(self, value: Any, env: int, terminated: bool) -> Any:
        """Checks what Gymnasium's cast of a `snapshot` would hide from `read`."""
        if self._is_float:
            if self._rounding and self._rounding.is_due():
                self._check_rounding(self.stack([value]))
            return value
        if np.can_cast(np.asarray(value).dtype, self.dtype):
            return value
        return self.convert(self.stack([value]), [env] if terminated else (), env)[0]

    def _refuse_lost(self, batch: np.ndarray, lost: np.ndarray, terminated: Collection[int], first_env: int) -> None:
        for row in np.flatnonzero(lost.reshape(len(batch), -1).any(axis=1)).tolist():
            # No action follows a terminal observation and its value is 0, but hindsight makes a goal of it.
            is_unused = first_env + row in terminated and self._path[:1] != (spaces.ACHIEVED,)
            if not (is_unused and np.isfinite(batch[row]).all()):
                raise self._source.error(self.key, first_env + row, self._rule.why_lost(batch[row][lost[row]][0]))

    def _check_rounding(self, batch: np.ndarray) -> None:
        assert self._rounding
        if problem := self._rounding.problem_after(batch):
            raise self._source.error(self.key, None, problem)

    def _numbers(self, value: Any, env: int | None) -> np.ndarray:
        if (array := as_numbers(value)) is None:
            raise self._source.error(self.key, env, f"is not numbers that fit {self.leaf.space}: {reprlib.repr(value)}")
        return array


class RoundingWatch:
    """Finds a feature whose changes a dtype rounds away. In float32, a timestamp moves in steps of 128."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._batches, self._rows = dtype, 0, 0
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._error: Any = 0.0

    def is_due(self) -> bool:
        """Counts a batch, and says whether to look at it."""
        self._batches += 1
        return self._rows < _ROWS or self._batches % _EVERY == 0

    def problem_after(self, batch: np.ndarray) -> str | None:
        rows_before, self._rows = self._rows, self._rows + len(batch)
        if not batch.size or np.can_cast(batch.dtype, self._dtype):
            return None
        with np.errstate(invalid="ignore", over="ignore"):  # What is not finite gets its own refusal.
            batch = batch.astype(np.float64)
            self._low, self._high = np.minimum(self._low, batch.min(axis=0)), np.maximum(self._high, batch.max(axis=0))
            self._error = np.maximum(self._error, np.abs(batch.astype(self._dtype) - batch).max(axis=0))
            if rows_before // _ROWS == self._rows // _ROWS:
                return None
            spread = self._high - self._low
            noise = np.maximum(1e-4 * np.minimum(np.abs(self._high), 1), 1e-13 * np.abs(self._high))
            hidden = (self._error > _MOST_ERROR * spread) & (spread > noise)
        if not hidden.any():
            return None
        return (
            f"has varied by {np.extract(hidden, spread)[0]:.3g} around {np.extract(hidden, self._high)[0]:.3g}, which "
            f"is lost in {self._dtype}. Declare the space with dtype=np.float64, for a new agent; or, if such changes "
            f"do not matter, have the env give {self._dtype}"
        )


def pick_leaf(leaf: spaces.Leaf, observation: Any, source: Source, env: int | None) -> Any:
    try:
        return leaf.pick(observation)
    except (KeyError, IndexError, TypeError, ValueError):
        raise source.error(leaf.name("observation"), env, f"is missing from {reprlib.repr(observation)}") from None


def read_mask(source: Source, given: Any, env: int | None, count: int = 1, size: int = 0) -> np.ndarray:
    try:
        return flat_mask(given) if count == 1 else flat_masks(given, count, size)
    except ValueError as error:
        raise ValueError(f"{source.name('action_mask', env)} cannot be used. {error}") from None
