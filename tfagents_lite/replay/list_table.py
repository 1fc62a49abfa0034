"""The lists in a replay. Their memory is known only as they come, and a file holds them as lengths and bytes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import devices
from tfagents_lite.replay import tables
from tfagents_lite.replay.tables import Head, counter, put

BYTES_EACH = 56
"""What a list takes beside its items: TensorFlow's string, the allocator's header, and its length."""


class ListTable:
    """`[capacity, width]` strings."""

    def __init__(self, capacity: int, width: int) -> None:
        self.strings = devices.state_variable(tf.zeros([capacity, width], tf.string))
        # Kept apart, since measuring the strings would copy them all.
        self._lengths = tf.Variable(tf.zeros([capacity, width], tf.int64), trainable=False)
        self.total_bytes = counter()

    def put(self, slots: tf.Tensor, rows: tf.Tensor) -> None:
        """No slot may come twice."""
        lengths = tf.cast(tf.strings.length(rows), tf.int64)
        self.total_bytes.assign_add(tf.reduce_sum(lengths - self._lengths.sparse_read(slots)))
        put(self._lengths, slots, lengths)
        put(self.strings, slots, rows)

    def arrays(self, rows: int) -> dict[str, Any]:
        lengths = np.asarray(Head(self._lengths, rows))
        return {"list_lengths": lengths, "list_bytes": _Bytes(self.strings, lengths)}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        lengths, data, start = np.array(arrays["list_lengths"]), arrays["list_bytes"], 0
        if lengths.sum() != len(data) or (lengths < 0).any():
            raise ValueError("The saved replay is damaged: its lists do not have the lengths that it gives.")
        with tf.device(devices.HOST):
            tables.check_fits(len(data), len(lengths))
        for first, end in _spans(lengths):
            ends = [0, *np.cumsum(lengths[first:end]).tolist()]
            piece, start = data[start : start + ends[-1]].tobytes(), start + ends[-1]
            strings = np.array([piece[low:high] for low, high in itertools.pairwise(ends)], object)
            self.put(tf.range(first, end), tf.constant(strings.reshape(end - first, -1)))


class _Bytes(Head):
    """The first rows' strings end to end, as uint8."""

    def __init__(self, table: tf.Variable, lengths: np.ndarray) -> None:
        self._table, self._lengths = table, lengths
        self.shape, self.dtype = (int(lengths.sum()),), np.uint8

    def pieces(self) -> Iterator[np.ndarray]:
        return (np.frombuffer(b"".join(self._rows(*span).flat), np.uint8) for span in _spans(self._lengths))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        whole, end = np.empty(self.shape, np.uint8), 0
        for piece in self.pieces():
            whole[end : end + len(piece)] = piece
            end += len(piece)
        return np.asarray(whole, dtype)


def _spans(lengths: np.ndarray) -> Iterator[tuple[int, int]]:
    """Runs of rows that take about `PIECE_BYTES`."""
    pieces = np.cumsum((lengths + BYTES_EACH).sum(axis=1)) // tables.PIECE_BYTES
    return itertools.pairwise([*np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), len(lengths)])
