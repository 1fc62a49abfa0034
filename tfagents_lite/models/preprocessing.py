"""The step from raw observations to floats that a network can take."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete, flatdim

from tfagents_lite.compiling.joining import MANY_LEAVES, Joiner
from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import join, one_hot
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.models.normalization import TINY, Normalizer, NormalizerPart, WideNormalizer, normalizer_for, squash

_GOALS = [(spaces.ACHIEVED,), (spaces.DESIRED,)]
JOINT = "joint_"
"""Begins the name of statistics that leaves share."""


class Preprocessor(keras.Layer):
    """Makes every leaf of a batch of observations float32, and keeps their structure.

    Discrete and MultiDiscrete leaves become one-hot. Bounded images are scaled to [0, 1]. With `normalize`,
    every Box leaf but a screen of pixels is standardised with running statistics instead. The leaves in
    `raw_inputs` stay as they are. Many small leaves share their ops and their statistics' weights.
    """

    pools_goals = False
    """Whether the achieved and the desired goal share their statistics, so that equal goals look equal."""

    def __init__(self, space: gym.Space, normalize: bool, raw_inputs: Any = False) -> None:
        super().__init__(name="preprocessor")
        self.space, raw, leaves = space, _raw_paths(space, raw_inputs), spaces.leaves(space)
        self.is_raw = lambda leaf: leaf.path in raw
        tracked = [x for x in leaves if normalize and _needs_statistics(x.space) and x.path not in raw]
        small = [x for x in leaves if x.path not in {*raw, *_GOALS} and not spaces.image_axes(x.space)]
        self.joint = JointFeatures(Joiner(small), {x.path for x in tracked}) if len(small) >= MANY_LEAVES else None
        self._joins_all = bool(self.joint) and len(small) == len(leaves)
        parts = self.joint.parts if self.joint else {}
        own = {
            x.path: normalizer_for(x.space.shape, x.space.dtype, f"leaf_{index}")
            for index, x in enumerate(tracked)
            if x.path not in parts
        }
        self.moments = [*own.values(), *(self.joint.moments.values() if self.joint else ())]
        # Held in functions, so that Keras does not search them for layers.
        self.tracked = lambda: [(x, own.get(x.path) or parts[x.path]) for x in tracked]
        self._own = lambda: [(x, own[x.path]) for x in tracked if x.path in own]
        self._narrowed: Callable[[spaces.Leaf, tf.Tensor], tf.Tensor] | None = None
        self.built = True

    @property
    def joiner(self) -> Joiner | None:
        """Set if `vector` can stand in for `convert`. The observation may then come joined."""
        return self.joint.joiner if self.joint and self._joins_all and not self._narrowed else None

    def vector(self, observation: Nest) -> tf.Tensor:
        """What `convert` gives, flattened and side by side."""
        assert self.joint
        return self.joint.vector(observation)

    def convert(self, observation: Nest) -> Nest:
        if self._narrowed:
            done = {leaf.path: self._narrowed(leaf, leaf.pick(observation)) for leaf, _ in self.tracked()}
        else:
            done = {leaf.path: moments.standardize(leaf.pick(observation)) for leaf, moments in self._own()}
            done |= self.joint.by_leaf(observation) if self.joint else {}

        def convert_leaf(leaf: spaces.Leaf) -> tf.Tensor:
            if leaf.path in done:
                return done[leaf.path]
            value = leaf.pick(observation)
            return tf.convert_to_tensor(value) if self.is_raw(leaf) else as_floats(leaf.space, value)

        return spaces.map_leaves(convert_leaf, self.space)

    def batches(self, observation: Nest) -> list[tuple[Normalizer, tf.Tensor]]:
        """Each of `moments`, with the values that it describes."""
        own = [(moments, leaf.pick(observation)) for leaf, moments in self._own()]
        return own + (self.joint.batches(observation) if self.joint else [])

    def update(self, observation: Nest) -> None:
        """Adds a batch `[N, ...]` to the running statistics."""
        goals = [moments for leaf, moments in self._own() if self.pools_goals and leaf.path in _GOALS]
        for moments, values in self.batches(observation):
            if moments in goals:
                values = tf.concat([tf.cast(observation[key], values.dtype) for (key,) in _GOALS], 0)
            if moments.trainable:
                moments.update(values)

    def adapt(self, observation: Nest) -> None:
        """`update`, for all the data at once."""
        self.update(observation)
        for moments in self.moments:
            moments.review()

    @contextmanager
    def without_64_bits(self, runtime: str) -> Iterator[None]:
        """Inside it, the statistics are float32 constants. Refuses a leaf that float32 would blur."""
        constants = {}
        for leaf, moments in self.tracked():
            whole = moments.whole if isinstance(moments, NormalizerPart) else moments
            centre, std = whole.centre(), np.hypot(whole.std(), whole.least_std.numpy())
            heavy_tailed = whole.heavy_tailed.numpy()
            if isinstance(moments, NormalizerPart):
                centre, std, heavy_tailed = map(moments.own_columns, (centre, std, heavy_tailed))
            resolved = (std == 0) | ((np.abs(centre) * 1e-4 < std) & (np.abs(np.log10(std + TINY)) < 30))
            if isinstance(whole, WideNormalizer) and not resolved.all():
                raise ValueError(
                    f"{leaf.name('observation')} needs 64-bit arithmetic, which {runtime} lacks: export another "
                    "format, or bring its values near 0 in the env."
                )
            squashing = heavy_tailed, whole.squashes.numpy()
            constants[leaf.path] = np.float32(centre), np.float32(1 / np.maximum(std, 1e-38)), *squashing

        def standardize(leaf: spaces.Leaf, values: tf.Tensor) -> tf.Tensor:
            centre, scale, *squashing = constants[leaf.path]
            return squash((tf.cast(values, tf.float32) - centre) * scale, *squashing)

        self._narrowed = standardize
        try:
            yield
        finally:
            self._narrowed = None

    def changes_values(self, leaf: spaces.Leaf) -> bool:
        """Whether `convert` does more to a leaf than cast it."""
        rescaled = isinstance(leaf.space, Discrete | MultiDiscrete) or is_bounded_image(leaf.space)
        return not self.is_raw(leaf) and (rescaled or any(x.path == leaf.path for x, _ in self.tracked()))


def _raw_paths(space: gym.Space, raw_inputs: Any) -> set[tuple[Any, ...]]:
    paths = [leaf.path for leaf in spaces.leaves(space)]
    if isinstance(raw_inputs, bool):
        return set(paths) if raw_inputs else set()
    keys = sorted({path[0] for path in paths if path})
    for key in raw_inputs:
        if key not in keys:
            remedy = f"Its keys are {keys}." if keys else "It has no keys: use raw_inputs=True."
            raise ValueError(f"raw_inputs names {key!r}, which is not in the observation. {remedy}")
    return {path for path in paths if path and path[0] in raw_inputs}


def as_floats(space: Any, value: tf.Tensor) -> tf.Tensor:
    """A batch of one leaf as float32, without running statistics."""
    if isinstance(space, Discrete | MultiDiscrete):
        sizes, starts = spaces.categories(space)
        indices = tf.reshape(tf.cast(value, tf.int64), [-1, len(sizes)]) - starts
        return one_hot(sizes, indices)
    value = tf.cast(value, tf.float32)
    if is_bounded_image(space):
        low, high = float(space.low.min()), float(space.high.max())
        if (low, high) != (0, 1) and high > low:
            return (value - low if low else value) * (1 / (high - low))
    return value


def is_bounded_image(space: Any) -> bool:
    return spaces.image_axes(space) is not None and bool(np.isfinite(spaces.bounds(space)).all())


def _needs_statistics(space: Any) -> bool:
    return isinstance(space, Box) and space.dtype != np.bool_ and not spaces.has_pixels(space)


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
