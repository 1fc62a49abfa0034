"""Numbers out of any container, and the rules that they must meet before they are learnt from.

Each rule is written once, in `Ops`. The readers apply it to NumPy arrays, and `FaultFinder` inside a graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from tfagents_lite.core import spaces

WHOLE_ULPS, LEAST_SLACK, MOST_SLACK = 4, 1e-12, 1e-3
"""A float counts as whole within a few of its own rounding steps, so that `0.1 * 30` and `0.1 * 3 - 0.3` do."""
NOT_FINITE = "is not finite (NaN or infinity)"


class Ops(NamedTuple):
    """What the rules need beside Python's operators."""

    cast: Callable[[Any, np.dtype], Any]
    where: Callable[[Any, Any, Any], Any]
    round: Callable[[Any], Any]
    is_finite: Callable[[Any], Any]


NUMPY = Ops(lambda array, dtype: array.astype(dtype), np.where, np.rint, np.isfinite)


class Rule:
    """What a leaf may hold once it has its space's dtype: finite floats, pixels at its scale, categories or bits.

    Attributes:
        allows: which elements of a batch are valid. It is None for a Box of integers, whose bounds are not enforced.
    """

    def __init__(self, space: Any, ops: Ops = NUMPY) -> None:
        self._space, self._pixel_limit = space, spaces.pixel_limit(space)
        self.allows: Callable[[Any], Any] | None = None
        if self._pixel_limit:
            self.allows = self._at_scale
        elif space.dtype.kind == "f":
            self.allows = ops.is_finite
        elif not isinstance(space, Box):
            self._low, self._high = (bound.astype(space.dtype) for bound in spaces.value_range(space))
            self.allows = self._in_range

    def why_invalid(self, row: Any = None) -> str:
        """For what `allows` refuses. A graph does not report the value itself."""
        if self._pixel_limit:
            return f"{NOT_FINITE}, or {spaces.wrong_pixel_scale(self._space)}"
        if self._space.dtype.kind == "f":
            return NOT_FINITE
        return f"is outside {self._space}" if row is None else f"is {row}, outside {self._space}"

    def why_lost(self, value: Any = None) -> str:
        """For what a cast to the space's dtype loses."""
        if value is None:
            return f"has a value that {self._space} cannot hold"
        if not np.isfinite(value):
            return NOT_FINITE
        if self._pixel_limit:
            return f"holds {value!s}, which {spaces.wrong_pixel_scale(self._space)}"
        remedy = "" if value == np.rint(value) else ": round it, or declare a Box of floats"
        return f"holds {value!s}, which {self._space} cannot hold{remedy}"

    def _at_scale(self, values: Any) -> Any:
        return abs(values) <= self._pixel_limit  # NaN fails this too.

    def _in_range(self, values: Any) -> Any:
        return (values >= self._low) & (values <= self._high)


def not_bits(values: Any) -> Any:
    return (values != 0) & (values != 1)


def checked_cast(values: Any, given: np.dtype, dtype: np.dtype, ops: Ops) -> tuple[Any, Any]:
    """`values` in `dtype`, and which elements that cannot hold: they get the nearest value that it can.

    The second is None where nothing can be lost unseen. A float that overflows shows as infinite.
    """
    if dtype.kind == "f" or np.can_cast(given, dtype):
        return ops.cast(values, dtype), None
    if dtype.kind == "b":
        return ops.cast(values, dtype), not_bits(values)
    limits = np.iinfo(dtype)
    if given.kind == "f":
        nearest = ops.round(values)
        error, slack = abs(values - nearest), WHOLE_ULPS * float(np.finfo(given).eps) * abs(nearest)
        is_whole = (error <= LEAST_SLACK) | ((error <= slack) & (error <= MOST_SLACK))
        below, above = nearest < float(limits.min), nearest >= limits.max + 1.0
        values, lost = nearest, below | above | ~is_whole
    else:
        own = np.iinfo(given)
        below, above = values < max(limits.min, own.min), values > min(limits.max, own.max)
        lost = below | above
    result = ops.where(below, dtype.type(limits.min), ops.cast(values, dtype))
    return ops.where(above, dtype.type(limits.max), result), lost


def cast(array: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """`checked_cast` in NumPy, with a shortcut for an exact cast. The array is new, and None means nothing is lost."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
        if dtype.kind == "f" or all_true(result == array):
            return result, None
        result, lost = checked_cast(array, array.dtype, dtype, NUMPY)
    return result, lost if np.any(lost) else None


def as_numbers(value: Any) -> np.ndarray | None:
    """An array of bools, integers or floats, which may share memory with `value`. None if it holds anything else."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return _from_uneven(value)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "c":
        return None if array.imag.any() else array.real
    if array.dtype == object and any(item is None for item in array.flat):
        return None
    try:
        if array.dtype == object and (plain := np.array(array.tolist())).dtype.kind in "biu":
            return plain  # Through a float, large integers would be rounded.
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        return _from_uneven(list(array)) if array.ndim == 1 and array.dtype == object else None


def as_number(value: Any) -> Any:
    """The one number that `value` holds, or None."""
    array = as_numbers(value)
    return array.item() if array is not None and array.size == 1 else None


def all_true(flags: np.ndarray) -> bool:
    return np.count_nonzero(flags) == flags.size  # On a few values it takes a third of the time of `all`.


def _from_uneven(value: Any) -> np.ndarray | None:
    """A list such as `[np.array([0.5]), 1.0]`, whose numbers come in different containers."""
    numbers = [as_number(item) for item in value] if isinstance(value, list | tuple) else [None]
    return None if None in numbers else as_numbers(numbers)
