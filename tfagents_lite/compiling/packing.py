"""A nest as one table for each dtype. Moving small tensors costs by their number, not by their size."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.trajectory import Nest, shape_of

Tables = dict[str, tf.Tensor]
"""`[..., width]` tensors. A shared one is named after its dtype."""


class Packing:
    """Lays the leaves of a nest side by side.

    Args:
        specs: one row, with no batch axis.
        stored_as: dtypes that go in the table of another one, which must hold them exactly.
        largest_shared: a leaf with more numbers than this keeps a table to itself, which saves copying it.
    """

    def __init__(self, specs: Nest, stored_as: Mapping[str, str], largest_shared: float = math.inf) -> None:
        self._specs, self._leaves = specs, tf.nest.flatten(specs)
        self._sizes = [math.prod(leaf.shape) for leaf in self._leaves]
        members = defaultdict(list)
        for index, (leaf, size) in enumerate(zip(self._leaves, self._sizes, strict=True)):
            dtype = stored_as.get(leaf.dtype.name, leaf.dtype.name)
            members[(dtype, dtype) if size <= largest_shared else (f"leaf{index}", leaf.dtype.name)].append(index)
        self._tables = [(name, dtype, indices) for (name, dtype), indices in sorted(members.items())]
        self._layouts = [self._layout(dtype, indices) for _, dtype, indices in self._tables]

    def table_specs(self, rows: int) -> dict[str, tf.TensorSpec]:
        return {
            name: tf.TensorSpec([rows, sum(self._sizes[i] for i in indices)], dtype)
            for name, dtype, indices in self._tables
        }

    def pack(self, nest: Nest) -> Tables:
        """Takes a batch `[N, ...]` of tensors."""
        flat = [tf.reshape(x, [-1, size]) for x, size in zip(tf.nest.flatten(nest), self._sizes, strict=True)]
        return {name: tf.concat([tf.cast(flat[i], dtype) for i in indices], 1) for name, dtype, indices in self._tables}

    def pack_arrays(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The same in NumPy, from flat leaves to the tables in the order of their names."""
        tables, rows = [], len(leaves[0])
        for dtype, width, places in self._layouts:
            tables.append(table := np.empty((rows, width), dtype))
            for index, place, flat in places:
                table[place] = leaves[index] if flat else leaves[index].reshape(rows, -1)
        return tables

    def _layout(self, dtype: str, indices: list[int]) -> tuple[np.dtype, int, list[tuple[int, Any, bool]]]:
        """A table's dtype and width; and for each leaf its index, its columns, and whether it fits them as it is."""
        places, end = [], 0
        for index in indices:
            start, end, rank = end, end + self._sizes[index], len(self._leaves[index].shape)
            places.append((index, np.s_[:, start:end] if rank else np.s_[:, start], rank < 2))
        return np.dtype(dtype), end, places

    def unpack(self, tables: Tables) -> Nest:
        """The tables can have any leading axes."""
        leaves = list(self._leaves)
        for name, _, indices in self._tables:
            batch, columns = shape_of(tables[name])[:-1], tf.split(tables[name], [self._sizes[i] for i in indices], -1)
            for index, column in zip(indices, columns, strict=True):
                leaves[index] = tf.cast(tf.reshape(column, [*batch, *leaves[index].shape]), leaves[index].dtype)
        return tf.nest.pack_sequence_as(self._specs, leaves)
