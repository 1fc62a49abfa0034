"""Spaces as JSON, for saved agents and exports."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, to_json(space[key])] for key in sorted(space.spaces)]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    common = {"shape": [int(size) for size in space.shape], "dtype": space.dtype.name}
    if isinstance(space, Box):
        return {"type": "Box", **common, "low": _bound_json(space.low), "high": _bound_json(space.high)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", **common}
    kind, sizes = ("Discrete", space.n) if isinstance(space, Discrete) else ("MultiDiscrete", space.nvec)
    return {"type": kind, **common, "n": sizes.tolist(), "start": space.start.tolist()}


def from_json(description: dict[str, Any]) -> gym.Space:
    kind = description["type"]
    if kind == "Dict":
        return Dict({key: from_json(part) for key, part in description["spaces"]})
    if kind == "Tuple":
        return Tuple([from_json(part) for part in description["spaces"]])
    shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"]).type
    if kind == "Box":
        low, high = (np.resize(np.array(description[side], object).astype(dtype), shape) for side in ("low", "high"))
        return Box(low, high, shape, dtype)
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    make = Discrete if kind == "Discrete" else MultiDiscrete
    return make(description["n"], start=description["start"], dtype=dtype)


def _bound_json(bound: np.ndarray) -> Any:
    """One number if all are the same, else a flat list. JSON has no infinity, so that is text."""
    uniform = (bound == bound.flat[0]).all()
    values = [str(x) if np.isinf(x) else x for x in bound.ravel()[: 1 if uniform else None].tolist()]
    return values[0] if uniform else values
