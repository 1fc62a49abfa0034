"""Numbers from the env's `info`, for each step or summed up for each episode."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.core.constraints import Limit
from tfagents_lite.envs.host.greedy_episodes import GreedyEpisodes
from tfagents_lite.reading.numbers import as_number

STRAYED, VERSUS_RANDOM = "share_outside_log", "return_versus_random"
UNASKED = {"is_success": "success_rate", STRAYED: STRAYED, VERSUS_RANDOM: VERSUS_RANDOM}
"""Keys that are taken from an episode's last info wherever they are, and their names in the logs."""
GREEDY, CHANGE = "(greedy)", " (change)"
"""What a constraint asks for at each step beside plain keys: whether the next action is to be greedy, and as
`key + CHANGE` how far a number has moved in that step."""
LIVES, LOST_LIFE = "lives", "(lost life)"
"""The key that ALE has, and whether its number has fallen in a step."""
_TAKEN = ("epoch", "env_steps", "episodes", "episode_return", "episode_length", "loss", "steps_per_second")
_REDUCERS: dict[str, Any] = {"last": lambda _, new: new, "sum": float.__add__, "mean": float.__add__, "max": max}


def check(given: Any, name: str = "info_metrics") -> dict[str, str]:
    """The argument `info_metrics`, as each key's way of being summed up."""
    if not isinstance(given, Mapping):
        keys = [given] if isinstance(given, str) else given or ()
        given = dict.fromkeys(checks.sequence(lambda _, key: key)("info_metrics", keys), "last")
    for key, how in given.items():
        checks.instance(str, "a key of the env's info")("each item of info_metrics", key)
        checks.one_of(*_REDUCERS)(f"info_metrics[{key!r}]", how)
        if key in _TAKEN:
            raise ValueError(f"{name} cannot have {key!r}, which the logs use already: rename it in the env.")
    return dict(given)


def with_limits(wanted: dict[str, str], *constraints: Mapping[str, Limit]) -> dict[str, str]:
    """`info_metrics`, and the figures that some agents' limits are on."""
    for limits in constraints:
        figures = check({key: x.per_episode for key, x in limits.items()}, "constraints")
        for key, how in figures.items():
            if wanted.get(key, how) != how:
                raise ValueError(
                    f"{key!r} has a limit on its {how}, so it cannot also be reported by its {wanted[key]}: leave it "
                    "out of info_metrics, or give it a second name in the env's info."
                )
        wanted = wanted | figures
    return wanted


def _required(key: str, info: Mapping[str, Any], reader: str) -> float:
    if key not in info:
        raise ValueError(
            f"A {reader} reads info[{key!r}], but a step's info has only {list(info)}."
            f"{checks.suggestion(key, map(str, info))} For an event that is rare, give 0 in the other steps."
            + (' For a figure that an episode ends with, limit its "last" value.' if reader == "constraint" else "")
        )
    if (number := as_number(info[key])) is None or not abs(number) <= np.finfo(np.float32).max:
        raise ValueError(f"info[{key!r}] must be one finite number for a {reader}, not {reprlib.repr(info[key])}.")
    return number


class Tally:
    """Follows the episodes of several envs. A stepper calls `see` while it is `watching`, and `end` always.

    Attributes:
        names: all that its episodes may report.
        latest: for each env, the figures of the last episode that ended.
        of_last_step: for each key that is wanted at `each_step`, every env's latest value.
        steps: how many it has seen.
        finished: those of every episode since it was last emptied, if it is a list.
    """

    def __init__(self, count: int, longest_episode: int) -> None:
        self._longest_episode = longest_episode
        self.latest: list[dict[str, float]] = [{} for _ in range(count)]
        self.finished: list[dict[str, float]] | None = None
        self.track({})

    def track(self, wanted: dict[str, str], each_step: Sequence[str] = ()) -> None:
        self._wanted, self.names, self.watching = wanted, dict.fromkeys(wanted), True
        self.of_last_step = {key: np.zeros(len(self.latest), np.float32) for key in each_step}
        self._unseen, self.steps = set(wanted), 0
        self._greedy = GreedyEpisodes(len(self.latest)) if GREEDY in each_step else None
        if self._greedy:
            self.of_last_step[GREEDY] = self._greedy.acts_greedily
        self._plain = [key for key in each_step if key != GREEDY and not key.endswith(CHANGE)]
        self._first_values = {key.removesuffix(CHANGE): (0.0, 0) for key in each_step if key.endswith(CHANGE)}
        """The mean and the count of the values with which episodes have begun."""
        self._running: list[dict[str, tuple[float, int]]] = [{} for _ in self.latest]
        self._lives: dict[int, float] = {}

    def watch_lives(self) -> None:
        self.of_last_step.setdefault(LOST_LIFE, np.zeros(len(self.latest), np.float32))
        self.watching = True

    def restart(self) -> None:
        self._running, self._lives = [{} for _ in self.latest], {}
        if self._greedy:
            self._greedy.restart()

    def see(self, env: int, info: Mapping[str, Any]) -> None:
        if not self.steps:  # So that a key has its column from the first epoch on.
            self.names |= {name: None for key, name in UNASKED.items() if key in info}
            self.watching = bool(self._wanted or self.of_last_step)
        self.steps, running = self.steps + 1, self._running[env]
        for key in self._plain:
            reader = "constraint" if self._greedy and key in self._wanted else "reward stream"
            self.of_last_step[key][env] = _required(key, info, reader)
        if LOST_LIFE in self.of_last_step:
            self._count_lives(env, info)
        if self._greedy:
            self._greedy.step(env)
            for key in self._first_values:  # A last value need be in no info but the last.
                self.of_last_step[key + CHANGE][env] = self._change(env, key, info) if key in info else 0.0
        for key, how in self._wanted.items():
            if key not in info:
                continue
            if (number := as_number(info[key])) is None:
                raise ValueError(f"info[{key!r}] must be one number for info_metrics, not {reprlib.repr(info[key])}.")
            self._unseen.discard(key)
            if not math.isnan(number):
                so_far, count = running.get(key, (0.0, 0))
                running[key] = _REDUCERS[how](so_far, float(number)) if count else float(number), count + 1
        if self.steps > self._longest_episode * len(self.latest):
            self._require_all(info)

    def end(self, env: int, info: Mapping[str, Any]) -> None:
        for key in self._first_values:
            _required(key, info, "constraint")
        self._require_all(info)
        figures = {name: as_number(info[key]) for key, name in UNASKED.items() if key in info}
        self.latest[env] = {name: float(x) for name, x in figures.items() if x is not None} | self.so_far(env)
        self._running[env] = {}
        self._lives.pop(env, None)
        if self.finished is not None and self.latest[env]:
            self.finished.append(
                self.latest[env] | {GREEDY: self._greedy.end(env)} if self._greedy else self.latest[env]
            )

    def add(self, figures: dict[str, float]) -> None:
        """For an episode that had no step."""
        if self.finished is not None:
            self.finished.append(figures)

    def so_far(self, env: int) -> dict[str, float]:
        """The figures of an episode that is under way."""
        figures = {key: 0.0 if how == "sum" else math.nan for key, how in self._wanted.items()}
        for key, (value, count) in self._running[env].items():
            figures[key] = value / count if self._wanted[key] == "mean" else value
        return figures

    def drain(self) -> list[dict[str, float]]:
        """A row of NaN that has every name, and then the episodes that have ended since the last call."""
        finished, self.finished = self.finished or [], []
        return [dict.fromkeys(self.names, math.nan), *finished]

    def _count_lives(self, env: int, info: Mapping[str, Any]) -> None:
        if (lives := as_number(info.get(LIVES))) is None:
            raise ValueError(
                f'episodic_life=True needs a number as info["lives"], but the info is {reprlib.repr(info)}: '
                "pass episodic_life=False."
            )
        self.of_last_step[LOST_LIFE][env], self._lives[env] = lives < self._lives.get(env, lives), lives

    def _change(self, env: int, key: str, info: Mapping[str, Any]) -> float:
        """An episode's first value is measured from the usual first one, which no action can be blamed for."""
        number = float(_required(key, info, "constraint"))
        if key in self._running[env]:
            return number - self._running[env][key][0]
        mean, count = self._first_values[key]
        self._first_values[key] = mean, _ = mean + (number - mean) / (count + 1), count + 1
        return number - mean

    def _require_all(self, info: Mapping[str, Any]) -> None:
        for key in sorted(self._unseen):
            hint = checks.suggestion(key, map(str, info))
            raise ValueError(
                f"info_metrics or constraints has {key!r}, but the env's info has not had it: its keys are "
                f"{list(info)}.{hint} For an event that is rare, give 0 in the other steps."
            )
