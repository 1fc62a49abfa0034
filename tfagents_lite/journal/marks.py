"""Which of a journal's rewards an agent has learnt from."""

import threading
from typing import Any

import numpy as np

END = 2**63 - 1
_PREFIX = "journal."


class Marks:
    """By the id of each journal, sorted spans `(after, last]` of its rewards' numbers.

    A reward spans from the number of the one before it to its own, so those that follow each other merge into one.
    """

    def __init__(self) -> None:
        self._spans: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def add(self, journal: str, spans: Any) -> None:
        with self._lock:
            spans = np.concatenate([self._of(journal), np.reshape(spans, (-1, 2))], dtype=np.int64)
            spans = spans[np.argsort(spans[:, 0], kind="stable")]
            reach = np.maximum.accumulate(spans[:, 1])
            apart = spans[1:, 0] > reach[:-1]
            self._spans[journal] = np.stack([spans[np.append(True, apart), 0], reach[np.append(apart, True)]], axis=1)

    def cover(self, journal: str, spans: np.ndarray) -> np.ndarray:
        """Whether each reward has been learnt from."""
        return np.searchsorted(self._of(journal).ravel(), spans[:, 1]) % 2 == 1

    def gaps(self, journal: str) -> list[list[int]]:
        """The spans that have not. The last one reaches to `END`."""
        edges = np.concatenate([[0], self._of(journal).ravel(), [END]]).reshape(-1, 2)
        return edges[edges[:, 0] < edges[:, 1]].tolist()

    def store(self, store: Any) -> None:
        with self._lock:
            for journal, spans in self._spans.items():
                store[_PREFIX + journal] = spans

    def restore(self, store: Any) -> None:
        keys = [key for key in store.keys() if key.startswith(_PREFIX)]  # noqa: SIM118
        self._spans = {key.removeprefix(_PREFIX): np.array(store[key]) for key in keys}

    def _of(self, journal: str) -> np.ndarray:
        return self._spans.get(journal, np.zeros((0, 2), np.int64))
