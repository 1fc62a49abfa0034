"""A catalogue: the items that a table's action chooses among. Agents see their features, and never their ids.

The client imports this, so it must not import TensorFlow or pandas.
"""

import base64
import dataclasses
import functools
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.column import Column, as_table, decode, encode_inputs, find_column, is_blank, is_frame, spelling
from tfagents_lite.core.lists import MOST_ITEMS
from tfagents_lite.core.nests import Table

Refusal = Callable[[int, str], ValueError]
"""Makes the error for a row and its problem."""

_BRACKETS = ("[]", "()", "{}")
_SEPARATORS = (",", ";", "|", None)  # For `str.split`, None is any white space.
_NUMPY_SCALAR = re.compile(r"""\bnp\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
_QUOTED_OR_BARE = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,;|]+)""")
_WHOLE_WITH_POINT = re.compile(r"-?\d+\.0?")


@dataclasses.dataclass(frozen=True)
class Offer:
    """Some items, in order. An action is a place among them."""

    ids: tuple[Any, ...]
    """Texts and numbers, spelt as in the catalogue."""
    data: bytes
    """Their features, packed as any list of an observation is."""

    def place(self, item: Any) -> int:
        """Of the item with this id, or -1. Ids match as labels do."""
        if isinstance(item, float | np.floating) and np.spacing(np.abs(item)) > 1:
            raise ValueError(f"{item} has lost its last digits as a float. Give ids as integers or text.")
        return self._labels.place(_id_text(item) if isinstance(item, str) else item)

    def take(self, places: Sequence[int]) -> "Offer":
        records = np.frombuffer(self.data, f"V{len(self.data) // len(self.ids)}")
        return Offer(tuple(self.ids[place] for place in places), records[list(places)].tobytes())

    def check_distinct(self, refusal: Refusal) -> None:
        if self._labels.has_repeats:
            row = next(row for row, item in enumerate(self.ids) if self._labels.place(self._labels.labels[row]) != row)
            raise refusal(row, f"the id {self.ids[row]!r} comes more than once.")

    def listed(self, cells: Iterable[Any], refusal: Refusal) -> Iterator[tuple[int, ...]]:
        """The places of the items in each cell of an `offered` column."""
        place = functools.cache(self.place)
        of_text = functools.cache(lambda text: _places(_ids_in_text(text, place), place))
        for row, cell in enumerate(cells):
            try:
                yield of_text(cell) if isinstance(cell, str) else _places(_ids_in(cell), place)
            except ValueError as error:
                raise refusal(row, str(error)) from None

    @functools.cached_property
    def _labels(self) -> Any:
        if {type(item) for item in self.ids} in ({int}, {float}):
            return Column("id", list(self.ids))
        return Column("id", list(map(_id_text, self.ids)))


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """The columns of a catalogue, and the items that are on offer unless a caller gives others."""

    name: str
    """Of the action column, which holds the ids. It is also the key of the items in an observation."""
    features: list[Column]
    items: Offer
    offered: str | None = None
    """The column with the ids on offer in each row."""
    newest: Offer | None = None
    """Where `items` are gathered from rows with catalogues of their own: that of the last row. It is not saved."""

    @property
    def space(self) -> gym.Space:
        return gym.spaces.Sequence(self._table.space, stack=True)

    def offers(self, rows: Any, count: int | None, items: Any = None) -> list[Offer]:
        """What is on offer in each of `count` rows, or with None in a single one. Equal offers are one object."""
        whole = self.items if items is None else self.read(items)
        key = find_column(rows, self.offered) if self.offered else None
        if key is None:
            return [whole] * (1 if count is None else count)
        cells = [rows[key]] if count is None else rows[key]
        if count is not None and (isinstance(cells, str) or not hasattr(cells, "__len__") or len(cells) != count):
            raise ValueError(f"{self.offered!r} must hold a list of ids for each of the {count:,} rows.")

        def refusal(row: int, problem: str) -> ValueError:
            return ValueError(f"In {self.offered!r}{'' if count is None else f' of row {row}'}, {problem}")

        return list(map(functools.cache(whole.take), whole.listed(cells, refusal)))

    def read(self, items: Any) -> Offer:
        """From a DataFrame, a dict of columns or a list of dicts. Columns that are no feature are ignored."""
        if isinstance(items, Offer):
            return items
        if not is_frame(items):
            return self._read(as_table(items))
        # By its contents, since the caller may have changed the same frame in place.
        frame, offer = self._last_frame[0]
        if frame is None or not frame.equals(items):
            frame = items.copy()
            is_indexed = find_column(frame, self.name) is None and any(frame.index.names)
            offer = self._read(frame.reset_index() if is_indexed else frame)
            self._last_frame[0] = frame, offer
        return offer

    def pack(self, encoded: Mapping[str, np.ndarray]) -> bytes:
        return self._table.pack([np.asarray(encoded[x.path[0]], x.space.dtype) for x in self._table.leaves])

    def cells(self, data: bytes) -> dict[str, np.ndarray]:
        """Packed features, in the catalogue's own labels."""
        names = [leaf.path[0] for leaf in self._table.leaves]
        return decode(self.features, dict(zip(names, self._table.columns(data), strict=True)))

    def repack(self, lists: Sequence[bytes], source: "Catalogue") -> list[bytes]:
        """Lists of items that were packed by another catalogue's columns, as these pack them."""
        if source.features == self.features:
            return list(lists)
        cells = source.cells(b"".join(lists))
        if lacking := [x.name for x in self.features if find_column(cells, x.name) is None]:
            raise ValueError(f"The log's catalogue has no column {lacking[0]!r}, which this agent learnt from.")
        data = self.pack(encode_inputs(self.features, cells))
        sizes = (len(x) // source._table.record.itemsize * self._table.record.itemsize for x in lists)
        return [data[span] for span in spaces.spans(sizes)]

    def followed_by(self, later: "Catalogue") -> "Catalogue":
        """After a further log, with the same columns. Its newest catalogue replaces the items."""
        items = later.newest or later.items
        return dataclasses.replace(self, items=items, newest=None, offered=self.offered or later.offered)

    def to_json(self) -> dict[str, Any]:
        items = {"ids": list(self.items.ids), "data": base64.b64encode(self.items.data).decode()}
        features = [column.to_json() for column in self.features]
        return {"name": self.name, "features": features, "offered": self.offered} | items

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> "Catalogue":
        features = [Column(**fields) for fields in given["features"]]
        items = Offer(tuple(given["ids"]), base64.b64decode(given["data"]))
        return cls(given["name"], features, items, given["offered"])

    @functools.cached_property
    def _table(self) -> Table:
        return Table(gym.spaces.Dict({column.name: column.space for column in self.features}))

    @functools.cached_property
    def _last_frame(self) -> list[tuple[Any, Any]]:
        """A copy of the last DataFrame that was read, and its items. One entry, so that threads see both or neither."""
        return [(None, None)]

    def _read(self, table: Any) -> Offer:
        names = [self.name, *(column.name for column in self.features)]
        if not hasattr(table, "keys"):
            raise TypeError(f"catalogue must be a DataFrame, a dict of columns or a list of dicts, with {names}.")
        cells = {}
        for name in names:
            if (key := find_column(table, name)) is None:
                raise ValueError(f"The catalogue has no column {name!r}: it needs {names}.")
            # A list of ids may mix numbers and text.
            cells[name] = np.asarray(table[key], None if hasattr(table[key], "dtype") or name != self.name else object)
            if cells[name].ndim != 1 or len(cells[name]) != len(cells[self.name]):
                raise ValueError(f"The catalogue's {name!r} must be one column, with a cell for each item.")

        def refusal(row: int, problem: str) -> ValueError:
            return ValueError(f"In row {row} of the catalogue, {problem}")

        ids = checked_ids(cells[self.name], refusal)
        offer = Offer(ids, self.pack(self._encoded(cells, ids)))
        offer.check_distinct(refusal)
        return offer

    def _encoded(self, cells: dict[str, np.ndarray], ids: Sequence[Any]) -> dict[str, np.ndarray]:
        try:
            return encode_inputs(self.features, cells)
        except (ValueError, TypeError):
            for row, item in enumerate(ids):  # Again, to name the item.
                try:
                    encode_inputs(self.features, {name: x[row : row + 1] for name, x in cells.items()})
                except (ValueError, TypeError) as error:
                    raise ValueError(f"In the catalogue's item {item!r}: {error}") from None
            raise


def checked_ids(cells: np.ndarray, refusal: Refusal) -> tuple[Any, ...]:
    """As Python's texts and numbers. Anything else, such as a UUID, becomes its text."""
    if not 0 < len(cells) <= MOST_ITEMS:
        raise ValueError(f"A catalogue must have from 1 to {MOST_ITEMS:,} items, and this one has {len(cells):,}.")
    if cells.dtype.kind in "iu":
        return tuple(cells.tolist())
    ids = list(cells)
    for row, item in enumerate(ids):
        if is_blank(item):
            raise refusal(row, "the id is empty.")
        if isinstance(item, float | np.floating):
            if not np.spacing(np.abs(item)) <= 1:
                raise refusal(row, f"the id {item} has lost its last digits as a float. Give ids as integers or text.")
            ids[row] = float(str(item))  # A float32 of 9.99 would be 9.989999771.
        else:
            ids[row] = int(item) if isinstance(item, int | np.integer) else str(item)
    if all(isinstance(item, float) and item.is_integer() for item in ids):
        return tuple(map(int, ids))
    return tuple(ids)


def id_array(ids: Sequence[Any]) -> np.ndarray:
    """Of numbers, if that loses nothing; and otherwise of objects."""
    kinds = set(map(type, ids))
    is_plain = kinds == {float} or (kinds == {int} and max(map(abs, ids)) < 2**63)
    return np.array(ids, None if is_plain else object)


def chosen_ids(offers: Sequence[Offer], places: np.ndarray) -> np.ndarray:
    return id_array([offer.ids[place] for offer, place in zip(offers, np.ravel(places).tolist(), strict=True)])


def packed(offers: Sequence[Offer] | np.ndarray) -> np.ndarray:
    """`[rows, 1]`, as a batch of lists travels. Rows with one offer share its bytes."""
    return np.fromiter((offer.data for offer in offers), object, len(offers))[:, None]


def latest(offers: Iterable[Offer]) -> Offer:
    """Each item once, with the features that it had last. Past the limit, those that were offered last."""
    found: dict[str, tuple[Any, bytes]] = {}
    for offer in offers:
        size = len(offer.data) // len(offer.ids)
        for place, item in enumerate(offer.ids):
            found.pop(key := _id_text(item), None)
            found[key] = item, offer.data[place * size : (place + 1) * size]
    ids, records = zip(*list(found.values())[-MOST_ITEMS:], strict=True)
    return Offer(ids, b"".join(records))


def _id_text(item: Any) -> str:
    text = spelling(item)
    return text.partition(".")[0] if _WHOLE_WITH_POINT.fullmatch(text) else text


def _places(ids: Sequence[Any], place: Callable[[Any], int]) -> tuple[int, ...]:
    try:
        places = tuple(map(place, ids))
    except TypeError:
        raise ValueError(f"the cell must be a flat list of ids, not {reprlib.repr(ids)}.") from None
    if not places:
        raise ValueError("nothing is on offer.")
    if -1 in places:
        raise ValueError(f"the id {reprlib.repr(ids[places.index(-1)])} is not in the catalogue.")
    if len(set(places)) < len(places):
        seen: set[int] = set()
        repeated = next(item for item, at in zip(ids, places, strict=True) if at in seen or seen.add(at))  # type: ignore[func-returns-value]
        raise ValueError(f"the id {repeated!r} is offered twice.")
    return places


def _ids_in(cell: Any) -> Sequence[Any]:
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    if isinstance(cell, Mapping):
        raise ValueError(f"the cell must be a list of ids, not {reprlib.repr(cell)}.")
    if np.iterable(cell):
        # As a Python float, a float32 would no longer show how few digits it has.
        return cell.tolist() if hasattr(cell, "tolist") and getattr(cell, "dtype", None) != np.float32 else list(cell)
    return [] if is_blank(cell) else [cell]


def _ids_in_text(text: str, place: Callable[[Any], int]) -> Sequence[Any]:
    """A list as Python, NumPy, JSON or a database prints it; or ids between commas, semicolons, bars or spaces.

    An id may hold such a mark itself. So the text is split in every way, and only one may give known ids.
    """
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in _BRACKETS
    inner = _NUMPY_SCALAR.sub(r"\1", text[1:-1]) if is_bracketed else text
    readings = [[part.strip() for part in inner.split(mark) if part.strip()] for mark in _SEPARATORS]
    if "'" in inner or '"' in inner:
        readings.insert(0, [_unescaped(a or b) or bare for a, b, bare in _QUOTED_OR_BARE.findall(inner)])
    if is_bracketed and place(text) >= 0:
        readings.append([text])
    readings = list(map(list, dict.fromkeys(map(tuple, readings))))
    known = [ids for ids in readings if all(place(item) >= 0 for item in ids) and (ids or len(readings) == 1)]
    if len(known) > 1:
        first, second = map(reprlib.repr, known[:2])
        raise ValueError(f"the cell may mean {first} or {second}. Write it as JSON, with each id in quotes.")
    if not known and "..." in inner.split():
        raise ValueError("NumPy has printed the list with '...' for most of its ids. Save it as a list, or as Parquet.")
    # If none fits, the likeliest one names the id that is unknown.
    return known[0] if known else max(readings, key=lambda ids: (sum(place(item) >= 0 for item in ids), len(ids)))


def _unescaped(text: str) -> str:
    """JSON writes any letter outside ASCII as an escape, or as a pair of them."""
    if "\\" not in text:
        return text
    plain = re.sub(r"\\u([0-9a-fA-F]{4})|\\(.)", lambda found: found[2] or chr(int(found[1], 16)), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
