"""An object in a new process. Unlike a fork, that shares no socket or thread with this one, and unlike
multiprocessing's, loky's does not run the user's script again, which may have no main guard."""

import math
import os
import pickle
import signal
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle
import psutil

PATIENCE = 60
"""The seconds after which a process that does not answer is taken to hang, unless its answers have been slow."""
GRACE = 10
"""The seconds that a process has to end by itself, once nobody waits for its answer."""


class Child:
    """Calls the methods of a `kind()` there, whose `close` is called at the end whatever happens.

    Args:
        slowest: the seconds that a call is known to take. An answer may take ten times the slowest so far.
        variables: more environment variables.
    """

    def __init__(self, kind: type, variables: dict[str, str], slowest: float = math.inf) -> None:
        from loky.backend import get_context

        context, self._slowest = get_context("loky"), slowest
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(kind, far_end, os.getpid()), env=variables)
        self._process.start()
        far_end.close()
        self.is_ready = True
        """Whether it is alive and owes no answer."""

    def send(self, method: str, *arguments: Any) -> None:
        self.is_ready = False
        with suppress(ConnectionError):  # `receive` reports it.
            self._pipe.send_bytes(pickle.dumps((method, arguments)))

    def receive(self, is_start: bool = False) -> Any:
        """The result of the call that was sent, or its exception. A start imports things, and may take long."""
        limit, waited = max(PATIENCE, 10 * self._slowest) * (10 if is_start else 1), 0
        try:
            while not self._pipe.poll(1):  # Counted, so that the time in which the machine slept is left out.
                if (waited := waited + 1) >= limit:
                    self.kill()
                    raise RuntimeError(
                        f"An env's process gave no answer for {waited} s, and was ended. If the env can take so long, "
                        "leave processes out and pass a gymnasium.vector.AsyncVectorEnv."
                    )
                if not self._process.is_alive():  # A process that it started may hold the pipe open.
                    raise EOFError
            failed, result = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(1)
            raise RuntimeError(f"Its process died, with exit code {self._process.exitcode}.") from None
        self.is_ready, self._slowest = True, max(self._slowest, 0 if is_start else waited)
        if failed:
            raise result
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def hang_up(self) -> None:
        """The process begins to end."""
        self.is_ready = False
        self._pipe.close()

    def close(self) -> None:
        self.hang_up()
        self._process.join(GRACE)
        self.kill()

    def kill(self) -> None:
        if self._process.is_alive():
            _kill_with_children(self._process.pid)
        self._process.join()


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _serve(kind: type, pipe: Any, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent decides when to stop.
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_end_if_orphaned, args=(parent,), daemon=True).start()
    served = kind()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(_answer(served, *pickle.loads(pipe.recv_bytes())))
    served.close()


def _end_if_orphaned(parent: int) -> None:
    """For a process that is busy or hangs. An idle one sees its pipe close."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(GRACE)
    _kill_with_children(os.getpid())


def _answer(served: Any, method: str, arguments: tuple[Any, ...]) -> bytes:
    try:
        return cloudpickle.dumps((False, getattr(served, method)(*arguments)))
    except BaseException as error:
        where = f"In its own process:\n{traceback.format_exc()}"
        error.add_note(where)
        with suppress(Exception):
            pickle.loads(packed := cloudpickle.dumps((True, error)))
            return packed
        return pickle.dumps((True, RuntimeError(where)))
