"""A policy's spaces and columns, and from those the way between its arrays and a journal's cells."""

import functools
import hashlib
import json
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.catalogue import Offer, packed
from tfagents_lite.core.column import Column, as_table, encode_inputs, find_column, is_frame, spelling
from tfagents_lite.core.columns import NO_CATALOGUE, Columns
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.space_differences import difference
from tfagents_lite.reading.reader import ArgumentReader

MOST_INPUT_BYTES = 64 * 2**20


class Items(NamedTuple):
    """A whole catalogue, as the journal holds it."""

    hash: str
    text: str


class Request(NamedTuple):
    """The arguments of one `act`: as batches of one for the policy, and as the journal holds them."""

    observation: Any
    legal: Any
    offers: list[Offer] | None
    inputs: bytes
    mask: bytes | None
    items: Items | None


class Form:
    """A table's rows are held by column and label, so any form that has no `difference` from a row's can read it.

    Args:
        load: gives the text of the catalogue that has a hash.
        traits: what only `online` has. "internals" tells whose internal state a decision holds, and the flags
            "memory" and "needs_next_mask" say what `observe` must check.
    """

    def __init__(
        self, env_spaces: EnvSpaces, columns: Columns | None, masked: bool, load: Callable[[str], str], **traits: Any
    ) -> None:
        self.env_spaces, self.columns, self.masked, self.traits = env_spaces, columns, masked, traits
        self.catalogue, self.load = columns.catalogue if columns else None, load
        self.stored_offer = functools.lru_cache(32)(self._stored_offer)
        self._last_items: tuple[Any, Any] = None, None
        self.reader = ArgumentReader(env_spaces, masked)
        self._leaves, self._actions = spaces.leaves(env_spaces.observation), spaces.leaves(env_spaces.action)
        # In a list's place stands the number of its bytes, which follow the record.
        self._record = np.dtype([("", "<u4" if x.is_list else x.space.dtype, x.space.shape) for x in self._leaves])
        self._fields = list(zip(self._record.names or (), self._leaves, strict=True))

    def to_json(self) -> dict[str, Any]:
        return {
            **self.env_spaces.describe(),
            "columns": self.columns and self.columns.to_json(),
            "masked": self.masked,
            "traits": self.traits,
        }

    @classmethod
    def from_json(cls, description: dict[str, Any], load: Callable[[str], str]) -> Self:
        env_spaces = EnvSpaces.from_description(description)
        columns = Columns.from_json(description["columns"]) if description["columns"] else None
        return cls(env_spaces, columns, description["masked"], load, **description["traits"])

    def difference(self, other: "Form") -> str | None:
        """Why `other` cannot share a journal with this one."""
        if self.masked != other.masked:
            return f"its decisions have {'action masks' if self.masked else 'no action masks'}"
        if self.columns and other.columns:
            for role in ("state", "action", "catalogue's"):
                ours, theirs = (sorted(_members(columns_of(x)[role])) for x in (self.columns, other.columns))
                if ours != theirs:
                    return f"its {role} columns are {ours}, not {theirs}"
            if self.catalogue and other.catalogue and self.catalogue.name != other.catalogue.name:
                return f"its action is {self.catalogue.name!r}, not {other.catalogue.name!r}"
            if self.masked and [x.labels for x in self.columns.action] != [x.labels for x in other.columns.action]:
                return "its masks are for other action labels"
            return None
        if self.columns or other.columns:
            return f"its decisions are {'rows of a table' if self.columns else 'arrays, not rows of a table'}"
        for role in ("observation", "action"):
            ours, theirs = getattr(self.env_spaces, role), getattr(other.env_spaces, role)
            found = difference(role, ours, theirs)
            if found or (role == "observation" and self._dtypes() != other._dtypes()):
                was, now = (textwrap.shorten(str(space), 200) for space in (ours, theirs))
                return f"its {role} space is {was}, not {now} ({found or 'the dtypes differ'})"
        return None

    def shares_internals(self, other: "Form") -> bool:
        """Whether this policy can use the other's memory and samples. Their fallbacks and items may differ."""
        ours, theirs = ((x.traits.get("internals"), x.columns and x.columns.action) for x in (self, other))
        return ours == theirs

    # One step, into cells

    def read(self, given: Any, action_mask: Any, catalogue: Any) -> Request:
        observation, offers, items = self.observe(given, catalogue)
        arrays, _ = self.reader.observations(observation, only_one=True)
        observation, legal = self.reader.observation(arrays), self.reader.masks(arrays, action_mask, needed=True)
        inputs = self.pack_inputs(given, observation, offers, items)
        return Request(observation, legal, offers, inputs, self.pack_mask(legal), items)

    def observe(self, given: Any, catalogue: Any) -> tuple[Any, list[Offer] | None, Items | None]:
        """The observation for the reader; and with a catalogue, what is on offer and all its items."""
        if self.columns and self.catalogue:
            whole = self.catalogue.items if catalogue is None else self.catalogue.read(catalogue)
            return *self.columns.observe(given, whole), self._items(whole, catalogue)
        if catalogue is not None:
            raise ValueError(NO_CATALOGUE)
        return self.columns.observe(given)[0] if self.columns else given, None, None

    def pack_inputs(self, given: Any, observation: Any, offers: list[Offer] | None, items: Items | None) -> bytes:
        if self.columns:
            row: dict[str, Any] = {}
            for column in self.columns.state:
                row |= _cells(column, as_table(given), observation[column.name])
            if self.catalogue and offers and items:
                is_part = self.catalogue.offered and find_column(as_table(given), self.catalogue.offered) is not None
                row[self.catalogue.name] = {"catalogue": items.hash, "offered": offers[0].ids if is_part else None}
            data = _json(row).encode()
        else:
            record, lists = np.empty(1, self._record), []
            for field, leaf in self._fields:
                value = leaf.pick(observation)
                record[field] = list(map(len, value[0])) if leaf.is_list else value
                lists += list(value[0]) if leaf.is_list else []
            data = b"".join([record.tobytes(), *lists])
        _check_size("observation", data)
        return data

    def pack_mask(self, legal: Any) -> bytes | None:
        """Without the zeros at its end, since a list may fill few of its places."""
        return np.packbits(legal).tobytes().rstrip(b"\0") if len(legal) else None

    def pack_action(self, actions: Any, offers: list[Offer] | None) -> str:
        """From a batch of one."""
        if self.columns:
            return self.pack_cells(self.columns.decode_actions(actions, offers))
        values = [leaf.pick(actions)[0].tolist() for leaf in self._actions]
        return _json(values if len(values) > 1 else values[0])

    def pack_cells(self, cells: dict[str, np.ndarray]) -> str:
        """A table's action, from a column of one cell under each name."""
        return _json({name: values.tolist()[0] for name, values in cells.items()})

    def answer(self, action: str, given: Any) -> Any:
        """What `act` returns for a packed action."""
        if not self.columns:
            batch = self.unpack_actions([action], None)
            return spaces.map_leaves(lambda leaf: spaces.row(leaf, batch, 0), self.env_spaces.action)
        return given[[]].assign(**json.loads(action)) if is_frame(given) else json.loads(action)

    # Many steps, out of cells

    def unpack_inputs(self, cells: Sequence[bytes], with_items: Sequence[bool] | None = None) -> tuple[Any, Any]:
        """A batch of observations, and with a catalogue their offers. Rows not `with_items` get empty lists."""
        if self.columns:
            observation = self.columns.encode_states(rows := by_column(cells))
            if not self.catalogue:
                return observation, None
            offer = functools.cache(self._offer)
            offers = [offer(x["catalogue"], tuple(x["offered"] or ())) for x in rows[self.catalogue.name]]
            observation[self.catalogue.name] = strings = packed(offers)
            if with_items is not None:
                strings[~np.array(with_items)] = b""
            return observation, np.fromiter(offers, object)
        size = self._record.itemsize
        records = np.frombuffer(b"".join(cell[:size] for cell in cells), self._record)
        arrays, ends = [], np.full(len(cells), size)
        for field, leaf in self._fields:
            array = records[field].astype(leaf.space.dtype)
            for part, lengths in enumerate(records[field].T if leaf.is_list else ()):
                starts, ends = ends, ends + lengths
                stops = ends if with_items is None else np.where(with_items, ends, starts)
                array[:, part] = [cell[start:stop] for cell, start, stop in zip(cells, starts, stops, strict=True)]
            arrays.append(array)
        return spaces.pack(self.env_spaces.observation, arrays), None

    def unpack_masks(self, cells: Sequence[bytes | None]) -> np.ndarray:
        """A mask that is not known allows nothing."""
        size = self.reader.mask_size
        data = b"".join((cell or b"").ljust(math.ceil(size / 8), b"\0") for cell in cells)
        return np.unpackbits(np.frombuffer(data, np.uint8).reshape(len(cells), -1), axis=1, count=size).view(bool)

    def unpack_actions(self, cells: Sequence[str], offers: Any) -> Any:
        if self.catalogue:
            chosen = (json.loads(cell)[self.catalogue.name] for cell in cells)
            return np.array([offer.ids.index(item) for offer, item in zip(offers, chosen, strict=True)], np.int64)
        if self.columns:
            rows = by_column(cells)
            return self.columns.pack_actions({column.name: column.encode(rows) for column in self.columns.action})
        values = json.loads(f"[{','.join(cells)}]")
        parts = zip(*values, strict=True) if len(self._actions) > 1 else [values]
        arrays = [np.array(part, leaf.space.dtype) for leaf, part in zip(self._actions, parts, strict=True)]
        return spaces.pack(self.env_spaces.action, arrays)

    def _items(self, whole: Offer, given: Any) -> Items:
        last, items = self._last_items
        if whole is last:
            return items
        assert self.catalogue
        cells = {name: values.tolist() for name, values in self.catalogue.cells(whole.data).items()}
        for column in self.catalogue.features if hasattr(table := as_table(given), "keys") else ():
            if column.fallback is not None and (key := find_column(table, column.name)) is not None:
                cells[column.name] = [_label(column, cell) for cell in np.asarray(table[key]).tolist()]
        text = _json(cells | {self.catalogue.name: whole.ids})
        _check_size("catalogue", text)
        self._last_items = whole, (items := Items(hashlib.sha256(text.encode()).hexdigest()[:32], text))
        return items

    def _stored_offer(self, catalogue: str) -> tuple[Offer, dict[Any, int]]:
        """A whole catalogue, and the place of each id."""
        assert self.catalogue
        cells = json.loads(self.load(catalogue))
        ids = tuple(cells[self.catalogue.name])
        data = self.catalogue.pack(encode_inputs(self.catalogue.features, {k: as_array(x) for k, x in cells.items()}))
        return Offer(ids, data), {item: place for place, item in enumerate(ids)}

    def _offer(self, catalogue: str, offered: tuple[Any, ...]) -> Offer:
        whole, places = self.stored_offer(catalogue)
        return whole.take([places[item] for item in offered]) if offered else whole

    def _dtypes(self) -> list[Any]:
        return [self._record, *(table.record for x in self._leaves if x.is_list for table in x.space.tables)]


def by_column(cells: Sequence[Any]) -> dict[str, np.ndarray]:
    """The packed rows or actions of a table."""
    rows = json.loads(b"[%b]" % b",".join(cell.encode() if isinstance(cell, str) else cell for cell in cells))
    return {name: as_array([row[name] for row in rows]) for name in rows[0]}


def as_array(cells: list[Any]) -> np.ndarray:
    """Texts stay apart from numbers."""
    return np.array(cells, object if str in set(map(type, cells)) else None)


def columns_of(columns: Columns) -> dict[str, list[Column]]:
    features = columns.catalogue.features if columns.catalogue else []
    return {"state": columns.state, "action": columns.action, "catalogue's": features}


def _cells(column: Column, given: Any, encoded: np.ndarray) -> dict[str, Any]:
    """An amount keeps all its digits, which a later version may want."""
    if column.one_hot:
        return {member: cells.item() for member, cells in column.decode(encoded).items()}
    if column.labels and column.fallback is None:
        return {column.name: column.labels[encoded.item()]}
    cell = np.asarray(given[find_column(given, column.name)]).item()
    return {column.name: _label(column, cell) if column.labels else float(cell)}


def _label(column: Column, cell: Any) -> Any:
    """As the policy spells it. One that it took for its fallback stays itself, so that the next one can learn it."""
    assert column.labels
    if (place := column.place(cell)) >= 0:
        return column.labels[place]
    return cell if isinstance(cell, int | float) and not isinstance(column.labels[0], str) else spelling(cell)


def _check_size(what: str, data: str | bytes) -> None:
    if len(data) > MOST_INPUT_BYTES:
        raise ValueError(f"This {what} takes {len(data):,} bytes, and a journal's limit is {MOST_INPUT_BYTES:,}.")


def _members(columns: list[Column]) -> list[str]:
    return [member for column in columns for member in column.members]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
