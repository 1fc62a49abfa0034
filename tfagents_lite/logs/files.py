"""The named columns of a file or a DataFrame, read as a log."""

import contextlib
import csv
import itertools
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from tfagents_lite import checks
from tfagents_lite.core.column import fold_name
from tfagents_lite.logs.catalogues import CatalogueRoles
from tfagents_lite.logs.roles import Contents, Roles
from tfagents_lite.logs.table import Table, Wanted
from tfagents_lite.system import limits

FORMATS = {".csv": "text", ".tsv": "text", ".txt": "text", ".jsonl": "json", ".ndjson": "json", ".xlsx": "excel"}
FORMATS |= {".xlsm": "excel", ".parquet": "parquet", ".pq": "parquet"}
DELIMITERS = ",;\t|"
HEADER_LINES = 100
"""The header must be among the first so many lines."""
_LONGEST_HEADER = 100_000
_UNTYPED = {"header": None, "dtype": object, "na_filter": False}
"""So that pandas retypes no cell unseen: it would make 107 of 00107."""
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
"""What pandas makes of the row numbers that it saves."""
_VERSIONED_TABLES = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def read_frame(frame: Any, options: dict[str, Any]) -> Contents:
    roles = _roles(options, "utf-8-sig")
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"frame must be a pandas DataFrame, not a {type(frame).__name__}.")
    return roles.read(_frame_table("The DataFrame", frame, roles.wanted))


def read_file(
    path: str | os.PathLike[str], options: dict[str, Any], encoding: str = "utf-8-sig", format: str | None = None
) -> Contents:
    """Rows are numbered as a spreadsheet or an editor shows them, and those of Parquet from 0."""
    roles, path = _roles(options, encoding), os.fspath(path)
    return _with_table(path, roles.wanted, encoding, format or _format_of(path), roles.read)


def _roles(options: dict[str, Any], encoding: str) -> Roles:
    """With the catalogue read, if there is one."""
    if (items := options.get("catalogue")) is None:
        return Roles.of(options)
    roles = CatalogueRoles.of(options)
    if isinstance(items, str | os.PathLike):
        format = _format_of(path := os.fspath(items))
        _with_table(path, roles.wanted_of_items, encoding, format, lambda x: roles.take_items(x, format == "text"))
    elif isinstance(items, pd.DataFrame):
        roles.take_items(_frame_table("The catalogue", items, roles.wanted_of_items), is_text=False)
    else:
        raise TypeError(f"catalogue must be a pandas DataFrame or a file's path, not a {type(items).__name__}.")
    return roles


def _format_of(path: str) -> str:
    """By the last suffix, or the one before it, as in log.csv.gz."""
    formats = [FORMATS[x.lower()] for x in Path(path).suffixes[-2:] if x.lower() in FORMATS]
    return formats[-1] if formats else "parquet" if os.path.isdir(path) else "text"


def _with_table(path: str, wanted: Wanted, encoding: str, format: str, use: Callable[[Table], Any]) -> Any:
    os.stat(path)  # Every format then fails alike on a missing file.
    try:
        if format == "parquet":
            return use(_parquet_table(path, wanted))
        if format == "excel":
            return use(_excel_table(path, wanted))
        _check_room(path)
        return use((_json_table if format == "json" else _text_table)(path, wanted, encoding))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as CSV in UTF-8, "
            'or name its encoding, such as encoding="cp1252" or "utf-16".'
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, OSError) and error.errno:  # The system's own errors name their cause.
            raise
        raise ValueError(f"{path} is cut off or damaged, or is not what its suffix says ({error}).") from None
    except MemoryError:
        raise _too_large(path) from None


def _frame_table(source: str, frame: pd.DataFrame, wanted: Wanted) -> Table:
    """Rows go by their index. A named level of the index counts as a column."""
    if not len(frame):
        raise ValueError(f"{source} has no rows.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    header, width = [*map(str, frame.columns), *map(str, levels)], len(frame.columns)
    columns = {
        name: frame.iloc[:, place] if place < width else frame.index.get_level_values(levels[place - width])
        for name, place in _places(source, header, wanted, width).items()
    }
    return Table(source, frame.index, columns, wanted)


@contextlib.contextmanager
def _open(path: str, encoding: str | None = None) -> Iterator[Any]:
    """pandas's own opener, which unpacks by the suffix. With no encoding, its `handle` gives bytes."""
    with contextlib.ExitStack() as stack:
        source: Any = os.path.abspath(path)  # An absolute path cannot be taken for a URL.
        if path.lower().endswith(".zip"):  # pandas would count folders, and what macOS adds, as files.
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [x for x in archive.namelist() if not (x.startswith("__MACOSX/") or x.endswith("/"))]
            if len(members) != 1:
                raise ValueError(f"{path} must hold one file, but holds {members[:20]}. Unpack it.")
            source = stack.enter_context(archive.open(members[0]))
        mode = "r" if encoding else "rb"
        yield stack.enter_context(
            get_handle(source, mode, encoding=encoding, compression="infer", is_text=bool(encoding))
        )


def _check_room(path: str) -> None:
    """Counts the unpacked text, since a process that runs out of memory may be killed without a word."""
    free, needed = limits.free_memory(), 0
    with _open(path) as file:
        while block := file.handle.read(2**22):
            # The parser holds a byte three times over, and three pointers for each cell.
            needed += 3 * len(block) + 24 * (len(block) - len(block.translate(None, f"{DELIMITERS}\n".encode())))
            if needed > free:
                raise _too_large(path)


def _too_large(path: str) -> ValueError:
    return ValueError(
        f"{path} is too large for the {limits.free_memory() / 1e9:,.1f} GB of memory that is free: "
        "keep fewer rows, or save it as Parquet, of which only the named columns are read."
    )


def _text_table(path: str, wanted: Wanted, encoding: str) -> Table:
    with _open(path, encoding) as file:
        lines = [file.handle.readline(_LONGEST_HEADER) for _ in range(HEADER_LINES)]
    headers = (
        ((above, delimiter), f"{path}, row {above + 1}", cells)
        for (above, line), delimiter in itertools.product(enumerate(lines), DELIMITERS)
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    )
    above, delimiter = _find_header(path, headers, wanted.names)
    try:
        with _open(path, encoding) as file:
            for _ in range(above):
                file.handle.readline(_LONGEST_HEADER)
            options = _UNTYPED | {"skip_blank_lines": False, "skipinitialspace": True, "low_memory": False}
            grid = pd.read_csv(file.handle, sep=delimiter, **options).to_numpy()
    except pd.errors.ParserError as error:
        cause = str(error).strip().rpartition("error: ")[2]
        if "out of memory" in cause:
            raise _too_large(path) from None
        # pandas counts from the header: its lines from 1, and its rows from 0.
        cause = re.sub(r"(line|row) (\d+)", lambda x: f"row {int(x[2]) + above + (x[1] == 'row')}", cause)
        raise ValueError(f"{path}: {cause}. Look for a stray {delimiter!r} or quote there.") from None
    _refuse_swallowed_rows(path, grid, above, delimiter)
    if delimiter == ",":
        _refuse_split_numbers(path, grid, above, lines[above + 1 :])
    return _below_header(path, grid, above, wanted, unsure_of_dots=delimiter != ",")


def _refuse_split_numbers(path: str, grid: np.ndarray, above: int, first_lines: list[str]) -> None:
    """pandas refuses a cell too many. But where rows leave out an empty last cell, there is room for it."""
    are_short = [line.count(",") < grid.shape[1] - 1 for line in first_lines if line.strip()]
    if sum(are_short) <= len(are_short) / 2:
        return
    for row in np.flatnonzero(grid[1:, -1] != "") + 1:
        if number := re.search(r"(?<![^,])-?[1-9]\d?\d?,\d{3}(\.\d+)?(?![^,])", ",".join(grid[row])):
            raise ValueError(
                f"{path}, row {above + row + 1} has more cells than most, so {number[0]} may be one number. Remove "
                "its comma, or if those are two cells, read the file with pandas and use rl.Log.from_frame."
            )


def _refuse_swallowed_rows(path: str, grid: np.ndarray, above: int, delimiter: str) -> None:
    """A stray quote makes one cell of all up to the next quote. A real note of several lines has no rows in it."""
    for place, cells in enumerate(grid.T):
        text = "".join(cells)
        if "\n" not in text and "\r" not in text:
            continue
        for row, cell in enumerate(cells):
            lines = re.split(r"\r\n?|\n", cell)
            holds_a_row = cell.count(delimiter) >= max(grid.shape[1] - 1, len(lines) - 1)
            if len(lines) > 1 and holds_a_row and (len(lines) > 10 or lines[-1].count(delimiter) >= place):
                raise ValueError(
                    f"{path}, row {above + row + 1}: the quote before {lines[0][:30]!r} is not closed, so that cell "
                    f"swallows the next {len(lines) - 1:,} rows. Remove the quote, or if the cell is meant so, "
                    "read the file with pandas and use rl.Log.from_frame."
                )


def _excel_table(path: str, wanted: Wanted) -> Table:
    checks.require("openpyxl", "excel")
    with _open(path) as file:
        try:
            sheets = pd.read_excel(file.handle, sheet_name=None, engine="openpyxl", **_UNTYPED)
        except (KeyError, SyntaxError) as error:  # A part of the archive is missing, or is not XML.
            raise zipfile.BadZipFile(error) from None
    headers = [
        ((title, above), f"{path}, sheet {title!r}, row {above + 1}", list(map(str, cells)))
        for title, sheet in sheets.items()
        for above, cells in enumerate(sheet.to_numpy()[:HEADER_LINES])
    ]
    title, above = _find_header(path, headers, wanted.names)
    for (other, _), _, cells in headers:
        if other != title and not _lacking(cells, wanted.names):
            raise ValueError(
                f"{path} has these columns in both sheet {title!r} and sheet {other!r}. Read the sheets that you "
                "want with pandas.read_excel, and use rl.Log.from_frame."
            )
    return _below_header(f"{path}, sheet {title!r}", sheets[title].to_numpy()[above:], above, wanted)


def _json_table(path: str, wanted: Wanted, encoding: str) -> Table:
    """`pandas.read_json` would make floats of whole numbers beside a null, which merges 64-bit ids."""
    records = {}
    with _open(path, encoding) as file:
        for row, line in enumerate(file.handle, 1):
            try:
                if line.strip():
                    records[row] = {**json.loads(line)}
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, row {row}: a line must be one JSON object ({error}).") from None
    return _frame_table(path, pd.DataFrame(list(records.values()), index=list(records), dtype=object), wanted)


def _parquet_table(path: str, wanted: Wanted) -> Table:
    """A file, or a folder of them. Only the named columns are read."""
    arrow, datasets = (checks.require(module, "parquet") for module in ("pyarrow", "pyarrow.dataset"))
    root = os.path.abspath(path)
    if os.path.isdir(root):
        _refuse_versioned_table(Path(root))
    try:
        # As text, part.10 would come before part.2.
        files = sorted(datasets.dataset(root).files, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(40), x))
        keys = re.findall(r"([^/=]+)=[^/]*/", files[0][len(root) :]) if files else []
        # A folder's name is text, as a cell of a CSV file is: pyarrow would make 107 of 00107.
        folders = datasets.partitioning(arrow.schema([(key, arrow.string()) for key in keys]), flavor="hive")
        dataset = datasets.dataset(files, partitioning=folders, partition_base_dir=root)
        schemas = [dataset.schema, *(part.physical_schema for part in dataset.get_fragments())]
    except arrow.ArrowInvalid as error:
        raise ValueError(f"{path} is not a Parquet file, or is cut off ({error}).") from None
    found = [dataset.schema.names[place] for place in _places(path, dataset.schema.names, wanted).values()]
    try:
        # Left alone, pyarrow would cast every file's columns to the types of the first.
        named = [arrow.schema([field for field in schema if field.name in found]) for schema in schemas]
        schema = arrow.unify_schemas(named, promote_options="permissive")
        widened = datasets.dataset(files, schema, partitioning=folders, partition_base_dir=root)
        frame = widened.to_table().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (arrow.ArrowInvalid, arrow.ArrowTypeError) as error:
        raise ValueError(f"{path} has a column that cannot be read as one type ({error}).") from None
    described = (dataset.schema.pandas_metadata or {}).get("columns", [])
    categories = {column["field_name"] for column in described if column["pandas_type"] == "categorical"}
    table = _frame_table(path, frame.astype(dict.fromkeys(categories & {*found}, "category")), wanted)
    are_numbered = len({re.sub(r"\d+", "0", file) for file in files}) == 1
    if not are_numbered or {*keys} & {*found}:
        table.files = np.repeat(np.arange(len(files)), [part.count_rows() for part in dataset.get_fragments()])
    return table


def _refuse_versioned_table(root: Path) -> None:
    """Such a table keeps the files that it has replaced, and only its own records say which those are."""
    for folder, (pattern, kind) in itertools.product((root, *root.parents), _VERSIONED_TABLES.items()):
        if any(folder.glob(pattern)):
            raise ValueError(
                f"{folder} is a table of {kind}, whose files also hold rows that were deleted or replaced. "
                f"Read it with a {kind} library, and use rl.Log.from_frame."
            )


def _below_header(source: str, grid: np.ndarray, above: int, wanted: Wanted, unsure_of_dots: bool = False) -> Table:
    """From all the cells of a sheet or a text file, whose first row is the header."""
    header, body = list(map(str, grid[0])), grid[1:]
    places = _places(f"{source}, row {above + 1}", header, wanted)
    blank = np.arange(len(body))
    for cells in body.T:
        blank = blank[np.fromiter((not str(cell).strip() for cell in cells[blank]), bool, len(blank))]
    kept = np.delete(np.arange(len(body)), blank)
    if not len(kept):
        raise ValueError(f"{source} has a header, but no rows below it.")
    rows, columns = kept + above + 2, {name: body[kept, place] for name, place in places.items()}
    if (echoes := np.logical_and.reduce([columns[name] == header[place] for name, place in places.items()])).any():
        raise ValueError(f"{source}, row {rows[echoes][0]}: the header is repeated here. Remove it.")
    return Table(source, rows, columns, wanted, unsure_of_dots)


def _find_header(path: str, candidates: Iterable[tuple[Any, str, list[str]]], names: Sequence[str]) -> Any:
    """Each candidate is a key, its place for a message, and its cells. Returns the key of the first with all names."""
    candidates = [candidate for candidate in candidates if any(candidate[2])]
    if not candidates:
        raise ValueError(f"{path} is empty.")
    for key, _, cells in candidates:
        if not _lacking(cells, names):
            return key
    _, place, cells = min(candidates, key=lambda x: (len(_lacking(x[2], names)), -len(x[2])))
    problem = _no_column(_lacking(cells, names)[0], cells)
    if len(_lacking(cells, names)) == len(names):
        problem += " A header must name the columns, split by commas, semicolons, tabs or |."
    raise ValueError(f"{place}: {problem}")


def _places(source: str, header: list[str], wanted: Wanted, width: int | None = None) -> dict[str, int]:
    """Past `width`, the header has the levels of an index."""
    folded, names = [fold_name(name) for name in header], list(wanted.names)
    if wanted.takes_all:
        named = set(map(fold_name, names))
        names += [x.strip() for x in header[:width] if fold_name(x) not in named and not _UNNAMED.fullmatch(x.strip())]
    for name in names:
        if folded.count(fold_name(name)) > 1:
            raise ValueError(f"{source}: the header has column {name!r} more than once.")
        if fold_name(name) not in folded:
            raise ValueError(f"{source}: {_no_column(name, header)}")
    return {name: folded.index(fold_name(name)) for name in names}


def _lacking(header: list[str], names: Sequence[str]) -> list[str]:
    folded = set(map(fold_name, header))
    return [name for name in names if fold_name(name) not in folded]


def _no_column(name: str, header: list[str]) -> str:
    return f"there is no column {name!r} among {[x[:40] for x in header[:20]]}.{checks.suggestion(name, header)}"
