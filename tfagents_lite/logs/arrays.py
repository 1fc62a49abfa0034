"""Nested batches of logged steps, as NumPy arrays: their checks, and the spaces that they fit."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tfagents_lite.compiling.graph import Carried
from tfagents_lite.core import spaces
from tfagents_lite.core.column import is_blurred_by_float32, spelling
from tfagents_lite.core.lists import Path
from tfagents_lite.core.masks import flat_mask
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.reading.numbers import cast

MOST_CATEGORIES = 10_000
"""Networks see a category as one-hot, so each one costs a column in every batch."""


def copy_batch(
    name: str, batch: Any, rows: int | None = None, packers: Mapping[Path, Callable[[Any], np.ndarray]] | None = None
) -> Nest:
    """Dicts and tuples of finite arrays, with one row for each step. `packers` read the lists, each at its path."""
    packers = packers or {}
    if () in packers:
        return _counted(name, packers[()](batch), rows)
    if isinstance(batch, Mapping | tuple):
        keys = sorted(batch) if isinstance(batch, Mapping) else range(len(batch))
        if not keys:
            raise ValueError(f"{name} is empty.")
        parts = {}
        for key in keys:
            inner = {path[1:]: pack for path, pack in packers.items() if path[0] == key}
            parts[key] = copy_batch(f"{name}[{key!r}]", batch[key], rows, inner)
            rows = count_rows(parts[key])
        return parts if isinstance(batch, Mapping) else tuple(parts.values())
    try:
        array = np.array(batch)
    except ValueError:
        raise ValueError(
            f"The rows of {name} differ in shape: join the episodes end to end. If each row is an observation's list "
            "of items, pass an observation_space that has a Sequence there."
        ) from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise TypeError(f"{name} must be an array of numbers with a row for each step, or a dict or tuple of them.")
    _counted(name, array, rows)
    _refuse_masked(name, batch)
    if array.dtype.kind == "f":
        _refuse(name, array, ~np.isfinite(array), "is not finite")
    return array


def _counted(name: str, array: np.ndarray, rows: int | None) -> np.ndarray:
    if not array.size:
        raise ValueError(f"{name} is empty.")
    if rows not in (None, len(array)):
        raise ValueError(f"{name} has {len(array):,} rows, but there are {rows:,} steps.")
    return array


def is_python_list(batch: Any) -> bool:
    """Or an array or a Series of objects: a container whose rows may differ in shape."""
    return isinstance(batch, list) or (getattr(batch, "dtype", None) == np.dtype(object) and np.ndim(batch) == 1)


def one_number_each(name: str, values: Any, rows: int) -> np.ndarray:
    """Rewards or propensities, as float64 `[rows]`."""
    array = copy_batch(name, np.asanyarray(values), rows).astype(np.float64)
    if array.size != rows:
        raise ValueError(f"{name} must have one number for each step, but has shape {array.shape}.")
    if name == "rewards":
        _refuse(name, array, np.abs(array) > np.finfo(np.float32).max, "float32 cannot hold")
    return array.ravel()


def bad_propensities(values: np.ndarray, actions: Nest) -> tuple[np.ndarray, str]:
    """Which of them these actions cannot have, and why. Only real numbers have a density, which may exceed 1."""
    if any(batch.dtype.kind == "f" for batch in tf.nest.flatten(actions)):
        return values <= 0, "is not a density above 0"
    return (values <= 0) | (values > 1), "is not a probability above 0 and at most 1"


def check_propensities(values: np.ndarray, actions: Nest) -> None:
    _refuse("propensities", values, *bad_propensities(values, actions))


def join_masks(masks: Nest) -> np.ndarray:
    """bool `[rows, mask size]`, from one batch of action masks, or one for each part of the action."""
    joined = np.concatenate([np.reshape(part, (len(part), -1)) for part in tf.nest.flatten(masks)], axis=1)
    return flat_mask(joined).reshape(joined.shape)


def number_episodes(given: Any, rows: int) -> dict[str, np.ndarray]:
    """Each row's episode, numbered as they first appear, and its id."""
    ids = np.asarray(given, None if hasattr(given, "dtype") else object)  # A list of large ints could become floats.
    if ids.shape != (rows,):
        raise ValueError(f"episodes must have an id for each of the {rows:,} steps, but has shape {ids.shape}.")
    _refuse_masked("episodes", given)
    numbers: dict[Any, int] = {}
    for row, name in enumerate(names := ids.tolist()):
        if name is None or str(name) in ("nan", "NaT", "<NA>"):
            raise ValueError(f"episodes[{row}] is {name}, which is not an id.")
        numbers.setdefault(name, len(numbers))
    episodes = np.array([numbers[name] for name in names], np.int64)
    firsts = np.unique(episodes, return_index=True)[1]
    return {"episodes": episodes, "ids": storable_ids(ids[firsts], "episodes")[episodes]}


def storable_ids(ids: np.ndarray, name: str) -> np.ndarray:
    """As integers if they would print back so, and otherwise as UTF-8, which a saved agent can hold."""
    if ids.dtype.kind in "iu":
        return ids
    texts = [spelling(x) for x in ids]
    are_rounded = any(re.fullmatch(r"\d\.\d+[eE]\+\d\d", text) for text in texts)  # As a spreadsheet saves them.
    if are_rounded or (ids.dtype.kind == "f" and np.spacing(np.abs(ids).max(initial=0)) > 1):
        raise ValueError(f"{name}: ids so large lose their last digits as floats. Give them as integers or text.")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,19}", text) for text in texts):
        whole = np.array(list(map(int, texts)))
        if whole.dtype.kind in "iu":
            return whole
    return np.array([text.encode() for text in texts], bytes)


def divide_at_endings(terminated: np.ndarray) -> np.ndarray:
    """Each row's episode, if a new one starts after each ending."""
    return np.cumsum(terminated) - terminated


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


def byte_counts(packed: np.ndarray) -> np.ndarray:
    """Of each string in an array of packed lists."""
    return np.fromiter(map(len, packed.flat), np.int64, packed.size).reshape(packed.shape)


def shared_lists(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of `[rows, 1]` strings: the first row that holds each object, and each row's index among those."""
    addresses = np.fromiter(map(id, packed[:, 0]), np.int64, len(packed))
    return np.unique(addresses, return_index=True, return_inverse=True)[1:]


def chunks(batch: Nest, rows: np.ndarray, most_bytes: int, more_each: int = 0) -> Iterator[slice]:
    """Pieces of `rows`, each of one row or of at most so many bytes. A list counts with its real length."""
    sizes = np.full(len(rows), more_each)
    for array in tf.nest.flatten(batch):
        sizes += byte_counts(array[rows]).sum(axis=1) if array.dtype == object else array[:1].nbytes
    starts, first = np.append(0, np.cumsum(sizes)), 0
    while first < len(rows):
        end = max(first + 1, int(np.searchsorted(starts, starts[first] + most_bytes, "right")) - 1)
        yield slice(first, end)
        first = end


def store_array(store: Any, key: str, array: np.ndarray) -> None:
    """Packed lists go in as plain numbers: their bytes end to end, and how many each has."""
    if array.dtype == object:
        store[f"{key}.sizes"], array = byte_counts(array), np.frombuffer(b"".join(array.flat), np.uint8)
    store[key] = array


def restore_array(store: Any, key: str) -> np.ndarray:
    if f"{key}.sizes" not in store.keys():  # noqa: SIM118
        return np.array(store[key])
    data, sizes = np.array(store[key]).tobytes(), np.array(store[f"{key}.sizes"])
    return np.array([data[span] for span in spaces.spans(sizes.ravel().tolist())], object).reshape(sizes.shape)


def outline(batch: Nest) -> Nest:
    """The structure, with the shape of one row at each leaf."""
    return tf.nest.map_structure(lambda array: str(array.shape[1:]), batch)


def fit_to(space: gym.Space, batch: Nest, name: str, clips: bool = True) -> Nest:
    """The batch in the space's shapes and dtypes, or an error that names the first row that the space cannot hold.

    As in an env, an observation may leave its Box. An action that does is clipped, if the space is that of an env,
    which `clips`. The range of another log is no such limit.
    """
    wanted = spaces.map_leaves(lambda leaf: str(leaf.space.shape), space)
    # A single number may come with an axis of its own, or without.
    found, needed = (tf.nest.map_structure(lambda x: x.replace("(1,)", "()"), x) for x in (outline(batch), wanted))
    if found != needed:
        raise ValueError(f"The log's {name} have shape {outline(batch)}, but {space} has {wanted}.")

    def convert(leaf: spaces.Leaf) -> np.ndarray:
        if leaf.is_list:  # It was checked as it was packed.
            return leaf.pick(batch)
        space, where, problem = leaf.space, leaf.name(f"The log's {name}"), f"is not in {leaf.space}"
        array = leaf.pick(batch).reshape(-1, *space.shape)
        if isinstance(space, Box) and name == "actions":
            low, high = spaces.bounds(space)
            slack = (high - low) * (1 if clips else 0.02) + 1e-5 * np.maximum(abs(low), abs(high))
            far = (array < low - slack) | (array > high + slack)
            if not clips or far.mean(axis=0).max() > 0.5:  # Most would be far outside only if their units were others.
                _refuse(where, array, far, problem)
            array = np.clip(array, space.low, space.high)
        result, lost = (array, None) if array.dtype == space.dtype else cast(array, space.dtype)
        if lost is not None:
            _refuse(where, array, lost, problem)
        if limit := spaces.pixel_limit(space):
            _refuse(where, array, np.abs(result) > limit, spaces.wrong_pixel_scale(space))
        elif space.dtype.kind == "f":
            _refuse(where, array, np.abs(result) > np.finfo(np.float32).max, problem)
        elif not isinstance(space, Box):
            low, high = spaces.value_range(space)
            _refuse(where, array, (result < low) | (result > high), problem)
        return result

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
        dtype: Any = np.float64 if is_blurred_by_float32(first) else np.float32
        sides = [np.array(side, dtype) for side in (low, high)] if bounded else (-np.inf, np.inf)
        return Box(sides[0], sides[1], first.shape[1:], dtype)
    if first.ndim > 1 and first.dtype.itemsize == 1 and low.min() >= 0 and high.max() <= 1:
        return MultiBinary(first.shape[1] if first.ndim == 2 else first.shape[1:])
    start = np.minimum(low.astype(np.int64), 0)
    sizes = high.astype(np.float64) - start + 1
    if sizes.sum() > MOST_CATEGORIES:
        raise ValueError(
            f"The log's {name}s hold integers that would make over {MOST_CATEGORIES:,} categories. "
            f"If they are amounts, pass them as floats, or pass {name}_space=... to from_arrays. "
            "If they are codes, use rl.Log.from_frame."
        )
    if first.ndim == 1:
        return Discrete(int(sizes), start=int(start))
    return MultiDiscrete(sizes.astype(np.int64), start=start)


def _refuse(name: str, array: np.ndarray, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        row = int(bad.reshape(len(array), -1).any(axis=1).argmax())
        raise ValueError(f"{name}[{row}] holds {array[row : row + 1][bad[row : row + 1]][0]}, which {problem}.")


def _refuse_masked(name: str, batch: Any) -> None:
    """NumPy drops the mask of an array, or of a list's rows, when it copies them, and keeps the filler beneath."""
    if isinstance(batch, np.ma.MaskedArray) or (isinstance(batch, list) and any(map(np.ma.is_masked, batch))):
        array = np.ma.array(batch)
        _refuse(name, array.data, np.ma.getmaskarray(array), "is masked as missing. Fill it, or leave out the row")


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
