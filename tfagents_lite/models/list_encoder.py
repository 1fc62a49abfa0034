"""The network of one list. Its cost grows in step with the number of items, since they meet only in pooled sums."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.distributions import join
from tfagents_lite.core.items import Items, Segments
from tfagents_lite.core.lists import ListLeaf
from tfagents_lite.core.nests import EDGE, LINK
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.layers import dense
from tfagents_lite.system import private

_REACHES = np.array([0.5, 2, 8, 32, 128], np.float32)
"""In places. An item of an ordered list is told how near it is to each end, on each of these scales."""


def linear(inputs: int, units: int, name: str, gain: float = 1.0, **options: Any) -> keras.layers.Dense:
    """It is float32 under any dtype policy, since a sum over many items needs the digits."""
    layer = dense(units, None, gain, name=name, dtype="float32", **options)
    layer.build((None, inputs))
    return layer


class Modulation(keras.Layer):
    """Scales and shifts each item by its list's context (Perez et al. 2018).

    A product learns at once what a concatenation learns slowly: how well an item matches the context.
    """

    def __init__(self, context_size: int, units: int, name: str) -> None:
        super().__init__(name=name)
        self.scale, self.shift = linear(context_size, units, "scale", 0.3), linear(context_size, units, "shift", 0.5)
        self.built = True

    def apply(self, rows: tf.Tensor, context: tf.Tensor, segments: Segments) -> tf.Tensor:
        return rows * segments.spread(1 + self.scale(context)) + segments.spread(self.shift(context))


class Messages(keras.Layer):
    """What each node hears along its edges, in both directions: the mean of a function of both ends and the edge."""

    def __init__(self, units: int, edge_size: int) -> None:
        super().__init__(name="messages")
        self.sender, self.receiver = linear(units, units, "sender"), linear(units, units, "receiver", 0.5)
        self.edge, self.heard = linear(edge_size, units, "edge"), linear(units, units, "heard")
        self.built = True

    def apply(self, rows: tf.Tensor, edges: "Edges") -> tf.Tensor:
        sent = _gather(self.sender(rows), edges.senders) + _gather(self.receiver(rows), edges.receivers)
        total = tf.math.unsorted_segment_sum(tf.nn.relu(sent + self.edge(edges.features)), edges.receivers, edges.nodes)
        return self.heard(total / tf.maximum(tf.reduce_sum(edges.degrees, axis=1, keepdims=True), 1.0))


class Edges:
    """A batch's edges between rows, each once forwards and once backwards."""

    def __init__(self, links: tf.Tensor, features: Sequence[tf.Tensor], nodes: tf.Tensor) -> None:
        self.senders, self.receivers = (
            tf.concat([links[:, 0], links[:, 1]], 0),
            tf.concat([links[:, 1], links[:, 0]], 0),
        )
        directions = tf.one_hot(tf.concat([tf.zeros_like(links[:, 0]), tf.ones_like(links[:, 0])], 0), 2)
        self.features, self.nodes = join([directions, *(tf.concat([x, x], 0) for x in features)]), nodes
        self.degrees = tf.math.unsorted_segment_sum(directions, self.receivers, nodes)


class Block(keras.Layer):
    """One round in which each item hears from the whole list, and from its neighbours if it has any."""

    def __init__(self, size: int, units: int, context_size: int, edge_size: int | None, name: str) -> None:
        super().__init__(name=name)
        self.keys, self.summary = linear(size, units, "keys", 1.4), linear(2 * units + context_size, units, "summary")
        self.hidden, self.modulation = linear(size, units, "hidden", 1.4), Modulation(units, units, "modulation")
        self.change = linear(units, size, "change", 0.5)
        self.messages = None if edge_size is None else Messages(size, edge_size)
        self.built = True

    def apply(self, rows: tf.Tensor, context: tf.Tensor, segments: Segments, edges: Edges | None) -> tf.Tensor:
        if self.messages and edges:
            rows += self.messages.apply(rows, edges)
        keys = tf.nn.relu(self.keys(rows))
        summary = tf.nn.relu(self.summary(join([segments.mean(keys), segments.max(keys), context])))
        return rows + self.change(tf.nn.relu(self.modulation.apply(self.hidden(rows), summary, segments)))


class ListEncoder(keras.Layer):
    """Encodes each item in the light of the others and of a context, and sums the list up in `size` numbers.

    Args:
        trunk: normalises and embeds single items.
        units: the width of each block.
        mark_size: how many further numbers `encode` is given for each item.
    """

    def __init__(
        self, leaf: ListLeaf, trunk: Trunk, units: Sequence[int], context_size: int, mark_size: int, name: str
    ) -> None:
        super().__init__(name=name)
        self.trunk, self._is_ordered, self.edge_trunk = trunk, leaf.is_ordered, None
        self.item_size = size = units[0]
        edge_size = 2 if leaf.space.is_graph or leaf.is_ordered else None
        if leaf.space.is_graph and (space := leaf.space.original.edge_space) is not None:
            self.edge_trunk = Trunk(space, DefaultEncoder(space), trunk.normalizes, name="edge_trunk")
            edge_size = 2 + self.edge_trunk.size
        mark_size += 2 * leaf.space.is_graph + (2 * len(_REACHES) + 1) * leaf.is_ordered
        self.first = linear(trunk.size + mark_size, size, "first", 1.4)
        self.modulation, self.second = Modulation(context_size + 1, size, "modulation"), linear(size, size, "second")
        self.blocks = [Block(size, x, context_size + 1, edge_size, f"block_{i}") for i, x in enumerate(units)]
        self.keys = linear(size, size, "keys", 1.4)
        self.size = (4 if leaf.is_ordered else 2) * size + 1
        self.longest = self.add_weight((), "zeros", "float32", trainable=False, autocast=False, name="longest")
        """Of the lists that it has learnt from."""
        self.built = True

    def update_statistics(self, items: Items) -> None:
        if self.trainable:
            self.longest.assign(tf.maximum(self.longest.value, tf.cast(tf.reduce_max(items.lengths), tf.float32)))
        graph.when(tf.reduce_sum(items.lengths) > 0, lambda: self.trunk.update_statistics(items.values))
        if trunk := self.edge_trunk:
            edges = items.edges
            graph.when(tf.reduce_sum(edges.lengths) > 0, lambda: trunk.update_statistics(edges.values[EDGE]))

    def encode(
        self, items: Items, segments: Segments, context: Sequence[tf.Tensor], marks: Sequence[tf.Tensor], training: bool
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The items `[M, item_size]`; the summary `[N, size]`; and the summary that other lists may be told."""
        lengths, edges = tf.cast(items.lengths, tf.float32)[:, None], self._edges(items, segments)
        # Training says nothing of longer lists than it had, so their items are judged as in its longest.
        known_length = tf.math.log(1 + tf.minimum(lengths, self.longest.value))
        context, parts = join([*context, known_length]), [self._embed(items, training), *marks]
        if self._is_ordered:
            parts.append(_positions(segments))
        elif edges:
            parts.append(tf.math.log(1 + edges.degrees))
        rows = self.second(tf.nn.relu(self.modulation.apply(self.first(join(parts)), context, segments)))
        for block in self.blocks:
            rows = block.apply(rows, context, segments, edges)
        keys = tf.nn.relu(self.keys(rows))
        pooled = [segments.mean(keys), segments.max(keys)]
        if self._is_ordered:
            ends = tf.stack([tf.zeros_like(items.lengths), items.lengths - 1], axis=1)
            pooled += tf.unstack(segments.at(keys, ends), 2, axis=1)
        # A value may well go on growing with the length, so the summary has the true one.
        return rows, join([*pooled, tf.math.log(1 + lengths)]), join([*pooled, known_length])

    def _embed(self, items: Items, training: bool) -> tf.Tensor:
        layers = private.layers_in(self.trunk.encoder)
        if not (training and any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)):
            return self.trunk.encode(items.values, training)
        # The statistics of no items would be NaN.
        has_items, no_rows = tf.reduce_sum(items.lengths) > 0, tf.zeros([0, self.trunk.size])
        rows = tf.cond(has_items, lambda: self.trunk.encode(items.values, training), lambda: no_rows)
        return tf.ensure_shape(rows, [None, self.trunk.size])

    def _edges(self, items: Items, segments: Segments) -> Edges | None:
        """An ordered list is a path, with an edge from each item to the next."""
        nodes = tf.size(segments.owners)
        if self._is_ordered:
            later = tf.cast(tf.where(segments.places > 0), tf.int32)
            return Edges(tf.concat([later - 1, later], axis=1), [], nodes)
        if not items.edges:
            return None
        links = items.edges.values[LINK] + Segments.of(items.edges.lengths).spread(segments.starts)[:, None]
        return Edges(links, [self.edge_trunk.encode(items.edges.values[EDGE])] if self.edge_trunk else [], nodes)


def _positions(segments: Segments) -> tf.Tensor:
    """All lie between 0 and 1, so a list that is longer than any in training brings nothing new."""
    places, lengths = (tf.cast(x, tf.float32)[:, None] for x in (segments.places, segments.spread(segments.lengths)))
    return join([tf.exp(-places / _REACHES), tf.exp((places + 1 - lengths) / _REACHES), places / lengths])


def _gather(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather` has a sparse gradient, and TensorFlow warns when it makes one dense whose size it does not know."""
    return tf.gather_nd(rows, indices[None, :, None])[0]
