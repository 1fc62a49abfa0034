"""An env's two spaces, as an agent sees them."""

from __future__ import annotations

import functools
import math
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from tfagents_lite.core import nests, spaces
from tfagents_lite.core.lists import (
    MOST_ITEMS,
    ListLeaf,
    Path,
    find_lists,
    path_of,
    picks_and_places,
    places_in_dtype,
    row_space,
)
from tfagents_lite.core.space_differences import difference
from tfagents_lite.core.spaces import ACHIEVED, DESIRED, MASK_KEY, Leaf, leaves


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
    cnn: str = field(default="nature", compare=False)
    """The agent's argument of that name, which its policy, its bonus and its auxiliary tasks all follow."""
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

    @functools.cached_property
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
        if not self.lists[-1].rows:
            return picks_and_places(self.action)[1]
        return min(MOST_ITEMS, places_in_dtype(self.action))

    @property
    def candidates_hint(self) -> str:
        """A sentence for a message, if an agent that picks from none of its lists perhaps should."""
        if self.picks or not self.lists or not spaces.mask_size(self.action):
            return ""
        return f" If the action is a place in {self.lists[-1].name('observation')}, name that in candidates=..."

    @property
    def observation_size(self) -> float:
        """How many numbers an observation is to a network. With a list, there is no bound."""
        return math.inf if self.lists else gym.spaces.flatdim(self.observation)

    @property
    def has_image(self) -> bool:
        return any(spaces.image_axes(leaf.space) for leaf in leaves(self.rest))

    @property
    def has_screen(self) -> bool:
        return any(spaces.is_screen(leaf.space) for leaf in leaves(self.rest))

    @property
    def has_only_pictures(self) -> bool:
        """Whether there are screens, and all hold brightnesses. Other numbers, such as ids, cannot be averaged."""
        screens = [leaf.space for leaf in leaves(self.observation) if spaces.is_screen(leaf.space)]
        return bool(screens) and all(map(spaces.is_picture, screens)) and not self.lists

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
            like: Any = theirs.get(leaf.path)
            if any(leaf.path[: len(path)] == path for path in paths) and _has_rows(leaf.space) and _has_rows(like):
                observation = nests.replaced(observation, leaf.path, _with_rows(leaf.space, like.shape))
        action = self.action
        if roles.picks and type(action) is type(other.action) and action.shape == other.action.shape:
            sizes = other.action.n if isinstance(action, Discrete) else other.action.nvec
            action = type(action)(sizes, start=action.start, dtype=action.dtype)
        return replace(self, observation=observation, action=action)

    def _check_candidates(self) -> None:
        places, leaf = picks_and_places(self.action)[1], self.lists[-1]
        if leaf.rows and leaf.rows != places:
            raise ValueError(
                f"{leaf.name('observation')} has {leaf.rows} rows, so they cannot be the candidates of {self.action}. "
                "Each action must have a row, along the first axis: give one to an action such as waiting too."
            )
        if any(x.path[:1] == (MASK_KEY,) for x in self.lists):
            raise ValueError(
                f"observation[{MASK_KEY!r}] cannot be a list: make it a MultiBinary({places}), or give the mask in the "
                "info, where it may be as long as the candidates."
            )

    def to_json(self) -> dict[str, Any]:
        both = {"observation": spaces.to_json(self.observation), "action": spaces.to_json(self.action)}
        inferred = {"inferred": list(self.inferred)} if self.inferred else {}
        return {**both, "time_limit": self.time_limit, **inferred}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> EnvSpaces:
        observation, action = spaces.from_json(description["observation"]), spaces.from_json(description["action"])
        return cls(observation, action, description["time_limit"], inferred=tuple(description.get("inferred", ())))

    def describe(self) -> dict[str, Any]:
        """The spaces and the roles of their lists, as an export and a journal hold them."""
        return {
            "observation_space": spaces.to_json(self.observation),
            "action_space": spaces.to_json(self.action),
            "candidates": self.candidates,
            "sets": self.sets,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> EnvSpaces:
        observation, action = (spaces.from_json(description[f"{role}_space"]) for role in ("observation", "action"))
        return cls(observation, action).with_roles(description["candidates"], description["sets"])


def check_usable(space: gym.Space, role: str) -> None:
    """Refuses a space with a leaf that is not an array of a fixed shape, or in an observation a list of those."""
    if not isinstance(space, gym.Space):
        raise TypeError(f"The env's {role}_space must be a Gymnasium space, not {space!r}.")
    if not leaves(space):
        raise ValueError(f"The env's {role} space is empty.")
    for leaf in leaves(space):
        if leaf.is_list and role == "observation":
            _check_items(leaf)
        elif not isinstance(leaf.space, spaces.ARRAY_SPACES):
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
            if not isinstance(part.space, spaces.ARRAY_SPACES):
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
    low, high = (np.broadcast_to(x, shape).copy() for x in spaces.value_range(row_space(space)))
    if isinstance(space, Box):
        return Box(low, high, shape, space.dtype.type)
    return MultiDiscrete(high - low + 1, start=low, dtype=space.dtype.type)
