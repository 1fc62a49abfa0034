"""The column that orders a log's rows: numbers, or dates as people write them."""

import datetime
import re
import warnings
import zoneinfo
from typing import Any

import numpy as np
import pandas as pd

from tfagents_lite.core.column import as_texts
from tfagents_lite.logs.table import Cells

_DATES_LIKE_NUMBERS = ["%m.%Y", "%Y.%m", "%V.%G", "%G.%V", "%m%Y", "%d%m%Y", "%m%d%Y", "%d%m%y", "%m%d%y"]
_THREE_NUMBERS = re.compile(r"^(?P<day>\d\d?(?P<mark>[./-]) ?\d\d?(?P=mark) ?(?:\d{4}|\d\d))\b,?(?P<time>.*)")
_HAS_A_YEAR = re.compile(r".*\d{4}.*|\d\d?[- ][A-Za-z]{3}[- ]\d\d\b.*")
_CLOCK = re.compile(r"\d\d?:\d\d[\d:.]*( ?[AaPp][Mm])?")
_HAS_A_ZONE = re.compile(r":\d\d.*(Z|UTC|GMT|[+-]\d\d)")
_HOUR, _DAY = 3600, 86_400
_HINT = ' Say how the times are written, as in date_format="%d/%m/%Y"; or date_format="number" for plain numbers.'


def read_times(cells: Cells, episodes: np.ndarray, date_format: str | None) -> dict[str, np.ndarray]:
    """Each row's rank in time, as "times"; and as "moments" its number, or its seconds since 1970.

    It refuses times that can be read in two ways which differ in order.
    """
    readings = _readings(cells, date_format)
    best = min(readings, key=lambda times: times.isna().sum())
    cells.refuse(best.isna().to_numpy(), "{} is not a number or date like the others.", _HINT)
    ranks = [times.rank(method="dense").to_numpy() - 1 for times in readings if times.notna().all()]
    orders = [np.lexsort((rank[cells.codes], episodes)) for rank in ranks]
    for rank, order in zip(ranks[1:], orders[1:], strict=True):
        if (order != orders[0]).any():
            problem = "{} is an ambiguous date: it can be read in two ways, and the rows' order depends on which."
            cells.refuse(rank != ranks[0], problem, _HINT)
    if date_format != "number":
        _compare_with_the_rows(cells, best, episodes, orders[0], date_format)
    if best.dtype.kind == "M":
        best = pd.to_datetime(best, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    moments = best.dt.total_seconds() if best.dtype.kind == "m" else best
    return {"times": ranks[0][cells.codes], "moments": moments.to_numpy(np.float64)[cells.codes]}


def _readings(cells: Cells, date_format: str | None) -> list[pd.Series]:
    """`cells.values` under each convention that they may follow, with NaT for a value that does not."""
    values = cells.values
    if values.dtype.kind in "mM":
        return [pd.Series(values)]
    if values.dtype.kind == "f" and (date_format or "").endswith((".%m", ".%V")):
        # As a number, 2019.10 is 2019.1. Only a leading zero in another row shows that it was not January.
        padded = np.array([f"{value:.2f}" for value in values], object)
        spellings = [padded] if any(".0" in text for text in padded) else [padded, values]
        return [_in_format(x, str(date_format)) for x in spellings]
    if date_format and date_format != "number":
        return [_in_format(values, date_format)]
    if not date_format and np.isnan(cells.table.parse(values)).mean() >= 0.5:
        return _text_dates(values)
    parsed = cells.numbers()
    numbers = pd.Series(pd.to_numeric(values) if parsed.max() > 2**53 else parsed)  # A float would round nanoseconds.
    if date_format:
        return [numbers]
    formats = [x for x in _DATES_LIKE_NUMBERS if _are_recent(_in_format(values[:1], x))]
    if values.dtype == object and any(re.fullmatch(r"0\d\.\d\d", text) for text in values):
        formats.append("%d.%m")  # Only a leading zero tells 01.02 from a number.
    return [numbers, *filter(_are_recent, (_in_format(values, x) for x in formats))]


def _are_recent(times: pd.Series) -> bool:
    return bool(times.dt.year.between(1900, 2099).all())


def _in_format(values: np.ndarray, date_format: str) -> pd.Series:
    """It first restores the zeros that a date loses when it is saved as a number: 01012025, or 10.2020."""
    if values.dtype.kind == "f" and date_format.endswith((".%Y", ".%G")):
        values = np.array([f"{value:.4f}" for value in values], object)
    width = len(datetime.datetime(2000, 1, 1).strftime(date_format))
    texts = pd.Series([x.zfill(width) if x.isdecimal() else x for x in as_texts(values)], dtype=object)
    if "%V" in date_format and not re.search("%[uwaA]", date_format):  # pandas wants a day of the week too.
        texts, date_format = texts + " 1", date_format + " %u"
    return _to_datetime(texts, date_format)


def _text_dates(values: np.ndarray) -> list[pd.Series]:
    """Left alone, pandas would decide for each text anew whether its day or its month comes first."""
    # JavaScript's GMT+0200 is two hours ahead, and pandas would take it for two behind.
    texts = pd.Series(values, dtype=object).str.replace(r"(GMT|UTC)(?=[+-]\d)| \(.*\)$", "", regex=True)
    if _CLOCK.fullmatch(texts[0]):
        return [_to_datetime("1900-01-01 " + texts.where(texts.str.fullmatch(_CLOCK), "?"), "mixed")]
    parts = texts.str.extract(_THREE_NUMBERS)
    if parts["day"].isna().all():
        return [_unambiguous_dates(texts)]
    days, readings = parts["day"].str.replace(r"\D+", "/", regex=True), []
    orders = ["%d/%m/%Y"] if parts["mark"].dropna().eq(".").all() else ["%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d"]
    for order in orders:
        dates = _to_datetime(days, order).fillna(_to_datetime(days, order.replace("Y", "y")))
        iso = dates.dt.strftime("%Y-%m-%d").fillna("?").astype(object) + parts["time"].fillna("")
        readings.append(_unambiguous_dates(iso.where(days.notna(), texts)))
    return readings


def _unambiguous_dates(texts: pd.Series) -> pd.Series:
    times = _to_datetime(texts, "ISO8601")
    # The rest go text by text, which is slow. Without a year, December would follow the next January.
    others = texts[times.isna() & texts.str.fullmatch(_HAS_A_YEAR) & ~texts.str.fullmatch(r"[\d.]+")]
    return times.fillna(_to_datetime(others, "mixed")) if len(others) else times


def _to_datetime(texts: pd.Series, date_format: str) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)


def _compare_with_the_rows(
    cells: Cells, times: pd.Series, episodes: np.ndarray, order: np.ndarray, date_format: str | None
) -> None:
    """The table's own order is evidence too. Where it disagrees with a column that may mislead, neither is taken."""
    # A step goes from a row to the next one of its episode, in the table's own order.
    rows, ranks = np.argsort(episodes, kind="stable"), times.rank().to_numpy()[cells.codes]
    is_step = (np.diff(episodes[rows]) == 0) & (np.diff(ranks[rows]) != 0)
    before, after = rows[:-1][is_step], rows[1:][is_step]
    signs = np.sign(ranks[after] - ranks[before])
    direction = -1 if signs.sum() < 0 else 1  # A table may have its newest rows first.
    against, places = signs != direction, np.argsort(order)
    kept = places[after] - places[before] == direction
    # In a shuffled table, a step back means nothing.
    breaks = against & _is_no_shuffle(signs, kept, firsts=np.diff(episodes[after], prepend=-1) != 0)

    def refuse(steps: np.ndarray, cause: str, hint: str = "") -> None:
        if steps.any():
            pair = [before[steps.argmax()], after[steps.argmax()]]
            first, second = as_texts(cells.values[cells.codes[pair]])
            problem = (
                f"{second!r} follows {first!r} of row {cells.table.rows[pair[0]]}, {cause}, so the rows' order is "
                "unknown. If the rows are in order, oldest first, leave `order` out. If the column is right, sort "
                f"the table by it{hint}."
            )
            raise cells.table.fault(cells.names, pair[1], problem)

    again = "as if the time begins again or is misread"
    if times.dtype.kind != "M":
        # Large numbers of one size, such as Unix times or 20250131, have not wrapped.
        if not (times.dtype.kind in "iuf" and times.min() > max(1e7, times.max() / 2)):
            refuse(breaks, again, ', or pass date_format="number". For dates, give their date_format')
        return
    times = times.dt.tz_localize(None)
    seconds = (times - times.min()).dt.total_seconds().to_numpy()
    start, end = seconds[cells.codes[before]], seconds[cells.codes[after]]
    if (times.dt.year == 1900).all():  # The year that pandas gives where there is none.
        days = 365 if re.search("%[mbBj]", date_format or "") else 31 if "%d" in (date_format or "") else 1
        # The period is known, so a fall of over half of it counts in a shuffled table too.
        refuse(breaks | (start - end > days * _DAY / 2), again, ', or pass date_format="number" for a count')
        return
    # Whole dates cannot wrap, so late rows and joined files are sorted. Placeholders and local clocks can mislead.
    distinct = np.unique(seconds)
    eras = distinct[1:][np.diff(distinct) > 3650 * _DAY]
    leaps = np.searchsorted(eras, start, "right") != np.searchsorted(eras, end, "right")
    refuse(against & leaps, "as if one of them stands for a missing date")
    if cells.names[0] in cells.table.zoned or _HAS_A_ZONE.search(str(cells.values[0])):
        return
    if (times.dt.hour.min(), times.dt.hour.max()) == (1, 12):
        refuse(breaks & (abs(end - start) < 12 * _HOUR), "as on a clock of 12 hours")
    near = breaks & (abs(end - start) < _HOUR)
    near[near] = _in_a_repeated_hour(times.iloc[cells.codes[after[near]]])
    refuse(near, "in an hour that comes twice where clocks go back", ", or give the times their zone")


def _is_no_shuffle(signs: np.ndarray, kept: np.ndarray, firsts: np.ndarray) -> bool:
    """Whether the rows are too orderly to have been shuffled.

    The arrays say of each step from a row to the next whether it rises or falls, survives sorting, and is a first one.
    """
    steps, episodes = len(signs), firsts.sum()
    has_runs = kept.sum() >= 2 / 3 * steps and kept.sum() > episodes
    # Shuffled, m rows' signs have a sum of variance (m + 1) / 3. One table in 1,000 is 3.3 deviations out.
    leans = abs(signs.sum()) > 3.3 * ((steps + 2 * episodes) / 3) ** 0.5
    start_alike = abs(signs[firsts].sum()) > 3.3 * episodes**0.5
    return bool(has_runs or leans or start_alike)


def _in_a_repeated_hour(times: pd.Series) -> np.ndarray:
    """Whether clocks go back over each of these local times in some zone. They only do so at night."""
    hours = times.dt.floor("h")
    nights = [hour.to_pydatetime() for hour in hours[~hours.dt.hour.between(5, 21)].unique()]
    zones: list[Any] = list(map(zoneinfo.ZoneInfo, zoneinfo.available_timezones())) if nights else []
    repeated = [x for x in nights if any(zone.utcoffset(x) > zone.utcoffset(x.replace(fold=1)) for zone in zones)]
    return hours.isin(repeated).to_numpy()
