"""Nested batches of logged steps, as NumPy arrays: their checks, and the spaces that they fit."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tfagents_lite import spaces
from tfagents_lite.compiling.graph import Carried
from tfagents_lite.trajectory import Nest

MOST_CATEGORIES = 10_000
"""Networks see a category as one-hot, so each one costs a column in every batch."""


def copy_batch(name: str, batch: Any, rows: int | None = None) -> Nest:
    """Dicts and tuples of finite arrays, with one row for each step."""
    if isinstance(batch, Mapping | tuple):
        keys = sorted(batch) if isinstance(batch, Mapping) else range(len(batch))
        if not keys:
            raise ValueError(f"{name} is empty.")
        parts = {}
        for key in keys:
            parts[key] = copy_batch(f"{name}[{key!r}]", batch[key], rows)
            rows = count_rows(parts[key])
        return parts if isinstance(batch, Mapping) else tuple(parts.values())
    try:
        array = np.array(batch)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in shape: join the episodes end to end.") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise TypeError(f"{name} must be an array of numbers with a row for each step, or a dict or tuple of them.")
    if not array.size:
        raise ValueError(f"{name} is empty.")
    if rows not in (None, len(array)):
        raise ValueError(f"{name} has {len(array):,} rows, but there are {rows:,} steps.")
    if array.dtype.kind == "f":
        _refuse(name, array, ~np.isfinite(array), "is not finite")
    return array


def count_rows(batch: Nest) -> int:
    return len(tf.nest.flatten(batch)[0])


def pick_rows(batch: Nest, rows: Any) -> Nest:
    return tf.nest.map_structure(lambda array: array[rows], batch)


def outline(batch: Nest) -> Nest:
    """The structure, with the shape of one row at each leaf."""
    return tf.nest.map_structure(lambda array: str(array.shape[1:]), batch)


def fit_to(space: gym.Space, batch: Nest, name: str) -> Nest:
    """The batch in the space's dtypes, or an error that names the first row outside the space."""
    wanted = spaces.map_leaves(lambda leaf: str(leaf.space.shape), space)
    if outline(batch) != wanted:
        raise ValueError(f"The demonstrations' {name} have shape {outline(batch)}, but {space} has {wanted}.")

    def convert(leaf: spaces.Leaf) -> np.ndarray:
        array, space = leaf.pick(batch), leaf.space
        if isinstance(space, Box):
            largest = np.finfo(np.float32).max
            low, high = (np.clip(side, -largest, largest) for side in spaces.bounds(space))
            if space.dtype.kind == "f":  # A bound may have been rounded on its way through text.
                low, high = low - 1e-5 * np.abs(low), high + 1e-5 * np.abs(high)
        elif isinstance(space, MultiBinary):
            low, high = np.array(0), np.array(1)
        else:
            sizes, low = (side.reshape(space.shape) for side in spaces.categories(space))
            high = low + sizes - 1
        outside = (array < low) | (array > high)
        if array.dtype.kind == "f" and space.dtype.kind != "f":
            outside |= array % 1 != 0
        _refuse(leaf.name(f"The demonstrations' {name}"), array, outside, f"is not in {space}")
        return array.astype(space.dtype, copy=False)

    return spaces.map_leaves(convert, space)


def infer_space(name: str, *batches: Nest, bounded: bool = False) -> gym.Space:
    """Floats make a Box, bools and int8 bits a MultiBinary, and other integers categories."""
    first = batches[0]
    if isinstance(first, dict | tuple):
        keys = first if isinstance(first, dict) else range(len(first))
        parts: Any = {key: infer_space(name, *(batch[key] for batch in batches), bounded=bounded) for key in keys}
        return Dict(parts) if isinstance(first, dict) else Tuple(parts.values())
    low, high = np.min([x.min(axis=0) for x in batches], axis=0), np.max([x.max(axis=0) for x in batches], axis=0)
    if any(batch.dtype.kind == "f" for batch in batches):
        sides = [np.array(side, np.float32) for side in (low, high)] if bounded else (-np.inf, np.inf)
        return Box(sides[0], sides[1], first.shape[1:])
    if first.ndim > 1 and first.dtype.itemsize == 1 and low.min() >= 0 and high.max() <= 1:
        return MultiBinary(first.shape[1] if first.ndim == 2 else first.shape[1:])
    start = np.minimum(low.astype(np.int64), 0)
    sizes = high.astype(np.int64) - start + 1
    if sizes.sum() > MOST_CATEGORIES:
        raise ValueError(
            f"The demonstrations' {name}s hold integers that would make over {MOST_CATEGORIES:,} categories. "
            f"If they are amounts, pass them as floats, or pass {name}_space=... to from_arrays."
        )
    return Discrete(int(sizes), start=int(start)) if first.ndim == 1 else MultiDiscrete(sizes, start=start)


def _refuse(name: str, array: np.ndarray, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        row = int(bad.reshape(len(array), -1).any(axis=1).argmax())
        raise ValueError(f"{name}[{row}] holds {array[row : row + 1][bad[row : row + 1]][0]}, which {problem}.")


def structure_to_json(batch: Nest) -> Any:
    if isinstance(batch, dict):
        return {"keys": list(batch), "parts": [structure_to_json(part) for part in batch.values()]}
    return {"parts": [structure_to_json(part) for part in batch]} if isinstance(batch, tuple) else None


def structure_from_json(description: Any) -> Nest:
    """The same dicts and tuples, with None at the leaves."""
    if description is None:
        return None
    parts = tuple(structure_from_json(part) for part in description["parts"])
    return dict(zip(description["keys"], parts, strict=True)) if "keys" in description else parts


class Rows:
    """A batch that compiled programs can sample. Variables keep it out of the graph and out of the weights."""

    def __init__(self, batch: Nest) -> None:
        self.count = count_rows(batch)
        self._batch = Carried(tf.nest.map_structure(tf.convert_to_tensor, batch))

    def take(self, indices: tf.Tensor) -> Nest:
        return self._batch.read(indices)

    def sample(self, noise: tf.Tensor) -> Nest:
        return self.take(random_rows(noise, self.count))


def random_rows(noise: tf.Tensor, count: int) -> tf.Tensor:
    """Indices below `count` from uniform noise `[N, 2]`. One float32 has too few bits for millions of rows."""
    coarse, fine = tf.unstack(tf.cast(noise, tf.float64), axis=-1)
    return tf.minimum(tf.cast((coarse + fine * 2.0**-23) * count, tf.int32), count - 1)
