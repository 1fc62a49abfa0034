"""Large variables: whether they fit, writing rows in place, and saving them without a copy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import devices

PIECE_BYTES = 2**23
"""A table is saved and restored in pieces of this size, so that neither needs a copy of it."""


def check_fits(size: int, capacity: int, argument: str = "replay_capacity") -> None:
    """Refuses a replay of `size` bytes that the present device cannot hold. The system would end the process."""
    free = devices.free_bytes(devices.current())
    if size > free:
        raise ValueError(
            f"A replay of {capacity:,} steps needs {size / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB is free: "
            f"lower {argument} to under {capacity * free // size:,}."
        )


def counter() -> tf.Variable:
    return tf.Variable(0, dtype=tf.int64, trainable=False)


class Head:
    """The first rows of a large variable, which are copied only when they are read."""

    def __init__(self, table: tf.Variable, rows: int) -> None:
        self._table, self.shape = table, (rows, *table.shape[1:])
        self.dtype = table.dtype.as_numpy_dtype

    def pieces(self) -> Iterator[np.ndarray]:
        return (self._rows(first, end) for first, end in _spans(self._table, self.shape[0]))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._rows(0, self.shape[0]), dtype)

    def _rows(self, first: int, end: int) -> np.ndarray:
        return np.asarray(self._table.sparse_read(tf.range(first, end)))  # A slice would first copy all of it.


def put_head(table: tf.Variable, rows: np.ndarray) -> None:
    """The inverse of `Head`."""
    for first, end in _spans(table, len(rows)):
        put(table, tf.range(first, end), rows[first:end])


def _spans(table: tf.Variable, rows: int) -> Iterator[tuple[int, int]]:
    length = max(1, PIECE_BYTES // (table.dtype.size * math.prod(table.shape[1:])))
    return ((first, min(first + length, rows)) for first in range(0, rows, length))


def put(table: tf.Variable, slots: tf.Tensor, rows: tf.Tensor | np.ndarray) -> None:
    """Writes rows in place. `scatter_update` also returns the variable's value, which can cost a copy."""
    tf.raw_ops.ResourceScatterUpdate(resource=table.handle, indices=slots, updates=rows)
