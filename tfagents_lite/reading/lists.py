"""Reads the lists of an observation into bytes, and holds the candidates and their masks to their rules."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance, Tuple

from tfagents_lite.core import spaces
from tfagents_lite.core.lists import MOST_EDGES, MOST_ITEMS, picks_and_places
from tfagents_lite.core.masks import NO_ACTION, candidate_mask, fills_slate
from tfagents_lite.core.nests import EDGE, LINK, Table
from tfagents_lite.reading.leaves import LeafReader, read_mask
from tfagents_lite.reading.numbers import as_numbers
from tfagents_lite.reading.protocol import Caller, Source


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

    def columns(self, items: Any, env: int | None) -> list[np.ndarray]:
        """`[items, ...]` for each leaf, in its dtype."""
        self._source.env = env
        if not isinstance(items, np.ndarray | Mapping | list | tuple):
            items = self._as_array(items)
        columns = [self._column(reader, items) for reader in self._readers]
        if len({len(column) for column in columns}) > 1:
            counts = {reader.leaf.name("item"): len(x) for reader, x in zip(self._readers, columns, strict=True)}
            raise self._source.error("", None, f"has parts of different lengths: {counts}")
        return columns

    def _column(self, reader: LeafReader, items: Any) -> np.ndarray:
        values = self._values(reader, items) if reader.leaf.path else items
        array = values if type(values) is np.ndarray and values.dtype is reader.dtype else as_numbers(values)
        if array is None or not array.ndim or array.shape[1:] != reader.shape:
            array = self._reshaped(reader, values, array)
        if len(array) > self._most:
            raise self._source.error("", None, f"has {len(array):,} entries, and the limit is {self._most:,}")
        return reader.read(array)

    def _values(self, reader: LeafReader, items: Any) -> Any:
        # A Tuple's two forms look alike, so there the space says which it is.
        is_stacked = self._is_stacked if isinstance(self._table.space, Tuple) else isinstance(items, Mapping)
        try:
            return reader.leaf.pick(items) if is_stacked and len(items) else list(map(reader.leaf.pick, items))
        except (KeyError, IndexError, TypeError):
            raise self._source.error(reader.key, None, f"is missing from {reprlib.repr(items)}") from None

    def _reshaped(self, reader: LeafReader, values: Any, array: np.ndarray | None) -> np.ndarray:
        """Takes `[]` for no items, and a plain number for an item of one. It names the first item that is wrong."""
        if array is not None and array.ndim == 1 and (not len(array) or reader.leaf.size == 1):
            return array.reshape(len(array), *reader.shape)
        is_list = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim)
        for index, item in enumerate(values if is_list else ()):
            if (numbers := as_numbers(item)) is None:
                raise self._source.error(reader.key, index, f"is not numbers that fit {reader.leaf.space}")
            if numbers.shape != reader.shape:
                raise self._source.error(reader.key, index, f"has shape {numbers.shape}, but must have {reader.shape}")
        raise self._source.error(reader.key, None, f"is not a list of {reader.leaf.space}: {reprlib.repr(values)}")

    def _as_array(self, items: Any) -> np.ndarray:
        """From a deque, a tensor or the like. A set has no order, so no place in it could be named."""
        if isinstance(items, str | bytes) or not hasattr(items, "__getitem__"):
            raise self._source.error("", None, f"is not a list of items: {reprlib.repr(items)}")
        return list(items) if isinstance(items, Sequence) else np.asarray(items)  # type: ignore[return-value]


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
        return self.pack(self._pick(observation, env), env)

    def numbers(self, observation: Any, env: int | None) -> np.ndarray:
        """A vector env's batch; or from a caller, one list or a batch."""
        given = self._pick(observation, env)
        if not isinstance(self._source, Caller):
            return self.pack_each(given)
        try:
            return self.pack(given, env)
        except ValueError:
            if not self._begins_with_list(given):
                raise
        return self.pack_each(given)

    def pack(self, given: Any, env: int | None) -> np.ndarray:
        """One list, as an array of bytes in the leaf's shape."""
        if self.leaf.space.is_graph:
            return np.array(self._graph(given, env), object)
        return np.array([self._tables[0].pack(self._items.columns(given, env))], object)

    def pack_each(self, batch: Any) -> np.ndarray:
        return self.stack([self.pack(given, index) for index, given in enumerate(self._split(batch))])

    def stack(self, snapshots: list[Any]) -> np.ndarray:
        return np.array(snapshots, object).reshape(len(snapshots), *self.shape)

    def read(self, batch: np.ndarray, terminated: Collection[int] = ()) -> np.ndarray:
        return batch

    def _split(self, batch: Any) -> Sequence[Any]:
        """A batch holds one list after the other, or is a dict whose arrays have a leading batch axis."""
        if isinstance(batch, Mapping) and not self.leaf.space.is_graph:
            table = self._tables[0]
            return [spaces.pack(table.space, x) for x in zip(*(x.pick(batch) for x in table.leaves), strict=True)]
        if isinstance(batch, Mapping | GraphInstance | str) or not np.iterable(batch):
            raise self._source.error(self.key, None, f"is not a batch of lists: {reprlib.repr(batch)}")
        return batch

    def _begins_with_list(self, given: Any) -> bool:
        try:
            self.pack(self._split(given)[0], None)
        except (ValueError, KeyError, IndexError, TypeError):
            return False
        return True

    def _graph(self, graph: Any, env: int | None) -> list[bytes]:
        if isinstance(graph, Mapping) and "nodes" in graph and graph.keys() <= set(GraphInstance._fields):
            graph = GraphInstance(*map(graph.get, GraphInstance._fields))
        if not isinstance(graph, GraphInstance):
            problem = f"must be a GraphInstance, or a dict of its nodes, edges and edge_links: {reprlib.repr(graph)}"
            raise self._source.error(self.key, env, problem)
        nodes = self._items.columns(graph.nodes, env)
        (links,) = self._links.columns([] if graph.edge_links is None else graph.edge_links, env)
        if len(links) and not 0 <= links.min() <= links.max() < len(nodes[0]):
            index = int(((links < 0) | (links >= len(nodes[0]))).any(axis=1).argmax())
            problem = f"is {links[index].tolist()}, an edge to no node: the graph has {len(nodes[0])} nodes"
            raise self._source.error(f"{self.key}.{LINK}[{index}]", env, problem)
        if not self._edges and graph.edges is not None and len(graph.edges):
            raise self._source.error(self.key, env, "has features of edges, but its space has no edge_space")
        edges = self._edges.columns([] if graph.edges is None else graph.edges, env) if self._edges else []
        if edges and len(edges[0]) != len(links):
            raise self._source.error(self.key, env, f"has {len(links)} edge_links, but {len(edges[0])} edges")
        return [self._tables[0].pack(nodes), self._tables[1].pack([links, *edges])]


class CandidateRules:
    """Each step that an action follows must have enough legal candidates, and none may have too many.

    Args:
        trained_rows: for a policy that learnt on so many rows, and now takes any number.
    """

    def __init__(self, env_spaces: spaces.EnvSpaces, source: Source, trained_rows: int | None = None) -> None:
        self._leaf, self._source, self._action = env_spaces.lists[-1], source, env_spaces.action
        self._picks, self._places = picks_and_places(env_spaces.action)
        self._key, self._trained_rows = self._leaf.name("observation"), trained_rows
        paths = [leaf.path for leaf in spaces.leaves(env_spaces.observation)]
        self._index = None if self._leaf.rows else paths.index(self._leaf.path)

    def lengths(self, arrays: Sequence[np.ndarray]) -> list[int]:
        """Takes a batch, as one array for each leaf of the observation."""
        if self._index is None:
            return [self._leaf.rows or 0] * len(arrays[0])
        return self._leaf.space.lengths(arrays[self._index]).tolist()

    def check_lengths(self, arrays: Sequence[np.ndarray], over: Collection[int] = ()) -> None:
        """No action follows in the envs that are `over`."""
        for env, length in enumerate(self.lengths(arrays)):
            if length > self._places and not self._trained_rows:
                problem = f"has {length} candidates, but the action space {self._action} has places for {self._places}"
                raise self._source.error(self._key, env, problem)
            if length < self._picks and env not in over:
                problem = f"has {length} candidates, too few for a slate of {self._picks}"
                remedy = "End the episode there, or keep an item in the list that stands for waiting"
                raise self._source.error(
                    self._key, env, f"{problem if length else 'is empty, so there is no candidate to pick'}. {remedy}"
                )

    def legal(self, lengths: list[int], masks: Sequence[np.ndarray], over: Collection[int] = ()) -> np.ndarray:
        """bool `[B, picks * places]`, from each env's flat mask. Places past a list's end are not legal."""
        width = max(lengths, default=1) if self._trained_rows else self._places
        legal = np.zeros((len(lengths), self._picks, width), bool)
        for env, (length, flat) in enumerate(zip(lengths, masks, strict=True)):
            places = length if self._trained_rows not in (None, length) else self._places
            if (mask := candidate_mask(flat, length, self._picks, places)) is not None:
                legal[env, :, :length] = mask
            elif env not in over:
                problem = f"has {flat.size} entries, for {length} candidates and the action space {self._action}"
                raise self._source.error("action_mask", env, problem)
        fills = fills_slate(legal) if self._picks > 1 else legal.any(axis=(1, 2))
        for env in np.flatnonzero(~fills).tolist():
            if env not in over:
                slate = f": it leaves too few items for a slate of {self._picks}" if legal[env].any() else ""
                raise self._source.error("action_mask", env, NO_ACTION + slate)
            legal[env, :, : lengths[env]] = True
        return legal.reshape(len(lengths), self._picks * width)

    def one_for_each(self, given: Any, count: int) -> list[np.ndarray]:
        """The flat masks of a caller's batch, which may differ in length. One mask may serve them all."""
        is_batch = isinstance(given, list | tuple | np.ndarray) and len(given) == count and count and np.ndim(given[0])
        if is_batch:
            return [read_mask(self._source, mask, env) for env, mask in enumerate(given)]
        return [read_mask(self._source, given, None)] * count
