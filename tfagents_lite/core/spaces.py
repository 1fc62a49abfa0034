"""Gymnasium spaces: their values, their JSON form, and when one can stand in for another."""

from __future__ import annotations

import functools
import itertools
import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from tfagents_lite.core import nests
from tfagents_lite.core.lists import MOST_ITEMS, ListLeaf, Path, find_lists, path_of, picks_and_places, row_space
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
    candidates: Path | None = field(default=None, compare=False)
    """Where the list is that the action picks from. Like the next, it comes from the agent's arguments."""
    sets: tuple[Path, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        check_usable(self.observation, "observation")
        check_usable(self.action, "action")
        if self.candidates is not None:
            self._check_candidates()

    def with_roles(self, candidates: Any, sets: Any) -> EnvSpaces:
        """For an agent with these arguments."""
        path = None if candidates is None else path_of(candidates)
        return replace(self, candidates=path, sets=tuple(map(path_of, sets)))

    @functools.cached_property
    def lists(self) -> list[ListLeaf]:
        """With the candidates last."""
        return find_lists(self.observation, self.candidates, self.sets)

    @property
    def picks(self) -> int:
        """How many of the candidates an action takes. It is 0 if there are none."""
        return 0 if self.candidates is None else picks_and_places(self.action)[0]

    @property
    def rest(self) -> Any:
        """The space of what is in no list. The mask of the candidates belongs to them, and so is not here."""
        is_mask_apart = self.picks and self.mask_in_observation
        return nests.without(self.observation, [x.path for x in self.lists] + ([(MASK_KEY,)] if is_mask_apart else []))

    @property
    def at_any_length(self) -> EnvSpaces:
        """As a trained policy takes them: rows are a `Sequence`, and a mask of candidates is not in the observation."""
        observation = self.observation
        for leaf in self.lists:
            observation = nests.replaced(observation, leaf.path, leaf.space.original)
        if self.picks and isinstance(observation, Dict):
            observation = Dict({key: part for key, part in observation.spaces.items() if key != MASK_KEY})
        return replace(self, observation=observation)

    @property
    def most_candidates(self) -> int:
        """That a trained policy takes. A `Sequence` or a `Graph` has said so by its action space, and rows have not."""
        return MOST_ITEMS if self.lists[-1].rows else picks_and_places(self.action)[1]

    @property
    def observation_size(self) -> float:
        """How many numbers an observation is to a network. With a list, there is no bound."""
        return math.inf if self.lists else gym.spaces.flatdim(self.observation)

    @property
    def has_image(self) -> bool:
        return any(image_axes(leaf.space) for leaf in leaves(self.rest))

    @property
    def has_screen(self) -> bool:
        return any(is_screen(leaf.space) for leaf in leaves(self.rest))

    @property
    def is_small(self) -> bool:
        """Whether an observation and an action together are at most 8 numbers."""
        return self.observation_size + gym.spaces.flatdim(self.action) <= 8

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
        """Refuses `other` if it has a `difference` from these spaces. Its lists may have other lengths."""
        if self.lists:
            other = other._resized_like(self)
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
        resized = built_for._resized_like(self) if built_for.lists else built_for
        return replace(resized, time_limit=self.time_limit, is_atari=self.is_atari, game=self.game)

    def _resized_like(self, other: EnvSpaces) -> EnvSpaces:
        """With as many rows and places as `other` has, wherever one of the two says that their number is free."""
        roles = self if self.candidates is not None or self.sets else other
        paths = [leaf.path for leaf in roles.lists if leaf.rows]
        paths += [(MASK_KEY,)] if roles.picks else []
        theirs, observation = {leaf.path: leaf.space for leaf in leaves(other.observation)}, self.observation
        for leaf in leaves(observation):
            like = theirs.get(leaf.path)
            if any(leaf.path[: len(path)] == path for path in paths) and _has_rows(leaf.space) and _has_rows(like):
                observation = nests.replaced(observation, leaf.path, _with_rows(leaf.space, like.shape))
        action = self.action
        if roles.picks and type(action) is type(other.action) and action.shape == other.action.shape:
            sizes = other.action.n if isinstance(action, Discrete) else other.action.nvec
            action = type(action)(sizes, start=action.start, dtype=action.dtype)
        return replace(self, observation=observation, action=action)

    def _check_candidates(self) -> None:
        (picks, places), leaf = picks_and_places(self.action), self.lists[-1]
        if leaf.rows and not picks <= leaf.rows <= places:
            raise ValueError(
                f"{leaf.name('observation')} has {leaf.rows} rows, so they cannot be the candidates of {self.action}. "
                "Each item must be a row, along the first axis."
            )
        if any(x.path[:1] == (MASK_KEY,) for x in self.lists):
            raise ValueError(
                f"observation[{MASK_KEY!r}] cannot be a list: make it a MultiBinary({places}), or give the mask in the "
                "info, where it may be as long as the candidates."
            )

    def to_json(self) -> dict[str, Any]:
        spaces = {"observation": to_json(self.observation), "action": to_json(self.action)}
        inferred = {"inferred": list(self.inferred)} if self.inferred else {}
        return {**spaces, "time_limit": self.time_limit, **inferred}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> EnvSpaces:
        observation, action = from_json(description["observation"]), from_json(description["action"])
        return cls(observation, action, description["time_limit"], inferred=tuple(description.get("inferred", ())))


def tensor_specs(space: gym.Space, batch: int | None = None) -> Nest:
    import tensorflow as tf  # Late, because the processes of an AsyncVectorEnv import this module too.

    return map_leaves(lambda leaf: tf.TensorSpec([batch, *leaf.space.shape], leaf.space.dtype), space)


def bytes_of(space: gym.Space) -> int:
    """The size of one value, without the items of its lists."""
    return sum(leaf.size * leaf.space.dtype.itemsize for leaf in leaves(space))


def check_usable(space: gym.Space, role: str) -> None:
    """Refuses a space with a leaf that is not an array of a fixed shape, or in an observation a list of those."""
    if not isinstance(space, gym.Space):
        raise TypeError(f"The env's {role}_space must be a Gymnasium space, not {space!r}.")
    if not leaves(space):
        raise ValueError(f"The env's {role} space is empty.")
    for leaf in leaves(space):
        if leaf.is_list and role == "observation":
            _check_items(leaf)
        elif not isinstance(leaf.space, ARRAY_SPACES):
            kind = type(leaf.space.original if leaf.is_list else leaf.space).__name__
            wrapper = "FilterObservation" if leaf.path else "TransformObservation"
            wrapper = wrapper if role == "observation" else "TransformAction"
            raise ValueError(
                f"{leaf.name(role)} is a {kind} space, which a network cannot use: "
                f"drop or convert it with gymnasium.wrappers.{wrapper}."
            )


def _check_items(leaf: Leaf) -> None:
    original = leaf.space.original
    for space in (original.node_space, original.edge_space) if leaf.space.is_graph else (original.feature_space,):
        parts = [] if space is None else leaves(space)
        if space is not None and not any(x.space.shape is None or x.size for x in parts):
            raise ValueError(f"The items of {leaf.name('observation')} are empty.")
        for part in parts:
            if not isinstance(part.space, ARRAY_SPACES):
                raise ValueError(
                    f"The items of {leaf.name('observation')} hold {part.space}, which a network cannot use. An item "
                    "is a nest of Box, Discrete, MultiDiscrete and MultiBinary: give text as a Box of token ids."
                )


def _has_rows(space: Any) -> bool:
    return isinstance(space, Box | MultiBinary | MultiDiscrete) and bool(space.shape)


def _with_rows(space: Any, like: tuple[int, ...]) -> gym.Space:
    """With the first axis of the shape `like`."""
    shape = (like[0], *space.shape[1:])
    if shape == space.shape:
        return space
    if isinstance(space, MultiBinary):
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    low, high = (np.broadcast_to(x, shape).copy() for x in value_range(row_space(space)))
    if isinstance(space, Box):
        return Box(low, high, shape, space.dtype.type)
    return MultiDiscrete(high - low + 1, start=low, dtype=space.dtype.type)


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
