"""The thread that learns."""

import queue
import threading
from collections.abc import Callable
from typing import Any


class Background:
    """Does `work` on each item in turn. After an error it drops the rest, and keeps the error."""

    def __init__(self, work: Callable[[Any], None]) -> None:
        # A short queue: the longer it is, the older the policy whose steps it holds.
        self._work, self._items = work, queue.Queue[Any](maxsize=1)
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="tfagents_lite.online", daemon=True)
        self._thread.start()

    def put(self, item: Any) -> None:
        """Waits while the thread is behind."""
        self._items.put(item)

    def wait(self) -> None:
        self._items.join()

    def finish(self) -> None:
        self._items.put(None)
        self._thread.join()

    def _run(self) -> None:
        while (item := self._items.get()) is not None:
            try:
                if self.error is None:
                    self._work(item)
            except Exception as error:
                self.error = error
            finally:
                self._items.task_done()
