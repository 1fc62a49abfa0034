"""A log whose action column holds the ids of a catalogue's items."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfagents_lite.core.catalogue import Catalogue, Offer, checked_ids, packed
from tfagents_lite.core.column import Column, fold_name, is_blurred_by_float32, spelling
from tfagents_lite.core.columns import Columns
from tfagents_lite.logs import column_types
from tfagents_lite.logs.roles import Roles, names_in
from tfagents_lite.logs.table import MISSING_MARKS, Cells, Table, Wanted

_FEW_ITEMS = 7
"""So few may each have a label of their own, as the tiers of a subscription do."""


class CatalogueRoles(Roles):
    """`take_items` comes before `read`."""

    def __post_init__(self) -> None:
        self.action = names_in("action", self.action)
        self.features = None if self.features is None else names_in("features", self.features)
        if len(self.action) > 1 or self.action[0] in (self.one_hot or {}):
            raise ValueError("With a catalogue, action must name one column, which holds the id of the chosen item.")
        if self.offered and self.next_state:
            raise ValueError("next_state does not say what was offered next: with offered, use episode=... instead.")
        super().__post_init__()
        if self.action[0] in self.amounts or self.action[0] in (self.features or ()):
            raise ValueError(f"{self.action[0]!r} holds ids. To use it as a feature too, copy it to another column.")

    @property
    def wanted_of_items(self) -> Wanted:
        return Wanted([*self.action, *(self.features or ())], self.decimal, self.action[0], not self.features)

    def take_items(self, table: Table, is_text: bool) -> None:
        """From the catalogue's table. `is_text` says that its ids were read as text, whatever they are."""
        (name,), features = self.action, list(table.columns)
        if not features:
            raise ValueError(
                f"{table.source} has no column but {name!r}, and items are told apart only by their features. Add "
                "some; or leave out catalogue=, and each id is an action of its own."
            )
        super()._check_declared(features)

        def refusal(row: int, problem: str) -> ValueError:
            return table.fault([name], row, problem)

        ids = checked_ids(_as_numbers(table.raw) if is_text else table.raw, refusal)
        for row in (row for row, item in enumerate(ids) if item in MISSING_MARKS and item not in ("NA", "None")):
            raise refusal(row, f"{ids[row]!r} is not an id, but marks a missing value.")
        if re.match(r"(grand )?(total|sum)", fold_name(str(ids[-1]))):
            for feature in features:
                table.refuse_total(feature, len(ids) - 1)
        typed = self._item_roles(features).typed(table, len(set(ids)))
        catalogue = Catalogue(name, [column for column, _ in typed], Offer((), b""), self.offered)
        data = catalogue.pack({column.name: values for column, values in typed})
        self._catalogue = dataclasses.replace(catalogue, items=Offer(ids, data))
        self._catalogue.items.check_distinct(refusal)

    def _check_declared(self, features: Sequence[str] = ()) -> None:
        """It waits for the catalogue, whose columns may be named too."""

    def _item_roles(self, features: list[str]) -> "_ItemRoles":
        """Hands over what the user has said of the features."""
        fillings = {name: value for name, value in self._fillings.items() if name in features}
        self._fillings = {name: value for name, value in self._fillings.items() if name in self.names}
        categorical = {name: labels for name, labels in self.categorical.items() if name in features}
        amounts = [name for name in self.amounts if name in features]
        return _ItemRoles(
            state=features, action=self.action, categorical=categorical, amounts=amounts, missing=fillings
        )

    def _missing_marks(self, table: Table, name: str) -> frozenset[str]:
        marks = super()._missing_marks(table, name)
        return marks.difference(self._catalogue.items.ids) if name in self.action else marks

    def _with_actions(self, table: Table, columns: Columns, batches: dict[str, Any]) -> tuple[Columns, dict[str, Any]]:
        (name,), count = self.action, len(table.rows)
        chosen, offers, places = table.cells(name), np.empty(count, object), np.empty(count, np.int64)
        whole = self._catalogue.items
        offers[:], places[:] = whole, _places_in(whole, chosen)
        if self.offered:
            self._narrow(table, whole, offers, places)
        batches |= {"actions": places, "offers": offers}
        for role in {"observations", "next_observations"} & batches.keys():
            batches[role][name] = packed(offers)
        return dataclasses.replace(columns, action=[Column(name)], catalogue=self._catalogue), batches

    def _narrow(self, table: Table, whole: Offer, offers: np.ndarray, places: np.ndarray) -> None:
        """Changes the rows' offers and places from the whole catalogue to what `offered` lists."""
        take, cells = functools.cache(whole.take), table.raw[table.kept]
        listed = whole.listed(cells, lambda at, problem: table.fault([str(self.offered)], at, problem))
        for row, on_offer in enumerate(listed):
            if (place := int(places[row])) not in on_offer:
                raise table.fault(self.action, row, f"{whole.ids[place]!r} is not among the ids in {self.offered!r}.")
            offers[row], places[row] = take(on_offer), on_offer.index(place)


class _ItemRoles(Roles):
    """A catalogue's features are read as the state of a log is."""

    def typed(self, table: Table, items: int) -> list[tuple[Column, np.ndarray]]:
        self._find_empty_cells(table)
        for name, value in self._fillings.items():
            table.fill(name, value)
        return [self._feature(table.cells(name, droppable=False), items) for name in self.state]

    def _feature(self, cells: Cells, items: int) -> tuple[Column, np.ndarray]:
        (name,), table = cells.names, cells.table
        if name in self.categorical:
            column, values = column_types.category(cells, self.categorical[name])
        elif name in self.amounts:
            column, values = Column(name), cells.numbers()
        else:
            is_text = cells.values.dtype == object and np.isnan(table.parse(cells.values)).all()
            if name in table.categorical or is_text:
                _refuse_a_label_each(cells, items)
            if name in table.categorical:
                column, values = column_types.category(cells)
            else:
                column, values = column_types.infer(cells, is_action=False, rewards=None, finds_codes=False)
        if column.labels is None:  # Tomorrow's prices need not be whole, or in today's range.
            column = Column(name, wide=is_blurred_by_float32(values))
        elif name not in self.categorical:
            _refuse_a_label_each(cells, items)
        return column, values[cells.codes]


def _refuse_a_label_each(cells: Cells, items: int) -> None:
    """Such a column is a second id. It says nothing of a new item, and costs the network an input for each old one."""
    (name,), labels = cells.names, len(cells.values)
    if labels > column_types.MOST_UNDECLARED_LABELS or labels > max(_FEW_ITEMS, 0.9 * items):
        raise ValueError(
            f"{cells.table.source}, column {name!r}: it has {labels:,} labels for {items:,} items, such as "
            f"{spelling(cells.values[0])[:60]!r}, so it looks like a title or an id. Leave it out, by naming the "
            f"others in features=[...]. If they are categories, pass categorical=[{name!r}]; if amounts, make numbers "
            "of them."
        )


def _as_numbers(texts: np.ndarray) -> np.ndarray:
    """Ids in a text file are numbers if all of them would print back so."""
    texts = np.array([text.strip() for text in texts], object)
    if all(re.fullmatch(r"(0|-?[1-9]\d{0,30})(\.0)?", text) for text in texts):
        return np.array([int(text.removesuffix(".0")) for text in texts], object)
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,3})(\.0|\.\d?[1-9])?", text) for text in texts):
        return texts.astype(np.float64)
    return texts


def _places_in(items: Offer, chosen: Cells) -> np.ndarray:
    """Of the rows' actions."""
    codes, firsts, inverse = np.unique(chosen.codes, return_index=True, return_inverse=True)
    places = np.empty(len(codes), np.int64)
    for index in np.argsort(firsts):
        item = chosen.values[codes[index]]
        try:
            places[index] = items.place(item)
            if places[index] < 0:
                raise ValueError(f"the id {spelling(item)[:60]!r} is not in the catalogue.")
        except ValueError as error:
            raise chosen.table.fault(chosen.names, firsts[index], str(error)) from None
    return places[inverse]
