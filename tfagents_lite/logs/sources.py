"""The named columns of a CSV file, a Parquet file or a DataFrame, as a `Table`."""

import bz2
import csv
import gzip
import lzma
import os
import re
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np

from tfagents_lite import checks, limits
from tfagents_lite.logs.columns import fold_name
from tfagents_lite.logs.table import Table

DELIMITERS = ",;\t|"
HEADER_LINES = 100
"""The header must be among the first so many lines."""
PARQUET_SUFFIXES = (".parquet", ".pq")
_LONGEST_HEADER = 100_000
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MEMORY_PER_BYTE = 3
"""The least that a file's cells take, as strings, for each of its bytes."""


def read_csv(file_path: str | os.PathLike[str], names: Sequence[str], decimal: str | None, encoding: str) -> Table:
    """Every cell is read as text, so that nothing is retyped unseen. Rows are numbered as a spreadsheet shows them."""
    pandas, path = checks.require("pandas", "csv"), os.fspath(file_path)
    suffix, size = os.path.splitext(path)[1].lower(), os.path.getsize(path)
    if suffix in PARQUET_SUFFIXES:
        raise ValueError(f"{path} is a Parquet file: use rl.Log.from_parquet.")
    if _MEMORY_PER_BYTE * size > limits.free_memory():
        raise ValueError(f"{path} has {size / 1e9:,.1f} GB, too much to read as text here: save it as Parquet.")
    try:
        with _OPENERS.get(suffix, open)(path, "rt", encoding=encoding) as file:
            above, delimiter = _seek_header(path, file, names)
            as_it_is = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
            frame = pandas.read_csv(file, sep=delimiter, skipinitialspace=True, low_memory=False, **as_it_is)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as CSV in UTF-8, "
            'or name its encoding, such as encoding="cp1252" or "utf-16".'
        ) from None
    except pandas.errors.ParserError as error:
        cause = str(error).strip().rpartition("error: ")[2]
        cause = re.sub(r"(line|row) (\d+)", lambda x: f"row {int(x[2]) + above + (x[1] == 'row')}", cause)
        raise ValueError(f"{path}: {cause}. Look for a stray {delimiter!r} or quote there.") from None

    header, body = list(frame.iloc[0]), frame.to_numpy()[1:]
    places = _places(f"{path}, row {above + 1}", header, names)
    blank = np.arange(len(body))
    for cells in body.T:
        blank = blank[np.fromiter((not cell.strip() for cell in cells[blank]), bool, len(blank))]
    kept = np.delete(np.arange(len(body)), blank)
    if not len(kept):
        raise ValueError(f"{path} has a header, but no rows below it.")
    rows, columns = kept + above + 2, {name: body[kept, place] for name, place in places.items()}
    if (echoes := np.logical_and.reduce([columns[name] == header[place] for name, place in places.items()])).any():
        raise ValueError(f"{path}, row {rows[echoes][0]}: the header is repeated here. Remove it.")
    return Table(path, rows, columns, decimal, unsure_of_dots=decimal is None and delimiter == ";")


def read_parquet(path: str | os.PathLike[str], names: Sequence[str], decimal: str | None) -> Table:
    """A file, or a folder of them. Only the named columns are read, and rows are numbered from 0."""
    checks.require("pandas", "parquet")
    parquet, local = checks.require("pyarrow.parquet", "parquet"), checks.require("pyarrow.fs", "parquet")
    os.stat(path)
    try:
        dataset = parquet.ParquetDataset(os.path.abspath(path), filesystem=local.LocalFileSystem())
        header = dataset.schema.names
    except ValueError as error:
        raise ValueError(f"{path} is not a Parquet file, or is cut off ({error}).") from None
    wanted = [header[place] for place in _places(os.fspath(path), header, names).values()]
    return read_frame(dataset.read(wanted).to_pandas(ignore_metadata=True), names, decimal, os.fspath(path))


def read_frame(frame: Any, names: Sequence[str], decimal: str | None, source: str = "The DataFrame") -> Table:
    """Rows go by their index. A named level of the index counts as a column."""
    pandas = checks.require("pandas", "csv")
    if not isinstance(frame, pandas.DataFrame):
        raise TypeError(f"frame must be a pandas DataFrame, not a {type(frame).__name__}.")
    if not len(frame):
        raise ValueError(f"{source} has no rows.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    header, width = [*map(str, frame.columns), *map(str, levels)], len(frame.columns)
    columns = {
        name: frame.iloc[:, place] if place < width else frame.index.get_level_values(levels[place - width])
        for name, place in _places(source, header, names).items()
    }
    return Table(source, frame.index, columns, decimal)


def _places(source: str, header: list[str], names: Sequence[str]) -> dict[str, int]:
    folded = [fold_name(name) for name in header]
    for name in names:
        if folded.count(fold_name(name)) > 1:
            raise ValueError(f"{source}: the header has column {name!r} more than once.")
        if fold_name(name) not in folded:
            raise ValueError(f"{source}: {_no_column(name, header)}")
    return {name: folded.index(fold_name(name)) for name in names}


def _no_column(name: str, header: list[str]) -> str:
    return f"there is no column {name!r} among {[x[:40] for x in header[:20]]}.{checks.suggestion(name, header)}"


def _seek_header(path: str, file: TextIO, names: Sequence[str]) -> tuple[int, str]:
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
        raise ValueError(f"{path} is empty.")
    missing = next(name for name in names if fold_name(name) not in map(fold_name, header))
    hint = "" if found else " A header must name the columns, split by commas, semicolons, tabs or |."
    raise ValueError(f"{path}, row {row}: {_no_column(missing, header)}{hint}")
