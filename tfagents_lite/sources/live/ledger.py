"""The steps of a live system: those that wait for a reward, those that wait for an update, and the latest."""

import heapq
import secrets
import warnings
from collections import OrderedDict
from typing import Any

import numpy as np

from tfagents_lite.core.trajectory import Nest
from tfagents_lite.reading.outcome import as_text
from tfagents_lite.sources.live.latest import Latest, LatestWithLists
from tfagents_lite.sources.live.records import Layout
from tfagents_lite.system import limits

PATIENCE = 1024
"""How many later steps may be answered before an update goes ahead without an earlier one."""
_SHARE_OF_MEMORY = 0.25
"""With lists: what the waiting steps may take of the memory that is free at the start. The log may take as much."""


class Ledger:
    """Holds records, each an array of one row. The caller does the locking.

    Args:
        batch_size: how many steps an update takes.
    """

    def __init__(self, layout: Layout, batch_size: int, max_pending: int, log_capacity: int | None) -> None:
        self._layout, self._batch_size, self._max_pending = layout, batch_size, max_pending
        # A random start tells another loop's tickets from ours. All stay exact as numbers in JSON.
        self._first = self._next = secrets.randbits(52)
        self._frontier, self._last_expired = self._first, -1
        self.pending: OrderedDict[int, np.ndarray] = OrderedDict()
        self.own: dict[str, int] = {}
        """The pending tickets that the user has named, by those names."""
        self._own_names: dict[int, str] = {}
        self.held: dict[int, np.ndarray] = {}
        """Answered steps that wait for the action mask of the step after them."""
        self._answered: list[tuple[int, np.ndarray]] = []
        self._room, self._waiting_bytes = int(_SHARE_OF_MEMORY * limits.free_memory()), 0
        self._sizes: OrderedDict[int, int] = OrderedDict()
        """With lists: the bytes of each step that is pending or held, by ticket."""
        self.latest = (
            LatestWithLists(layout, log_capacity, self._room) if layout.lists else Latest(layout, log_capacity)
        )
        self.observed = self.expired = self.without_mask = 0

    def issue(self, record: np.ndarray, name: str | None = None) -> int:
        ticket, self._next = self._next, self._next + 1
        record["ticket"], self.pending[ticket] = ticket, record
        if name:
            self.own[name], self._own_names[ticket] = ticket, name
        if len(self.pending) > self._max_pending:
            self._expire(
                next(iter(self.pending)), f"More than max_pending={self._max_pending:,} tickets wait for observe"
            )
        self._weigh(ticket, record)
        while self._waiting_bytes > self._room and len(self._sizes) > 1:
            reason = f"The lists of the {len(self._sizes):,} tickets that wait take over {self._room / 1e9:,.1f} GB"
            self._expire(next(iter(self._sizes)), reason)
        return ticket

    def find(self, ticket: Any) -> np.ndarray:
        if self.own:
            ticket = self.own.get(as_text("ticket", ticket), ticket)
        if not isinstance(ticket, int | np.integer) or not self._first <= ticket < self._next:
            raise ValueError(
                f"The ticket {ticket!r} is unknown: it must come from act on this same online loop, and one of your "
                "own is forgotten once it is observed or expires. With journal=..., tickets outlive the loop."
            )
        if (record := self.pending.get(int(ticket))) is None:
            may_have_expired = ticket <= self._last_expired
            limit = f"max_pending={self._max_pending:,}" + (" or the memory for lists" if self._layout.lists else "")
            or_expired = f", or has expired past {limit}" if may_have_expired else ""
            raise ValueError(f"The ticket {ticket} has already been observed{or_expired}.")
        return record

    def settle(self, record: np.ndarray, hold: bool) -> None:
        self._release(ticket := int(record["ticket"][0]))
        self.observed += 1
        record["arrival"] = self.observed
        self.latest.add(record)
        if hold:
            self.held[ticket] = record
            self._weigh(ticket, record)
        else:
            self._make_ready(ticket, record)

    def complete(self, record: np.ndarray, **nests: Nest) -> None:
        """Gives a step, and the log's copy, what the next one has shown. If it was held, it can now be learnt from."""
        self._layout.put(record, **nests)
        self.latest.revise(int(record["arrival"][0]), **nests)
        if self.held.pop(ticket := int(record["ticket"][0]), None) is not None:
            self._make_ready(ticket, record)
        elif ticket in self.pending:
            self._weigh(ticket, record)

    def give_up(self, record: np.ndarray) -> None:
        """Leaves a step out of the updates, if it was held."""
        if self.held.pop(ticket := int(record["ticket"][0]), None) is not None:
            self.without_mask += 1
            self._drop(ticket, record)

    def take_due(self) -> np.ndarray | None:
        """The oldest answered steps, once few enough gaps are left among them that an episode's steps stay together."""
        surplus = len(self._answered) - self._batch_size
        if surplus < 0 or (surplus < PATIENCE and self._has_gaps()):
            return None
        records = self._pop(self._batch_size)
        self._frontier = max(self._frontier, int(records["ticket"][-1]))
        return records

    def take_all(self) -> list[np.ndarray]:
        """Every answered step, in batches of which the last may be short."""
        return [self.take_some() for _ in range(0, len(self._answered), self._batch_size)]

    def take_some(self) -> np.ndarray:
        return self._pop(min(len(self._answered), self._batch_size))

    @property
    def ready(self) -> int:
        return len(self._answered)

    def _has_gaps(self) -> bool:
        """Whether a step that belongs in the next batch is still to come."""
        while self._frontier < self._next and not (self._frontier in self.pending or self._frontier in self.held):
            self._frontier += 1
        # Tickets are consecutive, so all up to here are answered or given up.
        return self._frontier < self._answered[0][0] + self._batch_size

    def _release(self, ticket: int) -> np.ndarray:
        self.own.pop(self._own_names.pop(ticket, ""), None)
        return self.pending.pop(ticket)

    def _expire(self, ticket: int, reason: str) -> None:
        self._drop(ticket, self._release(ticket) if ticket in self.pending else self.held.pop(ticket))
        self._last_expired, self.expired = max(ticket, self._last_expired), self.expired + 1
        if self.expired == 1:
            warnings.warn(
                f"{reason}, so the oldest expire and teach nothing; live.expired counts them. If no answer means no "
                "reward, observe a reward of 0.",
                stacklevel=4,
            )

    def _weigh(self, ticket: int, record: np.ndarray) -> None:
        if self._layout.lists:
            size = self._layout.bytes_of(record)
            self._waiting_bytes += size - self._sizes.get(ticket, 0)
            self._sizes[ticket] = size

    def _make_ready(self, ticket: int, record: np.ndarray) -> None:
        self._waiting_bytes -= self._sizes.pop(ticket, 0)
        heapq.heappush(self._answered, (ticket, record))

    def _drop(self, ticket: int, record: np.ndarray) -> None:
        """An episode keeps its last record for as long as it may go on, but has no use for the lists."""
        self._waiting_bytes -= self._sizes.pop(ticket, 0)
        self._layout.empty_lists(record)

    def _pop(self, count: int) -> np.ndarray:
        oldest = [heapq.heappop(self._answered) for _ in range(count)]
        records = self._layout.joined([record for _, record in oldest])
        for ticket, record in oldest if self._layout.lists else ():
            self._drop(ticket, record)
        return records
