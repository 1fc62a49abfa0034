"""The cells of a log's columns, read as numbers, flags or text. A bad cell is named by its row and column."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfagents_lite.core.column import BOOLEANS, as_texts, is_blank, spelling

MISSING_MARKS = frozenset({"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N"})
MISSING_MARKS |= {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!"}
"""What databases, R, pandas and spreadsheets write for a missing value."""
_NEVER_AMONG_NUMBERS = MISSING_MARKS - {"None"}
_DOT_MAY_MARK_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_FLAGS = dict.fromkeys(("yes", "y", "t"), "1") | dict.fromkeys(("no", "n", "f"), "0")
_LISTS = (list, tuple, set, np.ndarray)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Wanted(NamedTuple):
    """What to read of a file or a DataFrame."""

    names: Sequence[str]
    decimal: str | None
    raw: str | None = None
    """The one of `names` whose cells are to stay as they are, such as lists."""
    takes_all: bool = False
    """Whether to read the other columns too."""


class Table:
    """Holds each column as an array of numbers, booleans, times or tidied texts, whatever the source was.

    Args:
        source: the file's name, for messages.
        rows: what a message calls each row.
        columns: arrays or Series.
        unsure_of_dots: whether the file may be from a place where a dot marks thousands.
    """

    def __init__(
        self, source: str, rows: Any, columns: Mapping[str, Any], wanted: Wanted, unsure_of_dots: bool = False
    ) -> None:
        self.source, self.rows, self.decimal, self._unsure_of_dots = source, rows, wanted.decimal, unsure_of_dots
        self.kept = np.arange(len(rows))
        """The places that the rows had before any were dropped."""
        self.raw = np.empty(0, object)
        """The cells of `wanted.raw`, by those places."""
        self.categorical = {name for name, cells in columns.items() if cells.dtype.name == "category"}
        self.zoned = {name for name, cells in columns.items() if isinstance(cells.dtype, pd.DatetimeTZDtype)}
        self.files: np.ndarray | None = None
        """Each row's file, if the rows are from several that have no known order."""
        self.empty: dict[str, np.ndarray] = {}
        self.columns: dict[str, np.ndarray] = {}
        for name, cells in columns.items():
            if name == wanted.raw:  # A Series would hand out a float32 as a Python float, with false digits.
                self.raw = np.fromiter(cells.to_numpy() if cells.dtype == np.float32 else cells, object, len(cells))
                self.empty[name] = np.array([not isinstance(x, _LISTS) and is_blank(x) for x in self.raw], bool)
                continue
            try:
                codes, values = pd.factorize(cells)
            except TypeError:
                raise ValueError(
                    f"{source}, column {name!r}: a cell must hold one number or label. Give each part a column, as "
                    "pandas.json_normalize does for nested objects, and use rl.Log.from_frame. For a list of items "
                    "in each row, use rl.Log.from_arrays; or for their ids, catalogue=... and offered=..."
                ) from None
            values, absent = self._tidied(np.asarray(values))
            blank = np.full(1, "" if values.dtype == object else 0, values.dtype)
            # A missing cell has the code -1, which picks the last value.
            self.columns[name], self.empty[name] = np.append(values, blank)[codes], np.append(absent, True)[codes]

    def fault(self, names: Sequence[str], place: int, problem: str) -> ValueError:
        """`place` counts through the columns `names`, end to end."""
        column, row = divmod(int(place), len(self.rows))
        return ValueError(f"{self.source}, row {self.rows[row]}, column {names[column]!r}: {problem}")

    def keep(self, kept: np.ndarray) -> None:
        """Drops the rows where `kept` is False."""
        self.columns = {name: cells[kept] for name, cells in self.columns.items()}
        self.kept = self.kept[kept]
        self.rows, self.empty = self.rows[kept], {name: empty[kept] for name, empty in self.empty.items()}

    @property
    def incomplete(self) -> np.ndarray:
        """Whether each row has an empty cell."""
        return np.logical_or.reduce(list(self.empty.values()))

    def refuse_total(self, name: str, row: int) -> None:
        """Refuses a row that holds the sum of the column's other cells, as the edge of a report does."""

        def finite(cells: np.ndarray) -> np.ndarray:
            return np.nan_to_num(self.parse(cells), posinf=0, neginf=0)

        cells, empty = self.columns[name], self.empty[name]
        total, others = 0 if empty[row] else finite(cells[[row]])[0], np.delete(cells, row)[~np.delete(empty, row)]
        # Small numbers may add up by chance, so a total must stand out. The first rows rule out most columns.
        if abs(total) > np.abs(finite(others[:1000])).max(initial=0):
            values = finite(others)
            stands_out = abs(total) > np.abs(values).max(initial=0) and np.count_nonzero(values) > 2
            if stands_out and abs(values.sum() - total) < 1e-3 * abs(total):  # The cells may be rounded.
                problem = f"{total:g} is the sum of the other rows, so this is a row of totals. Remove it."
                raise self.fault([name], row, problem)

    def fill(self, name: str, value: Any) -> None:
        """Gives the column's empty cells a value."""
        cells, empty = self.columns[name], self.empty[name]
        if cells.dtype.kind == "b" and value in (0, 1):
            value = bool(value)
        elif cells.dtype == object or not isinstance(value, numbers.Real):
            cells, value = as_texts(cells), self._text(value)
        self.columns[name], self.empty[name] = np.where(empty, value, cells), np.zeros_like(empty)

    def cells(self, *names: str, droppable: bool = True, is_reward: bool = False) -> "Cells":
        """Some columns that hold one kind of thing, end to end. It refuses an empty cell."""
        for name in names:
            if self.empty[name].any():
                cell = self.columns[name][row := int(self.empty[name].argmax())]
                problem = "the cell is empty or NaN."
                if cell in MISSING_MARKS:
                    problem = f"{cell!r} is not a number or a label, but marks a missing value."
                if is_reward:
                    problem += f" Pass missing={{{name!r}: 0}} if that means that nothing was earned."
                    raise self.fault([name], row, f'{problem} missing="drop" leaves out such rows, and may mislead.')
                drop = 'missing="drop" to leave out such rows, or ' if droppable else ""
                raise self.fault([name], row, f"{problem} Pass {drop}missing={{{name!r}: value}} to fill such cells.")
        columns = [self.columns[name] for name in names]
        if len({cells.dtype.kind in "biuf" for cells in columns}) > 1:
            columns = list(map(as_texts, columns))
        return Cells(self, names, *pd.factorize(np.concatenate(columns)))

    def parse(self, values: np.ndarray) -> np.ndarray:
        """float64, with NaN for whatever is not a number. pandas's `thousands="."` would read 10.5 as 105."""
        if values.dtype != object:
            return values.astype(np.float64) if values.dtype.kind in "biuf" else np.full(len(values), np.nan)
        texts = values.copy()
        if self.decimal == ",":
            swap = str.maketrans(",.", ".,")
            texts = np.array([text.translate(swap) for text in texts], object)
        unread = pd.isna(pd.to_numeric(texts, errors="coerce"))
        texts[unread] = [self._plain_number(text) for text in texts[unread]]
        # to_numeric may be off in the last digit, so it only says which texts are numbers.
        return texts.astype(np.float64)

    def parse_flags(self, values: np.ndarray) -> np.ndarray:
        """As `parse`, for a column that is known to hold flags. In any other, yes and no are labels."""
        if values.dtype == object:
            values = np.array([_FLAGS.get(text.lower(), text) for text in values], object)
        return self.parse(values)

    def dots_may_mark_thousands(self, texts: np.ndarray) -> bool:
        """As in 950 and 1.200. With three decimals in every cell, they do not if a dot is a decimal mark elsewhere."""

        def ambiguous(cells: np.ndarray) -> bool:
            return cells.dtype != object or all(_DOT_MAY_MARK_THOUSANDS.fullmatch(x) for x in cells if "." in x)

        if self.decimal or texts.dtype != object or not ambiguous(texts):
            return False
        dotted = np.array(["." in text for text in texts])
        if dotted.any() and not dotted.all():
            return all(len(text.lstrip("-")) <= 3 for text in texts[~dotted]) or self._unsure_of_dots
        others = (cells for cells in self.columns.values() if not np.isnan(self.parse(cells[:1])).any())
        return bool(dotted.all()) and self._unsure_of_dots and all(map(ambiguous, others))

    def _plain_number(self, text: str) -> str:
        """A boolean, or a number with marked thousands, as `float` takes it; or else "nan"."""
        if text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        marks = r"[\s',]" if self.decimal else r"[\s']"
        text = text.replace("\N{MINUS SIGN}", "-")
        is_number = re.fullmatch(rf"-?(\d+|[1-9]\d?\d?({marks}\d{{3}})+)(\.\d+)?", text)
        return re.sub(marks, "", text) if is_number else "nan"

    def _tidied(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A column's distinct values in their own dtype, or else as texts; and which of them stand for nothing."""
        if values.dtype != object:
            return values, np.zeros(len(values), bool)
        absent = np.array([isinstance(x, str) and (not x.strip() or x in _NEVER_AMONG_NUMBERS) for x in values], bool)
        typed = pd.Index(values[~absent], tupleize_cols=False).infer_objects()
        if typed.dtype.kind == "M":
            typed = pd.to_datetime(typed, utc=True).tz_localize(None)
        if typed.dtype.kind in "biufmM":
            return typed.to_numpy()[np.maximum(np.cumsum(~absent) - 1, 0)], absent
        texts = np.array([self._text(value) for value in values], object)
        return texts, texts == ""

    def _text(self, value: Any) -> str:
        """A number among texts is written with the table's decimal mark, so that `parse` reads it back."""
        return spelling(value).replace(".", self.decimal or ".") if isinstance(value, float) else spelling(value)


class Cells(NamedTuple):
    """The distinct `values` of some columns, and each cell's index among them, so that a value is checked once."""

    table: Table
    names: Sequence[str]
    codes: np.ndarray
    values: np.ndarray

    def refuse(self, bad: np.ndarray, problem: str, hint: str = "") -> None:
        """Raises for the first cell whose value is `bad`. That value fills the braces in `problem`."""
        if bad.any():
            place = bad[self.codes].argmax()
            text = spelling(self.values[self.codes[place]])[:60]
            raise self.table.fault(self.names, place, problem.format(repr(text)) + hint)

    def numbers(self, hint: str = "", parsed: np.ndarray | None = None) -> np.ndarray:
        """Each of `values` as a float64, from what `Table.parse` makes of them."""
        parsed = self.table.parse(self.values) if parsed is None else parsed
        if (bad := np.isnan(parsed)).any():
            if re.fullmatch(r"[-+]?[\d.,' ]+([eE][-+]?\d+)?", str(self.values[bad][0])):
                hint = ' Say which is the decimal mark: decimal="," or decimal=".".'
            self.refuse(bad, "{} is not a number.", hint)
        if self.table.dots_may_mark_thousands(self.values):
            hint = ' Pass decimal="," if it does, or decimal="." if it is the decimal mark.'
            self.refuse(np.array(["." in text for text in self.values]), "the dot in {} may mark thousands.", hint)
        self.refuse(np.abs(parsed) > _FLOAT32_MAX, "{} is not a finite float32.")
        return parsed

    def flags(self) -> np.ndarray:
        """Each cell as a bool."""
        parsed = self.table.parse_flags(self.values)
        self.refuse(~np.isin(parsed, (0, 1)), "{} is not 0, 1, true, false, yes or no.")
        return parsed[self.codes] == 1
