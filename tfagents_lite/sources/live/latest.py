"""The latest answered steps of a live system, from which `to_log` makes its log."""

import warnings
from collections import OrderedDict

import numpy as np

from tfagents_lite.core.trajectory import Nest
from tfagents_lite.sources.live.records import Layout

USUAL_STEPS, USUAL_BYTES = 100_000, 2**30


class Latest:
    """Copies of records, by their `arrival`, which counts from 1."""

    def __init__(self, layout: Layout, capacity: int | None) -> None:
        capacity = capacity or max(1, min(USUAL_STEPS, USUAL_BYTES // layout.dtype.itemsize))
        self._layout, self._rows, self._count = layout, np.zeros(capacity, layout.dtype), 0

    def add(self, record: np.ndarray) -> None:
        self._rows[self._count % len(self._rows)] = record[0]
        self._count += 1

    def revise(self, arrival: int, **nests: Nest) -> None:
        """Changes a step, if it is here."""
        if arrival > max(0, self._count - len(self._rows)):
            self._layout.put(self._rows[(arrival - 1) % len(self._rows) :][:1], **nests)

    def records(self) -> np.ndarray:
        return self._rows[: self._count].copy()


class LatestWithLists(Latest):
    """How many steps fit is not known in advance.

    Args:
        room: the bytes that it may take, whatever its `capacity`.
    """

    def __init__(self, layout: Layout, capacity: int | None, room: int) -> None:
        self._layout, self._promised, self._capacity = layout, capacity, capacity or USUAL_STEPS
        self._most_bytes, self._bytes = room if capacity else min(room, USUAL_BYTES), 0
        self._records: OrderedDict[int, np.ndarray] = OrderedDict()

    def add(self, record: np.ndarray) -> None:
        self._records[int(record["arrival"][0])] = record.copy()
        self._bytes += self._layout.bytes_of(record)
        while len(self._records) > (self._capacity if self._bytes <= self._most_bytes else 1):
            self._bytes -= self._layout.bytes_of(self._records.popitem(last=False)[1])

    def revise(self, arrival: int, **nests: Nest) -> None:
        if (record := self._records.get(arrival)) is not None:
            self._bytes -= self._layout.bytes_of(record)
            self._layout.put(record, **nests)
            self._bytes += self._layout.bytes_of(record)

    def records(self) -> np.ndarray:
        if len(self._records) < min(self._promised or 0, next(reversed(self._records), 0)):
            warnings.warn(
                f"This log has {len(self._records):,} steps, and not log_capacity={self._promised:,}: with their "
                f"lists, no more fit in the {self._most_bytes / 1e9:,.1f} GB that the loop can spare.",
                stacklevel=3,
            )
        return self._layout.joined(self._records.values())
