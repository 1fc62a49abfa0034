"""TensorFlow Serving's REST API: its routes, the reading of a body, and the JSON of `:predict`."""

import asyncio
import base64
import json
import math
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain
from typing import IO, Any

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.json_format import MessageToDict
from prometheus_client.exposition import choose_encoder

from tfagents_lite.serving import padding, protocol
from tfagents_lite.serving.metrics import Metrics
from tfagents_lite.serving.protocol import MAX_BATCH, MAX_BODY_BYTES, MAX_NESTING, Arrays, RequestError, Spec, TooLarge
from tfagents_lite.serving.repository import Repository, log
from tfagents_lite.serving.servable import Method, Servable

_PATH = re.compile(r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,19}))?(|/metadata|:predict)")
_LARGE_BODIES_AT_ONCE = 4
"""How many are parsed at a time. Parsed JSON can take twenty times the memory of its text."""
_SMALL_BODY_BYTES = 16 * 2**10
_MEMORY_BYTES = 4 * MAX_BODY_BYTES
_UPLOAD_SECONDS = 60
_TOO_LARGE = f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB. Send smaller batches."
_SENDERS_FAULTS = (web.RequestPayloadError, HttpProcessingError, ConnectionError)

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
"""As int8, an opening bracket becomes 1 and a closing one -1, so that their running sum is the depth."""
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

# aiohttp logs a traceback for each malformed request, although the sender has had its 400.
_http_log = log.getChild("http")
_http_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], _SENDERS_FAULTS)))


def runner(repository: Repository, metrics: Metrics, grace_seconds: float) -> web.AppRunner:
    app, handler = web.Application(), _Handler(repository, metrics)
    app.router.add_get("/monitoring/prometheus/metrics", handler.show_metrics)
    app.router.add_route("*", "/{path:.*}", handler.handle)
    return web.AppRunner(app, access_log=None, logger=_http_log, shutdown_timeout=grace_seconds)


class _Handler:
    def __init__(self, repository: Repository, metrics: Metrics) -> None:
        self._repository, self._metrics = repository, metrics
        self._large_bodies = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        self._bytes_in_memory = 0

    async def show_metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics.registry), headers={"Content-Type": content_type})

    async def handle(self, request: web.Request) -> web.Response:
        try:
            return await self._answer(request)
        except RequestError as error:
            response = _reply({"error": str(error)}, error.http_status)
        except Exception as error:
            log.exception("A request failed.")
            response = _reply({"error": f"{type(error).__name__}: {error}"}, 500)
        if request.content.exception():  # Where the next request starts is not known.
            response.force_close()
        return response

    async def _answer(self, request: web.Request) -> web.Response:
        match = _PATH.fullmatch(request.path)
        if not match or request.method != ("POST" if match[3] == ":predict" else "GET"):
            model = f"/v1/models/{self._repository.name}"
            raise (RequestError if request.path.startswith("/v1/") else protocol.NotFound)(
                f"Malformed request: {request.method} {request.path[:200]}. "
                f"Use GET {model}, GET {model}/metadata or POST {model}:predict."
            )
        name, version = match[1], int(match[2]) if match[2] else None
        if match[3] == ":predict":
            return await self._predict(request, name, version)
        if not match[3]:
            return _reply(_to_dict(self._repository.status(name, version)))
        version, servable = self._repository.find(name, version)
        signatures = {key: _to_dict(definition) for key, definition in servable.signature_defs.items()}
        model_spec = {"name": name, "signature_name": "", "version": str(version)}
        return _reply({"model_spec": model_spec, "metadata": {"signature_def": {"signature_def": signatures}}})

    async def _predict(self, request: web.Request, name: str, version: int | None) -> web.Response:
        with self._metrics.predicting("REST") as prediction:
            prediction.version, servable = self._repository.find(name, version)
            async with self._received(request) as (body, size):
                if size <= _SMALL_BODY_BYTES:
                    # Handing over to a thread would cost more than a small policy does.
                    answer = _predict_json(servable, body.read())
                else:
                    async with self._large_bodies:
                        answer = await asyncio.to_thread(lambda: _predict_json(servable, body.read()))
        headers = {protocol.VERSION_HEADER: str(prediction.version)}
        return web.Response(body=answer, content_type="application/json", headers=headers)

    @asynccontextmanager
    async def _received(self, request: web.Request) -> AsyncIterator[tuple[IO[bytes], int]]:
        """Yields the whole body, decompressed, as a file at its start, and its size.

        A slow sender holds up nobody. Bodies share a budget of memory, past which large ones go to temporary files.
        """
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise TooLarge(_TOO_LARGE)
        # aiohttp would leave the reader of a cut-off deflate body waiting for more.
        if request.headers.get("Content-Encoding", "").lower() == "deflate":
            raise RequestError("The body's Content-Encoding is deflate: compress it with gzip, or not at all.")
        size, held, on_disk = 0, 0, False
        with tempfile.SpooledTemporaryFile() as body:
            try:
                deadline = asyncio.get_running_loop().time() + _UPLOAD_SECONDS
                while chunk := await _next_chunk(request, deadline):
                    if (size := size + len(chunk)) > MAX_BODY_BYTES:
                        raise TooLarge(_TOO_LARGE)
                    if size > _SMALL_BODY_BYTES and self._bytes_in_memory + len(chunk) > _MEMORY_BYTES:
                        body.rollover()
                        on_disk = True
                    body.write(chunk)
                    now_held = 0 if on_disk else size
                    self._bytes_in_memory, held = self._bytes_in_memory + now_held - held, now_held
                body.seek(0)
                yield body, size
            finally:
                self._bytes_in_memory -= held


async def _next_chunk(request: web.Request, deadline: float) -> bytes:
    try:
        if request.content.is_eof():  # It has all arrived, so a timer would only cost time.
            return await request.content.readany()
        async with asyncio.timeout_at(deadline):
            return await request.content.readany()
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    except _SENDERS_FAULTS as error:
        raise RequestError(f"The body could not be read: {' '.join(str(error).split())}") from None


def _to_dict(message: Any) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=json.dumps(value).encode(), content_type="application/json")


def _predict_json(servable: Servable, body: bytes) -> bytes:
    """Answers in the form that the request has: rows ("instances") or columns ("inputs")."""
    _check_size(servable, body)
    try:
        request = json.loads(body, object_hook=protocol.from_base64)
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
    protocol.check_batch({name: len(column) for name, column in columns.items()})
    arrays = method(_arrays(columns, method.inputs, servable.lengths))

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
    inputs = [list(x.inputs.values()) for name, x in servable.methods.items() if name != protocol.DESCRIBE]
    specs = max(inputs, key=len, default=[])
    shapes = [(protocol.MAX_PLACES // MAX_BATCH, *spec.shape[1:]) if spec.is_list else spec.shape for spec in specs]
    rows = 2 * MAX_BATCH  # The slack lets a batch that is just too large get an exact error.
    texts = sum(math.prod(shape) for spec, shape in zip(specs, shapes, strict=True) if spec.dtype == object)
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
        of_lists = f" and {protocol.MAX_PLACES:,} entries of a list" if servable.lengths else ""
        raise RequestError(f"The body holds more values than fit the batch size limit of {MAX_BATCH:,} rows{of_lists}.")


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
        protocol.check_names(value, specs)
        return value
    if len(specs) > 1:
        raise RequestError(f"The model has several inputs, so they must be named in a JSON object: {list(specs)}.")
    return dict.fromkeys(specs, value)


def _columns(instances: Any, specs: dict[str, Spec]) -> dict[str, Any]:
    if not isinstance(instances, list):
        raise RequestError('"instances" must be a list, with one item for each row of the batch.')
    protocol.check_batch({"instances": len(instances)})
    rows = [_named(instance, specs) for instance in instances]
    return {name: [row[name] for row in rows] for name in specs}


def _arrays(columns: dict[str, list[Any]], specs: dict[str, Spec], lengths: dict[str, str]) -> Arrays:
    """Pads lists that differ in length, which Serving would refuse."""
    arrays = {name: _array(name, column, specs[name]) for name, column in columns.items()}
    for name in (name for name in columns if specs[name].is_list):
        sent = np.array([len(row) for row in columns[name]])
        # The model could not tell this server's padding from items. Without a length, none may be added.
        needed = arrays[lengths[name]] if name in lengths else sent.max()
        if (sent < needed).any():
            row = int((sent < needed).argmax())
            wanted = lengths.get(name, "the longest row")
            raise RequestError(
                f"The input {name!r} has {sent[row]} entries in row {row}, which is fewer than {wanted}."
            )
        arrays[name] = padding.pad(name, arrays[name], sent)
    return arrays


def _array(name: str, column: list[Any], spec: Spec) -> np.ndarray:
    """Stricter than NumPy, which would take `true` for a float and cut 1.5 to an int. Lists come out end to end."""
    values = column
    for axis, size in enumerate(spec.shape, 1):
        for value in values:
            if type(value) is not list or size not in (len(value), protocol.ANY_WIDTH):
                found = f"has size {len(value)}" if isinstance(value, list) else "is missing"
                raise RequestError(f"The input {name!r} must be {spec}, but its axis {axis} {found}.")
        values = list(chain.from_iterable(values))
    for kind in set(map(type, values)) - _JSON_TYPES[spec.dtype.kind]:
        problem = "has too many axes" if kind is list else f"has the wrong type: it holds {_TYPE_NAMES[kind]}"
        raise RequestError(f"The input {name!r} must be {spec}, but {problem}.")
    shape = (sum(map(len, column)), *spec.shape[1:]) if spec.is_list else (len(column), *spec.shape)
    if spec.dtype == object:
        values = [text.encode(errors="replace") for text in values]
    try:
        with np.errstate(over="ignore"):  # The model itself refuses what is not finite.
            return np.array(values, spec.dtype).reshape(shape)
    except OverflowError:
        raise RequestError(f"The input {name!r} holds a number that is out of range for {spec.dtype}.") from None
