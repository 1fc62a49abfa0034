"""What the REST and gRPC forms of TensorFlow Serving's protocol share: errors, limits and input checks."""

import base64
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

MAX_BODY_BYTES = 64 * 2**20
MAX_BATCH = 16_384
MAX_NESTING = 32
MAX_LABEL_BYTES = 4096

VERSION_HEADER = "X-Model-Version"
"""Which version answered over REST, where Serving's reply has no place for it."""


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
    """Of one row, without the batch axis."""

    def __str__(self) -> str:
        dtype = "string" if self.dtype == object else self.dtype
        return f"{dtype} of shape [{', '.join(map(str, ('batch', *self.shape)))}]"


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
