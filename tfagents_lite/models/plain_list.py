"""A list with no network of its own, for `item_units=()`: no item is told of the others."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.distributions import join
from tfagents_lite.core.items import Items, Segments
from tfagents_lite.core.lists import ListLeaf
from tfagents_lite.models.encoders import Trunk


class PlainList(keras.Layer):
    """Stands in for a `ListEncoder`. The summary of candidates is one 0, so that it says nothing of them."""

    def __init__(self, leaf: ListLeaf, trunk: Trunk, name: str) -> None:
        super().__init__(name=name)
        if leaf.space.is_graph:
            raise ValueError(f"item_units=() would ignore the edges of {leaf.name('observation')}: leave it out.")
        self.trunk, self.item_size = trunk, trunk.size
        self._is_ordered, self._is_candidates = leaf.is_ordered, leaf.is_candidates
        self.size = 1 if leaf.is_candidates else (4 if leaf.is_ordered else 2) * trunk.size + 1
        self.built = True

    def update_statistics(self, items: Items) -> None:
        graph.when(tf.reduce_sum(items.lengths) > 0, lambda: self.trunk.update_statistics(items.values))

    def encode(
        self, items: Items, segments: Segments, context: Sequence[tf.Tensor], marks: Sequence[tf.Tensor], training: bool
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        rows, lengths = self.trunk.encode(items.values, training), tf.cast(items.lengths, tf.float32)[:, None]
        if self._is_candidates:
            return rows, tf.zeros_like(lengths), tf.zeros_like(lengths)
        pooled = [segments.mean(rows), segments.max(rows), tf.math.log(1 + lengths)]
        if self._is_ordered:
            ends = tf.stack([tf.zeros_like(items.lengths), items.lengths - 1], axis=1)
            pooled += tf.unstack(segments.at(rows, ends), 2, axis=1)
        return rows, join(pooled), join(pooled)
