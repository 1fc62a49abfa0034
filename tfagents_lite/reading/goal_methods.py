"""Calls to a goal env's `compute_reward` and `compute_terminated`. They run in the process that holds the env."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.reading.numbers import as_number

Find = Callable[[str], Any]
"""Finds one of the env's methods by its name, from behind any wrappers; or None."""

_TRANSFORMS = (gym.RewardWrapper, gym.ObservationWrapper, gym.wrappers.NormalizeReward)


def ask(find: Find, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
    """The answer for each pair of goals, or None if the env has no such method.

    One pair at a time, as the env's own `step` asks. Given a batch, some envs are wrong in only a few rows.
    """
    if (method := find(name)) is None:
        return None
    try:
        with _left_as_found(getattr(method, "__self__", None), achieved.shape[1:]):
            answers = [method(*pair, {}) for pair in zip(achieved.copy(), desired.copy(), strict=True)]
    except NotImplementedError:  # As Gymnasium-Robotics' base class has it.
        return None
    except KeyError as error:
        raise ValueError(
            f"The env's {name} needs info[{error}], which a replay does not keep. Compute it from the two goals, and "
            "leave to step what does not depend on them."
        ) from error
    numbers = np.array([x if np.isscalar(x) else as_number(x) for x in answers], np.float64)
    if not np.isfinite(numbers).all():
        wrong = answers[np.isfinite(numbers).argmin()]
        raise ValueError(f"The env's {name} must give one finite number, given an empty info, not {wrong!r}.")
    return numbers


def transforming_wrapper(find: Find) -> str | None:
    """The name of a wrapper that may change the rewards or the goals without `compute_reward` knowing."""
    env, owner = (getattr(find(name), "__self__", None) for name in ("get_wrapper_attr", "compute_reward"))
    while isinstance(env, gym.Wrapper) and env is not owner:
        if isinstance(env, _TRANSFORMS):
            return type(env).__name__
        env = env.env
    return None


@contextmanager
def _left_as_found(env: Any, goal_shape: tuple[int, ...]) -> Iterator[None]:
    """The env is in mid-episode, and some draw a new goal whenever they are told that one was reached."""
    layers = [env] if hasattr(env, "__dict__") else []
    while layers and isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    attributes = [(vars(layer), name, value) for layer in layers for name, value in vars(layer).items()]
    goals = [(x, x.copy()) for *_, x in attributes if isinstance(x, np.ndarray) and x.shape == goal_shape]
    try:
        yield
    finally:
        for holder, name, value in attributes:
            holder[name] = value
        for goal, before in goals:
            if goal.flags.writeable:
                goal[...] = before
