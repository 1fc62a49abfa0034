"""The lists of an observation: where they are, whether their order counts, and which one the action picks from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

from tfagents_lite import checks
from tfagents_lite.core import nests
from tfagents_lite.core.nests import LIST_SPACES, Leaf, Packed

MOST_ITEMS, MOST_EDGES = 100_000, 1_000_000
"""In one list."""
MOST_IN_A_BATCH = 2**20
"""The items of one list, over all the observations that a trained policy is asked about at once."""
MOST_PICKS = 64
"""In one slate. Each pick adds to the compiled program."""

Path = tuple[Any, ...]


@dataclass(frozen=True)
class ListLeaf(Leaf):
    """A `Sequence`, a `Graph`, or arrays whose rows are the items. Its `space` is `Packed` in every case."""

    rows: int | None
    """How many the arrays have. They travel as they are, not as bytes."""
    is_ordered: bool
    is_candidates: bool

    def lengths(self, observation: Any) -> np.ndarray:
        """In each of a NumPy batch."""
        given = self.pick(observation)
        if self.rows is None:
            return self.space.lengths(given)
        return np.full(len(self.space.tables[0].leaves[0].pick(given)), self.rows)

    def pack_rows(self, observation: Any) -> np.ndarray:
        """The arrays of a NumPy batch, as the bytes of a `Sequence`."""
        table, arrays = self.space.tables[0], self.pick(observation)
        columns = [np.asarray(leaf.pick(arrays), leaf.space.dtype) for leaf in table.leaves]
        return np.array([table.pack(items) for items in zip(*columns, strict=True)], object).reshape(-1, 1)


def _list_name(name: str, value: Any) -> Any:
    keys = value if isinstance(value, list | tuple) else [value]
    if value is not True and not (keys and all(type(key) in (str, int) for key in keys)):
        raise TypeError(
            f"{name} must be a key of the observation, a tuple of keys that leads into it, or True for all of it, "
            f"not {value!r}."
        )
    return tuple(value) if isinstance(value, list) else value


def check_candidates(name: str, value: Any) -> Any:
    return None if value is None or value is False else _list_name(name, value)


def check_sets(name: str, value: Any) -> Any:
    if value is None or value is False:
        return ()
    return tuple(_list_name(f"Each of {name}", x) for x in (value if isinstance(value, list | tuple) else [value]))


def path_of(name: Any) -> Path:
    """`True` is the whole observation, and a tuple of keys leads into a nest."""
    if name is True:
        return ()
    return tuple(name) if isinstance(name, tuple | list) else (name,)


def find_lists(observation: gym.Space, candidates: Path | None, sets: tuple[Path, ...]) -> list[ListLeaf]:
    """All the lists, with the candidates last. It refuses a path that leads to none."""
    named = dict.fromkeys(sets, "sets") | ({} if candidates is None else {candidates: "candidates"})
    parts = {path: _part(observation, path, argument) for path, argument in named.items()}
    parts |= {leaf.path: leaf.space.original for leaf in nests.leaves(observation) if leaf.is_list}
    found = []
    for path, part in parts.items():
        if isinstance(part, LIST_SPACES):
            is_ordered = isinstance(part, Sequence) and path not in named
            found.append(ListLeaf(path, Packed(part), None, is_ordered, path == candidates))
            continue
        rows = _count_rows(part, path, named[path])
        if any(other != path and other[: len(path)] == path for other in parts):
            raise ValueError(f"{named[path]} names {Leaf(path, part).name('observation')}, so no part of it is a set.")
        found.append(ListLeaf(path, Packed(Sequence(row_space(part), stack=True)), rows, False, path == candidates))
    return sorted(found, key=lambda leaf: (leaf.is_candidates, repr(leaf.path)))


def row_space(space: Any) -> gym.Space:
    """The space of one row, of arrays whose first axis counts the rows."""
    if isinstance(space, Dict):
        return Dict({key: row_space(part) for key, part in space.spaces.items()})
    if isinstance(space, Tuple):
        return Tuple([row_space(part) for part in space.spaces])
    if isinstance(space, Box):
        return Box(np.asarray(space.low.min(0)), np.asarray(space.high.max(0)), space.shape[1:], space.dtype.type)
    if isinstance(space, MultiBinary):
        return MultiBinary(space.shape[1:]) if space.shape[1:] else Discrete(2, dtype=space.dtype.type)
    start = space.start.min(0)
    kind: Any = MultiDiscrete if space.shape[1:] else Discrete
    return kind((space.start + space.nvec).max(0) - start, start=start, dtype=space.dtype.type)


def picks_and_places(action: Any) -> tuple[int, int]:
    """How many items an action picks, and the most that it can pick from. It refuses any other kind of action."""
    if isinstance(action, Discrete):
        return 1, int(action.n)
    if not (isinstance(action, MultiDiscrete) and len(action.shape) == 1 and np.ptp(action.nvec) == 0):
        raise ValueError(
            "With candidates, the action is a place in the list: a Discrete, or for a slate a MultiDiscrete of equal "
            f"parts. This env's is {action}."
        )
    picks, places = len(action.nvec), int(action.nvec[0])
    if picks > min(places, MOST_PICKS):
        raise ValueError(f"A slate of {action} can have at most {min(places, MOST_PICKS)} different items.")
    return picks, places


def places_in_dtype(action: Any) -> int:
    """How many places an action can name before its integers would wrap."""
    return int(np.iinfo(action.dtype).max) - int(np.max(action.start)) + 1


def _part(observation: Any, path: Path, argument: str) -> Any:
    part = observation
    for key in path:
        if not isinstance(part, Dict | Tuple):
            raise ValueError(
                f"{argument} names {key!r}, but {part} has no keys. For the whole observation, pass {argument}=True."
            )
        keys = sorted(part.spaces) if isinstance(part, Dict) else list(range(len(part.spaces)))
        if key not in keys:
            hint = checks.suggestion(str(key), map(str, keys))
            raise ValueError(f"{argument} names {key!r}, which is not among the observation's keys {keys}.{hint}")
        part = part[key]
    return part


def _count_rows(part: gym.Space, path: Path, argument: str) -> int:
    leaves = nests.leaves(part, path)
    counts = {None if leaf.is_list or not leaf.space.shape else leaf.space.shape[0] for leaf in leaves}
    if None in counts or len(counts) != 1:
        inner = [leaf.path[-1] for leaf in leaves if leaf.is_list or len(leaf.space.shape) > 1]
        hint = f" Name the list itself, as in {argument}={inner[0]!r}." if inner else ""
        raise ValueError(
            f"{argument} names {Leaf(path, part).name('observation')}, which is no list: that takes a Sequence, a "
            f"Graph, or arrays with one row for each item, not {part}.{hint}"
        )
    return int(counts.pop())  # type: ignore[arg-type]
