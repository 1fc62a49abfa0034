"""The values that a leaf can take, and the layout of action masks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tfagents_lite.spaces.nesting import leaves

if TYPE_CHECKING:
    from tfagents_lite.trajectory import Nest

_HUGE = 1e12
"""Bounds beyond this, such as the float32 maximum, stand for "unbounded"."""


def categories(space: Discrete | MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """The number of values and the first value of each component, flattened."""
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(space.start).astype(np.int64)


def value_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each element of a leaf."""
    if isinstance(space, Box):
        return space.low, space.high
    if isinstance(space, MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    sizes, starts = (side.reshape(space.shape) for side in categories(space))
    return starts, starts + sizes - 1


def equal_runs(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """The length and the value of each run of equal sizes."""
    return [(len(list(run)), int(size)) for size, run in itertools.groupby(sizes)]


def bounds(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """Low and high as float64, infinite where the space only pretends to be bounded."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    return np.where(low < -_HUGE, -np.inf, low), np.where(high > _HUGE, np.inf, high)


def finite_bounds(space: Box, widened: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """`bounds`, each moved outwards by `widened`. An open side is 2 from the other, and two are -1 and 1."""
    low, high = bounds(space)
    low, high = low - widened, high + widened
    low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
    return low, np.where(np.isfinite(high), high, low + 2)


def mask_parts(action_space: gym.Space) -> list[slice]:
    """Where each Discrete or MultiDiscrete component lies in a flat mask, which has an entry for each value."""
    choices = [leaf.space for leaf in leaves(action_space) if isinstance(leaf.space, Discrete | MultiDiscrete)]
    ends = itertools.accumulate((int(size) for space in choices for size in categories(space)[0]), initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def mask_size(action_space: gym.Space) -> int:
    return max((part.stop for part in mask_parts(action_space)), default=0)


def are_legal(action_space: gym.Space, actions: Nest, masks: np.ndarray) -> np.ndarray:
    """Whether each of a NumPy batch of env actions is allowed by its flat mask."""
    choices = [leaf for leaf in leaves(action_space) if mask_size(leaf.space)]
    taken = np.hstack([x.pick(actions).reshape(len(masks), -1) - categories(x.space)[1] for x in choices])
    places = taken.astype(np.int64) + [part.start for part in mask_parts(action_space)]
    return np.asarray(np.take_along_axis(masks, places, axis=1).all(axis=1))
