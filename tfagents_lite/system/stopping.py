"""Ctrl-C, SIGTERM and a closed terminal stop training at a point where the agent is whole.

The state is one for the process, as signals are.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

GRACE_SECONDS = 3.0
"""How long training gets to stop by itself, before the listening thread saves in its place."""

requested = False
between_updates = False
"""Whether no update is under way. If so, none begins once a stop is requested, and any thread may save the agent."""


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""


def stop_point(*, updates_follow: bool) -> None:
    """Call it where no update is under way. It raises `Stopped` if a stop was requested."""
    global between_updates
    between_updates = not updates_follow
    if requested:
        between_updates = True
        raise Stopped


def stoppable(wait_for_envs: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a stop point before and after a function that runs envs and leaves the agent alone."""

    def call(*arguments: Any) -> Any:
        stop_point(updates_follow=False)
        result = wait_for_envs(*arguments)
        stop_point(updates_follow=True)
        return result

    return call


class Interruption:
    """Inside this context a signal sets `exit_code`, and training raises `Stopped` at its next stop point.

    Python runs a signal's handler only once a compiled call has returned, so a thread listens too.

    Args:
        save: called from another thread if training is slow to stop. It returns False while an update is under way.
        farewell: gives the last words, if that thread has to end the process.
    """

    def __init__(self, save: Callable[[], bool], farewell: Callable[[], str]) -> None:
        self.exit_code = 0
        self._save, self._farewell, self._over = save, farewell, threading.Event()
        self._signals = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Not under nohup.
            self._signals.append(signal.SIGHUP)

    def __enter__(self) -> "Interruption":
        global between_updates
        between_updates = False
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._handlers = {number: signal.getsignal(number) for number in self._signals}
        self.take_signals()
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restore_signals_in_child)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        return self

    def __exit__(self, *error: Any) -> None:
        global requested
        signal.set_wakeup_fd(self._wakeup)
        self._over.set()
        with self._writer, suppress(OSError):
            self._writer.shutdown(socket.SHUT_WR)  # Closing is not enough while an env's subprocess has it open.
        self._listener.join()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        requested = False

    def take_signals(self) -> None:
        """Call it again once the envs are open: Ray and some simulators install handlers of their own."""
        for number in self._signals:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: Any = None) -> None:
        global requested
        self.exit_code = self.exit_code or 128 + number
        requested = True

    def _listen(self) -> None:
        with self._reader:
            while received := self._reader.recv(1):
                if received[0] in self._signals:
                    self._note(received[0])
                    self._force_stop_if_slow()
                    return

    def _force_stop_if_slow(self) -> None:
        for _ in range(2):  # The second wait gives the envs a chance to be closed.
            if self._over.wait(GRACE_SECONDS):
                return
            try:
                self._save_when_possible()
            except OSError as error:
                _say(f"error: {error}")
                break
        if not self._over.is_set():
            self._exit()

    def _save_when_possible(self) -> None:
        self._reader.settimeout(0.1)
        self._signalled_again()  # Not impatience: `timeout` and process groups deliver one signal twice.
        if not self._save():
            _say("Finishing the update under way. A second Ctrl-C or SIGTERM leaves without saving.")
            while not (self._over.is_set() or self._save()):
                if self._signalled_again():
                    self._exit()

    def _signalled_again(self) -> bool:
        try:
            return any(number in self._signals for number in self._reader.recv(4096))
        except TimeoutError:
            return False

    def _exit(self) -> None:
        _say(self._farewell())
        os._exit(self.exit_code)

    def _restore_signals_in_child(self) -> None:
        """An env's subprocess must die on SIGTERM, and its signals are not ours."""
        if not self._over.is_set():
            signal.set_wakeup_fd(-1)
            for number in set(self._signals) - {signal.SIGINT}:
                signal.signal(number, signal.SIG_DFL)


def _say(line: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        print(f"\n{line}", file=sys.stderr, flush=True)
