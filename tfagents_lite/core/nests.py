"""Gymnasium spaces as nests of leaves. A leaf is an array of a fixed shape, or a list of any length."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Tuple

LIST_SPACES = (gym.spaces.Sequence, Graph)
LINK, EDGE = "edge_links", "edges"


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested space."""

    path: tuple[Any, ...]
    space: Any

    @property
    def size(self) -> int:
        return math.prod(self.space.shape)

    @property
    def is_list(self) -> bool:
        return isinstance(self.space, Packed)

    def name(self, root: str) -> str:
        """As a message shows it: `observation['goal'][0]`."""
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


class Packed:
    """Stands in for a `Sequence` or a `Graph` as the space of a leaf. Inside the library, a list is its items' bytes.

    A string of bytes is one element however long it is. So lists pass through rollouts and replays like any array,
    in as much memory as they really need, and one program serves all lengths. A graph has a second string, of edges.
    """

    dtype = np.dtype(object)

    def __init__(self, original: Any) -> None:
        self.original, self.is_graph = original, isinstance(original, Graph)
        self.shape = (2,) if self.is_graph else (1,)

    @functools.cached_property
    def tables(self) -> list[Table]:
        """The items; and of a graph the edges, each with its two nodes under `LINK` and any features under `EDGE`."""
        if not self.is_graph:
            return [Table(self.original.feature_space)]
        features = {} if self.original.edge_space is None else {EDGE: self.original.edge_space}
        return [Table(self.original.node_space), Table(Dict({LINK: Box(0, 2**31 - 1, (2,), np.int32), **features}))]

    def unpack(self, strings: Sequence[bytes]) -> Any:
        """One list as its env gives it."""
        items, *edges = (
            pack(table.space, table.columns(data)) for table, data in zip(self.tables, strings, strict=True)
        )
        if self.is_graph:
            return GraphInstance(items, edges[0].get(EDGE), edges[0][LINK])
        return items if self.original.stack else tuple(rows(self.tables[0].space, items))

    def lengths(self, batch: np.ndarray) -> np.ndarray:
        """Of the lists in `[N, *shape]`."""
        return np.fromiter(map(len, batch[:, 0]), np.int64, len(batch)) // self.tables[0].record.itemsize

    def __repr__(self) -> str:
        return repr(self.original)


class AlreadyPacked(NamedTuple):
    """In the place of a list, or of a batch of them, that the library has checked and packed itself."""

    strings: np.ndarray


class Table:
    """How items of one space are laid out as bytes: item after item, each with its leaves side by side."""

    def __init__(self, space: gym.Space) -> None:
        self.space, self.leaves = space, leaves(space)
        self.record = np.dtype([(f"leaf{i}", x.space.dtype, x.space.shape) for i, x in enumerate(self.leaves)])

    def pack(self, columns: Sequence[np.ndarray]) -> bytes:
        """Takes `[items, ...]` for each leaf, in its own dtype."""
        if len(columns) == 1:
            return columns[0].tobytes()
        records = np.empty(len(columns[0]), self.record)
        for index, column in enumerate(columns):
            records[f"leaf{index}"] = column
        return records.tobytes()

    def columns(self, data: bytes) -> list[np.ndarray]:
        records = np.frombuffer(data, self.record)
        return [records[f"leaf{index}"].copy() for index in range(len(self.leaves))]


def leaves(space: gym.Space, path: tuple[Any, ...] = ()) -> list[Leaf]:
    """The leaves in `tf.nest` order, which sorts a Dict's keys."""
    if isinstance(space, Dict):
        return [leaf for key in sorted(space.spaces) for leaf in leaves(space[key], (*path, key))]
    if isinstance(space, Tuple):
        return [leaf for index, part in enumerate(space.spaces) for leaf in leaves(part, (*path, index))]
    return [Leaf(path, Packed(space) if type(space) is not Box and isinstance(space, LIST_SPACES) else space)]


def map_leaves(function: Callable[[Leaf], Any], space: gym.Space, path: tuple[Any, ...] = ()) -> Any:
    """Dicts and tuples shaped like `space`, with `function(leaf)` at the leaves."""
    if isinstance(space, Dict):
        return {key: map_leaves(function, space[key], (*path, key)) for key in sorted(space.spaces)}
    if isinstance(space, Tuple):
        return tuple(map_leaves(function, part, (*path, index)) for index, part in enumerate(space.spaces))
    return function(leaves(space, path)[0] if isinstance(space, LIST_SPACES) else Leaf(path, space))


def pack(space: gym.Space, values: Sequence[Any]) -> Any:
    """One value per leaf, put in the structure of `space`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), space)


def row(leaf: Leaf, batch: Any, index: int) -> Any:
    """One element of a NumPy batch, as its space wants it: a scalar for Discrete, a list unpacked, or an array."""
    if isinstance(leaf.space, Discrete):
        return leaf.pick(batch)[index]
    value = leaf.pick(batch)[index, ...]
    return leaf.space.unpack(value) if leaf.is_list else value


def rows(space: gym.Space, batch: Any) -> list[Any]:
    """Each element of a NumPy batch."""
    if isinstance(space, Box):
        return [batch[index, ...] for index in range(len(batch))]
    parts = leaves(space)
    return [pack(space, [row(leaf, batch, index) for leaf in parts]) for index in range(len(parts[0].pick(batch)))]


def replaced(nest: Any, path: Sequence[Any], part: Any) -> Any:
    """A copy of a space or of a value, with another `part` at `path`."""
    if not path:
        return part
    members = nest.spaces if isinstance(nest, Dict | Tuple) else nest
    changed = replaced(members[path[0]], path[1:], part)
    if isinstance(members, tuple | list):
        members = tuple(changed if index == path[0] else x for index, x in enumerate(members))
        return Tuple(members) if isinstance(nest, Tuple) else members
    members = {**members, path[0]: changed}
    return Dict(members) if isinstance(nest, Dict) else members


def without(space: Any, paths: Sequence[tuple[Any, ...]]) -> Any:
    """What is left of a space, with each leaf still at its path. It may be an empty Dict."""
    if not paths:
        return space
    if () in paths:
        return Dict()
    members = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    left: dict[Any, Any] = {key: without(part, [path[1:] for path in paths if path[0] == key]) for key, part in members}
    return Dict({key: part for key, part in left.items() if leaves(part)})
