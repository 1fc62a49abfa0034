"""TensorFlow Serving's REST API."""

import asyncio
import json
import re
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from tfagents_lite.serving import json_format
from tfagents_lite.serving.protocol import MAX_BODY_BYTES, NotFound, RequestError, TooLarge
from tfagents_lite.serving.repository import Repository, log

_PATH = re.compile(r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,19}))?(|/metadata|:predict)")
_SMALL_BODY_BYTES = 16 * 2**10
_LARGE_BODIES_AT_ONCE = 4
_UPLOAD_SECONDS = 60


def application(repository: Repository) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", _Handler(repository).handle)
    return app


class _Handler:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._large_bodies = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)

    async def handle(self, request: web.Request) -> web.Response:
        try:
            status, body = 200, await self._answer(request)
        except RequestError as error:
            status, body = error.http_status, _dump({"error": str(error)})
        except Exception as error:
            log.exception("A request failed.")
            status, body = 500, _dump({"error": f"{type(error).__name__}: {error}"})
        return web.Response(status=status, body=body, content_type="application/json")

    async def _answer(self, request: web.Request) -> bytes:
        match = _PATH.fullmatch(request.path)
        if not match or request.method != ("POST" if match[3] == ":predict" else "GET"):
            model = f"/v1/models/{self._repository.name}"
            raise (RequestError if request.path.startswith("/v1/") else NotFound)(
                f"Malformed request: {request.method} {request.path[:200]}. "
                f"Use GET {model}, GET {model}/metadata or POST {model}:predict."
            )
        name, version = match[1], int(match[2]) if match[2] else None
        if not match[3]:
            return _dump(_to_dict(self._repository.status(name, version)))
        version, servable = self._repository.find(name, version)
        if match[3] == "/metadata":
            signatures = {key: _to_dict(definition) for key, definition in servable.signature_defs.items()}
            model_spec = {"name": name, "signature_name": "", "version": str(version)}
            return _dump({"model_spec": model_spec, "metadata": {"signature_def": {"signature_def": signatures}}})

        size = request.content_length
        if size is not None and size > MAX_BODY_BYTES:
            raise _too_large()
        if size is not None and size <= _SMALL_BODY_BYTES and "Content-Encoding" not in request.headers:
            # Handing over to a thread would cost more than a small policy does.
            return json_format.predict(servable, await _read(request))
        async with self._large_bodies:
            try:
                body = await asyncio.wait_for(_read(request), _UPLOAD_SECONDS)
            except TimeoutError:
                raise RequestError(f"The body did not arrive within {_UPLOAD_SECONDS} seconds.") from None
            return await asyncio.to_thread(json_format.predict, servable, body)


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise RequestError(f"The body could not be read: {error}") from None


def _too_large() -> TooLarge:
    return TooLarge(f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB. Send smaller batches.")


def _to_dict(message: Any) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _dump(value: Any) -> bytes:
    return json.dumps(value).encode()
