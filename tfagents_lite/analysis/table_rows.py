"""Some rows of a table's log, put to a policy in its own terms, and its answers in the log's."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tfagents_lite.core.catalogue import Catalogue, Offer
from tfagents_lite.core.column import Column, decode, find_column, spelling
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs.arrays import count_rows


class TableRows:
    """
    Args:
        offers: the items on offer in each row, if the log has a catalogue.

    Attributes:
        unknown_labels: for each column of the state, a label that the policy takes no row with.
    """

    def __init__(self, columns: Columns, observations: Nest, offers: Any) -> None:
        self.columns, self._cells, self._offers = columns, decode(columns.state, observations), offers
        self._refused = np.zeros(count_rows(observations), bool)
        self.unknown_labels: dict[str, Any] = {}

    def states_in(self, theirs: list[Column]) -> dict[str, np.ndarray]:
        """As another table numbers its labels. A label that it refuses gets its first, and the row no action."""
        states = {column.name: column.encode(self._cells, strict=False) for column in theirs}
        for column in theirs:
            if column.labels and (unknown := states[column.name] < 0).any():
                states[column.name][unknown] = 0 if column.fallback is None else column.place(column.fallback)
                if column.fallback is None:
                    self.unknown_labels[column.name] = _column(self._cells, column.name)[unknown].tolist()[0]
                    self._refused |= unknown
        return states

    def offers_in(self, theirs: Catalogue) -> list[Offer]:
        """The log's items, with their features as another catalogue packs them."""
        assert self.columns.catalogue
        distinct = {id(offer): offer for offer in self._offers}
        repacked = theirs.repack([offer.data for offer in distinct.values()], self.columns.catalogue)
        found = {key: Offer(offer.ids, data) for (key, offer), data in zip(distinct.items(), repacked, strict=True)}
        return [found[id(offer)] for offer in self._offers]

    def ask(self, rule: Callable[[dict[str, Any]], Any]) -> Nest:
        """A function's actions. It is shown the state, and any column of the ids on offer."""
        cells, catalogue = {name: column.tolist() for name, column in self._cells.items()}, self.columns.catalogue
        if catalogue and catalogue.offered:
            cells[catalogue.offered] = (list(offer.ids) for offer in self._offers)
        answers = [rule(dict(zip(cells, row, strict=True))) for row in zip(*cells.values(), strict=True)]
        names = [catalogue.name] if catalogue else [x for column in self.columns.action for x in column.members]
        if not all(set(names) <= set(x.keys()) if hasattr(x, "keys") else len(names) == 1 for x in answers):
            raise ValueError(f"The policy must give a dict with {names}, not {answers[0]!r}.")
        by_name = {name: [x[name] if hasattr(x, "keys") else x for x in answers] for name in names}
        return self.actions_of({name: np.ravel(column) for name, column in by_name.items()})

    def actions_of(self, cells: dict[str, np.ndarray]) -> Nest:
        """What is no action of the log lies below its range."""
        if catalogue := self.columns.catalogue:
            ids = _column(cells, catalogue.name)
            places = [offer.place(item) for offer, item in zip(self._offers, ids.tolist(), strict=True)]
            return self.picks_of(_told_apart(np.array(places), ids))
        by_name = {}
        for column in self.columns.action:
            values = column.encode(cells, strict=False)
            if column.labels and not column.one_hot:
                values = _told_apart(values, _column(cells, column.name))
            below = -1 if column.labels else column.low - abs(column.low) - 1
            by_name[column.name] = np.where(self._refused, below, np.rint(values) if column.whole else values)
        return self.columns.pack_actions(by_name)

    def picks_of(self, places: np.ndarray) -> np.ndarray:
        return np.where(self._refused, -1, places)


def _column(cells: dict[str, np.ndarray], name: str) -> np.ndarray:
    if (key := find_column(cells, name)) is None:
        raise ValueError(f"The policy gives {list(cells)}, but the log's action is {name!r}.")
    return cells[key]


def _told_apart(places: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label that the log lacks gets a negative number of its own, so that two policies are not taken to agree."""
    unknown = places < 0
    places[unknown] = [-2 - zlib.crc32(spelling(label).encode()) for label in labels[unknown]]
    return places
