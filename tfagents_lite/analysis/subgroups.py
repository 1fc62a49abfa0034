"""Searches for a group of rows, picked out by one or two columns, in which something goes wrong."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from tfagents_lite import spaces
from tfagents_lite.analysis.evidence import Decisions
from tfagents_lite.learning.log_model import LogModel

Columns = dict[str, np.ndarray]
"""By name, each row's bin in that column."""

_BINS, _FEW_VALUES, _MOST_SLICED, _NEIGHBOURS = 500, 16, 8, 20
_FALSE_ALARMS = 0.01
"""About the probability that one stage of a search finds a group by chance."""
_SEARCHES = 3
"""An estimate makes about so many searches for holes, which share that probability."""


class Group(NamedTuple):
    rows: np.ndarray
    names: tuple[str, ...]
    """The columns that pick it out."""


def columns_of(model: LogModel, times: np.ndarray | None, decisions: Decisions, rows: np.ndarray) -> Columns:
    """All that is known before the logged action: the state, the time, and what the policy would do."""
    found = {}
    for root, space, batch in (
        ("state", model.env_spaces.observation, model.steps.observations),
        ("the policy's action", model.env_spaces.action, decisions.actions),
    ):
        for leaf in spaces.leaves(space):
            values = leaf.pick(batch)[rows].reshape(len(rows), -1).T
            for place, column in enumerate(values):
                found[leaf.name(root) if len(values) == 1 else f"{leaf.name(root)}[{place}]"] = column
    found["the step of the episode"] = model.steps.elapsed[rows]
    if times is not None:
        found["the time"] = times[rows]
    # The learnt logging policy finds a border that runs across many columns.
    found["how rarely the log takes that action"] = decisions.log_probs[rows]
    return {name: binned(values) for name, values in found.items() if values.min() < values.max()}


def holes(columns: Columns, matches: np.ndarray, row_weights: np.ndarray, sliced: bool) -> Iterator[Group]:
    """Stretches of a column in which no row matches, where the rows beside them match too often for that to be chance.

    Args:
        row_weights: how many independent rows each row is worth.
        sliced: whether to search within parts of a second column too.
    """
    for slices in _stages(columns, matches)[: 1 + sliced]:
        for group in slices:
            for name, column in columns.items():
                bins, weights = column[group.rows], row_weights[group.rows]
                counts, matched = np.bincount(bins, weights), np.bincount(bins, weights * matches[group.rows])
                chance = _FALSE_ALARMS / _SEARCHES / len(slices) / len(columns)
                for first, last in _unlikely_runs(counts, matched, chance):
                    yield Group(group.rows[(bins >= first) & (bins <= last)], (*group.names, name))


def off_centre(columns: Columns, values: np.ndarray, variances: np.ndarray) -> Group | None:
    """A group in which independent `values` of mean 0 do not average 0. Each has at least its one of `variances`."""
    for slices in _stages(columns, values):
        worst, found, tests = 0.0, None, 0
        for group in slices:
            own = values[group.rows]
            for name, column in columns.items():
                bins = column[group.rows]
                parts = _coarse(bins)[bins]
                # [3, parts + 1], so that the difference of two columns is the sum over a stretch of parts.
                sums = np.stack(
                    [np.append(0, np.bincount(parts, x).cumsum()) for x in (own, own**2, variances[group.rows])]
                )
                firsts, ends = np.triu_indices(sums.shape[1], 1)
                total, seen, least = sums[:, ends] - sums[:, firsts]
                scores = np.abs(total) / np.sqrt(np.maximum(seen, least) + 1e-12)
                best, tests = scores.argmax(), tests + len(scores)
                if scores[best] > worst:
                    inside = (parts >= firsts[best]) & (parts < ends[best])
                    worst, found = scores[best], Group(group.rows[inside], (*group.names, name))
        if worst > stats.norm.isf(_FALSE_ALARMS / 2 / max(tests, 1)):
            return found
    return None


def binned(values: np.ndarray) -> np.ndarray:
    """Bins by rank, numbered without gaps. A value that many rows share has a bin to itself."""
    edges = np.unique(np.sort(values)[:: max(1, len(values) // _BINS)])
    bins = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    return (np.cumsum(np.bincount(bins) > 0) - 1)[bins].astype(np.int16)


def _coarse(bins: np.ndarray) -> np.ndarray:
    """For each bin, its place among a few parts. They are finest at the ends, where rules tend to make exceptions."""
    counts = np.bincount(bins)
    if len(counts) <= _FEW_VALUES:
        return np.arange(len(counts))
    tail = 2.0 ** np.arange(-6, -1)
    return np.searchsorted([*tail, 0.5, *(1 - tail[::-1])], (counts.cumsum() - counts / 2) / len(bins))


def _stages(columns: Columns, values: np.ndarray) -> list[list[Group]]:
    """Where to search: first in all rows, then in the tails or categories of the columns that bear most on `values`."""
    parts = {name: _coarse(bins)[bins] for name, bins in columns.items()}

    def bearing(name: str) -> float:
        sums, counts = np.bincount(parts[name], values - values.mean()), np.bincount(parts[name])
        return float(np.max(sums**2 / np.maximum(counts, 1)))

    slices = []
    for name in sorted(columns, key=bearing)[-_MOST_SLICED:]:
        for part in np.unique(parts[name]):
            if columns[name].max() < _FEW_VALUES:
                inside = parts[name] == part
            else:
                inside = min(parts[name] <= part, parts[name] >= part, key=np.sum)
            slices.append(Group(np.flatnonzero(inside), (name,)))
    return [[Group(np.arange(len(values)), ())], slices]


def _unlikely_runs(counts: np.ndarray, matched: np.ndarray, chance: float) -> Iterator[tuple[int, int]]:
    """The first and the last bin of each run without a match whose p-value is below `chance`."""
    borders = np.concatenate([[-1], np.flatnonzero(matched), [len(counts)]])
    firsts, ends = borders[:-1] + 1, borders[1:]
    if len(firsts) == 1:
        return
    rows, matches = np.append(0, counts.cumsum()), np.append(0, matched.cumsum())
    before = np.maximum(np.searchsorted(matches, matches[firsts] - _NEIGHBOURS, "right") - 1, 0)
    after = np.minimum(np.searchsorted(matches, matches[ends] + _NEIGHBOURS), len(counts))
    length, log_chances = rows[ends] - rows[firsts], []
    for start, stop in ((before, firsts), (ends, after)):
        # Fisher's exact test: that all matches of the run and of the rows on this side fall on this side.
        beside, hits = rows[stop] - rows[start], matches[stop] - matches[start]
        log_chances.append(_log_choose(beside, hits) - _log_choose(beside + length, hits))
    at_an_end = (rows[firsts] == 0) | (rows[ends] == rows[-1])
    # Inside, both sides must agree: else the run may only be where a low rate of matches begins.
    log_chance = np.where(at_an_end, np.min(log_chances, axis=0), np.max(log_chances, axis=0) + np.log(len(firsts)))
    for run in np.flatnonzero(log_chance < np.log(chance)):
        yield firsts[run], ends[run] - 1


def _log_choose(count: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return -np.log(count + 1) - special.betaln(count - chosen + 1, chosen + 1)
