"""Numbers out of any container, and into a dtype without a silent change."""

from typing import Any

import numpy as np

WHOLE_ULPS, LEAST_SLACK, MOST_SLACK = 4, 1e-12, 1e-3
"""A float counts as whole within a few of its own rounding steps, so that `0.1 * 30` and `0.1 * 3 - 0.3` do."""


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


def cast(array: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """A new array in `dtype`, and which elements that cannot hold, if any. Those get the nearest value it can."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
        if dtype.kind == "f" or all_true(result == array):  # A float that overflows is left to show as infinite.
            return result, None
        if dtype.kind == "b":
            return result, result != array
        limits = np.iinfo(dtype)
        wide = array.astype(np.float64)
        if array.dtype.kind == "f":
            nearest = np.rint(wide)
            slack = np.clip(WHOLE_ULPS * float(np.finfo(array.dtype).eps) * np.abs(nearest), LEAST_SLACK, MOST_SLACK)
            array = wide = np.where(np.abs(wide - nearest) <= slack, nearest, wide)
        lost = array.astype(dtype) != array
        inside = np.clip(np.nan_to_num(wide), limits.min, np.nextafter(limits.max + 1.0, 0))
        return np.where(lost, inside.astype(dtype), array.astype(dtype)), lost if lost.any() else None


def all_true(flags: np.ndarray) -> bool:
    return np.count_nonzero(flags) == flags.size  # On a few values it takes a third of the time of `all`.


def _from_uneven(value: Any) -> np.ndarray | None:
    """A list such as `[np.array([0.5]), 1.0]`, whose numbers come in different containers."""
    numbers = [as_number(item) for item in value] if isinstance(value, list | tuple) else [None]
    return None if None in numbers else as_numbers(numbers)
