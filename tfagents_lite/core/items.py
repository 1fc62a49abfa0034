"""Lists inside a graph. The items of a whole batch stand end to end, so no padding is computed on, or counted."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.core import nests
from tfagents_lite.core.lists import ListLeaf, find_lists
from tfagents_lite.core.trajectory import Nest, shape_of


class Items(NamedTuple):
    """N lists with M items in all."""

    values: Nest
    """`[M, ...]`, in the structure and the dtypes of an item."""
    lengths: tf.Tensor
    """int32 `[N]`."""
    edges: Any = ()
    """Of a graph: `Items` whose values are `edge_links` `[E, 2]`, by place in their own graph, and any `edges`."""


class Segments(NamedTuple):
    """Which of N lists each of M items is in."""

    lengths: tf.Tensor
    starts: tf.Tensor
    """`[N]`: the row of each list's first item."""
    owners: tf.Tensor
    """`[M]`: each item's list."""
    places: tf.Tensor
    """`[M]`: each item's place in it."""

    @classmethod
    def of(cls, lengths: tf.Tensor) -> "Segments":
        ends = tf.cumsum(lengths)
        rows, starts = tf.range(tf.reduce_sum(lengths)), ends - lengths
        # An item's list is the number of lists that end at or before its row.
        owners = tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, tf.size(rows) + 1))[:-1]
        return cls(lengths, starts, owners, rows - tf.gather(starts, owners))

    def spread(self, of_lists: tf.Tensor) -> tf.Tensor:
        """`[N, ...]` to `[M, ...]`."""
        return tf.gather(of_lists, self.owners)

    def mean(self, rows: tf.Tensor) -> tf.Tensor:
        """`[M, size]` to `[N, size]`. Like `max`, it gives 0 for an empty list."""
        total = tf.math.unsorted_segment_sum(rows, self.owners, shape_of(self.lengths)[0])
        return total / tf.cast(tf.maximum(self.lengths, 1), rows.dtype)[:, None]

    def max(self, rows: tf.Tensor) -> tf.Tensor:
        largest = tf.math.unsorted_segment_max(rows, self.owners, shape_of(self.lengths)[0])
        return tf.where(self.lengths[:, None] > 0, largest, tf.zeros_like(largest))

    def pad(self, rows: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        """`[M, size]` to `[N, width, size]`, with zeros past each list's end."""
        count, size = shape_of(self.lengths)[0], rows.shape[1]
        flat = tf.scatter_nd((self.owners * width + self.places)[:, None], rows, [count * width, size])
        return tf.reshape(flat, [count, width, size])

    def at(self, rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """`[N, k, size]`: the items at `[N, k]` places, or zeros for a place that a list does not have."""
        exists = (places >= 0) & (places < self.lengths[:, None])
        indices = tf.where(exists, self.starts[:, None] + places, tf.shape(rows)[0])
        return tf.gather_nd(tf.pad(rows, [[0, 1], [0, 0]]), indices[..., None])


def items_of(leaf: ListLeaf, observation: Nest) -> Items:
    """One list of a batch `[N, ...]` of observations. It may come as bytes, as rows, or as `Items` already."""
    given, tables = leaf.pick(observation), leaf.space.tables
    if isinstance(given, Items):
        return given
    given = tf.nest.map_structure(tf.convert_to_tensor, given)
    if tf.is_tensor(given) and given.dtype == tf.string:
        items = _decode(tables[0], given[:, 0])
        return items._replace(edges=_decode(tables[1], given[:, 1])) if leaf.space.is_graph else items
    count, rows = shape_of(tf.nest.flatten(given)[0])[:2]
    values = nests.map_leaves(lambda x: tf.reshape(x.pick(given), [count * rows, *x.space.shape]), tables[0].space)
    return Items(values, tf.fill([count], rows))


def unpack_lists(space: Any, packed: tf.Tensor) -> Items:
    """A batch `[N, ...]` of one `Sequence` or `Graph` of the observation, from the bytes that it travels as."""
    (leaf,) = find_lists(space, None, ())
    return items_of(leaf, packed)


def _decode(table: nests.Table, strings: tf.Tensor) -> Items:
    size = table.record.itemsize
    records = tf.reshape(tf.io.decode_raw(tf.strings.reduce_join(strings), tf.uint8), [-1, size])
    widths = [leaf.size * leaf.space.dtype.itemsize for leaf in table.leaves]

    def column(leaf: nests.Leaf, data: tf.Tensor) -> tf.Tensor:
        dtype = tf.as_dtype(leaf.space.dtype)
        if dtype != tf.bool:
            data = tf.bitcast(tf.reshape(data, [-1, dtype.size]), dtype)
        return tf.reshape(tf.cast(data, dtype), [tf.shape(records)[0], *leaf.space.shape])

    columns = map(column, table.leaves, tf.split(records, widths, axis=1))
    return Items(nests.pack(table.space, list(columns)), tf.strings.length(strings) // size)
