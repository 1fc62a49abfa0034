"""TensorFlow Serving's REST API."""

import asyncio
import json
import re
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from tfagents_lite.serving import json_format, metrics, uploads
from tfagents_lite.serving.protocol import VERSION_HEADER, NotFound, RequestError
from tfagents_lite.serving.repository import Repository, log

_PATH = re.compile(r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,19}))?(|/metadata|:predict)")
_LARGE_BODIES_AT_ONCE = 4
"""How many are parsed at a time. Parsed JSON can take twenty times the memory of its text."""

# aiohttp logs a traceback for each malformed request, although the sender has had its 400.
_http_log = log.getChild("http")
_http_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], uploads.SENDERS_FAULTS)))


def runner(repository: Repository, measured: metrics.Metrics, grace_seconds: float) -> web.AppRunner:
    app, handler = web.Application(), _Handler(repository, measured)
    app.router.add_get(metrics.PATH, handler.show_metrics)
    app.router.add_route("*", "/{path:.*}", handler.handle)
    return web.AppRunner(app, access_log=None, logger=_http_log, shutdown_timeout=grace_seconds)


class _Handler:
    def __init__(self, repository: Repository, measured: metrics.Metrics) -> None:
        self._repository, self._metrics = repository, measured
        self._uploads, self._large_bodies = uploads.Uploads(), asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)

    async def show_metrics(self, request: web.Request) -> web.Response:
        body, content_type = self._metrics.page(request.headers.get("Accept", ""))
        return web.Response(body=body, headers={"Content-Type": content_type})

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
            raise (RequestError if request.path.startswith("/v1/") else NotFound)(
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
            async with self._uploads.received(request) as (body, size):
                if size <= uploads.SMALL_BODY_BYTES:
                    # Handing over to a thread would cost more than a small policy does.
                    answer = json_format.predict(servable, body.read())
                else:
                    async with self._large_bodies:
                        answer = await asyncio.to_thread(lambda: json_format.predict(servable, body.read()))
        headers = {VERSION_HEADER: str(prediction.version)}
        return web.Response(body=answer, content_type="application/json", headers=headers)


def _to_dict(message: Any) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=json.dumps(value).encode(), content_type="application/json")
