"""Reads the named columns of a CSV log. Every cell is read as text, so that nothing is retyped unseen."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np

from tfagents_lite import checks
from tfagents_lite.logs.columns import Column
from tfagents_lite.logs.logged_arrays import MOST_CATEGORIES

DELIMITERS = ",;\t|"
HEADER_LINES = 100
"""The header must be among the first so many lines."""
MOST_UNDECLARED_LABELS = 100
"""A text column with more is likelier to hold ids or misspelt numbers than categories."""
_LONGEST_HEADER = 100_000
_LIKE_A_NUMBER = re.compile(r"\W*\d.*|[A-Z]{3} \W*\d[\d.,' ]*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def fold_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


class Table:
    """The cells of some columns, without the empty rows. Rows are numbered as a spreadsheet shows them."""

    def __init__(self, path: str | os.PathLike[str], names: Sequence[str], decimal: str | None, encoding: str) -> None:
        self._pandas, self._path, self._decimal = checks.require("pandas", "csv"), os.fspath(path), decimal
        try:
            with open(path, encoding=encoding) as file:
                above, delimiter = self._seek_header(file, names)
                as_it_is = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
                frame = self._pandas.read_csv(file, sep=delimiter, skipinitialspace=True, low_memory=False, **as_it_is)
        except UnicodeError as error:
            raise ValueError(
                f"{self._path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as CSV in UTF-8, "
                'or name its encoding, such as encoding="cp1252" or "utf-16".'
            ) from None
        except self._pandas.errors.ParserError as error:
            cause = str(error).strip().rpartition("error: ")[2]
            cause = re.sub(r"(line|row) (\d+)", lambda x: f"row {int(x[2]) + above + (x[1] == 'row')}", cause)
            raise ValueError(f"{self._path}: {cause}. Look for a stray {delimiter!r} or quote there.") from None

        self._unsure_of_dots = decimal is None and delimiter == ";"
        header, body = [fold_name(name) for name in frame.iloc[0]], frame.to_numpy()[1:]
        if repeated := [name for name in names if header.count(fold_name(name)) > 1]:
            raise ValueError(f"{self._path}, row {above + 1}: the header has column {repeated[0]!r} more than once.")
        blank = np.arange(len(body))
        for cells in body.T:
            blank = blank[np.fromiter((not cell.strip() for cell in cells[blank]), bool, len(blank))]
        kept = np.delete(np.arange(len(body)), blank)
        if not len(kept):
            raise ValueError(f"{self._path} has a header, but no rows below it.")
        self.rows = kept + above + 2
        self._cells = {name: body[kept, header.index(fold_name(name))] for name in names}
        echoes = np.logical_and.reduce(
            [self._cells[name] == frame.iat[0, header.index(fold_name(name))] for name in names]
        )
        if echoes.any():
            raise ValueError(f"{self._path}, row {self.rows[echoes][0]}: the header is repeated here. Remove it.")

    def _seek_header(self, file: TextIO, names: Sequence[str]) -> tuple[int, str]:
        """Moves to the first line that has all the names. Returns how many are above it, and its delimiter."""
        closest: tuple[Any, ...] = ((0, 0), 1, [])
        for above in range(HEADER_LINES):
            position, line = file.tell(), file.readline(_LONGEST_HEADER)
            for delimiter in DELIMITERS:
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                found = len(set(map(fold_name, names)) & set(map(fold_name, header)))
                if found == len(names):
                    file.seek(position)
                    return above, delimiter
                closest = max(closest, ((found, len(header)), above + 1, header), key=lambda x: x[0])
        (found, _), row, header = closest
        if not header:
            raise ValueError(f"{self._path} is empty.")
        missing = next(name for name in names if fold_name(name) not in map(fold_name, header))
        shown = [name[:40] for name in header[:20]]
        hint = "" if found else " A header must name the columns, split by commas, semicolons, tabs or |."
        hint += checks.suggestion(missing, header)
        raise ValueError(f"{self._path}, row {row}: there is no column {missing!r} among {shown}.{hint}")

    def fault(self, names: Sequence[str], place: int, problem: str) -> ValueError:
        """`place` counts through the columns `names`, end to end."""
        column, row = divmod(int(place), len(self.rows))
        return ValueError(f"{self._path}, row {self.rows[row]}, column {names[column]!r}: {problem}")

    def texts(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct texts of some columns, in the order that they appear, after each cell's index among them."""
        codes, raw = self._pandas.factorize(np.concatenate([self._cells[name] for name in names]))
        merged, texts = self._pandas.factorize(np.array([text.strip() for text in raw], object))
        codes = merged[codes]
        self._refuse(names, codes, texts, texts == "", "the cell is empty.")
        return codes, texts

    def numbers(self, name: str) -> np.ndarray:
        codes, texts = self.texts([name])
        return self._numbers([name], codes, texts, self._parse(texts), "")[codes]

    def flags(self, name: str) -> np.ndarray:
        codes, texts = self.texts([name])
        meanings = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
        values = np.array([meanings.get(text.lower(), -1) for text in texts])
        self._refuse([name], codes, texts, values < 0, "{} is not 0, 1, true or false.")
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
        codes, texts = self.texts(names)
        if declared:
            column, values = self._category(names, codes, texts, declared, labels)
            return column, values[codes].reshape(len(names), -1)
        parsed, hint = self._parse(texts), f" If the column holds categories, pass categorical=[{names[0]!r}]."
        words = np.isnan(parsed)
        words[words] = [not _LIKE_A_NUMBER.fullmatch(text) for text in texts[words]]
        if words[codes].mean() > 0.5:
            self._refuse(names, codes, texts, ~words, "{} looks like a number, in a column of text.", hint)
            column, values = self._category(names, codes, texts, declared, labels)
        else:
            values = self._numbers(names, codes, texts, parsed, hint)
            if np.isin(values, (0, 1)).all():
                column, values = Column(names[0], [0, 1]), values.astype(np.int64)
            else:
                whole = bool((values % 1 == 0).all() and np.abs(values).max() < 2**53)
                column = Column(names[0], whole=whole, low=float(values.min()), high=float(values.max()))
        return column, values[codes].reshape(len(names), -1)

    def _category(
        self, names: Sequence[str], codes: np.ndarray, texts: np.ndarray, declared: bool, given: Sequence[Any] | None
    ) -> tuple[Column, np.ndarray]:
        limit = MOST_CATEGORIES if declared else MOST_UNDECLARED_LABELS
        hint = "" if declared else f" If they are categories, pass categorical=[{names[0]!r}]."
        self._refuse(names, codes, texts, np.arange(len(texts)) >= limit, f"{{}} makes over {limit:,} labels.", hint)
        labels: Any
        if given is None:
            spellings = [fold_name(text).removesuffix(".0") for text in texts]
            hint = " Spell them alike, or list all labels in categorical={column: [...]}."
            again = self._pandas.Index(spellings).duplicated()
            self._refuse(names, codes, texts, again, "{} is another spelling of a label above it.", hint)
            integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
            labels = sorted(map(int, texts)) if integers else sorted(texts, key=fold_name)
        else:
            labels = list(given)
        indices = self._pandas.Index(map(str, labels)).get_indexer(texts)
        self._refuse(names, codes, texts, indices < 0, "{} is not among the labels in `categorical`.")
        return Column(names[0], labels, ordered=given is not None), indices.astype(np.int64)

    def _parse(self, texts: Iterable[str]) -> np.ndarray:
        """NaN for whatever is not a number."""
        if self._decimal == ",":
            swap = str.maketrans(",.", ".,")
            texts = np.array([text.translate(swap) for text in texts], object)
        return self._pandas.to_numeric(texts, errors="coerce").astype(np.float64)

    def _numbers(
        self, names: Sequence[str], codes: np.ndarray, texts: np.ndarray, parsed: np.ndarray, hint: str
    ) -> np.ndarray:
        if (bad := np.isnan(parsed)).any():
            other = "." if self._decimal == "," else ","
            if re.fullmatch(rf"[-+]?[\d.,]*\{other}[\d.,]+([eE][-+]?\d+)?", texts[bad][0]):
                hint = f' If {other!r} is the decimal mark, pass decimal="{other}". Thousands must not be marked.'
            self._refuse(names, codes, texts, bad, "{} is not a number.", hint)
        if self._unsure_of_dots and all(_THOUSANDS.fullmatch(text) for text in texts if "." in text):
            problem = 'the dot in {} may mark thousands. If it is the decimal mark, pass decimal=".".'
            self._refuse(names, codes, texts, np.array(["." in text for text in texts]), problem)
        self._refuse(names, codes, texts, np.abs(parsed) > _FLOAT32_MAX, "{} is not a finite float32.")
        return parsed

    def _refuse(
        self, names: Sequence[str], codes: np.ndarray, texts: np.ndarray, bad: np.ndarray, problem: str, hint: str = ""
    ) -> None:
        """Raises for the first cell whose text is `bad`."""
        if bad.any():
            place = bad[codes].argmax()
            raise self.fault(names, place, problem.format(repr(texts[codes[place]][:60])) + hint)
