"""One column of a table: its cells, and the way between its labels and the numbers that agents see.

The client imports this, so it must not import TensorFlow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from tfagents_lite import checks

BOOLEANS = {"false": "0", "true": "1"}
_NUMBERS = (int, float, np.integer, np.floating)
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,3})?")


def fold_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def spelling(value: Any) -> str:
    """A cell as text. An accent is the same whether it was typed with its letter or after it, and 5.0 is 5."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip().rstrip("\0"))


def is_blank(cell: Any) -> bool:
    """Whether it is missing, as Python, NumPy or pandas has that."""
    return not cell.strip() if isinstance(cell, str) else str(cell) in ("None", "nan", "<NA>", "NaT")


def as_texts(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == object else np.array([spelling(value) for value in values], object)


def is_blurred_by_float32(values: np.ndarray) -> bool:
    """Whether rounding would hide the differences between some column's rows, as it does between timestamps."""
    if values.dtype != np.float64:
        return False
    with np.errstate(over="ignore"):
        errors, spread = np.abs(values - values.astype(np.float32)).max(axis=0), values.std(axis=0)
    return bool(((spread > 0) & (errors > 1e-3 * spread)).any())


class _UnknownLabel(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Column:
    """A category, held as the index of its label, or else a number. Labels are texts, booleans, ints or floats."""

    name: str
    labels: list[Any] | None = None
    ordered: bool = False
    """Whether the user chose the order of the labels."""
    one_hot: bool = False
    """Whether the file has a 0/1 column for each label."""
    whole: bool = False
    low: float = 0.0
    high: float = 0.0
    wide: bool = False
    """Whether float32 would blur it, as it does a timestamp."""
    may_be_amounts: bool = False
    """Whether the labels are numbers that the user has not called categories."""
    ranked: bool = False
    """Whether agents see the index of the label as a whole amount, and not as a choice."""
    fallback: Any = dataclasses.field(default=None, compare=False)
    """The label that stands for any unknown one, if the user has named one."""

    @classmethod
    def of_numbers(cls, name: str, values: np.ndarray) -> Column:
        if np.isin(values, (0, 1)).all():
            return cls(name, [0, 1])
        whole = bool((values % 1 == 0).all() and np.abs(values).max() < 2**53)
        wide = is_blurred_by_float32(values)
        return cls(name, whole=whole, low=float(values.min()), high=float(values.max()), wide=wide)

    @property
    def dtype(self) -> Any:
        return np.int64 if self.labels else np.float64 if self.wide else np.float32

    @property
    def space(self) -> gym.Space:
        """As a part of an observation."""
        return Discrete(len(self.labels)) if self.labels else Box(-np.inf, np.inf, (), self.dtype)

    @property
    def has_repeats(self) -> bool:
        return len(self._places) < len(self.labels or ())

    @property
    def label_array(self) -> np.ndarray:
        assert self.labels
        return np.array(self.labels, object if isinstance(self.labels[0], str) else None)

    @property
    def is_choice(self) -> bool:
        return bool(self.labels) and not self.ranked

    @property
    def members(self) -> list[str]:
        """Its columns in the file."""
        return self.labels if self.one_hot and self.labels else [self.name]

    def encode(self, rows: Any, strict: bool = True) -> np.ndarray:
        """From one row, or from a column of cells under each name. Unless `strict`, an unknown label gives -1."""
        cells = [_cells(rows, name) for name in self.members]
        if self.one_hot:
            bits = np.stack(cells, axis=-1)
            if not (np.isin(bits, (0, 1)).all() and (bits.sum(axis=-1) == 1).all()):
                raise ValueError(f"Exactly one of {self.members} must be 1 and the others 0.")
            return bits.argmax(axis=-1)
        if self.labels is None:
            values = cells[0]
            if values.dtype == object and all(isinstance(x, str) and x.isdecimal() for x in values.flat):
                values = values.astype(np.float64)  # Another log's codes, such as 00107.
            if values.dtype.kind not in "biuf" or not np.isfinite(values.astype(self.dtype)).all():
                values = np.reshape([checks.number(-3e38, 3e38)(self.name, x) for x in values.flat], values.shape)
            return values.astype(self.dtype)
        given = cells[0].ravel().tolist()
        found = {cell: self.place(cell) for cell in dict.fromkeys(given)}
        for cell in [cell for cell, place in found.items() if place < 0 and strict]:
            if self.fallback is None or is_blank(cell):
                raise self.refusal(cell)
            found[cell] = self.labels.index(self.fallback)
        return np.array([found[cell] for cell in given], np.int64).reshape(cells[0].shape)[()]

    def place(self, cell: Any) -> int:
        """The index of one cell's label, or -1."""
        assert self.labels
        if isinstance(self.labels[0], str) and isinstance(cell, _NUMBERS) and not isinstance(cell, bool):
            # pandas reads the label 09 as 9, so a number stands for the one label that reads as it.
            matches = self._places_of_numbers.get(Decimal(spelling(cell)), [])
            if len(matches) > 1:
                labels = [self.labels[place] for place in matches]
                raise ValueError(f"{cell!r} may be any of the labels {labels} of {self.name!r}: give it as text.")
            if matches:
                return matches[0]
        return self._places.get(self._key(cell), -1)

    def to_json(self) -> dict[str, Any]:
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "fallback" or x is not None}

    def decode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        if self.labels is None:  # A later row may have a fraction, where the log had only whole numbers.
            return {self.name: values.astype(np.int64) if self.whole and not np.any(values % 1) else values}
        if self.one_hot:
            return {label: (values == index).astype(np.int64) for index, label in enumerate(self.labels)}
        return {self.name: self.label_array[values]}

    def from_env(self, values: Any, first_category: int) -> Any:
        """The inverse of `for_env`, for one value."""
        if self.labels is None or not isinstance(self.labels[0], str):
            return self.encode({self.name: values})
        return np.int64(values - self.for_env(np.int64(0), first_category))

    def for_env(self, values: Any, first_category: int) -> np.ndarray:
        """As the numbers of an env that knows nothing of labels."""
        if self.labels is None:
            return values
        if not isinstance(self.labels[0], str):
            return self.label_array[values]
        if not self.ordered:
            raise ValueError(
                f"Column {self.name!r} holds labels, and the env has numbers. List the labels in the env's "
                f"order: from_csv(..., categorical={{{self.name!r}: {self.labels[:4]}}})."
            )
        return values + first_category

    def refusal(self, cell: Any) -> ValueError:
        hint = checks.suggestion(str(cell), map(spelling, self.labels or ()))
        if self.label_array.dtype.kind in "if" and not self.ordered:
            hint = f" If its numbers are amounts, read the log with amounts=[{self.name!r}]."
        kind = ValueError if is_blank(cell) else _UnknownLabel
        return kind(f"{cell!r} is not among the log's labels for {self.name!r}.{hint}")

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {self._key(label): index for index, label in enumerate(self.labels or ())}

    @functools.cached_property
    def _places_of_numbers(self) -> dict[Decimal, list[int]]:
        places: dict[Decimal, list[int]] = {}
        for place, label in enumerate(self.labels or ()):
            if _NUMBER.fullmatch(label):
                places.setdefault(Decimal(label), []).append(place)
        return places

    def _key(self, cell: Any) -> Any:
        """What a label is looked up by, so that True is also 1 and "TRUE", and 9.99 is itself in float32."""
        assert self.labels
        text = spelling(cell)
        if isinstance(self.labels[0], str):  # A saved agent may have the texts "False" and "True" as its labels.
            return text.title() if text.lower() in BOOLEANS and len(self.labels) <= 2 else text
        if isinstance(self.labels[0], float):
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                return np.float32(text)
        return BOOLEANS.get(text.lower(), text.removesuffix(".0"))


def is_frame(value: Any) -> bool:
    """Whether it is a pandas DataFrame, with no import of pandas."""
    return hasattr(value, "columns") and hasattr(value, "iloc")


def as_table(given: Any) -> Any:
    """A list of dicts as a dict of columns. Anything else stays as it is."""
    if isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
        return {name: [row.get(name) for row in given] for name in dict.fromkeys(key for row in given for key in row)}
    return given


def find_column(rows: Any, name: str) -> Any:
    """Its key, or None. Names match in any letter case, as they do in a file."""
    if name in rows:
        return name
    return next((key for key in rows.keys() if fold_name(str(key)) == fold_name(name)), None)  # noqa: SIM118


def _cells(rows: Any, name: str) -> np.ndarray:
    if (key := find_column(rows, name)) is None:
        raise ValueError(f"The row has no {name!r}.{checks.suggestion(name, map(str, rows.keys()))}")
    return np.asarray(rows[key])


def encode_inputs(columns: list[Column], rows: Any) -> dict[str, np.ndarray]:
    """Of a state or of items, where an unknown label may have a fallback. An action's cannot."""
    encoded = {}
    for column in columns:
        try:
            encoded[column.name] = column.encode(rows)
        except _UnknownLabel as error:
            example = {column.name: (column.labels or [])[0]}
            raise ValueError(
                f"{error} To have an agent take unknown labels for a known one, name that: "
                f"agent.set_fallbacks({example})."
            ) from None
    return encoded


def decode(columns: list[Column], by_name: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: cells for column in columns for name, cells in column.decode(by_name[column.name]).items()}
