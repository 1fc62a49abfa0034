"""Checks of users' arguments. Each takes `(name, value)` and returns the value as plain Python."""

import difflib
import importlib
import math
import numbers
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

Check = Callable[[str, Any], Any]


def integer(low: int = 1, high: float = math.inf) -> Check:
    """A whole number in [low, high]. `1e5` counts as one."""

    def check(name: str, value: Any) -> int:
        wanted = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        problem = f"{name} must be a whole number {wanted}, not {value!r}."
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(problem)
        if not float(value).is_integer() or not low <= float(value) <= high:
            raise ValueError(problem)
        return int(value)  # type: ignore[call-overload]

    return check


def number(low: float = -math.inf, high: float = math.inf) -> Check:
    """A finite number in [low, high]."""

    def check(name: str, value: Any) -> float:
        wanted = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        problem = f"{name} must be a finite number{wanted if low > -math.inf else ''}, not {value!r}."
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(problem)
        if not math.isfinite(value) or not low <= float(value) <= high:
            raise ValueError(problem)
        return float(value)

    return check


def positive(name: str, value: Any) -> float:
    if number()(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}.")
    return float(value)


def share(name: str, value: Any) -> float:
    """Above 0, and at most 1."""
    return positive(name, number(0, 1)(name, value))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
        return value

    return check


def instance(kind: type, described: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {described}, not {value!r}.")
        return value

    return check


def optional(inner: Check) -> Check:
    return lambda name, value: None if value is None else inner(name, value)


def sequence(inner: Check) -> Check:
    def check(name: str, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple | np.ndarray):
            raise TypeError(f"{name} must be a list, not {value!r}.")
        return tuple(inner(f"each item of {name}", item) for item in value)

    return check


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}, from the "{extra}" extra: pip install "tfagents-lite[{extra}]"'
        ) from None
