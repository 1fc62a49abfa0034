"""What GAIL needs to know of the episodes in its demonstrations: how they start, go on and end."""

from typing import NamedTuple

import numpy as np

from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Nest


def pairs(demonstrations: Log, env_spaces: EnvSpaces) -> tuple[Nest, Nest]:
    """Observations and actions as the env has them. It refuses demonstrations that do not fit."""
    observations = demonstrations.in_space("observations", env_spaces)
    return observations, demonstrations.in_space("actions", env_spaces)


def ending_rate(demonstrations: Log, time_limit: int | None) -> float | None:
    """Real endings for each step, or None if the demonstrations do not say."""
    if demonstrations.terminated is not None:
        return float(demonstrations.terminated.mean())
    if demonstrations.episodes is None:
        return None
    return float((np.bincount(demonstrations.episodes) < (time_limit or np.inf)).sum() / len(demonstrations))


class LoggedEpisodes(NamedTuple):
    """The steps whose successor is known, episode after episode."""

    observations: Nest
    actions: Nest
    next_observations: Nest
    elapsed: np.ndarray
    """Of each of those steps, since its episode began."""
    first_observations: Nest
    longest: int
    """The number of actions in the longest episode."""

    @classmethod
    def of(cls, demonstrations: Log, env_spaces: EnvSpaces) -> "LoggedEpisodes":
        if demonstrations.next_observations is None and demonstrations.episodes is None:
            raise ValueError(
                "To learn a simulator, GAIL must know what each step led to: give from_csv `episode` or "
                "`next_state`, or from_arrays `episodes` or `next_observations`."
            )
        steps = Transitions.of(demonstrations, env_spaces)
        if not steps.has_successor.any():
            raise ValueError("Every logged episode has only one row, so the log shows no transition to learn from.")
        known = (steps.observations, steps.actions, steps.next_observations, steps.elapsed)
        firsts, longest = pick_rows(steps.observations, steps.firsts), int(steps.elapsed.max()) + 1
        return cls._make([*pick_rows(known, steps.has_successor), firsts, longest])

    def stretches(self, horizon: int) -> tuple[Nest, np.ndarray]:
        """The first state and the length of each piece, when episodes are cut every `horizon` steps."""
        firsts = np.flatnonzero(self.elapsed % horizon == 0)
        return pick_rows(self.observations, firsts), np.diff(firsts, append=len(self.elapsed))
