"""What an env with Gymnasium-Robotics' goal interface says of goals that it never set."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfagents_lite import spaces
from tfagents_lite.reading.numbers import as_number, as_numbers
from tfagents_lite.spaces import ACHIEVED, DESIRED

_SPOT_CHECKS = 4


class Goals:
    """`method` finds one of the env's by its name."""

    def __init__(self, env_spaces: spaces.EnvSpaces, method: Callable[[str], Any]) -> None:
        keys = getattr(env_spaces.observation, "spaces", ())
        missing = [
            f"observation[{key!r}]" for key in (ACHIEVED, DESIRED) if not isinstance(keys, dict) or key not in keys
        ]
        self._methods = {name: method(name) for name in ("compute_reward", "compute_terminated")}
        missing += ["a method compute_reward(achieved_goal, desired_goal, info)"] * (
            not self._methods["compute_reward"]
        )
        if missing:
            raise ValueError(f"hindsight needs an env with goals, and this one lacks {' and '.join(missing)}.")
        achieved, desired = (env_spaces.observation[key] for key in (ACHIEVED, DESIRED))
        if not isinstance(achieved, spaces.ARRAY_SPACES) or achieved.shape != desired.shape:
            raise ValueError(f"hindsight needs goals that are arrays of one shape, not {achieved} and {desired}.")
        if spaces.is_screen(achieved):
            raise ValueError("hindsight cannot take goals that are screens: describe them in a few numbers.")
        self._takes_batches = dict.fromkeys(self._methods, True)

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self._ask("compute_reward", achieved, desired)

    def endings(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """All False for an env that does not say."""
        if self._methods["compute_terminated"]:
            try:
                return self._ask("compute_terminated", achieved, desired) != 0
            except NotImplementedError:  # As Gymnasium-Robotics' base class has it.
                self._methods["compute_terminated"] = None
        return np.zeros(len(achieved), bool)

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """In one call, for as long as that agrees with single ones. Some envs give one wrong number for a batch."""
        count = len(achieved)
        if self._takes_batches[name] and count > _SPOT_CHECKS:
            rows = np.linspace(0, count - 1, _SPOT_CHECKS).astype(np.int64)
            expected = self._one_by_one(name, achieved[rows], desired[rows])
            try:
                answers = as_numbers(self._methods[name](achieved.copy(), desired.copy(), np.full(count, {})))
            except Exception:
                answers = None
            fits = answers is not None and answers.size == count and np.isfinite(answers).all()
            if answers is not None and fits and np.allclose(answers.ravel()[rows], expected, 1e-4):
                return answers.ravel().astype(np.float64)
            self._takes_batches[name] = False
        return self._one_by_one(name, achieved, desired)

    def _one_by_one(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        try:
            answers = [self._methods[name](*goals, {}) for goals in zip(achieved.copy(), desired.copy(), strict=True)]
        except KeyError as error:
            raise ValueError(
                f"The env's {name} needs info[{error}], which a replay does not keep. Let it do without: the part of a "
                "step's reward that it then leaves out is kept for every goal."
            ) from error
        numbers = np.array([as_number(answer) for answer in answers], np.float64)
        if not np.isfinite(numbers).all():
            raise ValueError(
                f"The env's {name} must give one finite number, not {answers[np.isfinite(numbers).argmin()]!r}."
            )
        return numbers
