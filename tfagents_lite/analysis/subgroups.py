"""Searches for a group of rows, picked out by one or two columns, in which something goes wrong."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from scipy import special, stats

from tfagents_lite.analysis.estimators import Decisions
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.log_models.ensemble import LogModel
from tfagents_lite.logs.arrays import pick_rows

Columns = dict[str, np.ndarray]
"""By name, each row's bin in that column."""

_BINS, _FEW_VALUES, _MOST_SLICED, _NEIGHBOURS = 500, 16, 8, 20
_FALSE_ALARMS = 0.01
"""About the probability that one stage of a search finds a group by chance."""
_SEARCHES = 3
"""An estimate makes about so many searches for holes, which share that probability."""
_MOST_LABELS, _MOST_FEATURES, _MOST_FITTED, _LEAST_MATCHES = 16, 32, 16_000, 100
_FISHER_STEPS, _RIDGE = 14, 0.01


class Group(NamedTuple):
    rows: np.ndarray
    names: tuple[str, ...]
    """The columns that pick it out."""


def columns_of(model: LogModel, decisions: Decisions, rows: np.ndarray) -> Columns:
    """All that is known before the logged action: the state, the time, and what the policy would do."""
    found = dict(named_columns("state", model.env_spaces.observation, pick_rows(model.steps.observations, rows)))
    found.update(named_columns("the policy's action", model.env_spaces.action, pick_rows(decisions.actions, rows)))
    found["the step of the episode"] = model.steps.elapsed[rows]
    if model.times is not None:
        found["the time"] = model.times[rows]
    # The learnt logging policy finds a border that runs across many columns.
    found["how rarely the log takes that action"] = decisions.log_probs[rows]
    return binned(found)


def named_columns(
    root: str, space: gym.Space, batch: Nest, most: int | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Each number of a batch, or the first `most` of each of its arrays."""
    for leaf in spaces.leaves(space):
        values = leaf.pick(batch).reshape(-1, leaf.size).T
        for place, column in enumerate(values[:most]):
            yield leaf.name(root) if len(values) == 1 else f"{leaf.name(root)}[{place}]", column


def binned(columns: dict[str, np.ndarray]) -> Columns:
    return {name: _binned(values) for name, values in columns.items() if values.min() < values.max()}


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


def _binned(values: np.ndarray) -> np.ndarray:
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
    """Where to search: first in all rows, then in the tails or categories of the columns that most affect `values`."""
    parts = {name: _coarse(bins)[bins] for name, bins in columns.items()}

    def influence(name: str) -> float:
        sums, counts = np.bincount(parts[name], values - values.mean()), np.bincount(parts[name])
        return float(np.max(sums**2 / np.maximum(counts, 1)))

    slices = []
    for name in sorted(columns, key=influence)[-_MOST_SLICED:]:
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


def featurizer(space: gym.Space, sample: Nest, rows: int) -> Callable[[Nest, int], np.ndarray]:
    """From a batch and its length to `[rows, features]`: its numbers, and a bit for each label of a small category.

    They are standardised as in the `sample`.
    """
    leaves = spaces.leaves(space)
    is_small = [isinstance(leaf.space, Discrete) and leaf.space.n <= _MOST_LABELS for leaf in leaves]
    labels = [np.unique(leaf.pick(sample))[1:] if small else None for leaf, small in zip(leaves, is_small, strict=True)]

    def numbers(batch: Nest, count: int) -> np.ndarray:
        parts = [leaf.pick(batch).reshape(count, -1) for leaf in leaves]
        parts = [x if known is None else x == known for x, known in zip(parts, labels, strict=True)]
        return np.hstack([np.zeros((count, 1)), *parts])

    found = numbers(sample, rows)
    low, high = np.quantile(found, [0.001, 0.999], axis=0)  # A few outliers would set the scale.
    found, varies = found.clip(low, high), low < high
    mean, std = found.mean(axis=0)[varies], found.std(axis=0)[varies]
    return lambda batch, count: (numbers(batch, count).clip(low, high)[:, varies] - mean) / std


def features_of(model: LogModel, rows: np.ndarray) -> np.ndarray:
    """Of the states in these rows."""
    states = pick_rows(model.steps.observations, rows)
    return featurizer(model.env_spaces.observation, states, len(rows))(states, len(rows))


def scorecard(features: np.ndarray, matches: np.ndarray, folds: np.ndarray) -> Columns:
    """One more column, if it can be fitted: a weighted sum at whose low end no row matches, as under a credit score.

    Each row's is fitted on the other folds: on its own rows, a fit cuts off a run without matches by chance.
    """
    if features.shape[1] < 2 or matches.sum() < _LEAST_MATCHES or matches.all() or np.ptp(folds) == 0:
        return {}
    found = np.zeros(len(matches))
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)[:_MOST_FITTED]
        x, y = features[others], matches[others].astype(np.float64)
        used = np.argsort(-np.abs((y - y.mean()) @ x))[:_MOST_FEATURES]
        score = features[:, used] @ _direction(x[:, used], y)
        found[folds == fold] = score[folds == fold] / (score.std() or 1)
    return {"a weighted sum of the state's columns": _binned(found)}


def _direction(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The better of two fits. One starts from the slope of `y`, and one from what that leaves in the outermost rows."""
    inputs = np.column_stack([x, np.ones(len(x))])
    regress = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T)
    slope = regress @ y
    outermost = regress @ ((y - inputs @ slope) * np.square(x).sum(axis=1))
    fits = [_fit(inputs, y, start[:-1] / ((x @ start[:-1]).std() or 1)) for start in (slope, outermost)]
    return max(fits, key=lambda fit: fit[0])[1]


def _fit(inputs: np.ndarray, y: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
    """The log-likelihood and the gate's direction, for P(y) = sigmoid(gate) * sigmoid(trend), by Fisher's scoring.

    The trend takes up how the log leans elsewhere, so that the gate can close on a small tail.
    """
    # The gate starts half shut at two deviations below the mean, and the trend level.
    weights = np.stack([np.append(2 * start, 4), np.append(0 * start, special.logit(y.mean().clip(0.001, 0.999)))])
    for _ in range(_FISHER_STEPS):
        gate, trend = special.expit(weights @ inputs.T)
        trend = trend.clip(0.001, 0.999)
        chance = gate * trend
        slopes = np.hstack([inputs * (1 - gate)[:, None], inputs * (1 - trend)[:, None]])  # Of log(chance).
        gradient = (y - chance) / (1 - chance) @ slopes - _RIDGE * weights.ravel()
        slopes *= np.sqrt(chance / (1 - chance))[:, None]
        weights += np.linalg.solve(slopes.T @ slopes + np.eye(weights.size), gradient).reshape(weights.shape)
    return float(np.log(np.where(y, chance, 1 - chance) + 1e-9).sum()), weights[0, :-1]
