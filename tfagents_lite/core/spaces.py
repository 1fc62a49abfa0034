"""Gymnasium spaces: their leaves' values, masks and images, and their JSON form."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from tfagents_lite.core.nests import Leaf as Leaf
from tfagents_lite.core.nests import leaves as leaves
from tfagents_lite.core.nests import map_leaves as map_leaves
from tfagents_lite.core.nests import pack as pack
from tfagents_lite.core.nests import row as row
from tfagents_lite.core.nests import rows as rows

if TYPE_CHECKING:
    from tfagents_lite.core.trajectory import Nest

ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)
"""The kinds of leaf that a network can use, alone or in the items of a list."""
MASK_KEY, ACHIEVED, DESIRED = "action_mask", "achieved_goal", "desired_goal"
_SCREEN_SIDE = 36
"""The smallest side that the Nature CNN's three convolutions accept."""
_PIXEL_RANGES = [(0, 1), (-1, 1), (0, 255)]
_OVERSHOOT = 16
"""Noise or standardising takes a pixel to a few times its bound. Other units take it to 255 times."""
_HUGE = 1e12
"""Bounds beyond this, such as the float32 maximum, stand for "unbounded"."""


def tensor_specs(space: gym.Space, batch: int | None = None) -> Nest:
    import tensorflow as tf  # Late, because the processes of an AsyncVectorEnv import this module too.

    return map_leaves(lambda leaf: tf.TensorSpec([batch, *leaf.space.shape], leaf.space.dtype), space)


def bytes_of(space: gym.Space) -> int:
    """The size of one value, without the items of its lists."""
    return sum(leaf.size * leaf.space.dtype.itemsize for leaf in leaves(space))


# The values of a leaf, and the layout of action masks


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


def spans(widths: Iterable[int]) -> list[slice]:
    """Where pieces of these widths lie when they stand side by side."""
    return [slice(start, end) for start, end in itertools.pairwise(itertools.accumulate(widths, initial=0))]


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
    return spans(int(size) for space in choices for size in categories(space)[0])


def mask_size(action_space: gym.Space) -> int:
    return max((part.stop for part in mask_parts(action_space)), default=0)


def has_floats(action_space: gym.Space) -> bool:
    """If so, the propensities of its actions may be densities, which can exceed 1."""
    return any(leaf.space.dtype.kind == "f" for leaf in leaves(action_space))


def are_legal(action_space: gym.Space, actions: Nest, masks: np.ndarray) -> np.ndarray:
    """Whether each of a NumPy batch of env actions is allowed by its flat mask."""
    choices = [leaf for leaf in leaves(action_space) if mask_size(leaf.space)]
    taken = np.hstack([x.pick(actions).reshape(len(masks), -1) - categories(x.space)[1] for x in choices])
    places = taken.astype(np.int64) + [part.start for part in mask_parts(action_space)]
    return np.asarray(np.take_along_axis(masks, places, axis=1).all(axis=1))


# Images


def image_axes(space: gym.Space) -> tuple[int, int] | None:
    """The height and width axes of a Box that holds an image. Its other axes are channels or frames."""
    if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
        return None
    shape = space.shape
    if len(shape) == 2:
        return (0, 1) if min(shape) >= (5 if space.dtype == np.uint8 else 64) else None
    channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    axes = (1, 2) if len(shape) == 4 or channels_first else (0, 1)
    return axes if min(shape[axis] for axis in axes) >= 5 else None


def image_side(space: Any) -> int:
    """The shorter side of an image, or 0 for any other leaf."""
    return min((space.shape[axis] for axis in image_axes(space) or ()), default=0)


def is_screen(space: Any) -> bool:
    """Whether a leaf is an image large enough for the Nature CNN."""
    return image_side(space) >= _SCREEN_SIDE


def has_pixels(space: Any) -> bool:
    """Whether a screen holds pixels, which are scaled by their bounds, or other numbers, which are standardised."""
    return is_screen(space) and (space.dtype == np.uint8 or is_picture(space))


def is_picture(space: Any) -> bool:
    """Whether a screen has the bounds of a brightness."""
    return is_screen(space) and (space.low.min(), space.high.max()) in _PIXEL_RANGES


def pixel_limit(space: Any) -> float | None:
    """The size beyond which a value in a picture of floats must be in other units. None for any other leaf."""
    return _OVERSHOOT * float(space.high.max()) if space.dtype.kind == "f" and is_picture(space) else None


def wrong_pixel_scale(space: Any) -> str:
    return (
        f"is far outside the bounds of {space.low.min():g} to {space.high.max():g}, by which this screen is scaled: "
        "divide the frame to fit them, or declare its true bounds for a new agent"
    )


# JSON, for saved agents and exports


def to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, to_json(space[key])] for key in sorted(space.spaces)]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    if isinstance(space, Sequence):
        return {"type": "Sequence", "items": to_json(space.feature_space), "stack": space.stack}
    if isinstance(space, Graph):
        edges = None if space.edge_space is None else to_json(space.edge_space)
        return {"type": "Graph", "nodes": to_json(space.node_space), "edges": edges}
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
    if kind == "Sequence":
        return Sequence(from_json(description["items"]), stack=description["stack"])
    if kind == "Graph":
        return Graph(from_json(description["nodes"]), description["edges"] and from_json(description["edges"]))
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
