"""Reads the lists of an observation into bytes."""

import reprlib
from collections.abc import Collection, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, GraphInstance, Tuple

from tfagents_lite.core import spaces
from tfagents_lite.core.lists import MOST_EDGES, MOST_ITEMS
from tfagents_lite.core.nests import EDGE, LINK, AlreadyPacked, Table
from tfagents_lite.reading.leaves import LeafReader, pick_leaf
from tfagents_lite.reading.numbers import as_numbers
from tfagents_lite.reading.protocol import Caller, Source

_MOST_AXES = 8


class _Items(Source):
    """Names a value by its item, for a `LeafReader` whose batch is the items of one list."""

    def __init__(self, outer: Source, key: str) -> None:
        self._outer, self._key, self.checks_rounding = outer, key, outer.checks_rounding
        self.env: int | None = None

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        item = "" if env is None else f"[{env}]"
        return self._outer.error(self._key + item + key.removeprefix("observation"), self.env, problem)


class TableReader:
    """Reads items that come stacked, as a nest of arrays, or one after the other."""

    def __init__(self, space: Any, source: Source, key: str, most: int, is_stacked: bool = True) -> None:
        self._table, self._source, self._most, self._is_stacked = Table(space), _Items(source, key), most, is_stacked
        self._readers = [LeafReader(leaf, self._source) for leaf in self._table.leaves]
        self._tuples = _tuples_in(space)

    def columns(self, items: Any, env: int | None, is_strict: bool = False) -> list[np.ndarray]:
        """`[items, ...]` for each leaf, in its dtype. Unless `is_strict`, an item of one number may be a plain one."""
        self._source.env = env
        if type(items) is not np.ndarray or items.dtype.kind == "O":
            items = self._as_container(items)
        if self._tuples:
            self._check_tuples(items)
        columns = [self._column(reader, items, is_strict) for reader in self._readers]
        if len(columns) > 1 and len(set(map(len, columns))) > 1:
            counts = {reader.leaf.name("item"): len(x) for reader, x in zip(self._readers, columns, strict=True)}
            raise self._source.error("", None, f"has parts of different lengths: {counts}")
        return columns

    def _column(self, reader: LeafReader, items: Any, is_strict: bool) -> np.ndarray:
        values = self._values(reader.leaf, items) if reader.leaf.path else items
        array = values if type(values) is np.ndarray and values.dtype is reader.dtype else as_numbers(values)
        if array is None or not array.ndim or array.shape[1:] != reader.shape:
            array = self._reshaped(reader, values, array, is_strict)
        self._check_length(array)
        return reader.read(array)

    def _check_length(self, items: Sized) -> None:
        if len(items) > self._most:
            raise self._source.error("", None, f"has {len(items):,} entries, and the limit is {self._most:,}")

    def are_stacked(self, items: Any) -> bool:
        # A Tuple's two forms look alike, so there the space says which it is.
        if isinstance(self._table.space, Tuple):
            return self._is_stacked and not (isinstance(items, list | tuple) and not items)
        return isinstance(items, Mapping)

    def _values(self, leaf: spaces.Leaf, items: Any) -> Any:
        try:
            return leaf.pick(items) if self.are_stacked(items) else list(map(leaf.pick, items))
        except (KeyError, IndexError, TypeError):
            index = None if self.are_stacked(items) else next(i for i, x in enumerate(items) if not _has(x, leaf))
            holder = items if index is None else items[index]
            raise self._source.error(leaf.name(""), index, f"is missing from {reprlib.repr(holder)}") from None

    def _check_tuples(self, items: Any) -> None:
        """Otherwise, items that are stacked where they should not be, or the reverse, would be read as other ones."""
        is_stacked = self.are_stacked(items)
        for leaf in self._tuples:
            values = self._values(leaf, items)
            for index, value in [(None, values)] if is_stacked else enumerate(values):
                if not isinstance(value, tuple | list) or len(value) != len(leaf.space):
                    parts = f"{len(leaf.space)} {'arrays, with a row for each item' if is_stacked else 'parts'}"
                    raise self._source.error(leaf.name(""), index, f"must be a tuple of {parts}: {reprlib.repr(value)}")

    def _reshaped(self, reader: LeafReader, values: Any, array: np.ndarray | None, is_strict: bool) -> np.ndarray:
        """Takes `[]` for no items, and a plain number for an item of one. It names the first item that is wrong."""
        if array is not None and array.ndim == 1 and (not len(array) or (reader.leaf.size == 1 and not is_strict)):
            return array.reshape(len(array), *reader.shape)
        is_list = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim)
        for index, item in enumerate(values if is_list else ()):
            if (numbers := as_numbers(item)) is None:
                raise self._source.error(reader.key, index, f"is not numbers that fit {reader.leaf.space}")
            if numbers.shape != reader.shape:
                raise self._source.error(reader.key, index, f"has shape {numbers.shape}, but must have {reader.shape}")
        raise self._source.error(reader.key, None, f"is not a list of {reader.leaf.space}: {reprlib.repr(values)}")

    def _as_container(self, items: Any) -> Any:
        """From a deque, a tensor or the like. A set has no order, so no place in it could be named."""
        if isinstance(items, Mapping):
            return items
        if isinstance(self._table.space, Dict) and is_data_frame(items):
            return {name: items[name].tolist() for name in items.columns}
        if isinstance(items, str | bytes) or not hasattr(items, "__getitem__"):
            raise self._source.error("", None, f"is not a list of items: {reprlib.repr(items)}")
        if isinstance(items, Sequence):
            self._check_length(items)
            return items if isinstance(items, list | tuple) else list(items)
        array = np.asanyarray(items)
        return list(array) if array.dtype.kind == "O" and array.ndim else array


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_dict")


def _has(item: Any, leaf: spaces.Leaf) -> bool:
    try:
        leaf.pick(item)
    except (KeyError, IndexError, TypeError):
        return False
    return True


def _tuples_in(space: Any, path: tuple[Any, ...] = ()) -> list[spaces.Leaf]:
    """From the outside in."""
    own = [spaces.Leaf(path, space)] if isinstance(space, Tuple) else []
    parts = enumerate(space.spaces) if own else space.spaces.items() if isinstance(space, Dict) else ()
    return own + [leaf for key, part in parts for leaf in _tuples_in(part, (*path, key))]


class ListReader(LeafReader):
    """A list is checked whole in `snapshot`, since afterwards it is bytes."""

    def __init__(self, leaf: spaces.Leaf, source: Source) -> None:
        self.leaf, self.key, self._source, self._path = leaf, leaf.name("observation"), source, leaf.path
        self.shape, self.dtype = leaf.space.shape, leaf.space.dtype
        space, self._tables = leaf.space.original, leaf.space.tables
        if not leaf.space.is_graph:
            self._items = TableReader(space.feature_space, source, self.key, MOST_ITEMS, space.stack)
            return
        self._items = TableReader(space.node_space, source, f"{self.key}.nodes", MOST_ITEMS)
        self._links = TableReader(self._tables[1].space[LINK], source, f"{self.key}.{LINK}", MOST_EDGES)
        self._edges = None
        if space.edge_space is not None:
            self._edges = TableReader(space.edge_space, source, f"{self.key}.{EDGE}", MOST_EDGES)

    def snapshot(self, observation: Any, env: int) -> np.ndarray:
        return self.pack(pick_leaf(self.leaf, observation, self._source, env), env)

    def numbers(self, observation: Any, env: int | None) -> np.ndarray:
        """A vector env's batch; or from a caller, one list or a batch."""
        given = pick_leaf(self.leaf, observation, self._source, env)
        if isinstance(given, AlreadyPacked):
            return given.strings
        if not isinstance(self._source, Caller):
            return self.pack_each(given)
        try:
            return self.pack(given, env)
        except ValueError:
            if not self._looks_like_batch(given):
                raise
        # Strictly, or a ragged list of items of one number would pass for a batch of lists of plain numbers.
        return self.pack_each(given, is_strict=True)

    def pack(self, given: Any, env: int | None, is_strict: bool = False) -> np.ndarray:
        """One list, as an array of bytes in the leaf's shape."""
        if self.leaf.space.is_graph:
            return np.array(self._graph(given, env), object)
        return np.array([self._tables[0].pack(self._items.columns(given, env, is_strict))], object)

    def pack_each(self, batch: Any, is_strict: bool = False) -> np.ndarray:
        return self.stack([self.pack(given, index, is_strict) for index, given in enumerate(self._split(batch))])

    def stack(self, snapshots: list[Any]) -> np.ndarray:
        return np.array(snapshots, object).reshape(len(snapshots), *self.shape)

    def read(self, batch: np.ndarray, terminated: Collection[int] = ()) -> np.ndarray:
        return batch

    def _split(self, batch: Any) -> Any:
        """A batch holds one list after the other, or is a dict or a tuple whose arrays have a leading batch axis."""
        table = self._tables[0]
        if table.leaves[0].path and not self.leaf.space.is_graph and isinstance(batch, Mapping | tuple):
            with suppress(KeyError, IndexError, TypeError, ValueError):
                arrays = [leaf.pick(batch) for leaf in table.leaves]
                # Gymnasium's batch is a tuple too: of tuples, or of whatever its envs gave in their place.
                others = tuple | Mapping if isinstance(self._source, Caller) else tuple | Mapping | list
                if isinstance(batch, Mapping) or not any(isinstance(x, others) for x in arrays):
                    lists = [spaces.pack(table.space, x) for x in zip(*arrays, strict=True)]
                    return lists if self._items.are_stacked(lists[0]) else batch
        if isinstance(batch, Mapping | GraphInstance | str | bytes) or not np.iterable(batch):
            raise self._source.error(self.key, None, f"is not a batch of lists: {reprlib.repr(batch)}")
        return batch

    def _looks_like_batch(self, given: Any) -> bool:
        """Of what is not one list: whether it begins with one, or has the axes of a batch whose first list is wrong."""
        if self.leaf.space.is_graph:
            return type(given) in (list, tuple) and bool(given) and isinstance(given[0], GraphInstance | Mapping)
        leaf = self._tables[0].leaves[0]
        if _depth(given, leaf.path) > 1 + len(leaf.space.shape):
            return True
        try:
            self.pack(self._split(given)[0], None, is_strict=True)
        except (ValueError, KeyError, IndexError, TypeError):
            return False
        return True

    def _graph(self, graph: Any, env: int | None) -> list[bytes]:
        if isinstance(graph, Mapping) and "nodes" in graph and graph.keys() <= set(GraphInstance._fields):
            graph = GraphInstance(graph["nodes"], graph.get(EDGE), graph.get(LINK))
        if not isinstance(graph, GraphInstance):
            problem = f"must be a GraphInstance, or a dict of its nodes, edges and edge_links: {reprlib.repr(graph)}"
            raise self._source.error(self.key, env, problem)
        nodes = self._items.columns(graph.nodes, env)
        (links,) = self._links.columns([] if graph.edge_links is None else graph.edge_links, env)
        if len(links) and not 0 <= links.min() <= links.max() < len(nodes[0]):
            index = int(((links < 0) | (links >= len(nodes[0]))).any(axis=1).argmax())
            problem = f"is {links[index].tolist()}, an edge to no node: the graph has {len(nodes[0])} nodes"
            raise self._source.error(f"{self.key}.{LINK}[{index}]", env, problem)
        if not self._edges and graph.edges is not None and (not isinstance(graph.edges, Sized) or len(graph.edges)):
            raise self._source.error(self.key, env, "has features of edges, but its space has no edge_space")
        edges = self._edges.columns([] if graph.edges is None else graph.edges, env) if self._edges else []
        if edges and len(edges[0]) != len(links):
            raise self._source.error(self.key, env, f"has {len(links)} edge_links, but {len(edges[0])} edges")
        return [self._tables[0].pack(nodes), self._tables[1].pack([links, *edges])]


def _depth(given: Any, path: tuple[Any, ...]) -> int:
    """The axes above the first number of the leaf at `path`, in whichever form the items come."""
    keys, depth = [key for key in path if isinstance(key, str)], 0
    for _ in range(len(path) + _MOST_AXES):
        if isinstance(given, Mapping) and keys:
            given = given.get(keys.pop(0))
        elif isinstance(given, list | tuple) and given:
            given, depth = given[0], depth + 1
    return depth + len(getattr(given, "shape", ())) - sum(isinstance(key, int) for key in path)
