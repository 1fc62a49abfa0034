"""How lists travel in rectangular tensors: each array is padded to one width, beside the list's real length.

The client imports this, so it must not import TensorFlow.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import MOST_EDGES, MOST_ITEMS
from tfagents_lite.core.nests import EDGE, Leaf, Table
from tfagents_lite.reading.reader import AnyLengthReader
from tfagents_lite.serving.protocol import Arrays, check_padded, named_paths


class Padded(NamedTuple):
    """The inputs that hold the items of one list, or the edges of one graph."""

    table: Table
    arrays: list[str]
    """One for each leaf of the table."""
    length: str
    most: int


class Layout:
    """The inputs that an observation with lists becomes.

    Attributes:
        leaves: for each array, its path and its space. In a list that is the space of one item.
        lists: by the path of each list, its items; and of a graph also its edges.
        candidates: the items that the action picks from, or None.
    """

    def __init__(self, env_spaces: EnvSpaces) -> None:
        self.env_spaces, self.observation = env_spaces, env_spaces.at_any_length.observation
        leaves = [x for x in spaces.leaves(self.observation) if not x.is_list]
        found = [x for leaf in env_spaces.lists for x in _tables(leaf)]
        leaves += [Leaf((*root, *x.path), x.space) for _, table, root, _ in found for x in table.leaves]
        names = named_paths("observation", sorted((x.path for x in leaves), key=repr))
        lengths = named_paths("length", sorted((counted for *_, counted in found), key=repr))
        self.names, self.leaves = names, {names[leaf.path]: leaf for leaf in leaves}
        self.lists: dict[tuple[Any, ...], list[Padded]] = {leaf.path: [] for leaf in env_spaces.lists}
        for leaf, table, root, counted in found:
            most = env_spaces.most_candidates if leaf.is_candidates else MOST_ITEMS
            most = MOST_EDGES if self.lists[leaf.path] else min(most, MOST_ITEMS)
            arrays = [names[(*root, *x.path)] for x in table.leaves]
            self.lists[leaf.path].append(Padded(table, arrays, lengths[counted], most))
        self.tables = [padded for tables in self.lists.values() for padded in tables]
        self.candidates = self.lists[env_spaces.lists[-1].path][0] if env_spaces.picks else None

    def to_json(self) -> dict[str, Any]:
        """A part of the export's description."""
        return self.env_spaces.describe()

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Self:
        return cls(EnvSpaces.from_description({"candidates": None, "sets": (), **description}))

    def read(
        self, reader: AnyLengthReader, observation: Any, mask: Any, *, only_one: bool, takes_mask: bool
    ) -> tuple[Arrays, bool]:
        """The inputs for what a caller gave, and whether that was a single observation."""
        arrays, single = reader.observations(observation, only_one)
        inputs = self.pad(arrays)
        if takes_mask:
            inputs["action_mask"] = self.pad_mask(reader.masks_with(observation, arrays, mask, needed=True), inputs)
        return inputs, single

    def pad(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """The inputs for a batch as an `AnyLengthReader` gives it."""
        inputs = {}
        for leaf, batch in zip(spaces.leaves(self.observation), arrays, strict=True):
            if not leaf.is_list:
                inputs[self.names[leaf.path]] = batch
                continue
            for (table, names, length, _), strings in zip(self.lists[leaf.path], batch.T, strict=True):
                inputs[length] = np.array([len(x) // table.record.itemsize for x in strings], np.int32)
                for name, items in zip(names, table.columns(b"".join(strings)), strict=True):
                    inputs[name] = pad(name, items, inputs[length])
        return inputs

    def pad_mask(self, legal: np.ndarray, inputs: Arrays) -> np.ndarray:
        """From the reader's flat masks. That of candidates is like an array of their list: an entry for each pick."""
        if not self.candidates:
            return legal
        (count, width), picks = inputs[self.candidates.arrays[0]].shape[:2], self.env_spaces.picks
        by_item = legal.reshape(count, picks, legal.shape[1] // picks)[:, :, :width].swapaxes(1, 2)
        return by_item if picks > 1 else by_item[:, :, 0]


def pad(name: str, items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`[batch, width, ...]`, from the items of all lists end to end.

    The width is at least 1, since JSON cannot give the shape of no items.
    """
    shape = (len(lengths), int(lengths.max(initial=1)), *items.shape[1:])
    check_padded(name, shape, items.dtype)
    padded = np.full(shape, "", object) if items.dtype == object else np.zeros(shape, items.dtype)
    padded[np.arange(shape[1]) < lengths[:, None]] = items
    return padded


def _tables(leaf: Any) -> list[tuple[Any, Table, tuple[Any, ...], tuple[Any, ...]]]:
    """The tables of a list, each with the path under which its arrays are named, and the path of its length."""
    if not leaf.space.is_graph:
        return [(leaf, leaf.space.tables[0], leaf.path, leaf.path)]
    (nodes, edges), path = leaf.space.tables, (*leaf.path, "nodes")
    return [(leaf, nodes, path, path), (leaf, edges, leaf.path, (*leaf.path, EDGE))]
