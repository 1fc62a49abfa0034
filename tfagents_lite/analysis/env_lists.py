"""What `check_env` makes of lists: the arrays inside them, and which list the action may pick from."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import Path
from tfagents_lite.core.nests import EDGE, LINK, Leaf

_MOST_GUESSES = 4
"""Each costs a check of its own."""


class Part(NamedTuple):
    """An array of the observation, or of each item of a list."""

    name: str
    space: Any
    leaf: Leaf
    table: int = 0
    column: int = 0

    def values(self, observation: Any) -> np.ndarray:
        """`[items, ...]` from a batch of one observation. An array outside a list is one item."""
        batch = self.leaf.pick(observation)
        if not self.leaf.is_list:
            return batch
        return self.leaf.space.tables[self.table].columns(batch[0, self.table])[self.column]


def parts_of(space: Any) -> Iterator[Part]:
    for leaf in spaces.leaves(space):
        name = leaf.name("observation")
        if not leaf.is_list:
            yield Part(name, leaf.space, leaf)
            continue
        for index, table in enumerate(leaf.space.tables):
            root = name + (f".{EDGE}[i]" if index else ".nodes[i]" if leaf.space.is_graph else "[i]")
            for column, inner in enumerate(table.leaves):
                if not (index and inner.path == (LINK,)):
                    yield Part(Leaf(inner.path[index:], None).name(root), inner.space, leaf, index, column)


def guesses(env_spaces: EnvSpaces) -> list[EnvSpaces]:
    """The spaces with each `candidates` that they allow: a Sequence, a Graph, or the widest rows that fit exactly."""
    paths = [leaf.path for leaf in env_spaces.lists if not leaf.rows]
    if isinstance(env_spaces.action, Discrete):
        rows = list(_rows_in(env_spaces.observation, (), int(env_spaces.action.n)))
        paths += [max(rows, key=lambda x: sum(leaf.size for leaf in spaces.leaves(x.space))).path] if rows else []
    found = []
    for path in paths:
        with suppress(ValueError):
            found += [] if path in env_spaces.sets else [env_spaces.with_roles(path, env_spaces.sets)]
    return found[:_MOST_GUESSES]


def _rows_in(space: Any, path: Path, count: int) -> Iterator[Leaf]:
    """The outermost parts whose arrays all have `count` rows, and one of them a vector in each."""
    leaves = spaces.leaves(space, path)
    has_vectors = any(isinstance(x.space, Box) and len(x.space.shape) == 2 for x in leaves)
    if has_vectors and all(_has_rows(x, count) and not spaces.image_axes(x.space) for x in leaves):
        yield Leaf(path, space)
    elif isinstance(space, Dict | Tuple):
        for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from _rows_in(part, (*path, key), count)


def _has_rows(leaf: Leaf, count: int) -> bool:
    return not leaf.is_list and leaf.space.shape[:1] == (count,) and leaf.path[:1] != (spaces.MASK_KEY,)


def arguments(env_spaces: EnvSpaces) -> list[str]:
    """That give an agent these roles, as Python."""

    def named(path: Path) -> Any:
        return path[0] if len(path) == 1 else path or True

    candidates = [] if env_spaces.candidates is None else [f"candidates={named(env_spaces.candidates)!r}"]
    return candidates + ([f"sets={list(map(named, env_spaces.sets))!r}"] if env_spaces.sets else [])


def notes(env_spaces: EnvSpaces, lengths: list[set[int]], is_guess: bool) -> Iterator[str]:
    """`lengths` has those that were seen of each list."""
    for leaf, seen in zip(env_spaces.lists, lengths, strict=True):
        if not leaf.rows:
            span = " to ".join(f"{x:,}" for x in sorted({min(seen), max(seen)}))
            order = " Its order is kept: if that means nothing, name it in sets." if leaf.is_ordered else ""
            yield f"{leaf.name('observation')} held {span} {'nodes' if leaf.space.is_graph else 'items'}.{order}"
    if not env_spaces.picks:
        return
    candidates = env_spaces.lists[-1]
    name = candidates.name("observation")
    if is_guess:
        yield (
            f"The action may be a place in {name}, and was played as one. If it is, pass {arguments(env_spaces)[0]}, "
            "so that one network scores every item. If it is not, leave that out."
        )
    if beside := [x for x in spaces.leaves(env_spaces.rest) if candidates.rows and _has_rows(x, candidates.rows)]:
        yield (
            f"As many rows as {name} are in {' and '.join(x.name('observation') for x in beside)}, which an agent "
            "reads as one flat vector. Rows that describe the same items belong in the candidates: put the arrays in "
            "one Dict, and name that."
        )
