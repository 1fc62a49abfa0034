"""The lists in a log. It holds each one as bytes, like the rest of the library, and shows it as an env gives it."""

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Tuple

from tfagents_lite.core import nests, spaces
from tfagents_lite.core.lists import Path
from tfagents_lite.core.trajectory import Nest, concatenate
from tfagents_lite.logs import arrays
from tfagents_lite.logs.column_types import FEW_CHOICES
from tfagents_lite.reading.leaves import read_mask
from tfagents_lite.reading.lists import ListReader, is_data_frame
from tfagents_lite.reading.protocol import Caller


class LoggedRow(Caller):
    """Names a value by its row. `batch` is "observations" or "next_observations"."""

    def __init__(self, batch: str = "observations") -> None:
        super().__init__()
        self._prefix = batch.removesuffix("observations")

    def name(self, key: str, env: int | None) -> str:
        return f"In {'the log' if env is None else f'row {env} of the log'}, {self._prefix}{key}"


def spaces_in(space: gym.Space | None) -> dict[Path, gym.Space]:
    """Each `Sequence` and `Graph` of a space, by its path."""
    return {} if space is None else {x.path: x.space.original for x in nests.leaves(space) if x.is_list}


def packers(lists: Mapping[Path, gym.Space], name: str) -> dict[Path, Callable[[Any], np.ndarray]]:
    """For each path, a function that checks and packs one list for each step."""
    leaves = [nests.Leaf(path, nests.Packed(space)) for path, space in lists.items()]
    return {leaf.path: functools.partial(_pack, leaf, name) for leaf in leaves}


def _pack(leaf: nests.Leaf, name: str, batch: Any) -> np.ndarray:
    try:
        return ListReader(leaf, LoggedRow(name)).pack_each(batch)
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"{leaf.name(name)} must hold one {leaf.space} for each step.") from None


def unpacked(space: gym.Space | None, batch: Nest, container: Callable[[list[Any]], Any] = list) -> Nest:
    """With a Python list in the place of each packed array: for each step, its list as the env gave it."""
    if space is None or batch is None or not spaces_in(space):
        return batch

    def unpack(leaf: nests.Leaf) -> Any:
        if not leaf.is_list:
            return leaf.pick(batch)
        # Rows that share their bytes, as with one catalogue, share their items too.
        keys = [tuple(map(id, strings)) for strings in leaf.pick(batch)]
        found = {key: leaf.space.unpack(x) for key, x in dict(zip(keys, leaf.pick(batch), strict=True)).items()}
        return container([found[key] for key in keys])

    return nests.map_leaves(unpack, space)


def repacked(batch: Nest, own: gym.Space | None, wanted: gym.Space, name: str) -> Nest:
    """With its lists laid out as `wanted` has them. Arrays of rows become lists too, where that asks for it."""
    ours, theirs = spaces_in(own), spaces_in(wanted)
    for path in ours.keys() - theirs.keys():
        where = nests.Leaf(path, None).name(name)
        raise ValueError(f"The log's {where} are each a {ours[path]}, but {wanted} has no list there.")
    for path, pack in packers(theirs, name).items():
        if path in ours and spaces.to_json(ours[path]) == spaces.to_json(theirs[path]):
            continue
        leaf = nests.Leaf(path, None)
        try:
            given = leaf.pick(batch)
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"The log has no {leaf.name(name)}, which {wanted} has.") from None
        batch = nests.replaced(batch, path, pack(unpacked(ours.get(path), given)))
    return batch


def copy_masks(masks: Any, rows: int) -> np.ndarray:
    """bool `[rows, size]`; or if they differ in size, as those of candidates may, each one's bytes `[rows, 1]`."""
    if not arrays.is_python_list(masks) or len({_length(mask) for mask in masks}) < 2:
        even = list(masks) if arrays.is_python_list(masks) else masks
        return arrays.join_masks(arrays.copy_batch("action_masks", np.asanyarray(even), rows))
    if len(masks) != rows:
        raise ValueError(f"action_masks has {len(masks):,} rows, but there are {rows:,} steps.")
    return np.array([[read_mask(LoggedRow(), mask, row).tobytes()] for row, mask in enumerate(masks)], object)


# The spaces of lists, for a log that is given none


def find(batches: Sequence[Any], path: Path = ()) -> dict[Path, gym.Space]:
    """The parts of the observations, and of the next ones, that can only be lists."""
    first = batches[0]
    if isinstance(first, Mapping | tuple):
        found: dict[Path, gym.Space] = {}
        for key in first if isinstance(first, Mapping) else range(len(first)):
            parts = [batch[key] for batch in batches if key in _keys(batch)]
            found |= find(parts, (*path, key))
        return found
    if not any(map(arrays.is_python_list, batches)) or not all(map(np.iterable, batches)):
        return {}
    steps = [x.to_dict("records") if is_data_frame(x) else x for batch in batches for x in batch]
    name = nests.Leaf(path, None).name("observations")
    if (space := _list_space(steps, name)) is None:
        return {}
    for leaf in (x for table in nests.Packed(space).tables for x in table.leaves):
        if isinstance(leaf.space, Discrete | MultiDiscrete) and spaces.categories(leaf.space)[0].max() > FEW_CHOICES:
            raise ValueError(
                f"In {name}, {leaf.name('item')} holds whole numbers that may be amounts or codes. Pass amounts as "
                "floats; for codes, pass observation_space=... with a Discrete there."
            )
    return {path: space}


def infer_space(lists: Mapping[Path, gym.Space], batches: Sequence[Nest], path: Path = ()) -> gym.Space:
    """Of whole observations, in which `find` found these lists."""
    if path in lists:
        return lists[path]
    if isinstance(batches[0], np.ndarray):
        return arrays.infer_space("observation", *batches)
    parts = {key: infer_space(lists, [batch[key] for batch in batches], (*path, key)) for key in _keys(batches[0])}
    return Dict(parts) if isinstance(batches[0], dict) else Tuple(parts.values())


def _list_space(steps: list[Any], name: str) -> gym.Space | None:
    """Vectors of several lengths do not count, since one of those more likely lacks a number."""
    if steps and all(isinstance(step, GraphInstance) for step in steps):
        nodes, edges = _item_space([x.nodes for x in steps]), _item_space([x.edges for x in steps])
        return None if nodes is None else Graph(nodes, edges)
    first = next((step for step in steps if _length(step)), None)
    if not isinstance(first, list | tuple | np.ndarray):
        return None
    has_dicts = isinstance(first[0], Mapping)
    if not has_dicts and (_length(first[0]) is None or len({_length(step) for step in steps}) < 2):
        return None
    if has_dicts:
        _check_keys(first[0], steps, name)
    items = _item_space(steps)
    if items is None and has_dicts:
        raise ValueError(
            f"The items of {name} must hold only numbers, under the same keys and in the same shapes, but the first is "
            f"{reprlib.repr(first[0])}. Give a label as a whole number."
        )
    return None if items is None else gym.spaces.Sequence(items, stack=not has_dicts)


def _check_keys(first: Mapping[Any, Any], lists: list[Any], name: str) -> None:
    """The space follows the first item, and a reader ignores the keys that its space lacks."""
    known = set(_paths(first))
    for item in (item for items in lists if isinstance(items, list | tuple | np.ndarray) for item in items):
        for path in (path for path in _paths(item) if path not in known):
            raise ValueError(
                f"Some items of {name} have {'.'.join(map(str, path))!r}, which the first lacks. Give every item the "
                "same keys, or pass observation_space=... with those to keep."
            )


def _paths(item: Any) -> list[tuple[Any, ...]]:
    parts = item.items() if isinstance(item, Mapping) else ()
    return [(key, *path) for key, part in parts for path in [(), *_paths(part)]]


def _item_space(lists: list[Any]) -> gym.Space | None:
    """From the lists that are like the first sound one. The others are refused later, by their row."""
    sound = [columns for items in lists if _length(items) and (columns := _columns(items)) is not None]
    if not sound:
        return None
    outline = arrays.outline(sound[0])
    alike = [columns for columns in sound if arrays.outline(columns) == outline]
    return arrays.infer_space("observation", concatenate(alike))


def _columns(items: Any) -> Nest:
    """One list as a nest of arrays `[items, ...]`, or None if it is not one."""

    def stacked(values: Any) -> Any:
        if isinstance(values[0], Mapping):
            return {key: stacked([value[key] for value in values]) for key in values[0]}
        return values

    try:
        return arrays.copy_batch("items", stacked(list(items)) if isinstance(items, list | tuple) else items)
    except (KeyError, IndexError, TypeError, ValueError):
        return None


def _keys(batch: Any) -> Any:
    return batch.keys() if isinstance(batch, Mapping) else range(len(batch) if isinstance(batch, tuple) else 0)


def _length(value: Any) -> int | None:
    try:
        return None if isinstance(value, str | bytes) else len(value)
    except TypeError:
        return None
