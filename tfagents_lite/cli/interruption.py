"""Ctrl-C and SIGTERM during training.

Python runs a signal's handler only once a compiled call has returned, so a thread listens instead.
"""

import os
import signal
import socket
import sys
import threading
from typing import Any

GRACE_SECONDS = 3.0
"""How long training gets to reach a checkpoint, before the process exits and leaves the last one."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """Inside this context a signal sets `exit_code`, which training is to notice and stop for."""

    def __init__(self, farewell: str) -> None:
        self.exit_code = 0
        self.saving = threading.Lock()
        """Held while a checkpoint is written, which is worth waiting for."""
        self._farewell, self._over = farewell, threading.Event()

    def __enter__(self) -> "Interruption":
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_child_alone)
        threading.Thread(target=self._listen, daemon=True).start()
        return self

    def __exit__(self, *error: Any) -> None:
        self._over.set()
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._writer.close()

    def _note(self, number: int, frame: Any = None) -> None:
        self.exit_code = 128 + number

    def _listen(self) -> None:
        with self._reader:
            while received := self._reader.recv(1):
                if received[0] in _SIGNALS:
                    self._note(received[0])
                    self._exit_unless_stopped()

    def _exit_unless_stopped(self) -> None:
        if self._over.wait(GRACE_SECONDS):
            return
        with self.saving:
            pass
        if not self._over.wait(0.5):  # After a checkpoint, the envs still have to be closed.
            print(f"\n{self._farewell}", file=sys.stderr, flush=True)
            os._exit(self.exit_code)

    def _leave_child_alone(self) -> None:
        """An env's subprocess must die on SIGTERM, and its signals are not ours."""
        if not self._over.is_set():
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
