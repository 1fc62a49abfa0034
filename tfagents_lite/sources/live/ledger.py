"""The steps of a live system: those that wait for a reward, those that wait for an update, and the latest."""

import heapq
import secrets
import warnings
from collections import OrderedDict
from typing import Any

import numpy as np

PATIENCE = 1024
"""How many later steps may be answered before an update goes ahead without an earlier one."""


class Ledger:
    """Holds records of `dtype`, each an array of one row. The caller does the locking.

    Args:
        batch_size: how many steps an update takes.
    """

    def __init__(self, dtype: np.dtype, batch_size: int, max_pending: int, log_capacity: int) -> None:
        self._dtype, self._batch_size, self._max_pending = dtype, batch_size, max_pending
        # A random start tells another loop's tickets from ours. All stay exact as numbers in JSON.
        self._first = self._next = secrets.randbits(52)
        self._frontier, self._last_expired = self._first, -1
        self.pending: OrderedDict[int, np.ndarray] = OrderedDict()
        self.held: dict[int, np.ndarray] = {}
        """Answered steps that wait for the action mask of the step after them."""
        self._answered: list[tuple[int, np.ndarray]] = []
        self._latest = np.zeros(log_capacity, dtype)
        self.observed = self.expired = self.without_mask = 0

    def issue(self, record: np.ndarray) -> int:
        ticket, self._next = self._next, self._next + 1
        record["ticket"], self.pending[ticket] = ticket, record
        if len(self.pending) > self._max_pending:
            self._last_expired, self.expired = self.pending.popitem(last=False)[0], self.expired + 1
            if self.expired == 1:
                warnings.warn(
                    f"More than max_pending={self._max_pending:,} tickets wait for observe, so the oldest expire and "
                    "teach nothing; live.expired counts them. If no answer means no reward, observe a reward of 0.",
                    stacklevel=3,
                )
        return ticket

    def find(self, ticket: Any) -> np.ndarray:
        if not isinstance(ticket, int | np.integer) or not self._first <= ticket < self._next:
            raise ValueError(f"The ticket {ticket!r} is unknown: it must come from act on this same online loop.")
        if (record := self.pending.get(int(ticket))) is None:
            may_have_expired = ticket <= self._last_expired
            or_expired = f", or has expired past max_pending={self._max_pending:,}" if may_have_expired else ""
            raise ValueError(f"The ticket {ticket} has already been observed{or_expired}.")
        return record

    def settle(self, ticket: int, hold: bool) -> None:
        record = self.pending.pop(int(ticket))
        self.observed += 1
        record["arrival"] = self.observed
        self.revise(record)
        if hold:
            self.held[int(ticket)] = record
        else:
            heapq.heappush(self._answered, (int(ticket), record))

    def release(self, record: np.ndarray) -> None:
        """Lets a step be learnt from, if it was held."""
        if self.held.pop(ticket := int(record["ticket"][0]), None) is not None:
            heapq.heappush(self._answered, (ticket, record))

    def give_up(self, record: np.ndarray) -> None:
        """Leaves a step out of the updates, if it was held."""
        if self.held.pop(int(record["ticket"][0]), None) is not None:
            self.without_mask += 1

    def revise(self, record: np.ndarray) -> None:
        """Brings the log's copy of a record up to date, if there is one."""
        if (arrival := int(record["arrival"][0])) > max(0, self.observed - len(self._latest)):
            self._latest[(arrival - 1) % len(self._latest)] = record[0]

    def take_due(self) -> np.ndarray | None:
        """The oldest answered steps, once few enough gaps are left among them that an episode's steps stay together."""
        surplus = len(self._answered) - self._batch_size
        if surplus < 0:
            return None
        while self._frontier < self._next and not (self._frontier in self.pending or self._frontier in self.held):
            self._frontier += 1
        # Tickets are consecutive, so all up to here are answered or given up.
        if surplus < PATIENCE and self._frontier < self._answered[0][0] + self._batch_size:
            return None
        records = self._pop(self._batch_size)
        self._frontier = max(self._frontier, int(records["ticket"][-1]))
        return records

    def take_all(self) -> list[np.ndarray]:
        """Every answered step, in batches of which the last may be short."""
        return [self._pop(min(left, self._batch_size)) for left in range(len(self._answered), 0, -self._batch_size)]

    @property
    def ready(self) -> int:
        return len(self._answered)

    def latest(self) -> np.ndarray:
        return self._latest[: self.observed].copy()

    def _pop(self, count: int) -> np.ndarray:
        return np.frombuffer(b"".join(heapq.heappop(self._answered)[1].tobytes() for _ in range(count)), self._dtype)
