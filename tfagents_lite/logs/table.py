"""The cells of a log's columns, read as numbers, flags or labels. A bad cell is named by its row and column."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.logs.columns import Column, fold_name, spelling
from tfagents_lite.logs.logged_arrays import MOST_CATEGORIES

MOST_UNDECLARED_LABELS = 100
"""A text column with more is likelier to hold ids or misspelt numbers than categories."""
_LIKE_A_NUMBER = re.compile(r"\W*\d.*|[A-Z]{3} \W*\d[\d.,' ]*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Table:
    """Keeps each column as its distinct values and each cell's index among them, so a value is checked once.

    Args:
        source: the file's name, for messages.
        rows: what a message calls each row.
        columns: arrays or Series.
        unsure_of_dots: whether a dot may mark thousands.
    """

    def __init__(
        self, source: str, rows: Any, columns: Mapping[str, Any], decimal: str | None, unsure_of_dots: bool = False
    ) -> None:
        self.pandas, self.rows = checks.require("pandas", "csv"), rows
        self._source, self._decimal, self._unsure_of_dots = source, decimal, unsure_of_dots
        self._categorical = {name for name, cells in columns.items() if cells.dtype.name == "category"}
        self._columns: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._empty: dict[str, np.ndarray] = {}
        for name, cells in columns.items():
            try:
                codes, values = self.pandas.factorize(cells)
            except TypeError:
                raise ValueError(f"{source}, column {name!r}: a cell must hold one number or label.") from None
            values = self._plain(self.pandas.Index(values, tupleize_cols=False))
            self._columns[name] = codes, values
            self._empty[name] = np.append(
                values == "" if values.dtype == object else np.zeros(len(values), bool), True
            )[codes]

    def fault(self, names: Sequence[str], place: int, problem: str) -> ValueError:
        """`place` counts through the columns `names`, end to end."""
        column, row = divmod(int(place), len(self.rows))
        return ValueError(f"{self._source}, row {self.rows[row]}, column {names[column]!r}: {problem}")

    def fill(self, name: str, value: Any) -> None:
        """Gives the column's empty cells a value."""
        (codes, values), empty = self._columns[name], self._empty[name]
        if values.dtype != object and isinstance(value, numbers.Real):
            values = np.append(values, np.asarray(value))
        else:
            text = spelling(value).replace(".", self._decimal or ".") if isinstance(value, float) else spelling(value)
            values = np.append(_as_texts(values), np.array([text], object))
        self._columns[name], self._empty[name] = (np.where(empty, len(values) - 1, codes), values), empty & False

    def drop_empty(self) -> np.ndarray:
        """Drops each row that has an empty cell. Returns which rows are left."""
        kept = ~np.logical_or.reduce(list(self._empty.values()))
        if not kept.any():
            raise ValueError(f'{self._source} has an empty cell in every row, so missing="drop" leaves none.')
        self._columns = {name: (codes[kept], values) for name, (codes, values) in self._columns.items()}
        self.rows, self._empty = self.rows[kept], {name: empty[kept] for name, empty in self._empty.items()}
        return kept

    def distinct(self, names: Sequence[str], droppable: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's index among the distinct values of some columns, and those, in the order that they appear."""
        for name in names:
            if self._empty[name].any():
                drop = 'missing="drop" to leave out such rows, or ' * droppable
                hint = f"Pass {drop}missing={{{name!r}: value}} to fill such cells."
                raise self.fault([name], int(self._empty[name].argmax()), f"the cell is empty or NaN. {hint}")
        codes, values = zip(*(self._columns[name] for name in names), strict=True)
        if len({x.dtype.kind in "iuf" for x in values}) > 1:
            values = tuple(map(_as_texts, values))
        merged, together = self.pandas.factorize(np.concatenate(values))
        offsets = np.cumsum([0, *map(len, values)])
        cells, used = self.pandas.factorize(
            merged[np.concatenate([x + at for x, at in zip(codes, offsets, strict=False)])]
        )
        return cells, np.asarray(together)[used]

    def texts(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        codes, values = self.distinct(names)
        return codes, _as_texts(values)

    def numbers(self, name: str) -> np.ndarray:
        codes, values = self.distinct([name])
        return self.checked_numbers([name], codes, values, self.parse(values))[codes]

    def flags(self, name: str) -> np.ndarray:
        codes, texts = self.texts([name])
        meanings = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
        values = np.array([meanings.get(text.lower(), -1) for text in texts])
        self.refuse([name], codes, texts, values < 0, "{} is not 0, 1, true or false.")
        return values[codes] == 1

    def one_hot(self, name: str, groups: Sequence[Sequence[str]]) -> tuple[Column, np.ndarray]:
        """The category that each group of 0/1 columns spells, as `[groups, rows]`."""
        indices = []
        for group in groups:
            bits = np.stack([self.flags(member) for member in group], axis=1)
            if (wrong := bits.sum(axis=1) != 1).any():
                raise self.fault(group, wrong.argmax(), f"exactly one of {list(group)} must be 1.")
            indices.append(bits.argmax(axis=1))
        return Column(name, list(groups[0]), ordered=True, one_hot=True), np.stack(indices)

    def column(self, names: Sequence[str], declared: bool, labels: Sequence[Any] | None) -> tuple[Column, np.ndarray]:
        """What the columns `names` hold, which is one kind of thing, and their values as `[columns, rows]`."""
        codes, texts = self.distinct(names)
        if declared or self._categorical.intersection(names):
            column, values = self._category(names, codes, _as_texts(texts), True, labels)
            return column, values[codes].reshape(len(names), -1)
        parsed, hint = self.parse(texts), f" If the column holds categories, pass categorical=[{names[0]!r}]."
        if texts.dtype.kind in "mM":
            raise self.fault(names, 0, "a time can only be the `order`. Make numbers of it, such as the weekday.")
        words = np.isnan(parsed)
        words[words] = [not _LIKE_A_NUMBER.fullmatch(text) for text in texts[words]]
        if words[codes].mean() > 0.5:
            self.refuse(names, codes, texts, ~words, "{} looks like a number, in a column of text.", hint)
            column, values = self._category(names, codes, texts, declared, labels)
        else:
            values = self.checked_numbers(names, codes, texts, parsed, hint)
            column = Column.of_numbers(names[0], values)
        return column, values[codes].reshape(len(names), -1)

    def _category(
        self, names: Sequence[str], codes: np.ndarray, texts: np.ndarray, declared: bool, given: Sequence[Any] | None
    ) -> tuple[Column, np.ndarray]:
        limit = MOST_CATEGORIES if declared else MOST_UNDECLARED_LABELS
        hint = "" if declared else f" If they are categories, pass categorical=[{names[0]!r}]."
        self.refuse(names, codes, texts, np.arange(len(texts)) >= limit, f"{{}} makes over {limit:,} labels.", hint)
        labels: Any
        if given is None:
            spellings = [fold_name(text).removesuffix(".0") for text in texts]
            hint = " Spell them alike, or list all labels in categorical={column: [...]}."
            again = self.pandas.Index(spellings).duplicated()
            self.refuse(names, codes, texts, again, "{} is another spelling of a label above it.", hint)
            integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
            labels = sorted(map(int, texts)) if integers else sorted(texts, key=fold_name)
        else:
            labels = list(given)
        indices = self.pandas.Index(map(str, labels)).get_indexer(texts)
        self.refuse(names, codes, texts, indices < 0, "{} is not among the labels in `categorical`.")
        return Column(names[0], labels, ordered=given is not None), indices.astype(np.int64)

    def parse(self, values: np.ndarray) -> np.ndarray:
        """float64, with NaN for whatever is not a number."""
        if values.dtype != object:
            return values.astype(np.float64) if values.dtype.kind in "iuf" else np.full(len(values), np.nan)
        if self._decimal == ",":
            swap = str.maketrans(",.", ".,")
            values = np.array([text.translate(swap) for text in values], object)
        return self.pandas.to_numeric(values, errors="coerce").astype(np.float64)

    def checked_numbers(
        self, names: Sequence[str], codes: np.ndarray, texts: np.ndarray, parsed: np.ndarray, hint: str = ""
    ) -> np.ndarray:
        if (bad := np.isnan(parsed)).any():
            other = "." if self._decimal == "," else ","
            if re.fullmatch(rf"[-+]?[\d.,]*\{other}[\d.,]+([eE][-+]?\d+)?", str(texts[bad][0])):
                hint = f' If {other!r} is the decimal mark, pass decimal="{other}". Thousands must not be marked.'
            self.refuse(names, codes, texts, bad, "{} is not a number.", hint)
        if self._unsure_of_dots and all(_THOUSANDS.fullmatch(text) for text in texts if "." in text):
            problem = 'the dot in {} may mark thousands. If it is the decimal mark, pass decimal=".".'
            self.refuse(names, codes, texts, np.array(["." in text for text in texts]), problem)
        self.refuse(names, codes, texts, np.abs(parsed) > _FLOAT32_MAX, "{} is not a finite float32.")
        return parsed

    def refuse(
        self, names: Sequence[str], codes: np.ndarray, texts: np.ndarray, bad: np.ndarray, problem: str, hint: str = ""
    ) -> None:
        """Raises for the first cell whose text is `bad`."""
        if bad.any():
            place = bad[codes].argmax()
            raise self.fault(names, place, problem.format(repr(spelling(texts[codes[place]])[:60])) + hint)

    def _plain(self, values: Any) -> np.ndarray:
        """Numbers or times, or else tidied texts."""
        if values.dtype.name == "category":
            values = values.astype(values.categories.dtype)
        values = values.infer_objects()
        if values.dtype.kind == "M":
            return self.pandas.to_datetime(values, utc=True).tz_localize(None).to_numpy()
        if values.dtype.kind in "biufm":
            array = np.array(values.tolist()) if values.dtype.kind == "b" else values.to_numpy()
            return array.astype(np.int64) if array.dtype.kind == "b" else array
        texts = [spelling(value) for value in values]
        if self._decimal == ",":  # Numbers among the texts.
            texts = [x if isinstance(was, str) else x.replace(".", ",") for x, was in zip(texts, values, strict=True)]
        return np.array(texts, object)


def _as_texts(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == object else np.array([spelling(value) for value in values], object)
