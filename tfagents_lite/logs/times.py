"""The column that orders a log's rows: numbers, or dates as people write them."""

import re
import warnings
from typing import Any

import numpy as np

from tfagents_lite.logs.table import Table

_THREE_NUMBERS = re.compile(r"(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d\d)\b,?(.*)")
_HAS_YEAR_OR_IS_A_TIME = re.compile(r".*\d{4}.*|\d\d?[- ][A-Za-z]{3}[- ]\d\d\b.*|\d\d?:\d\d.*")
_HINT = ' To say how the dates are written, pass a format such as date_format="%d/%m/%Y".'


def read_times(table: Table, name: str, episodes: np.ndarray, date_format: str | None) -> np.ndarray:
    """A number for each row, which sorts as its time does."""
    codes, values = table.distinct([name], droppable=False)
    if values.dtype != object and not date_format:
        return values[codes]
    if not date_format and np.isnan(parsed := table.parse(values)).mean() < 0.5:
        table.checked_numbers([name], codes, values, parsed)
        # Nanoseconds have more digits than a float.
        return (table.pandas.to_numeric(values) if parsed.max() > 2**53 else parsed)[codes]
    if values.dtype.kind == "M":
        return values[codes]
    texts = table.texts([name])[1]
    readings = [_parsed(table.pandas, texts, date_format)] if date_format else _readings(table, texts)
    best = min(readings, key=lambda times: np.isnat(times).sum())
    table.refuse([name], codes, texts, np.isnat(best), "{} is not a number or date like the others.", _HINT)
    order = np.lexsort((best[codes], episodes))
    for other in readings:
        if not np.isnat(other).any() and (np.lexsort((other[codes], episodes)) != order).any():
            problem = "{} is an ambiguous date: the day or the month may come first, and the rows' order depends on it."
            table.refuse([name], codes, texts, other != best, problem, _HINT)
    return best[codes]


def _readings(table: Table, texts: np.ndarray) -> list[np.ndarray]:
    """The times under each convention that the texts may follow, with NaT for a text that does not."""
    matches = [_THREE_NUMBERS.fullmatch(text) for text in texts]
    if not any(matches):
        return [_dates(table.pandas, texts, ~np.isnan(table.parse(texts)))]

    def spelt(year: int, month: int, day: int) -> np.ndarray:
        def iso(match: Any) -> str:
            number = int(match[year])
            full_year = number if number > 99 else number + (2000 if number < 69 else 1900)
            return f"{full_year}-{int(match[month]):02}-{int(match[day]):02}{match[5]}"

        rewritten = np.array([iso(x) if x else text for x, text in zip(matches, texts, strict=True)], object)
        # Pandas would take a month of 13 for the day.
        impossible = np.array([bool(x) and int(x[month]) > 12 for x in matches])  # type: ignore[index]
        return _dates(table.pandas, rewritten, impossible)

    first = next(filter(None, matches))
    orders = [(4, 3, 1)] + [(4, 1, 3)] * (first[2] != ".") + [(1, 3, 4)] * (len(first[4]) == 2 and first[2] != ".")
    return [spelt(*order) for order in orders]


def _dates(pandas: Any, texts: np.ndarray, impossible: np.ndarray) -> np.ndarray:
    times = _parsed(pandas, texts, "ISO8601")
    # Text by text, which is slow. Without a year, December would follow the next January.
    others = np.flatnonzero(np.isnat(times) & ~impossible)
    others = others[[bool(_HAS_YEAR_OR_IS_A_TIME.fullmatch(text)) for text in texts[others]]]
    times[others] = _parsed(pandas, texts[others], "mixed")
    times[impossible] = np.datetime64("NaT")
    return times


def _parsed(pandas: Any, texts: np.ndarray, date_format: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        times = pandas.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    return times.tz_localize(None).to_numpy().astype("M8[us]")
