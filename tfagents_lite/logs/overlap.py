"""Whether a log shares rows with one that an agent learnt from, of which the agent keeps only a few checksums."""

import base64
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.column import Column, fold_name, spelling
from tfagents_lite.core.columns import Columns
from tfagents_lite.logs.log import Log

_KEPT, _RUN, _MOST_NUMBERS = 256, 128, 64
_WHOLE = "whole"
_ODD = 0x9E3779B97F4A7C15
_EVIDENCE = {"rows": (6, 0.9), "runs": (2, 0.1)}
"""How many must come again, and what share that must be of those whose states do. The same customer may well come
back and click again, which a whole run of customers will not."""


def sketches(log: Log, columns: Columns | None) -> Iterator[str]:
    """Of the whole log; of a sample of rows, which survive shuffling; and of runs, which differ where rows repeat.

    Args:
        columns: the agent's.
    """
    if log.rewards is None:
        return
    values, counts = np.unique(log.rewards, return_counts=True)
    is_telling = log.rewards != values[counts.argmax()]  # The usual reward comes again by chance.
    checksums = _checksums(log, columns)
    yield f"{_WHOLE} {len(log)} {_prefixes(checksums['rows'][1])[-1]}"
    for kind, (states, steps) in checksums.items():
        _, places, counts = np.unique(states if kind == "rows" else steps, return_inverse=True, return_counts=True)
        is_unique = counts[places] == 1
        if (found := np.flatnonzero(is_unique & is_telling[: len(steps)])).size and is_unique.mean() > 0.5:
            kept = found[np.argsort(steps[found])[:_KEPT]]
            yield f"{kind}:{base64.b64encode(np.stack([states[kept], steps[kept]]).astype('<u4').tobytes()).decode()}"


def known_beginning(log: Log, columns: Columns | None, known: Iterable[str]) -> int:
    """How many of its first rows are, in order, a whole log whose `sketches` are among the `known` texts."""
    wholes = [tuple(map(int, text.split()[1:])) for text in known if text.startswith(_WHOLE)]
    if not wholes:
        return 0
    sums = _prefixes(_checksums(log, columns)["rows"][1])
    return max((count for count, whole in wholes if count <= len(log) and int(sums[count - 1]) == whole), default=0)


def shares_rows(log: Log, columns: Columns | None, known: Iterable[str], start: int = 0) -> bool:
    """Whether, from the row `start` on, it has rows of any log whose `sketches` are among the `known` texts."""
    texts = [text.split(":") for text in known if ":" in text]
    if log.rewards is None or not texts:
        return False
    found = {kind: both for kind, both in _checksums(log, columns).items() if len(both[0]) > start}
    ours = {kind: [np.unique(x[start:].astype(np.uint32)) for x in both] for kind, both in found.items()}
    for kind, text in texts:
        if kind in ours:
            theirs = np.frombuffer(base64.b64decode(text), "<u4").reshape(2, -1)
            states, steps = (
                x.take(x.searchsorted(y), mode="clip") == y for x, y in zip(ours[kind], theirs, strict=True)
            )
            least, share = _EVIDENCE[kind]
            if np.sum(states & steps) >= max(least, share * states.sum()):
                return True
    return False


def _checksums(log: Log, columns: Columns | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of the states alone, and of the whole steps. A table's do not depend on how its labels are numbered."""
    observations = log.batch("observations")
    if own := log.columns:
        wanted, by_name = {fold_name(x.name) for x in (columns or own).state}, {fold_name(x.name): x for x in own.state}
        states = [_cells(by_name[name], observations[by_name[name].name]) for name in sorted(wanted & by_name.keys())]
        actions = [_numbers(x) for _, x in sorted(own.decode_actions(log.actions, log.batch("offers")).items())]
    else:
        states, actions = tf.nest.flatten(observations), tf.nest.flatten(log.actions)
    rows = _mixed(states, len(log)), _mixed([*states, *actions, log.rewards], len(log))
    return {"rows": rows, "runs": (_runs(rows[0]), _runs(rows[1]))} if len(log) >= _RUN else {"rows": rows}


def _cells(column: Column, values: np.ndarray) -> np.ndarray:
    return _numbers(column.label_array)[values] if column.labels else values


def _numbers(cells: np.ndarray) -> np.ndarray:
    if cells.dtype != object:
        return cells
    codes = {cell: zlib.crc32(spelling(cell).encode()) for cell in set(cells.tolist())}
    return np.array([codes[cell] for cell in cells.tolist()])


def _mixed(arrays: list[Any], count: int) -> np.ndarray:
    """uint64 `[count]`. In float32, so that a file's rows are the same whatever dtype it was read as."""
    found = np.zeros(count, np.uint64)
    for array in arrays:
        array = array.reshape(count, -1)
        for column in array.T[:: 1 + array.shape[1] // _MOST_NUMBERS]:
            numbers = np.array(list(map(zlib.crc32, column))) if column.dtype == object else column
            found = (found + numbers.astype(np.float32).view(np.uint32)) * np.uint64(_ODD)
            found ^= found >> np.uint64(32)
    return found


def _prefixes(rows: np.ndarray) -> np.ndarray:
    """A checksum of the rows up to each one."""
    return (rows * np.full(len(rows), _ODD, np.uint64).cumprod()).cumsum()


def _runs(rows: np.ndarray) -> np.ndarray:
    """A rolling checksum of each `_RUN` rows, by the first. The sums wrap around."""
    down = np.full(len(rows), pow(_ODD, -1, 2**64), np.uint64).cumprod()
    sums = np.append(np.uint64(0), _prefixes(rows))
    return (sums[_RUN:] - sums[:-_RUN]) * down[: len(rows) - _RUN + 1]
