"""The embedded server: TensorFlow Serving's protocol, for people without Docker."""

import asyncio
import os
import re
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from tfagents_lite import checks
from tfagents_lite.serving.versions import find_base

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5
_USUAL_GRPC_PORT = 8500
_NOT_IN_A_NAME = re.compile("[/:\n\ud800-\udfff]")


class Server:
    """Serves the newest working versions under `directory` from background threads, until `close`.

    Args:
        directory: the folder that was given to `agent.export`, or a run folder with `export/` in it.
        name: the model's name in requests. By default it is the folder's name.
        port: for REST. 0 takes any free port.
        grpc_port: for gRPC. By default it is 8500, or any free port if that one is in use.
        host: the address to listen on. There is no authentication and no TLS.
        versions: how many of the newest versions to serve: by default 1, or 2 of a policy with memory. A request
            that names none goes to the newest.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        name: str | None = None,
        *,
        port: int = 8501,
        grpc_port: int | None = None,
        host: str = "127.0.0.1",
        versions: int | None = None,
    ) -> None:
        port = checks.integer(0, 65_535)("port", port)
        grpc_port = checks.optional(checks.integer(0, 65_535))("grpc_port", grpc_port)
        versions, directory = checks.optional(checks.integer())("versions", versions), Path(os.path.abspath(directory))
        base, self.name = find_base(directory), _NOT_IN_A_NAME.sub("-", directory.name) if name is None else name
        if not self.name or _NOT_IN_A_NAME.search(self.name):
            raise ValueError(f"The model's name goes into a URL, so it cannot be empty or hold / or : ({self.name!r}).")
        for module in ("aiohttp", "grpc", "prometheus_client", "tensorflow_serving"):
            checks.require(module, "serve")
        from tfagents_lite.serving.metrics import Metrics
        from tfagents_lite.serving.repository import Repository

        self._repository = Repository(base, self.name, versions)
        self._metrics = Metrics(self._repository)
        self._host = f"[{host}]" if ":" in host else host
        with ExitStack() as self._cleanup:
            self.url = f"http://{self._host}:{self._start_rest(host, port)}"
            self.grpc_url = f"grpc://{self._host}:{self._start_grpc(grpc_port)}"
            self._start_watching()
            self._cleanup = self._cleanup.pop_all()

    def close(self) -> None:
        """Lets the requests under way finish, and frees the ports."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _start_rest(self, host: str, port: int) -> int:
        from aiohttp import web

        from tfagents_lite.serving import rest

        loop = asyncio.new_event_loop()
        self._cleanup.callback(loop.close)
        self._start_thread(loop.run_forever)
        self._cleanup.callback(loop.call_soon_threadsafe, loop.stop)

        def run(coroutine: Any) -> None:
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        runner = rest.runner(self._repository, self._metrics, _GRACE_SECONDS)
        run(runner.setup())
        self._cleanup.callback(lambda: run(runner.cleanup()))
        try:
            run(web.TCPSite(runner, host, port).start())
        except OSError as error:
            raise OSError(f"Cannot listen for REST on {self._host}:{port}: {error.strerror}.") from None
        return runner.addresses[0][1]

    def _start_grpc(self, port: int | None) -> int:
        from tfagents_lite.serving import rpc

        server = rpc.server(self._repository, self._metrics)
        for candidate in (_USUAL_GRPC_PORT, 0) if port is None else (port,):
            try:
                bound = server.add_insecure_port(f"{self._host}:{candidate}")
            except RuntimeError:
                continue
            server.start()
            self._cleanup.callback(lambda: server.stop(_GRACE_SECONDS).wait())
            return bound
        raise OSError(f"Cannot listen for gRPC on {self._host}:{port}: the port is in use or not allowed.")

    def _start_watching(self) -> None:
        closed = threading.Event()

        def watch() -> None:
            while not closed.wait(_POLL_SECONDS):
                with suppress(OSError):  # Files were moved during the scan; the next one sees how it ended.
                    self._repository.refresh()

        self._start_thread(watch)
        self._cleanup.callback(closed.set)

    def _start_thread(self, target: Any) -> None:
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
