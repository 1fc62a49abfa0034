"""Calls an env's `reset` and `step`, and reads the rewards, flags and info that they return."""

import math
import os
import reprlib
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.reading.numbers import NOT_FINITE, all_true, as_number, as_numbers, not_bits

_STEP = "(observation, reward, terminated, truncated, info)"
_BOOLS = frozenset({bool, np.bool_})
_NUMBERS = frozenset({float, int, np.float32, np.float64, np.int32, np.int64})
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_FEW = 64
"""Python checks this many numbers sooner than NumPy does."""

Step = tuple[Any, Any, Any, Any, Mapping[str, Any]]


class Source:
    """Names a value in messages, by its key, its env and the step. `env` is None for a whole batch."""

    checks_rounding = True
    """Whether to refuse a feature whose changes are lost in its space's dtype."""

    def __init__(self, step: int = 0) -> None:
        self.step = step

    def name(self, key: str, env: int | None) -> str:
        return f"The {key} of {'the envs' if env is None else f'env {env}'} at step {self.step}"

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        return ValueError(f"{self.name(key, env)} {problem}. Nothing was learnt from it.")

    def wrong_shape(self, key: str, env: int | None, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
        subject = f"the envs' {key}" if env is None else f"the {key} of env {env}"
        return ValueError(f"At step {self.step} {subject} has shape {found}, but its observation_space says {wanted}.")


class Caller(Source):
    """The arguments of `predict`, `estimates` or an actor, which belong to no env or step."""

    checks_rounding = False
    """The policy learnt from rounded values, and a few calls say nothing of how far a feature varied then."""

    def name(self, key: str, env: int | None) -> str:
        return f"{key} (row {env})" if env else key

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        return ValueError(f"{self.name(key, env)} {problem}.")

    def wrong_shape(self, key: str, env: int | None, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
        return self.error(key, None, f"has shape {found}, but must have {wanted}, with or without a leading batch axis")


class Protocol:
    """Holds an env to Gymnasium's protocol. In each method `env` is its index, or None for a vector env."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def reset(self, reset: Callable[..., Any], env: int | None, **options: Any) -> tuple[Any, Mapping[str, Any]]:
        try:
            result = reset(**options)
        except (TypeError, ValueError) as error:
            _explain(error, "reset", "(observation, info)")
            raise
        if type(result) is tuple and len(result) == 2 and type(result[1]) is dict:
            return result
        if isinstance(result, tuple | list) and len(result) == 2:
            if isinstance(result[1], Mapping):
                return result[0], result[1]
            if env is None:
                return result[0], self._info(result[1], env)
        raise ValueError(
            f"The env's reset must return (observation, info), with a dict as info, but gave {reprlib.repr(result)}."
        )

    def step(self, step: Callable[[Any], Any], action: Any, env: int | None) -> Step:
        """For one env, the reward is a plain number and the flags are bools. A vector env's are left as they are."""
        try:
            result = step(action)
        except (TypeError, ValueError) as error:
            _explain(error, "step", _STEP)
            raise
        if type(result) is not tuple or len(result) != 5:
            result = _five_values(result)
        observation, reward, terminated, truncated, info = result
        if type(info) is dict and (
            env is None or (type(reward) in _NUMBERS and type(terminated) in _BOOLS and type(truncated) in _BOOLS)
        ):
            return result
        if isinstance(truncated, Mapping) and not isinstance(info, Mapping):
            raise self._source.error("result", env, f"has info and truncated swapped: the order is {_STEP}")
        if env is None:
            return observation, reward, terminated, truncated, self._info(info, env)
        flags = self.flag("terminated", terminated, env), self.flag("truncated", truncated, env)
        if type(reward) in _BOOLS and type(terminated) in _NUMBERS:
            raise self._source.error("reward", env, f"is a bool, and terminated a number: the order is {_STEP}")
        return observation, self.reward(reward, env), *flags, self._info(info, env)

    def reward(self, value: Any, env: int | None) -> float:
        if (number := as_number(value)) is None:
            raise self._source.error("reward", env, f"must be one number, not {reprlib.repr(value)}")
        return float(number)

    def listed_rewards(self, numbers: list[float]) -> np.ndarray:
        """`rewards`, for those that `step` or `reward` gave."""
        if math.hypot(*numbers) <= _LARGEST_REWARD:  # It is NaN or large if any of its arguments is.
            return np.array(numbers, np.float32)
        return self.rewards(numbers, len(numbers))

    def rewards(self, values: Any, count: int) -> np.ndarray:
        """New finite float32 `[count]`."""
        plain = type(values) is np.ndarray and values.shape == (count,) and values.dtype.kind == "f"
        if plain and count <= _FEW and math.hypot(*values.tolist()) <= _LARGEST_REWARD:
            return values.astype(np.float32)
        array = as_numbers(values)
        if array is None or array.size != count:
            raise self._source.error("reward", None, f"must be one number for each env, not {reprlib.repr(values)}")
        array = array.ravel()
        if not all_true(usable := np.abs(array) <= np.float64(_LARGEST_REWARD)):
            env = int(usable.argmin())
            problem = f"is {array[env]}, which float32 cannot hold" if np.isfinite(array[env]) else NOT_FINITE
            raise self._source.error("reward", env, problem)
        return array.astype(np.float32)

    def flags(self, key: str, values: Any, count: int) -> np.ndarray:
        """bool `[count]`, which may be the env's own array. One flag stands for all envs."""
        if type(values) is np.ndarray and values.dtype.kind == "b" and values.shape == (count,):
            return values
        array = as_numbers(values)
        if array is None or array.size != count:
            return np.full(count, self.flag(key, values, None))
        array = array.ravel()
        for env in np.flatnonzero(not_bits(array)).tolist():
            self.flag(key, array[env], env)
        return array != 0

    def flag(self, key: str, value: Any, env: int | None) -> bool:
        number = as_number(value)
        if number not in (0, 1):
            problem = f"must be True or False, not {reprlib.repr(value if number is None else number)}"
            raise self._source.error(f"{key} flag", env, f"{problem}: step returns {_STEP}")
        return bool(number)

    def _info(self, info: Any, env: int | None) -> Mapping[str, Any]:
        if isinstance(info, Mapping):
            return info
        if env is None and isinstance(info, list):  # That is what Gymnasium's DictInfoToList gives.
            return {}
        raise self._source.error("info", env, f"must be a dict, not {reprlib.repr(info)}")


def _five_values(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list):
        raise ValueError(f"The env's step returned {reprlib.repr(result)}, but must return {_STEP}.")
    if len(result) != 5:
        old = ", as in the old Gym API" if len(result) == 4 else ""
        raise ValueError(f"The env's step returned {len(result)} values{old}: Gymnasium's returns {_STEP}.")
    return tuple(result)


def _explain(error: Exception, method: str, returns: str) -> None:
    """Raises a sentence if one of Gymnasium's wrappers met the fault first. An env's own errors are left alone."""
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    if error.__cause__ or not raised_in.startswith((os.path.dirname(gym.__file__) + os.sep, __file__)):
        return
    if "unpack" in str(error):
        raise ValueError(f"The env's {method} must return {returns}, but Gymnasium found: {error}.") from error
    if method == "reset" and "reset() got an unexpected keyword" in str(error):
        raise TypeError(f"The env's reset must take the keywords seed and options, but {error}.") from error
