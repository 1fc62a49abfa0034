"""Gymnasium spaces as nests of leaves: their values, their JSON form, and when one can stand in for another."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

if TYPE_CHECKING:
    from tfagents_lite.core.trajectory import Nest

ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)
"""The kinds of leaf that a network can use."""
MASK_KEY, ACHIEVED, DESIRED = "action_mask", "achieved_goal", "desired_goal"
_SCREEN_SIDE = 36
"""The smallest side that the Nature CNN's three convolutions accept."""
_PIXEL_RANGES = [(0, 1), (-1, 1), (0, 255)]
_HUGE = 1e12
"""Bounds beyond this, such as the float32 maximum, stand for "unbounded"."""


@dataclass(frozen=True)
class EnvSpaces:
    """What an agent must know of an env to build its networks."""

    observation: Any
    action: Any
    time_limit: int | None = None
    is_atari: bool = field(default=False, compare=False)
    """Whether the env is one of ALE's games. It is not saved."""
    standardized: bool = field(default=True, compare=False)
    """Whether the policy standardises small images. If not, it scales them by their bounds, as it does screens."""
    game: str | None = field(default=None, compare=False)
    """Either "turns" or "parallel" for a game of several players. Like the next, it is not saved."""
    offers_mask: bool = field(default=False, compare=False)
    """Whether a game says which actions are legal."""
    inferred: tuple[str, ...] = field(default=(), compare=False)
    """Which of "observation" and "action" are only what a log's arrays suggest. The env's own may be wider."""

    def __post_init__(self) -> None:
        check_usable(self.observation, "observation")
        check_usable(self.action, "action")

    @property
    def has_image(self) -> bool:
        return any(image_axes(leaf.space) for leaf in leaves(self.observation))

    @property
    def has_screen(self) -> bool:
        return any(is_screen(leaf.space) for leaf in leaves(self.observation))

    @property
    def is_small(self) -> bool:
        """Whether an observation and an action together are at most 8 numbers."""
        return gym.spaces.flatdim(self.observation) + gym.spaces.flatdim(self.action) <= 8

    @property
    def has_many_joints(self) -> bool:
        """Whether an action is more than 4 numbers."""
        return gym.spaces.flatdim(self.action) > 4

    @property
    def mask_in_observation(self) -> bool:
        return isinstance(self.observation, Dict) and MASK_KEY in self.observation.spaces

    @property
    def has_goals(self) -> bool:
        """Whether observations are as Gymnasium-Robotics' goal envs give them."""
        return isinstance(self.observation, Dict) and {ACHIEVED, DESIRED} <= self.observation.spaces.keys()

    def check_matches(self, other: EnvSpaces, holder: str = "The env", owner: str = "this agent was built for") -> None:
        """Refuses `other` if it has a `difference` from these spaces."""
        for role in ("observation", "action"):
            ours, theirs = getattr(self, role), getattr(other, role)
            if found := difference(role, ours, theirs, self.standardized, role in self.inferred):
                ours, theirs = (textwrap.shorten(str(space), 200) for space in (ours, theirs))
                raise ValueError(f"{holder}'s {role} space is {theirs}, but {owner} {ours}: {found}.")

    def read_as(self, built_for: EnvSpaces | None, holder: str = "The env") -> EnvSpaces:
        """This env in the spaces of the agent that is to run on it, if that has any yet."""
        if built_for is None:
            return self
        built_for.check_matches(self, holder)
        return replace(built_for, time_limit=self.time_limit, is_atari=self.is_atari, game=self.game)

    def to_json(self) -> dict[str, Any]:
        spaces = {"observation": to_json(self.observation), "action": to_json(self.action)}
        inferred = {"inferred": list(self.inferred)} if self.inferred else {}
        return {**spaces, "time_limit": self.time_limit, **inferred}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> EnvSpaces:
        observation, action = from_json(description["observation"]), from_json(description["action"])
        return cls(observation, action, description["time_limit"], inferred=tuple(description.get("inferred", ())))


# Nests of leaves


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested space."""

    path: tuple[Any, ...]
    space: Any

    @property
    def size(self) -> int:
        return math.prod(self.space.shape)

    def name(self, root: str) -> str:
        """As a message shows it: `observation['goal'][0]`."""
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Nest) -> Any:
        for key in self.path:
            value = value[key]
        return value


def leaves(space: gym.Space, path: tuple[Any, ...] = ()) -> list[Leaf]:
    """The leaves in `tf.nest` order, which sorts a Dict's keys."""
    if isinstance(space, Dict):
        return [leaf for key in sorted(space.spaces) for leaf in leaves(space[key], (*path, key))]
    if isinstance(space, Tuple):
        return [leaf for index, part in enumerate(space.spaces) for leaf in leaves(part, (*path, index))]
    return [Leaf(path, space)]


def map_leaves(function: Callable[[Leaf], Any], space: gym.Space, path: tuple[Any, ...] = ()) -> Nest:
    """Dicts and tuples shaped like `space`, with `function(leaf)` at the leaves."""
    if isinstance(space, Dict):
        return {key: map_leaves(function, space[key], (*path, key)) for key in sorted(space.spaces)}
    if isinstance(space, Tuple):
        return tuple(map_leaves(function, part, (*path, index)) for index, part in enumerate(space.spaces))
    return function(Leaf(path, space))


def pack(space: gym.Space, values: Sequence[Any]) -> Nest:
    """One value per leaf, put in the structure of `space`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), space)


def row(leaf: Leaf, batch: Nest, index: int) -> Any:
    """One element of a NumPy batch, as its space wants it: a scalar for Discrete, and an array otherwise."""
    return leaf.pick(batch)[index] if isinstance(leaf.space, Discrete) else leaf.pick(batch)[index, ...]


def rows(space: gym.Space, batch: Nest) -> list[Any]:
    """Each element of a NumPy batch."""
    if isinstance(space, Box):
        return [batch[index, ...] for index in range(len(batch))]
    parts = leaves(space)
    return [pack(space, [row(leaf, batch, index) for leaf in parts]) for index in range(len(parts[0].pick(batch)))]


def tensor_specs(space: gym.Space, batch: int | None = None) -> Nest:
    import tensorflow as tf  # Late, because the processes of an AsyncVectorEnv import this module too.

    return map_leaves(lambda leaf: tf.TensorSpec([batch, *leaf.space.shape], leaf.space.dtype), space)


def bytes_of(space: gym.Space) -> int:
    """The size of one value."""
    return sum(leaf.size * leaf.space.dtype.itemsize for leaf in leaves(space))


def check_usable(space: gym.Space, role: str) -> None:
    """Refuses a space with a leaf that is not an array of a fixed shape."""
    if not isinstance(space, gym.Space):
        raise TypeError(f"The env's {role}_space must be a Gymnasium space, not {space!r}.")
    if not leaves(space):
        raise ValueError(f"The env's {role} space is empty.")
    for leaf in leaves(space):
        if not isinstance(leaf.space, ARRAY_SPACES):
            wrapper = "FilterObservation" if leaf.path else "TransformObservation"
            wrapper = wrapper if role == "observation" else "TransformAction"
            raise ValueError(
                f"{leaf.name(role)} is a {type(leaf.space).__name__} space, which a network cannot use: "
                f"drop or convert it with gymnasium.wrappers.{wrapper}."
            )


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
    return is_screen(space) and (space.dtype == np.uint8 or (space.low.min(), space.high.max()) in _PIXEL_RANGES)


# JSON, for saved agents and exports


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


# The one rule for when a policy for one space can run on another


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
