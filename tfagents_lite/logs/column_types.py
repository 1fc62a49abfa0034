"""Whether a column holds labels, booleans, codes or amounts."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.stats

from tfagents_lite.core.column import BOOLEANS, Column, as_texts, fold_name, spelling
from tfagents_lite.logs.arrays import MOST_CATEGORIES

if TYPE_CHECKING:  # Agents import FEW_CHOICES, and must not need pandas.
    from tfagents_lite.logs.table import Cells

MOST_UNDECLARED_LABELS = 100
"""A text column with more is likelier to hold ids or misspelt numbers than categories."""
FEW_CHOICES = 20
"""So few numbers can each be learnt by itself, so nothing is lost if they were amounts."""
# A number with a currency, a percent sign or a unit; or a date.
_LIKE_A_NUMBER = re.compile(r"([A-Z]{3} )?[^\w<>]*\d[\d.,'\s]*([^\w+]*|\s\w+)|\d{1,4}([-/.])\d\d?\3\d{1,4}(\D.*)?")
_PADDED = re.compile(r"0\d+")
_ODDLY_SPELT = re.compile(r"\+\d+|\d+[eE]\d+")


def category(cells: Cells, given: Sequence[Any] | None = None, limit: int = MOST_CATEGORIES) -> tuple[Column, Any]:
    """The column, and the label's index for each of `cells.values`. Labels that would not print back stay text."""
    name, texts = cells.names[0], as_texts(cells.values)
    hint = "" if limit == MOST_CATEGORIES else _say_which(name)
    cells.refuse(np.arange(len(texts)) >= limit, f"{{}} makes over {limit:,} labels.", hint)
    if given is not None:
        indices = Column(name, list(given)).encode({name: texts}, strict=False)
        cells.refuse(indices < 0, "{} is not among the labels in `categorical`.")
        return Column(name, list(given), ordered=True), indices
    if _are_booleans(cells):
        return Column(name, [False, True]), cells.table.parse(cells.values).astype(np.int64)
    firsts = np.unique([fold_name(text).removesuffix(".0") for text in texts], return_index=True)[1]
    hint = " Spell them alike, or list all labels in categorical={column: [...]}."
    cells.refuse(~np.isin(np.arange(len(texts)), firsts), "{} is another spelling of a label above it.", hint)
    plain = [text.removesuffix(".0") for text in texts]
    if all(re.fullmatch(r"0|-?[1-9]\d*", text) and abs(int(text)) < 2**63 for text in plain):
        return _numbered(name, np.array(list(map(int, plain))))
    parsed = _as_written(cells)
    if np.isfinite(parsed).all() and list(map(spelling, parsed)) == plain and _fit_float32(parsed):
        return _numbered(name, parsed)
    order = sorted(range(len(texts)), key=lambda place: fold_name(texts[place]))
    return Column(name, texts[order].tolist()), np.argsort(order)


def infer(
    cells: Cells, is_action: bool, rewards: np.ndarray | None, finds_codes: bool = True
) -> tuple[Column, np.ndarray]:
    """A column that the user has said nothing of, and what an agent sees for each of `cells.values`.

    Without `finds_codes`, whole numbers that come in clusters are amounts, as the prices in a catalogue are.
    """
    name, parsed = cells.names[0], cells.table.parse(cells.values)
    hint = f" If the column holds categories, pass categorical=[{name!r}]."
    if cells.values.dtype.kind in "mM":
        problem = "a time can only be the `order`. Make numbers of it, such as the weekday."
        raise cells.table.fault(cells.names, 0, problem)
    words = are_words(cells.values, parsed)
    # Among hashes and part numbers, some have no letter by chance.
    are_codes = any(re.search(r"\d", word) for word in cells.values[words][:MOST_UNDECLARED_LABELS])
    if words[cells.codes].mean() > 0.5 or (are_codes and len(set(map(len, cells.values))) == 1):
        cells.refuse(~words & (not are_codes), "{} looks like a number, in a column of text.", hint)
        return category(cells, limit=MOST_UNDECLARED_LABELS)
    if _are_booleans(cells) or _are_spelt_as_codes(cells.values, parsed, is_action):
        return category(cells, limit=MOST_UNDECLARED_LABELS)
    values = cells.numbers(hint, parsed)
    column = Column.of_numbers(name, values)
    if column.labels:
        return column, values
    distinct, places = np.unique(values, return_inverse=True)
    if not is_action:
        are_codes = finds_codes and _are_clustered_codes(distinct, places[cells.codes])
        return _numbered(name, values) if are_codes else (column, values)
    if not _are_choices(distinct, places[cells.codes], rewards):
        return column, values
    if len(distinct) > MOST_UNDECLARED_LABELS:
        problem = f"nothing in the log shows whether its {len(distinct):,} numbers are codes or amounts."
        raise ValueError(f"{cells.table.source}, column {name!r}: {problem}{_say_which(name)}")
    if len(distinct) < len(values):  # Such as versions 1.1 and 1.10.
        return category(cells)
    column, indices = _numbered(name, _as_written(cells))
    return dataclasses.replace(column, may_be_amounts=True), indices


def _are_choices(distinct: np.ndarray, places: np.ndarray, rewards: np.ndarray | None) -> bool:
    """Whether numeric actions are to be chosen among. `places` has each row's index in the sorted `distinct`.

    That is right for codes and for amounts, but shares nothing between neighbours. So many numbers are taken for
    amounts if they hardly repeat, or if they leave no gap and the log shows that neighbours are alike.
    """
    counts = np.bincount(places)
    if np.mean(counts > 1) < 1 / 3 or not _fit_float32(distinct):
        return False
    if len(distinct) <= FEW_CHOICES:
        return True
    if len(distinct) <= MOST_UNDECLARED_LABELS:
        units = [10.0**-digits for digits in range(7) if np.allclose(distinct, distinct.round(digits), 2e-7, 0)]
        gaps = np.diff(distinct) > 1.5 * max(units, default=0)
        # A rare amount may be missing by chance, but not one between two that are often used.
        if gaps.mean() > 0.5 or (gaps & (np.minimum(counts[1:], counts[:-1]) >= 10)).any():
            return True
    elif (distinct % 1).any():
        return False
    return not (_is_smooth(counts) or (rewards is not None and _is_smooth(np.bincount(places, rewards) / counts)))


def are_words(values: np.ndarray, parsed: np.ndarray) -> np.ndarray:
    """Which values are neither numbers nor like one. `parsed` is what `Table.parse` makes of them."""
    words = np.isnan(parsed)
    words[words] = [not _LIKE_A_NUMBER.fullmatch(text) for text in values[words]]
    return words


def _say_which(name: str) -> str:
    return f" Pass categorical=[{name!r}] for categories or codes, or amounts=[{name!r}] for amounts."


def _numbered(name: str, values: np.ndarray) -> tuple[Column, np.ndarray]:
    is_whole = not (values % 1).any() and np.abs(values).max() < 2**63
    labels, indices = np.unique(values.astype(np.int64) if is_whole else values, return_inverse=True)
    return Column(name, labels.tolist()), indices


def _as_written(cells: Cells) -> np.ndarray:
    """float64, by way of text: a float32 of 9.99 would be 9.989999771."""
    values = cells.values
    return values.astype(str).astype(np.float64) if values.dtype.kind == "f" else cells.table.parse(values)


def _are_booleans(cells: Cells) -> bool:
    values = cells.values
    return values.dtype == bool or (values.dtype == object and all(text.lower() in BOOLEANS for text in values))


def _are_spelt_as_codes(values: np.ndarray, parsed: np.ndarray, is_action: bool) -> bool:
    """Whether they are digits that a float would not print back: 00107, or an id beyond 2**53."""
    if values.dtype != object:
        return values.dtype.kind in "iu" and np.abs(parsed).max() >= 2**53
    if not all(text.removeprefix("-").isdecimal() or _ODDLY_SPELT.fullmatch(text) for text in values):
        return False
    if is_action and parsed.min() >= 0 and any(map(_ODDLY_SPELT.fullmatch, values)):
        return True
    return np.abs(parsed).max() >= 2**53 or any(map(_PADDED.fullmatch, values))


def _are_clustered_codes(distinct: np.ndarray, places: np.ndarray) -> bool:
    """Postcodes such as 10115, 10117 and 80331: on the scale of all, a network could not tell the near ones apart."""
    if not 2 < len(distinct) <= MOST_UNDECLARED_LABELS or (distinct % 1).any() or distinct[0] < 100:
        return False
    gaps, same_width = np.diff(distinct), len(spelling(distinct[0])) == len(spelling(distinct[-1]))
    return bool(same_width and np.median(np.bincount(places)) >= 10 and np.mean(gaps < gaps.mean() / 50) >= 0.25)


def _fit_float32(distinct: np.ndarray) -> bool:
    """A fractional label is looked up as a float32, so that a caller's 9.99 is found in either precision."""
    if np.abs(distinct).max() > 1e38:
        return False
    return not (distinct % 1).any() or len(np.unique(distinct.astype(np.float32))) == len(distinct)


def _is_smooth(series: np.ndarray) -> bool:
    """Whether each term's rank is correlated with the next one's, by three standard errors."""
    ranks = scipy.stats.rankdata(series) - (len(series) + 1) / 2
    return bool(ranks[1:] @ ranks[:-1] > 3 / len(series) ** 0.5 * (ranks @ ranks))
