"""The names in an export. The client needs them too, so nothing here imports TensorFlow."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from gymnasium.spaces import Tuple

GREEDY, SAMPLE = "serving_default", "sample"
ESTIMATES = ("value", "probabilities", "q_values", "next_state")
"""The outputs that are not actions, of the agents that learn from a table."""

Path = tuple[Any, ...]


def named_leaves(root: str, nest: Any, taken: Collection[str] = ()) -> dict[str, tuple[Path, Any]]:
    """`{tensor name: (path, leaf)}` for a space or a value of one, in `tf.nest` order.

    A name is `root_<key>` as a lower-case identifier. Where names would be the same, a key that needed no
    change keeps its name, and the others get `_2`, `_3`, ...
    """
    leaves = _leaves(nest, ())
    spelled = {path: "_".join(map(str, (root, *path))) for path in leaves}
    wanted = {path: re.sub(r"[^a-z0-9_]", "_", name.lower()) for path, name in spelled.items()}
    names, used, reserved = {}, set(taken), set(wanted.values())
    for path in sorted(leaves, key=lambda path: wanted[path] != spelled[path]):
        name, number = wanted[path], 1
        while name in used or (number > 1 and name in reserved):
            number += 1
            name = f"{wanted[path]}_{number}"
        names[path] = name
        used.add(name)
    return {names[path]: (path, leaf) for path, leaf in leaves.items()}


def named_columns(columns: Collection[str], taken: Collection[str] = ()) -> dict[str, str]:
    """`{tensor name: column}`. A tensor has its column's own name, changed as in `named_leaves` if it must be."""
    found = named_leaves("column", dict.fromkeys(columns), [f"column_{name}" for name in taken])
    short = {name: name.removeprefix("column_") for name in found}
    return {short[name] if short[name][:1].isalpha() else name: path[0] for name, (path, _) in found.items()}


def _leaves(nest: Any, path: Path) -> dict[Path, Any]:
    if isinstance(nest, Mapping):
        parts = [(key, nest[key]) for key in sorted(nest)]
    elif isinstance(nest, tuple | Tuple):
        parts = list(enumerate(nest))
    else:
        return {path: nest}
    return {inner: leaf for key, part in parts for inner, leaf in _leaves(part, (*path, key)).items()}
