"""A space as a nest of leaves, each of which is one array."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

if TYPE_CHECKING:
    from tfagents_lite.trajectory import Nest

ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)
"""The kinds of leaf that a network can use."""


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested space."""

    path: tuple[Any, ...]
    space: Any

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
    return sum(math.prod(leaf.space.shape) * leaf.space.dtype.itemsize for leaf in leaves(space))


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
