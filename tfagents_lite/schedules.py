"""Values as functions of the agent's env steps."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks

__all__ = ["Linear", "OverBudget", "Schedule"]

LEAST_BUDGET, _USUAL_BUDGET = 10_000, 100_000


class Schedule:
    """The base of schedules. A subclass has `__call__` in TensorFlow ops and `get_config`, and is
    registered with `keras.saving.register_keras_serializable` so that it can be saved."""

    def __call__(self, env_steps: Any) -> tf.Tensor:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Schedule":
        return cls(**config)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.get_config().items())})"


@keras.saving.register_keras_serializable("tfagents_lite")
class Linear(Schedule):
    """Goes from `start` to `end` over the agent's first `steps` env steps, then stays at `end`."""

    def __init__(self, start: float, end: float, steps: int) -> None:
        self.start = checks.number()("start", start)
        self.end = checks.number()("end", end)
        self.steps = checks.integer()("steps", steps)

    def __call__(self, env_steps: Any) -> tf.Tensor:
        return interpolate(env_steps, self.start, self.end, self.steps)

    def get_config(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "steps": self.steps}


@keras.saving.register_keras_serializable("tfagents_lite")
class OverBudget(Schedule):
    """Goes from `start` to `end` over the first `share` of the agent's budget, then stays at `end`.

    The budget is the `steps` of the first `fit`, or 10,000 if that is more. A `fit` that goes past it moves it to
    that fit's end, or to twice the steps so far if that is later. A short one, as in a loop, moves it to at least
    100,000, so that many short fits learn as one long one does.
    """

    def __init__(self, start: float, end: float, share: float = 1.0) -> None:
        self.start = checks.number()("start", start)
        self.end = checks.number()("end", end)
        self.share = checks.share("share", share)

    def __call__(self, env_steps: Any, budget: Any = LEAST_BUDGET) -> tf.Tensor:
        return interpolate(env_steps, self.start, self.end, self.share * budget)

    def get_config(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "share": self.share}


def next_budget(budget: int, first_step: int, last_step: int) -> int:
    """For a `fit` between those steps. One that resumes a run can end a little past its budget, and keeps it."""
    if last_step <= 1.05 * budget:
        return budget
    is_one_of_many = 4 * (last_step - first_step) <= first_step
    return max(last_step, 2 * first_step, _USUAL_BUDGET if is_one_of_many else 0)


def scheduled(inner: checks.Check) -> checks.Check:
    """The check of an argument that is a number or a schedule."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, Linear | OverBudget):
            checks.number(0)(f"the end of {name}", value.end)
            for bound in (value.start, value.end):
                if bound != 0:  # Annealing to or from 0 is fine where a constant 0 is not.
                    inner(name, bound)
        if isinstance(value, Schedule) and type(value).get_config is not Schedule.get_config:
            return value
        if callable(value):
            raise TypeError(
                f"{name} cannot be {value!r}, which could not be saved with the agent: use a number, "
                "rl.schedules.Linear, or a subclass of rl.schedules.Schedule that has get_config."
            )
        return inner(name, value)

    return check


def interpolate(elapsed: Any, start: Any, end: Any, duration: Any) -> tf.Tensor:
    share = tf.minimum(tf.cast(elapsed, tf.float32) / duration, 1.0)
    return (1 - share) * start + share * end
