"""Proportional prioritised sampling (Schaul et al. 2016)."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.replay.tables import Head, put

FAN_OUT = 16
"""A wide tree has few levels, and each level costs the same few ops."""
_LEAST_ERROR = 1e-6


class Priorities:
    """A tree of sums over `capacity` slots. Drawing and updating take time logarithmic in the capacity.

    A slot is drawn in proportion to `|error| ** exponent`.
    """

    def __init__(self, capacity: int, exponent: float) -> None:
        self._exponent = exponent
        sizes = [math.ceil(capacity / FAN_OUT)]
        while sizes[-1] > 1:
            sizes.append(math.ceil(sizes[-1] / FAN_OUT))
        self._levels = [tf.Variable(tf.zeros([blocks * FAN_OUT]), trainable=False) for blocks in sizes]  # Leaves first.
        self._highest = tf.Variable(1.0, trainable=False)

    def add(self, slots: tf.Tensor) -> None:
        """New steps get the highest priority so far, so that each is likely to be seen."""
        self._set(slots, tf.zeros_like(slots, tf.float32) + self._highest)

    def update(self, slots: tf.Tensor, errors: tf.Tensor) -> None:
        priorities = (tf.abs(errors) + _LEAST_ERROR) ** self._exponent
        # A diverged update is undone, but the tree is not: one NaN would spoil every sum above it.
        priorities = tf.where(tf.math.is_finite(priorities), priorities, self._highest)
        self._highest.assign(tf.maximum(self._highest, tf.reduce_max(priorities)))
        self._set(slots, priorities)

    def remove(self, slots: tf.Tensor) -> None:
        self._set(slots, tf.zeros_like(slots, tf.float32))

    def draw(self, count: int, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`count` slots, and their priorities."""
        # A number of its own for each level keeps float32 exact enough at any depth.
        shares = tf.unstack(tf.random.stateless_uniform([len(self._levels), count, 1], seed))
        nodes = tf.zeros([count], tf.int64)
        for level, share in zip(reversed(self._levels), shares, strict=True):
            children = self._children(level, nodes)
            reach = tf.where(children > 0, tf.cumsum(children, axis=1), -1.0)  # Rounding must not pick an empty one.
            passed = reach >= share * tf.reduce_max(reach, axis=1, keepdims=True)
            nodes = nodes * FAN_OUT + tf.reduce_min(tf.where(passed, np.arange(FAN_OUT), FAN_OUT - 1), axis=1)
        return nodes, self._levels[0].sparse_read(nodes)

    def arrays(self) -> dict[str, Any]:
        return {"leaves": Head(self._levels[0], self._levels[0].shape[0]), "highest": self._highest.numpy()[None]}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._highest.assign(arrays["highest"][0])
        sums = tf.constant(np.array(arrays["leaves"]))
        for level in self._levels:
            sums = tf.pad(sums, [[0, level.shape[0] - len(sums)]])
            level.assign(sums)
            sums = tf.reduce_sum(tf.reshape(sums, [-1, FAN_OUT]), axis=1)

    def _set(self, nodes: tf.Tensor, values: tf.Tensor) -> None:
        # Sums are taken afresh, not adjusted, so they cannot drift and a slot may come twice.
        for level in self._levels[:-1]:
            put(level, nodes, values)
            nodes //= FAN_OUT
            values = tf.reduce_sum(self._children(level, nodes), axis=1)
        put(self._levels[-1], nodes, values)

    @staticmethod
    def _children(level: tf.Variable, parents: tf.Tensor) -> tf.Tensor:
        return level.sparse_read(parents[:, None] * FAN_OUT + np.arange(FAN_OUT))
