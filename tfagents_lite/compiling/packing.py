"""A nest as one table for each dtype. Moving small tensors costs by their number, not by their size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.trajectory import Nest, shape_of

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
        self.members: dict[str, list[int]] = {}
        """The leaves in each table, by their indices."""
        dtypes = {}
        for index, (leaf, size) in enumerate(zip(self._leaves, self._sizes, strict=True)):
            if size <= largest_shared:
                name = dtype = stored_as.get(leaf.dtype.name, leaf.dtype.name)
            else:
                name, dtype = f"leaf{index}", leaf.dtype.name
            dtypes[name] = dtype
            self.members.setdefault(name, []).append(index)
        self._layouts = {name: self._layout(dtypes[name], self.members[name]) for name in sorted(dtypes)}

    def table_specs(self, *batch: int | None) -> dict[str, tf.TensorSpec]:
        return {name: tf.TensorSpec([*batch, width], dtype) for name, (dtype, width, _) in self._layouts.items()}

    def pack(self, nest: Nest) -> Tables:
        """The tensors can have any leading axes."""
        leaves = tf.nest.flatten(nest)
        batch = shape_of(leaves[0])[: len(leaves[0].shape) - len(self._leaves[0].shape)]

        def columns(index: int, dtype: np.dtype) -> tf.Tensor:
            leaf = tf.cast(leaves[index], dtype)
            return leaf if len(self._leaves[index].shape) == 1 else tf.reshape(leaf, [*batch, self._sizes[index]])

        return {
            name: tf.concat([columns(index, dtype) for index in self.members[name]], -1)
            for name, (dtype, _, _) in self._layouts.items()
        }

    def pack_arrays(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The same in NumPy, from flat leaves `[N, ...]` to the tables in the order of their names."""
        tables, rows = [], len(leaves[0])
        for dtype, width, places in self._layouts.values():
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
        return np.dtype(tf.as_dtype(dtype).as_numpy_dtype), end, places

    def unpack(self, tables: Tables) -> Nest:
        """The tables can have any leading axes."""
        leaves = list(self._leaves)
        for name, indices in self.members.items():
            batch, columns = shape_of(tables[name])[:-1], tf.split(tables[name], [self._sizes[i] for i in indices], -1)
            for index, column in zip(indices, columns, strict=True):
                leaves[index] = tf.cast(tf.reshape(column, [*batch, *leaves[index].shape]), leaves[index].dtype)
        return tf.nest.pack_sequence_as(self._specs, leaves)
