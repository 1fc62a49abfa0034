"""What an env with Gymnasium-Robotics' goal interface says of goals that it never set, and whether that can be used."""

from typing import Any, NamedTuple

import numpy as np

from tfagents_lite import spaces
from tfagents_lite.reading import goal_methods
from tfagents_lite.reading.members import RUN_BESIDE_ENV
from tfagents_lite.spaces import ACHIEVED, DESIRED

_ENOUGH_STEPS, _ENOUGH_NEAR_THE_GOAL = 200, 16
"""How many real steps a check needs for its verdict."""
_KEPT_STEPS = 10_000
_ROUNDING = 1e-4


class Unexplained(NamedTuple):
    """What the real goal does not explain of each real step, and so holds for any goal."""

    reward: np.ndarray
    """Such as a cost of fuel."""
    ends_from: np.ndarray
    """The least `compute_reward` at which the step ends its episode: -inf for a crash, and inf for no ending."""


class Goals:
    def __init__(self, env_spaces: spaces.EnvSpaces, method: goal_methods.Find) -> None:
        keys = getattr(env_spaces.observation, "spaces", ())
        missing = [
            f"observation[{key!r}]" for key in (ACHIEVED, DESIRED) if not isinstance(keys, dict) or key not in keys
        ]
        if not method("compute_reward"):
            missing.append("a method compute_reward(achieved_goal, desired_goal, info)")
        if missing:
            raise ValueError(f"hindsight needs an env with goals, and this one lacks {' and '.join(missing)}.")
        achieved, desired = (env_spaces.observation[key] for key in (ACHIEVED, DESIRED))
        if not isinstance(achieved, spaces.ARRAY_SPACES) or achieved.shape != desired.shape:
            raise ValueError(f"hindsight needs goals that are arrays of one shape, not {achieved} and {desired}.")
        if spaces.is_screen(achieved):
            raise ValueError("hindsight cannot take goals that are screens: describe them in a few numbers.")
        self._run: Any = method(RUN_BESIDE_ENV) or (lambda function, *arguments: function(method, *arguments))
        self._wrapper = self._run(goal_methods.transforming_wrapper)
        self._unproven = {"achieved_goal": 0, "desired_goal": 0}
        """The arguments that have never changed `compute_reward`'s answer, and in how many steps they might have."""

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if (rewards := self._run(goal_methods.ask, "compute_reward", achieved, desired)) is None:
            raise ValueError("hindsight needs the env's compute_reward, which is not implemented.")
        return rewards

    def endings(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """All False for an env that does not say."""
        endings = self._run(goal_methods.ask, "compute_terminated", achieved, desired)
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
