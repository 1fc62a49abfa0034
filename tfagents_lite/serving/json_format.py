"""The JSON of Serving's `:predict`, in row and column form."""

import base64
import json
import math
from itertools import chain
from typing import Any

import numpy as np

from tfagents_lite.serving.protocol import (
    MAX_BATCH,
    MAX_NESTING,
    RequestError,
    Spec,
    check_batch,
    check_names,
    from_base64,
)
from tfagents_lite.serving.repository import log
from tfagents_lite.serving.servable import Method, Servable

_JSON_TYPES: dict[str, set[type]] = {"f": {float, int}, "i": {int}, "u": {int}, "b": {bool}, "O": {str}}
_TYPE_NAMES = {
    float: "a float",
    int: "an integer",
    bool: "a bool",
    str: "a string",
    type(None): "null",
    dict: "an object",
    list: "a list",
}
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def predict(servable: Servable, body: bytes) -> bytes:
    _check_size(servable, body)
    try:
        request = json.loads(body, object_hook=from_base64)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise RequestError('The body must be a JSON object with either "instances" or "inputs".')
    if not isinstance(signature_name := request.get("signature_name", ""), str):
        raise RequestError('"signature_name" must be a string.')
    method, by_rows = servable.method(signature_name), "instances" in request

    if by_rows:
        columns = _columns(request["instances"], method.inputs)
    else:
        columns = _named(_without_extras(request["inputs"], method), method.inputs)
    for name, column in columns.items():
        if not isinstance(column, list):
            raise RequestError(f"The input {name!r} must be a list with the batch axis first: {method.inputs[name]}.")
    check_batch({name: len(column) for name, column in columns.items()})
    arrays = method({name: _array(name, column, method.inputs[name]) for name, column in columns.items()})

    outputs: Any = {name: array.tolist() for name, array in arrays.items()}
    outputs |= {name: _texts(name, array) for name, array in arrays.items() if array.dtype == object}
    if len(outputs) == 1:
        (outputs,) = outputs.values()
    elif by_rows:
        outputs = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
    return json.dumps({"predictions" if by_rows else "outputs": outputs}).encode()


def _texts(name: str, array: np.ndarray) -> list[Any]:
    """Serving takes a name that ends in "_bytes" to mean binary data."""
    if name.endswith("_bytes"):
        return [{"b64": base64.b64encode(x).decode()} for x in array]
    return [x.decode() for x in array]


def _check_size(servable: Servable, body: bytes) -> None:
    """Counts punctuation before parsing, since parsed JSON can take twenty times the memory of its text."""
    opened = body.count(b"[") + body.count(b"{")
    if opened <= MAX_NESTING and len(body) <= MAX_BATCH:
        return
    shapes = max(([spec.shape for spec in method.inputs.values()] for method in servable.methods.values()), key=len)
    rows = 2 * MAX_BATCH  # The slack lets a batch that is just too large get an exact error.
    texts = max(sum(spec.dtype == object for spec in method.inputs.values()) for method in servable.methods.values())
    most_lists = rows * (1 + texts + sum(math.prod(shape[:axis]) for shape in shapes for axis in range(len(shape))))
    steps = np.frombuffer(body.translate(_STEPS, _NOT_BRACKETS), np.int8)[: 2 * most_lists]
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise RequestError(f"The JSON is nested deeper than the limit of {MAX_NESTING} levels.")
    if (
        opened > most_lists
        or body.count(b"{") > rows * (1 + texts)
        or body.count(b'"') > 2 * rows * (len(shapes) + 2 * texts)
        or body.count(b",") > rows * sum(map(math.prod, shapes))
    ):
        raise RequestError(f"The body holds more values than fit the batch size limit of {MAX_BATCH:,} rows.")


def _without_extras(inputs: Any, method: Method) -> Any:
    """Serving ignores a key that is no input, in this form only. A mask is left to be refused: it must not be lost."""
    if not isinstance(inputs, dict) or not inputs.keys() > method.inputs.keys():
        return inputs
    if "action_mask" in inputs.keys() - method.inputs.keys():
        return inputs
    if not method.has_ignored_an_input:
        method.has_ignored_an_input = True
        extra = next(name for name in inputs if name not in method.inputs)
        log.warning("A request has %r, which is ignored: the inputs are %s.", extra[:80], list(method.inputs))
    return {name: inputs[name] for name in method.inputs}


def _named(value: Any, specs: dict[str, Spec]) -> dict[str, Any]:
    if isinstance(value, dict):
        check_names(value, specs)
        return value
    if len(specs) > 1:
        raise RequestError(f"The model has several inputs, so they must be named in a JSON object: {list(specs)}.")
    return dict.fromkeys(specs, value)


def _columns(instances: Any, specs: dict[str, Spec]) -> dict[str, Any]:
    if not isinstance(instances, list):
        raise RequestError('"instances" must be a list, with one item for each row of the batch.')
    check_batch({"instances": len(instances)})
    rows = [_named(instance, specs) for instance in instances]
    return {name: [row[name] for row in rows] for name in specs}


def _array(name: str, column: list[Any], spec: Spec) -> np.ndarray:
    """Stricter than NumPy, which would take `true` for a float and cut 1.5 to an int."""
    values = column
    for axis, size in enumerate(spec.shape, 1):
        for value in values:
            if type(value) is not list or len(value) != size:
                found = f"has size {len(value)}" if isinstance(value, list) else "is missing"
                raise RequestError(f"The input {name!r} must be {spec}, but its axis {axis} {found}.")
        values = list(chain.from_iterable(values))
    for kind in set(map(type, values)) - _JSON_TYPES[spec.dtype.kind]:
        problem = "has too many axes" if kind is list else f"has the wrong type: it holds {_TYPE_NAMES[kind]}"
        raise RequestError(f"The input {name!r} must be {spec}, but {problem}.")
    if spec.dtype == object:
        values = [text.encode(errors="replace") for text in values]
    try:
        with np.errstate(over="ignore"):  # The model itself refuses what is not finite.
            return np.array(values, spec.dtype).reshape(len(column), *spec.shape)
    except OverflowError:
        raise RequestError(f"The input {name!r} holds a number that is out of range for {spec.dtype}.") from None
