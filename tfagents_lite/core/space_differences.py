"""The one rule for when a policy for one space can run on another."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from tfagents_lite.core import nests
from tfagents_lite.core.spaces import ARRAY_SPACES, bounds, has_pixels, image_axes, leaves, value_range


def difference(
    role: str, ours: gym.Space, theirs: gym.Space, standardized: bool = True, inferred: bool = False
) -> str | None:
    """The first thing that a policy for the "observation" or "action" space `ours` uses, and `theirs` has otherwise.

    That is the keys, kinds and shapes of the leaves, their categories, the bounds of actions, and the range of
    images that are scaled by it. Other bounds may differ, and so may dtypes, which are converted at each step.
    If `ours` was only `inferred` from a log's arrays, `theirs` need only be a space that they could have come from.
    """
    others = {leaf.path: leaf for leaf in leaves(theirs)}
    for leaf in leaves(ours):
        if leaf.path not in others:
            return f"{leaf.name(role)} is missing" if leaf.path else f"{role} is nested"
        space, other = leaf.space, others.pop(leaf.path).space
        if leaf.is_list or isinstance(other, nests.Packed):
            if found := _list_difference(space, other, standardized, inferred):
                return leaf.name(role) + found
            continue
        if inferred and _could_come_from(role, space, other):
            continue
        found = _form_difference(space, other)
        if not found and isinstance(space, Box):
            if role == "action":
                found = _action_difference(space, other)
            elif has_pixels(space) or (image_axes(space) and not standardized):
                found = _range_difference(space, other)
        if found:
            return leaf.name(role) + found
    return next((f"{leaf.name(role)} is extra" for leaf in others.values()), None)


def _list_difference(ours: Any, theirs: Any, standardized: bool, inferred: bool) -> str | None:
    kinds = [type(x.original if isinstance(x, nests.Packed) else x).__name__ for x in (ours, theirs)]
    if type(ours) is not type(theirs) or ours.is_graph != theirs.is_graph:
        return f" is a {kinds[1]}, not a {kinds[0]}"
    if not ours.is_graph and isinstance(ours.tables[0].space, Tuple) and ours.original.stack != theirs.original.stack:
        return f" has stack={theirs.original.stack}, not {ours.original.stack}"  # Both forms are tuples of tuples.
    for name, own, other in zip(("item", "edge"), ours.tables, theirs.tables, strict=False):
        if found := difference("observation", own.space, other.space, standardized, inferred):
            return f"'s {name}{found.removeprefix('observation')}"
    return None


def _could_come_from(role: str, ours: Any, theirs: Any) -> bool:
    if ours.shape != theirs.shape:
        return False
    (low, high), (their_low, their_high) = (np.array(value_range(space), np.float64) for space in (ours, theirs))
    if ours.dtype.kind != "f":
        # Inferred categories begin at 0 even if the logged ones do not, so only an action's lowest must be theirs.
        inside = (high <= their_high).all() and (role == "observation" or (low >= their_low).all())
        return bool(inside) and (role == "action" or theirs.dtype.kind != "f")
    if role == "observation":
        return True
    # Actions may have been logged before the env clipped them, but with little overlap they are in other units.
    overlap = np.minimum(high, their_high) - np.maximum(low, their_low)
    return theirs.dtype.kind == "f" and bool((overlap >= (high - low) / 4).all())


def _form_difference(ours: Any, theirs: Any) -> str | None:
    kind = next(kind for kind in ARRAY_SPACES if isinstance(ours, kind))
    if not isinstance(theirs, kind):
        return f" is a {type(theirs).__name__}, not a {kind.__name__}"
    if ours.shape != theirs.shape:
        return f" has shape {theirs.shape}, not {ours.shape}"
    if kind is Discrete or kind is MultiDiscrete:
        return _first_unequal(ours, theirs, "n" if kind is Discrete else "nvec", "start")
    return None


def _action_difference(ours: Box, theirs: Box) -> str | None:
    if (ours.dtype.kind == "f") != (theirs.dtype.kind == "f"):
        return f" holds {theirs.dtype}, not {ours.dtype}"
    # 0.1 is another number in float32 than in float64, so bounds are compared at the lower precision.
    dtype = min(ours.dtype, theirs.dtype, key=lambda x: x.itemsize) if ours.dtype.kind == "f" else np.float64
    with np.errstate(over="ignore"):
        same = np.equal(np.array(bounds(ours), dtype), np.array(bounds(theirs), dtype))
    return _first_unequal(ours, theirs, "low", "high", same=same)


def _range_difference(ours: Box, theirs: Box) -> str | None:
    """An image is scaled from its lowest bound to its highest, unless it is unbounded."""
    ranges = np.array([[space.low.min(), space.high.max()] for space in (ours, theirs)], np.float64)
    if not np.isfinite(bounds(ours)).all() or np.allclose(ranges[0], ranges[1], rtol=1e-6, atol=0):
        return None
    return f"{_first_unequal(ours, theirs, 'low', 'high')}, and the policy scales this image by its bounds"


def _first_unequal(ours: Any, theirs: Any, *names: str, same: np.ndarray | None = None) -> str | None:
    """The first element in which two spaces' arrays differ, as in `.high[3] is 1.5, not 1.0`."""
    for position, name in enumerate(names):
        wanted, found = np.asarray(getattr(ours, name)), np.asarray(getattr(theirs, name))
        unequal = wanted != found if same is None else ~same[position]
        if unequal.any():
            index = np.unravel_index(unequal.argmax(), wanted.shape)
            return f".{name}{[int(x) for x in index] or ''} is {found[index]!s}, not {wanted[index]!s}"
    return None
