"""What an export, a server and a client agree on: the names of tensors, and a request's limits and errors.

The client imports this, so it must not import TensorFlow.
"""

import base64
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Tuple

GREEDY, SAMPLE = "serving_default", "sample"
DESCRIBE = "describe"
"""The signature that gives a policy's spaces and columns, as JSON text."""
PROPENSITY = "propensity"
"""The output that only `SAMPLE` has."""
ESTIMATES = ("value", "probabilities", "q_values", "uncertainty", PROPENSITY, "next_state")
"""The outputs that are not actions, of the agents that learn from a table."""

MAX_BODY_BYTES = 64 * 2**20
MAX_BATCH = 16_384
MAX_PLACES = 2**20
"""Of one list in one request: the batch size times the padded width."""
MAX_NESTING = 32
MAX_LABEL_BYTES = 4096

VERSION_HEADER = "X-Model-Version"
"""Which version answered over REST, where Serving's reply has no place for it."""

ANY_WIDTH = -1

Arrays = dict[str, np.ndarray]
KeyPath = tuple[Any, ...]


class RequestError(ValueError):
    """A request that cannot be answered, through the sender's fault."""

    http_status, grpc_status = 400, "INVALID_ARGUMENT"


class NotFound(RequestError):
    http_status, grpc_status = 404, "NOT_FOUND"


class UnknownSignature(RequestError):
    grpc_status = "FAILED_PRECONDITION"


class TooLarge(RequestError):
    http_status, grpc_status = 413, "RESOURCE_EXHAUSTED"


class Spec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    """Of one row, without the batch axis. The array of a list begins with `ANY_WIDTH`."""

    @property
    def is_list(self) -> bool:
        return self.shape[:1] == (ANY_WIDTH,)

    def __str__(self) -> str:
        dtype = "string" if self.dtype == object else self.dtype
        sizes = ["width" if size == ANY_WIDTH else str(size) for size in self.shape]
        return f"{dtype} of shape [{', '.join(['batch', *sizes])}]"


def from_base64(value: dict[str, Any]) -> Any:
    """A hook for `json.loads`. Serving's JSON may give any string as `{"b64": ...}`."""
    if len(value) > 1 or not isinstance(text := value.get("b64"), str):
        return value
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True).decode()
    except ValueError:
        raise RequestError(f"The b64 value {text[:80]!r} is not UTF-8 text in base64.") from None


def check_names(given: Collection[str], specs: Mapping[str, Spec]) -> None:
    for name, spec in specs.items():
        if name not in given:
            raise RequestError(f"The input {name!r} ({spec}) is missing. The inputs are {list(specs)}.")
    for name in given:
        if name not in specs:
            raise RequestError(f"{name[:80]!r} is not an input. The inputs are {list(specs)}.")


def check_batch(sizes: Mapping[str, int]) -> None:
    if len(set(sizes.values())) > 1:
        raise RequestError(f"The inputs have different batch sizes: {dict(sizes)}.")
    size = max(sizes.values())
    if not 1 <= size <= MAX_BATCH:
        raise RequestError(f"The batch size is {size:,}, but must be from 1 to the limit of {MAX_BATCH:,}.")


def check_padded(name: str, shape: Sequence[int], dtype: np.dtype) -> None:
    """One long list makes every row as wide, so a small request could otherwise take any amount of memory."""
    count, width = shape[:2]
    if count * width > MAX_PLACES or math.prod(shape) * dtype.itemsize > MAX_BODY_BYTES:
        raise TooLarge(
            f"The input {name!r} has {count:,} rows, padded to {width:,} entries each. The limits are {MAX_PLACES:,} "
            f"entries and {MAX_BODY_BYTES >> 20} MiB in all: send smaller batches, and long lists on their own."
        )


def named_leaves(root: str, nest: Any, taken: Collection[str] = ()) -> dict[str, tuple[KeyPath, Any]]:
    """`{tensor name: (path, leaf)}` for a space or a value of one, in `tf.nest` order."""
    leaves = _leaves(nest, ())
    names = named_paths(root, leaves, taken)
    return {names[path]: (path, leaf) for path, leaf in leaves.items()}


def named_paths(root: str, paths: Collection[KeyPath], taken: Collection[str] = ()) -> dict[KeyPath, str]:
    """The name of each path's tensor.

    A name is `root_<key>` as a lower-case identifier. Where names would be the same, a key that needed no
    change keeps its name, and the others get `_2`, `_3`, ...
    """
    spelled = {path: "_".join(map(str, (root, *path))) for path in paths}
    wanted = {path: re.sub(r"[^a-z0-9_]", "_", name.lower()) for path, name in spelled.items()}
    names, used, reserved = {}, set(taken), set(wanted.values())
    for path in sorted(paths, key=lambda path: wanted[path] != spelled[path]):
        name, number = wanted[path], 1
        while name in used or (number > 1 and name in reserved):
            number += 1
            name = f"{wanted[path]}_{number}"
        names[path] = name
        used.add(name)
    return names


def named_columns(columns: Collection[str], taken: Collection[str] = ()) -> dict[str, str]:
    """`{tensor name: column}`. A tensor has its column's own name, changed as in `named_paths` if it must be."""
    found = named_leaves("column", dict.fromkeys(columns), [f"column_{name}" for name in taken])
    short = {name: name.removeprefix("column_") for name in found}
    return {short[name] if short[name][:1].isalpha() else name: path[0] for name, (path, _) in found.items()}


def _leaves(nest: Any, path: KeyPath) -> dict[KeyPath, Any]:
    if isinstance(nest, Mapping):
        parts = [(key, nest[key]) for key in sorted(nest)]
    elif isinstance(nest, tuple | Tuple):
        parts = list(enumerate(nest))
    else:
        return {path: nest}
    return {inner: leaf for key, part in parts for inner, leaf in _leaves(part, (*path, key)).items()}
