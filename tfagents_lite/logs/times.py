"""The column that orders a log's rows: numbers, or dates as people write them."""

import datetime
import re
import warnings
from typing import Any

import numpy as np

from tfagents_lite.logs.table import Cells, as_texts

# The shapes of dates that also pass for numbers, and of those whose day and month can be taken for each other.
_NUMBER_FORMATS = {
    r"\d\d?\.(19|20)\d\d": ["%m.%Y", "%V.%G"],
    r"(19|20)\d\d\.\d\d?": ["%Y.%m", "%G.%V"],
    r"(?!00)\d{4}(19|20)\d\d": ["%d%m%Y", "%m%d%Y"],
    r"(?!00)\d{6}": ["%m%Y", "%d%m%y", "%m%d%y"],
    r"\d\d\.\d\d": ["%d.%m"],
}
_THREE_NUMBERS = re.compile(r"(\d\d?([./-]) ?\d\d?\2 ?(?:\d{4}|\d\d))\b,?(.*)")
_HAS_A_YEAR = re.compile(r".*\d{4}.*|\d\d?[- ][A-Za-z]{3}[- ]\d\d\b.*")
_CLOCK = re.compile(r"\d\d?:\d\d[\d:.]*( ?[AaPp][Mm])?")
_LAST_OF_A_CYCLE = (12, 23, 24, 31, 52, 53, 365, 366)
_HINT = ' Say how the times are written, as in date_format="%d/%m/%Y"; or date_format="number" for plain numbers.'


def read_times(cells: Cells, episodes: np.ndarray, date_format: str | None) -> np.ndarray:
    """Each row's rank in time, as float64. It refuses times that can be read in two ways which differ in order."""
    pandas, values = cells.table.pandas, cells.values
    if values.dtype.kind in "mM":
        readings = [pandas.Series(values)]
    elif date_format == "number":
        readings = [_numbers(cells)]
    elif date_format:
        readings = [_parsed(pandas, _as_dates(values, date_format), date_format)]
    elif np.isnan(cells.table.parse(values)).mean() < 0.5:
        readings = [_numbers(cells), *_numbers_as_dates(pandas, values)]
    else:
        readings = _dates(pandas, values)
    best = min(readings, key=lambda times: times.isna().sum())
    cells.refuse(best.isna().to_numpy(), "{} is not a number or date like the others.", _HINT)
    ranks = [times.rank(method="dense").to_numpy() - 1 for times in readings if times.notna().all()]
    orders = [np.lexsort((rank[cells.codes], episodes)) for rank in ranks]
    for rank, order in zip(ranks[1:], orders[1:], strict=True):
        if (order != orders[0]).any():
            problem = "{} is an ambiguous date: it can be read in two ways, and the rows' order depends on which."
            cells.refuse(rank != ranks[0], problem, _HINT)
    if date_format != "number":
        _refuse_a_cycle(cells, best, episodes, date_format)
    return ranks[0][cells.codes]


def _numbers(cells: Cells) -> Any:
    pandas, parsed = cells.table.pandas, cells.numbers()
    # Nanoseconds have more digits than a float.
    return pandas.Series(pandas.to_numeric(cells.values) if parsed.max() > 2**53 else parsed)


def _numbers_as_dates(pandas: Any, values: np.ndarray) -> list[Any]:
    readings = []
    for shape, formats in _NUMBER_FORMATS.items():
        if re.fullmatch(shape, _as_dates(values[:1], formats[0])[0]):
            texts = _as_dates(values, formats[0])
            # Without its leading zero, 12.05 is only a number.
            if all(re.fullmatch(shape, x) for x in texts) and ("%d.%m" not in formats or min(texts)[0] == "0"):
                readings += [_parsed(pandas, texts, date_format) for date_format in formats]
    return readings


def _as_dates(values: np.ndarray, date_format: str) -> np.ndarray:
    """Texts, with the zeros that a date loses when it is read as a number: 01012025, or 10.2020."""
    if values.dtype.kind == "f" and date_format.endswith((".%Y", ".%G")):
        return np.array([f"{value:.4f}" for value in values], object)
    width = len(datetime.datetime(2000, 1, 1).strftime(date_format))
    return np.array([x.zfill(width) if x.isdecimal() else x for x in as_texts(values)], object)


def _dates(pandas: Any, texts: np.ndarray) -> list[Any]:
    """The times under each convention that the texts may follow, with NaT for a text that does not."""
    # JavaScript's GMT+0200 is two hours ahead, and pandas would take it for two behind.
    texts = pandas.Series(texts, dtype=object).str.replace(r"(GMT|UTC)(?=[+-]\d)| \(.*\)$", "", regex=True)
    if _CLOCK.fullmatch(texts[0]):
        return [_parsed(pandas, "1900-01-01 " + texts.where(texts.str.fullmatch(_CLOCK), "?"), "mixed")]
    parts = texts.str.extract(f"^{_THREE_NUMBERS.pattern}")
    if parts[0].isna().all():
        return [_whole_dates(pandas, texts)]
    days, readings = parts[0].str.replace(r"\D+", "/", regex=True), []
    orders = ["%d/%m/%Y"] if parts[1].dropna().eq(".").all() else ["%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d"]
    for order in orders:
        dates = _parsed(pandas, days, order).fillna(_parsed(pandas, days, order.replace("Y", "y")))
        iso = dates.dt.strftime("%Y-%m-%d").fillna("?").astype(object) + parts[2].fillna("")
        readings.append(_whole_dates(pandas, iso.where(days.notna(), texts)))
    return readings


def _whole_dates(pandas: Any, texts: Any) -> Any:
    times = _parsed(pandas, texts, "ISO8601")
    # Text by text, which is slow. Without a year, December would follow the next January.
    others = texts[times.isna() & texts.str.fullmatch(_HAS_A_YEAR) & ~texts.str.fullmatch(r"[\d.]+")]
    return times.fillna(_parsed(pandas, others, "mixed")) if len(others) else times


def _parsed(pandas: Any, texts: Any, date_format: str) -> Any:
    texts = pandas.Series(texts, dtype=object)
    if "%V" in date_format and not re.search("%[uwaA]", date_format):  # pandas wants a day of the week too.
        texts, date_format = texts + " 1", date_format + " %u"
    with warnings.catch_warnings(action="ignore"):
        return pandas.to_datetime(texts, format=date_format, errors="coerce", utc=True)


def _refuse_a_cycle(cells: Cells, times: Any, episodes: np.ndarray, date_format: str | None) -> None:
    """A time of day, a day with no year and a week's number begin again, so 00:00 may be after 23:50."""
    rows = np.argsort(episodes, kind="stable")
    same = np.diff(episodes[rows]) == 0
    if times.dtype.kind == "M" and (times.dt.year == 1900).all():  # The year that pandas gives where there is none.
        days = (times - times.min()).dt.total_seconds().to_numpy()[cells.codes[rows]] / 86_400
        period = 365 if re.search("%[mbBj]", date_format or "") else 31 if "%d" in (date_format or "") else 1
        back = same & (np.diff(days) < -period / 2)
    elif times.dtype.kind == "f" and times.min() in (0, 1) and times.max() in _LAST_OF_A_CYCLE:
        steps = np.diff(times.to_numpy()[cells.codes[rows]])
        back = same & (steps < 0)
        back &= (steps[back] < -0.75 * times.max()).all() and (steps[same] > 0).mean() > 0.5
    else:
        return
    if back.any():
        problem = (
            "the time begins again here, as at midnight or New Year, so the rows' order is unknown. Leave `order` out "
            'if they are in order. Otherwise give whole dates, or pass date_format="number" for a count.'
        )
        raise cells.table.fault(cells.names, rows[back.argmax() + 1], problem)
