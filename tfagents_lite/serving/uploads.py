"""Request bodies as they arrive. A slow sender holds its own bytes, and nothing that others wait for."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tfagents_lite.serving.protocol import MAX_BODY_BYTES, RequestError, TooLarge

SMALL_BODY_BYTES = 16 * 2**10
SENDERS_FAULTS = (web.RequestPayloadError, HttpProcessingError, ConnectionError)

_MEMORY_BYTES = 4 * MAX_BODY_BYTES
_UPLOAD_SECONDS = 60


class Uploads:
    """Bodies share a budget of memory. Past it, large ones go to temporary files."""

    def __init__(self) -> None:
        self._in_memory = 0

    @asynccontextmanager
    async def received(self, request: web.Request) -> AsyncIterator[tuple[IO[bytes], int]]:
        """Yields the whole body, decompressed, as a file at its start, and its size."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        # aiohttp would leave the reader of a cut-off deflate body waiting for more.
        if request.headers.get("Content-Encoding", "").lower() == "deflate":
            raise RequestError("The body's Content-Encoding is deflate: compress it with gzip, or not at all.")
        size, held, on_disk = 0, 0, False
        with tempfile.SpooledTemporaryFile() as body:
            try:
                deadline = asyncio.get_running_loop().time() + _UPLOAD_SECONDS
                while chunk := await _next_chunk(request, deadline):
                    if (size := size + len(chunk)) > MAX_BODY_BYTES:
                        raise _too_large()
                    if size > SMALL_BODY_BYTES and self._in_memory + len(chunk) > _MEMORY_BYTES:
                        body.rollover()
                        on_disk = True
                    body.write(chunk)
                    now_held = 0 if on_disk else size
                    self._in_memory, held = self._in_memory + now_held - held, now_held
                body.seek(0)
                yield body, size
            finally:
                self._in_memory -= held


async def _next_chunk(request: web.Request, deadline: float) -> bytes:
    try:
        if request.content.is_eof():  # It has all arrived, so a timer would only cost time.
            return await request.content.readany()
        async with asyncio.timeout_at(deadline):
            return await request.content.readany()
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    except SENDERS_FAULTS as error:
        raise RequestError(f"The body could not be read: {' '.join(str(error).split())}") from None


def _too_large() -> TooLarge:
    return TooLarge(f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB. Send smaller batches.")
