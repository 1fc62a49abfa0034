"""The preprocessing of many small leaves, with one set of ops for all of a dtype and a kind."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Discrete, MultiDiscrete, flatdim

from tfagents_lite import spaces
from tfagents_lite.distributions import join
from tfagents_lite.joining import Joiner
from tfagents_lite.models.normalization import Normalizer, NormalizerPart, normalizer_for
from tfagents_lite.trajectory import Nest

JOINT = "joint_"
"""Begins the name of statistics that leaves share."""


class _Block(NamedTuple):
    """Leaves of one table that are converted alike, and their columns there."""

    dtype: str
    kind: str
    leaves: list[spaces.Leaf]
    columns: np.ndarray


class JointFeatures:
    """Converts leaves block by block, to the features that each would give alone.

    `tracked` holds the paths of the leaves that are standardised.
    """

    def __init__(self, joiner: Joiner, tracked: Collection[Any]) -> None:
        def kind_of(leaf: spaces.Leaf) -> str:
            return "tracked" if leaf.path in tracked else "categories" if _has_categories(leaf) else "plain"

        self.joiner, self._blocks = joiner, []
        for dtype, leaves in joiner.members.items():
            kinds = np.repeat([kind_of(x) for x in leaves], [leaf.size for leaf in leaves])
            for kind in dict.fromkeys(map(kind_of, leaves)):
                alike = [x for x in leaves if kind_of(x) == kind]
                self._blocks.append(_Block(dtype, kind, alike, np.flatnonzero(kinds == kind)))
        self.moments: dict[str, Normalizer] = {}
        self.parts: dict[Any, NormalizerPart] = {}
        for dtype, _, leaves, columns in filter(lambda block: block.kind == "tracked", self._blocks):
            self.moments[dtype] = whole = normalizer_for(columns.shape, dtype, JOINT + dtype)
            for leaf, span in zip(leaves, spaces.spans(leaf.size for leaf in leaves), strict=True):
                self.parts[leaf.path] = NormalizerPart(whole, span, leaf.space.shape)
        self._leaves = [leaf for block in self._blocks for leaf in block.leaves]
        self._widths = [flatdim(leaf.space) for leaf in self._leaves]

    def vector(self, observation: Nest) -> tf.Tensor:
        """`[N, features]`, in the order of the leaves."""
        spans = dict(zip((x.path for x in self._leaves), spaces.spans(self._widths), strict=True))
        return _columns(self._features(observation), np.r_[*(spans[x.path] for x in self.joiner.leaves)])

    def by_leaf(self, observation: Nest) -> dict[Any, tf.Tensor]:
        pieces = tf.split(self._features(observation), self._widths, axis=1)
        return {
            leaf.path: x if _has_categories(leaf) else tf.reshape(x, [-1, *leaf.space.shape])
            for leaf, x in zip(self._leaves, pieces, strict=True)
        }

    def batches(self, observation: Nest) -> list[tuple[Normalizer, tf.Tensor]]:
        tables, blocks = self.joiner.join(observation).tables, [x for x in self._blocks if x.kind == "tracked"]
        return [(self.moments[x.dtype], _columns(tables[x.dtype], x.columns)) for x in blocks]

    def _features(self, observation: Nest) -> tf.Tensor:
        tables = self.joiner.join(observation).tables
        return join([self._convert(block, _columns(tables[block.dtype], block.columns)) for block in self._blocks])

    def _convert(self, block: _Block, values: tf.Tensor) -> tf.Tensor:
        if block.kind == "tracked":
            return self.moments[block.dtype].standardize(values)
        if block.kind == "plain":
            return tf.cast(values, tf.float32)
        sizes, starts = map(np.concatenate, zip(*(spaces.categories(x.space) for x in block.leaves), strict=True))
        # One-hot for any mix of sizes: each value is compared with every category of its own part.
        categories = np.concatenate([start + np.arange(size) for size, start in zip(sizes, starts, strict=True)])
        repeated = _columns(tf.cast(values, tf.int64), np.repeat(np.arange(len(sizes)), sizes))
        return tf.cast(tf.equal(repeated, categories.astype(np.int64)), tf.float32)


def _has_categories(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf.space, Discrete | MultiDiscrete)


def _columns(table: tf.Tensor, columns: np.ndarray) -> tf.Tensor:
    return table if np.array_equal(columns, np.arange(table.shape[1])) else tf.gather(table, columns, axis=1)
