"""What GAIL needs to know of the episodes in its demonstrations: how they start, go on and end."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.logs.demonstrations import Demonstrations
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Nest


def pairs(demonstrations: Demonstrations, env_spaces: EnvSpaces) -> tuple[Nest, Nest]:
    """Observations and actions as the env has them. It refuses demonstrations that do not fit."""
    observations = demonstrations._in_space("observations", env_spaces.observation)
    return observations, demonstrations._in_space("actions", env_spaces.action)


def ending_rate(demonstrations: Demonstrations, time_limit: int | None) -> float | None:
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
    def of(cls, demonstrations: Demonstrations, env_spaces: EnvSpaces) -> "LoggedEpisodes":
        (observations, actions), episodes = pairs(demonstrations, env_spaces), demonstrations.episodes
        rows = np.arange(len(demonstrations))
        if demonstrations.next_observations is not None:
            successors = demonstrations._in_space("next_observations", env_spaces.observation)
            goes_on = _chained(observations, successors) if episodes is None else np.diff(episodes) == 0
        elif episodes is not None:
            successors, goes_on = None, np.diff(episodes) == 0
        else:
            raise ValueError(
                "To learn a simulator, GAIL must know what each step led to: give from_csv `episode` or "
                "`next_state`, or from_arrays `episodes` or `next_observations`."
            )
        if demonstrations.terminated is not None:
            goes_on &= ~demonstrations.terminated[:-1]
        starts = np.append(True, ~goes_on)
        elapsed = rows - np.maximum.accumulate(rows * starts)
        if successors is None:
            rows = np.flatnonzero(goes_on)
            successors = pick_rows(observations, rows + 1)
        if not len(rows):
            raise ValueError("Every logged episode has only one row, so the log shows no transition to learn from.")
        firsts, longest = pick_rows(observations, starts), int(elapsed.max()) + 1
        return cls(pick_rows(observations, rows), pick_rows(actions, rows), successors, elapsed[rows], firsts, longest)

    def stretches(self, horizon: int) -> tuple[Nest, np.ndarray]:
        """The first state and the length of each piece, when episodes are cut every `horizon` steps."""
        firsts = np.flatnonzero(self.elapsed % horizon == 0)
        return pick_rows(self.observations, firsts), np.diff(firsts, append=len(self.elapsed))


def _chained(observations: Nest, successors: Nest) -> np.ndarray:
    """Whether each row but the last led to the row after it."""
    leaves = zip(tf.nest.flatten(observations), tf.nest.flatten(successors), strict=True)
    return np.all([(now[1:] == then[:-1]).all(axis=tuple(range(1, now.ndim))) for now, then in leaves], axis=0)
