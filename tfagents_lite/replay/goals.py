"""What an env with Gymnasium-Robotics' goal interface says of goals that it never set, and whether that can be used.

The functions at the end run in the process that holds the env, so nothing here imports TensorFlow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.spaces import ACHIEVED, DESIRED
from tfagents_lite.reading.numbers import as_number
from tfagents_lite.reading.vector_members import RUN_BESIDE_ENV, layers_of

_ENOUGH_STEPS, _ENOUGH_NEAR_THE_GOAL = 200, 16
"""How many real steps a check needs for its verdict."""
_KEPT_STEPS = 10_000
_ROUNDING = 1e-4
_TRANSFORMS = (gym.RewardWrapper, gym.ObservationWrapper, gym.wrappers.NormalizeReward)

Find = Callable[[str], Any]
"""Finds one of the env's methods by its name, from behind any wrappers; or None."""


class Unexplained(NamedTuple):
    """What the real goal does not explain of each real step, and so holds for any goal."""

    reward: np.ndarray
    """Such as a cost of fuel."""
    ends_from: np.ndarray
    """The least `compute_reward` at which the step ends its episode: -inf for a crash, and inf for no ending."""


class Goals:
    def __init__(self, env_spaces: EnvSpaces, method: Find) -> None:
        keys = getattr(env_spaces.observation, "spaces", ())
        missing = [
            f"observation[{key!r}]" for key in (ACHIEVED, DESIRED) if not isinstance(keys, dict) or key not in keys
        ]
        if not method("compute_reward"):
            missing.append("a method compute_reward(achieved_goal, desired_goal, info)")
        if missing:
            raise ValueError(f"hindsight needs an env with goals, and this one lacks {' and '.join(missing)}.")
        for leaf in env_spaces.lists:
            if leaf.path[:1] in ((), (ACHIEVED,), (DESIRED,)):
                raise ValueError(
                    f"hindsight cannot take a goal that is a list, as {leaf.name('observation')} is: describe it in a "
                    "few numbers. A list beside the goals is fine."
                )
        achieved, desired = (env_spaces.observation[key] for key in (ACHIEVED, DESIRED))
        if not isinstance(achieved, spaces.ARRAY_SPACES) or achieved.shape != desired.shape:
            raise ValueError(f"hindsight needs goals that are arrays of one shape, not {achieved} and {desired}.")
        if spaces.is_screen(achieved):
            raise ValueError("hindsight cannot take goals that are screens: describe them in a few numbers.")
        self._run: Any = method(RUN_BESIDE_ENV) or (lambda function, *arguments: function(method, *arguments))
        self._wrapper = self._run(_transforming_wrapper)
        self._unproven = {"achieved_goal": 0, "desired_goal": 0}
        """The arguments that have never changed `compute_reward`'s answer, and in how many steps they might have."""

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if (rewards := self._run(_ask, "compute_reward", achieved, desired)) is None:
            raise ValueError("hindsight needs the env's compute_reward, which is not implemented.")
        return rewards

    def endings(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """All False for an env that does not say."""
        endings = self._run(_ask, "compute_terminated", achieved, desired)
        return np.zeros(len(achieved), bool) if endings is None else endings != 0

    def unexplained(self, achieved: np.ndarray, desired: np.ndarray, reward: Any, terminated: Any) -> Unexplained:
        """Takes real steps, and refuses an env whose methods do not describe them."""
        explained, endings = self.rewards(achieved, desired), self.endings(achieved, desired)
        self._check_both_goals_count(achieved, desired, explained)
        rest = reward - explained
        if self._wrapper and np.mean(np.abs(rest) > _ROUNDING * np.abs(reward).max()) > 0.01:
            raise ValueError(
                f"The env's rewards are not what its compute_reward gives, and {self._wrapper} may be why. hindsight "
                "needs them to agree: remove that wrapper, as the agent scales rewards and observations by itself, or "
                "give the wrapper a compute_reward of its own."
            )
        if len(reward) >= _ENOUGH_STEPS and np.mean(endings & ~terminated) > 0.5:
            raise ValueError(
                "The env's compute_terminated is True for most steps that ended nothing. hindsight needs it to depend "
                "on its two goals alone."
            )
        ends_from, ended = np.full(len(reward), np.inf), terminated & ~endings
        if ended.any():
            # An ending at the real goal is a success that the env has no compute_terminated for.
            success = self.rewards(desired[ended], desired[ended])
            ends_from[ended] = np.where(explained[ended] >= success, success, -np.inf)
        return Unexplained(rest, ends_from)

    def _check_both_goals_count(self, achieved: np.ndarray, desired: np.ndarray, explained: np.ndarray) -> None:
        """Replacing either goal by the other makes a success, which must sometimes earn another reward."""
        apart = int((achieved != desired).reshape(len(achieved), -1).any(axis=1).sum())
        for name in list(self._unproven):
            other = desired if name == "achieved_goal" else achieved
            if (self.rewards(other, other) != explained).any():
                del self._unproven[name]
            else:
                self._unproven[name] += apart
        if ignored := [name for name, steps in self._unproven.items() if steps >= _ENOUGH_STEPS]:
            raise ValueError(
                f"The env's compute_reward ignores its {' and its '.join(ignored)}: a goal that is reached earns the "
                "same as one that is missed. hindsight needs it to compute the reward from the two goals that it is "
                "given, and not from info, which is empty, or from the env's own state."
            )


class RestCheck:
    """Refuses an unexplained reward that depends on the goal, as a bonus or a scaled reward does.

    It is for a new agent, whose random actions cost the same near the goal and far from it. A trained one's do not.
    """

    def __init__(self) -> None:
        self._steps: np.ndarray | None = np.zeros((0, 2))
        """The explained and the unexplained reward of the first steps and the latest, until the verdict."""

    def see(self, explained: np.ndarray, rest: np.ndarray) -> None:
        if self._steps is None:
            return
        steps = np.concatenate([self._steps, np.stack([explained, rest], axis=1)])
        steps = np.concatenate([steps[:_KEPT_STEPS], steps[_KEPT_STEPS:][-_KEPT_STEPS:]])
        is_near = steps[:, 0] > steps[:, 0].mean()
        near, far = steps[is_near, 1], steps[~is_near, 1]
        if len(near) < _ENOUGH_NEAR_THE_GOAL or len(far) < _ENOUGH_STEPS:
            self._steps = steps
            return
        rounding = _ROUNDING * np.abs(steps).max()
        if not far.min() - rounding <= np.median(near) <= far.max() + rounding:
            self._steps = steps[:0]  # The next fit may have a mended env.
            raise ValueError(
                f"The env's step pays {np.median(near):+.3g} beside its compute_reward near the goal, and "
                f"{np.median(far):+.3g} far from it. hindsight needs compute_reward to give all of the reward that "
                "depends on the goal, with any bonus and at the same scale."
            )
        self._steps = None


def _ask(find: Find, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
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


def _transforming_wrapper(find: Find) -> str | None:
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
    layers = layers_of(env) if isinstance(env, gym.Env) else [env]
    attributes = [(vars(x), name, value) for x in layers for name, value in getattr(x, "__dict__", {}).items()]
    goals = [(x, x.copy()) for *_, x in attributes if isinstance(x, np.ndarray) and x.shape == goal_shape]
    generators = [(x.bit_generator, x.bit_generator.state) for *_, x in attributes if type(x) is np.random.Generator]
    try:
        yield
    finally:
        for holder, name, value in attributes:
            holder[name] = value
        for generator, state in generators:
            generator.state = state
        for goal, before in goals:
            if goal.flags.writeable:
                goal[...] = before
