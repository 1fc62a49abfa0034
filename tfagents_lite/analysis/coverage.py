"""Whether the log shows what the policy's actions do. Where it does not, any harm may hide."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box
from scipy import stats

from tfagents_lite.analysis import subgroups
from tfagents_lite.analysis.estimators import Decisions, Doubt
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.log_models.coverage import FAR, Shortfall, Support
from tfagents_lite.log_models.ensemble import LogModel
from tfagents_lite.logs.arrays import pick_rows

MOST_IN_HOLES = 0.001
"""A *hole* is a group of rows that never shows an action. This share of episodes may enter one. It is small, since a
rule's exception was probably made for a reason."""
_TOLERANCES = (0.08, 0.015)
"""A logged number matches the policy's if it is this near, as a share of the range. The finer one finds narrow gaps."""
_LEAST_USE, _LEAST_ENTERED = 0.04, 0.1
"""An action gets a search of its own if the policy takes it this often, and a hole counts if it takes it there."""
_MOST_SCORED = 4
"""An action with more components is searched for without a fitted score, which would take too long for each."""
_ROWS_FOR_GAPS, _ROWS_AT_A_FLOOR = 1000, 30
_HIGHEST_FLOOR, _CHANCE_OF_RARE_ROWS, _CHANCE_OF_A_HOLE = 0.05, 1e-3, 1e-6
"""The last is the smaller chance, since a hole is the emptiest of many groups."""


def coverage(
    model: LogModel, decisions: Decisions, ruled_out: np.ndarray, among: np.ndarray, propensities: np.ndarray | None
) -> tuple[float, Doubt]:
    """The share of logged states in which the log supports the policy's action, and the doubt that the rest leave.

    It asks both the learnt logging policy and the rows themselves, since a model smooths over a small exception.

    Args:
        ruled_out: the rows whose propensity says that the policy's action had no chance.
        among: the rows that count. The others need no support.
    """
    steps, rows, support = model.steps, model.sample, model.derived(Support)
    never, names, counts = (ruled_out & among)[rows], [], among[support.rows]
    floor = _floor(propensities) if propensities is not None and steps.is_one_step else 0.0
    searched = np.flatnonzero(among[rows])
    for hole in _holes(model, decisions, rows[searched]) if len(searched) else ():
        if not _fits_floor(decisions.ratios[rows[searched[hole.rows]]], floor, _CHANCE_OF_A_HOLE):
            never[searched[hole.rows]] = True
            names.append(hole.names)

    ours, logged = (
        np.where(counts, x, 0) for x in (support.in_logged_states(decisions.actions), support.of_logged_steps)
    )
    is_unknown = counts & ~decisions.known[support.rows] | never[: len(support.rows)]
    is_rare = (ours > 1) & ~is_unknown
    if _fits_floor(decisions.ratios[support.rows[is_rare]], floor, _CHANCE_OF_RARE_ROWS):
        ours[is_rare] = 0
    # Where the logged step is far from the others too, it is the state that is rare, and the log has that state.
    outside, is_strange = np.mean(is_unknown | ((ours > FAR) & (logged <= FAR))), is_unknown | (ours > 1)
    shortfall = Shortfall(outside, is_strange.mean()).beyond(Shortfall(0, float(np.mean(logged > 1))))
    share, problem = float(1 - is_strange.mean()), ""
    # One such step in an episode is enough to make its return unknown.
    touched = len(np.unique(steps.episodes[rows[never]])) / len(np.unique(steps.episodes[rows]))
    if shortfall.is_too_large or touched > MOST_IN_HOLES:
        problem = f"the log supports its action in only {np.floor(share * 1000) / 10:g}% of the logged states"
        if names and names[0]:
            problem += f", and never shows it in a group of rows that is marked by {' and '.join(names[0])}"
    return share, Doubt(problem, shortfall.slack(steps))


def _floor(propensities: np.ndarray) -> float:
    """The small probability that the logging policy leaves to the actions that it does not want, or 0 if it has none.

    It has one if, in every other row or more, some action has about the least of the logged probabilities.
    """
    least = float(propensities.min())
    at_least = propensities[propensities < 2 * least]
    is_floor = len(at_least) >= _ROWS_AT_A_FLOOR and np.sum(1 / at_least) >= 0.5 * len(propensities)
    return least if is_floor and least <= _HIGHEST_FLOOR else 0.0


def _fits_floor(ratios: np.ndarray, floor: float, chance: float) -> bool:
    """Whether these rows take the policy's action as often as the floor would have it, but for chance."""
    return bool(floor and stats.poisson.cdf(round(ratios.sum() * floor), len(ratios) * floor) > chance)


def _holes(model: LogModel, decisions: Decisions, rows: np.ndarray) -> Iterator[subgroups.Group]:
    """Groups of these rows in which no logged action is like the policy's."""
    columns, features = subgroups.columns_of(model, decisions, rows), subgroups.features_of(model, rows)
    ours, logged = (_components(pick_rows(x, rows)) for x in (decisions.actions, model.steps.actions))
    leaves = spaces.leaves(model.env_spaces.action)
    is_number = np.concatenate([np.full(np.prod(x.space.shape, dtype=int), isinstance(x.space, Box)) for x in leaves])
    ranges = np.ptp(np.quantile(logged, [0.01, 0.99], axis=0), axis=0) * is_number
    roughly, closely = ((np.abs(ours - logged) <= x * ranges) & decisions.known[rows, None] for x in _TOLERANCES)

    def search(matches: np.ndarray, sliced: bool, counted: np.ndarray | bool = True) -> Iterator[subgroups.Group]:
        if not matches.any():
            return iter([subgroups.Group(np.arange(len(rows)), ())])
        weight = _row_weight(matches, decisions.log_probs[rows], model.steps.episodes[rows])
        fitted = subgroups.scorecard(features, matches, model.folds[rows]) if len(is_number) <= _MOST_SCORED else {}
        return subgroups.holes(columns | fitted, matches, np.broadcast_to(weight * counted, len(rows)), sliced)

    # Each component alone, and then all together, if the log is long enough for that to happen.
    for matches in (*roughly.T, *closely.T[is_number]):
        yield from search(matches, sliced=len(is_number) == 1)
    if len(is_number) > 1 and roughly.mean(axis=0).prod() * len(rows) > 5:
        yield from search(roughly.all(axis=1), sliced=True)

    # Too few rows may ask for a number to show a hole among them, though the whole log has a gap there.
    for wanted, taken, tolerance in zip(ours.T, np.sort(logged.T), _TOLERANCES[1] * ranges, strict=True):
        below, above = np.searchsorted(taken, wanted - tolerance), np.searchsorted(taken, wanted + tolerance, "right")
        in_gap = (below == above) & (np.minimum(below, len(rows) - above) > 0.01 * len(rows))
        if tolerance and len(rows) >= _ROWS_FOR_GAPS and in_gap.any():
            yield subgroups.Group(np.flatnonzero(in_gap), ())

    # A policy that varies within a hole hides it. So each of its usual actions is also looked for in all the rows.
    for place, (wanted, taken, tolerance) in enumerate(zip(ours.T, logged.T, _TOLERANCES[0] * ranges, strict=True)):
        values, counts = np.unique(wanted, return_counts=True)
        for value in values[(counts >= _LEAST_USE * len(rows)) & (counts < len(rows))]:
            allowed = _allowed(model, rows, place, value)
            for hole in search(np.abs(taken - value) <= tolerance, len(is_number) == 1, allowed):
                if (enters := wanted[hole.rows] == value).mean() >= _LEAST_ENTERED:
                    yield hole._replace(rows=hole.rows[enters])


def _allowed(model: LogModel, rows: np.ndarray, place: int, value: float) -> np.ndarray | bool:
    """In which of the rows the masks let the action's component at `place` have that value."""
    space, masks = model.env_spaces.action, model.steps.masks
    parts, offsets = iter(spaces.mask_parts(space)), list[int | None]()
    for leaf in spaces.leaves(space):
        if spaces.mask_size(leaf.space):
            offsets += [next(parts).start - start for start in spaces.categories(leaf.space)[1]]
        else:
            offsets += [None] * np.prod(leaf.space.shape, dtype=int)
    if (offset := offsets[place]) is None or not isinstance(masks, np.ndarray):
        return True
    return masks[rows, offset + int(value)]


def _components(actions: Nest) -> np.ndarray:
    return np.hstack([x.reshape(len(x), -1) for x in tf.nest.flatten(actions)], dtype=np.float64)


def _row_weight(matches: np.ndarray, log_probs: np.ndarray, episodes: np.ndarray) -> float:
    """Less than 1 if an episode's rows match together, as when an action was drawn once for each customer."""
    bins = np.searchsorted(np.quantile(log_probs, np.linspace(0, 1, 21)), log_probs)
    surprises = matches - (np.bincount(bins, matches) / np.maximum(np.bincount(bins), 1))[bins]
    apart, together = np.square(surprises).sum(), np.square(np.bincount(episodes, surprises)).sum()
    return float(apart / together) if together > apart else 1.0
