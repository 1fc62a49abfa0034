"""One leaf of an observation, from the env's own object to a checked batch."""

import math
import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tfagents_lite import spaces
from tfagents_lite.reading.numbers import all_true, as_numbers, cast
from tfagents_lite.reading.rounding import RoundingWatch
from tfagents_lite.reading.source import NOT_FINITE, Source

_SCALARS = frozenset({int, float, bool, np.int32, np.int64, np.float32, np.float64, np.bool_})
_LISTS = frozenset({list, tuple})


class LeafReader:
    """`snapshot` takes one env's value before anything can overwrite it, and `read` checks a batch of those."""

    def __init__(self, leaf: spaces.Leaf, source: Source) -> None:
        self.leaf, self.key, self._source = leaf, leaf.name("observation"), source
        # NumPy's own object for the dtype, which one that was unpickled is not, so that `is` can compare it.
        self.shape, self.dtype = leaf.space.shape, np.dtype(leaf.space.dtype.type)
        self._path, self._is_float = leaf.path, self.dtype.kind == "f"
        self._values = None if isinstance(leaf.space, Box) else spaces.value_range(leaf.space)
        """The lowest and highest value of a leaf that has categories or bits."""
        self._rounding = RoundingWatch(self.dtype) if self._is_float and source.checks_rounding else None

    def snapshot(self, observation: Any, env: int) -> Any:
        """This leaf of one observation, as numbers in the space's shape that the env cannot change."""
        value = self._pick(observation, env) if self._path else observation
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
        value = self._pick(observation, env) if self._path else observation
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
        if self._is_float:
            if not all_true(finite := np.isfinite(result)):
                raise self._misfit(batch, ~finite)
        elif self._values and not all_true(inside := (result >= self._values[0]) & (result <= self._values[1])):
            env = _first_row(~inside)
            raise self._source.error(self.key, env, f"is {result[env]}, outside {self.leaf.space}")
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
        """A `snapshot` of which a plain cast, followed by `read`, would miss nothing."""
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
                raise self._misfit(batch[row : row + 1], lost[row : row + 1], first_env + row)

    def _check_rounding(self, batch: np.ndarray) -> None:
        assert self._rounding
        if problem := self._rounding.problem_after(batch):
            raise self._source.error(self.key, None, problem)

    def _misfit(self, batch: np.ndarray, wrong: np.ndarray, first_env: int = 0) -> ValueError:
        value = batch[wrong][0]
        problem = f"holds {value!s}, which {self.leaf.space} cannot hold" if np.isfinite(value) else NOT_FINITE
        if np.isfinite(value) and value != np.rint(value):
            problem += ": round it, or declare a Box of floats"
        return self._source.error(self.key, first_env + _first_row(wrong), problem)

    def _pick(self, observation: Any, env: int | None) -> Any:
        try:
            return self.leaf.pick(observation)
        except (KeyError, IndexError, TypeError, ValueError):
            raise self._source.error(self.key, env, f"is missing from {reprlib.repr(observation)}") from None

    def _numbers(self, value: Any, env: int | None) -> np.ndarray:
        if (array := as_numbers(value)) is None:
            raise self._source.error(self.key, env, f"is not numbers that fit {self.leaf.space}: {reprlib.repr(value)}")
        return array


def _first_row(flags: np.ndarray) -> int:
    return int(flags.reshape(len(flags), -1).any(axis=1).argmax())
