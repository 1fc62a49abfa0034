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


def one_number_each(name: str, values: Any, rows: int) -> np.ndarray:
    """Rewards or propensities, as float64 `[rows]`."""
    array = copy_batch(name, np.asarray(values), rows).astype(np.float64)
    if array.size != rows:
        raise ValueError(f"{name} must have one number for each step, but has shape {array.shape}.")
    _refuse(name, array, np.abs(array) > np.finfo(np.float32).max, "float32 cannot hold")
    if name == "propensities":
        _refuse(name, array, (array <= 0) | (array > 1), "is not a probability above 0 and at most 1")
    return array.ravel()


def number_episodes(ids: Any, rows: int) -> np.ndarray:
    ids = np.asarray(ids)
    if ids.shape != (rows,):
        raise ValueError(f"episodes must have an id for each of the {rows:,} steps, but has shape {ids.shape}.")
    numbers: dict[Any, int] = {}
    for row, name in enumerate(names := ids.tolist()):
        if name is None or name != name:
            raise ValueError(f"episodes[{row}] is {name}, which is not an id.")
        numbers.setdefault(name, len(numbers))
    return np.array([numbers[name] for name in names], np.int64)


def grouped(batches: dict[str, Nest]) -> dict[str, Nest]:
    """With each episode's rows together, and the episodes numbered from 0 without gaps."""
    if "episodes" not in batches:
        return batches
    if (np.diff(batches["episodes"]) < 0).any():
        batches = pick_rows(batches, np.argsort(batches["episodes"], kind="stable"))
    return batches | {"episodes": np.append(0, np.cumsum(np.diff(batches["episodes"]) != 0))}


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
        raise ValueError(f"The log's {name} have shape {outline(batch)}, but {space} has {wanted}.")

    def convert(leaf: spaces.Leaf) -> np.ndarray:
        array, space = leaf.pick(batch), leaf.space
        if isinstance(space, Box):
            largest = np.finfo(np.float32).max
            low, high = (np.clip(side, -largest, largest) for side in spaces.bounds(space))
            if space.dtype.kind == "f":  # A bound may have been rounded on its way through text.
                low, high = low - 1e-5 * np.abs(low), high + 1e-5 * np.abs(high)
        else:
            low, high = spaces.value_range(space)
        outside = (array < low) | (array > high)
        if array.dtype.kind == "f" and space.dtype.kind != "f":
            outside |= array % 1 != 0
        _refuse(leaf.name(f"The log's {name}"), array, outside, f"is not in {space}")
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
            f"The log's {name}s hold integers that would make over {MOST_CATEGORIES:,} categories. "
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
