"""The episodes among a live system's steps, which are sorted by the number of their episode and then by time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def chained(observations: Sequence[np.ndarray], successors: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each row but the last led to the row after it. Both have one array for each leaf."""
    leaves = zip(observations, successors, strict=True)
    return np.all([(now[1:] == then[:-1]).all(axis=tuple(range(1, now.ndim))) for now, then in leaves], axis=0)


def goes_on(steps: Any, observations: Sequence[np.ndarray], successors: Sequence[np.ndarray]) -> np.ndarray:
    """Whether the next row is of the same episode. With no name for that, it must start where this one ended.

    Args:
        steps: has the arrays "episode", "named", "terminated" and "truncated".
        observations: one array for each leaf, as are the `successors`.
    """
    same = (np.diff(steps["episode"]) == 0) & (chained(observations, successors) | steps["named"][1:])
    return np.append(same, False) & ~steps["terminated"] & ~steps["truncated"]


def episode_batches(steps: Any, goes_on: np.ndarray, times: np.ndarray) -> Mapping[str, np.ndarray]:
    """What a log says of its episodes, if they are known. `steps` has "step" too."""
    # An unnamed step that neither ends nor leads to the next was interleaved with others, in unknown episodes.
    is_loose = ~(goes_on | steps["named"] | steps["terminated"] | steps["truncated"])
    if is_loose[times < times.max()].any():
        return {}
    episodes = np.append(0, np.cumsum(~goes_on[:-1]))
    places = np.arange(len(episodes)) - np.searchsorted(episodes, episodes)
    counted = np.where(steps["named"], steps["step"], places)
    return {"episodes": episodes, "steps": counted, "truncated": steps["truncated"].copy()}
