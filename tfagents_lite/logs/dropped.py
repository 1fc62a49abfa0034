"""What `missing="drop"` left out of a log. Cells are seldom empty by chance, so the rows that are left may mislead."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tfagents_lite.logs.columns import spelling
from tfagents_lite.logs.table import Table

_FALSE_ALARMS, _LEAST_GAP, _PARTS = 0.001, 0.01, 5


class Dropped(NamedTuple):
    share: float
    """Of the table's rows."""
    unrewarded: float
    """The share of the rows that have no reward; or that of one action's rows, if it is higher beyond chance."""
    least: float
    most: float
    """The range of the dropped rows' rewards, and of 0, which an empty one often means."""
    uneven: str
    """What to tell the user if the reward is empty clearly more often for some actions than for others, or ""."""

    @classmethod
    def of(cls, table: Table, reward: str | None, actions: Sequence[str]) -> "Dropped | None":
        """From a table that still has its empty cells. None if it has none, or no rewards to be biased."""
        dropped = np.logical_or.reduce(list(table.empty.values()))
        if reward is None or not dropped.any():
            return None
        empty = table.empty[reward]
        rewards = table.parse(table.columns[reward][dropped & ~empty])
        rewards = np.append(rewards[np.isfinite(rewards)], 0)
        highest, uneven = float(empty.mean()), ""
        for rate, others, where in sorted(x for name in actions for x in _unusual_rates(table, name, empty)):
            highest = max(highest, rate)
            if abs(rate - others) > _LEAST_GAP:
                uneven = (
                    f"The reward is empty in {rate:.1%} of the rows where {where}, but in {others:.1%} of the others, "
                    f'so what missing="drop" leaves misjudges the actions. Pass missing={{{reward!r}: 0}} if empty '
                    "means that nothing was earned. If it has nothing to do with the outcome, drop those rows yourself."
                )
        return cls(float(dropped.mean()), highest, float(rewards.min()), float(rewards.max()), uneven)


def _unusual_rates(table: Table, action: str, empty: np.ndarray) -> Iterator[tuple[float, float, str]]:
    """For each group of actions whose share of `empty` is beyond chance: that share, the others', and its name."""
    empty = empty[known := ~table.empty[action]]
    if not empty.any():
        return
    codes, values = table.pandas.factorize(table.columns[action][known])
    groupings = [(codes, "is", values)]
    if len(values) > _PARTS and np.isfinite(amounts := table.parse(values)[codes]).all():  # Amounts seldom repeat.
        starts = np.unique(np.quantile(amounts, np.arange(_PARTS) / _PARTS, method="lower"))
        groupings.append((np.searchsorted(starts, amounts, "right") - 1, "is in a range that starts at", starts))
    for groups, relation, labels in groupings:
        rows, hits = np.bincount(groups), np.bincount(groups, empty)
        # The binomial's two tails: so few empty cells, or so few full ones.
        tails = special.bdtr(hits, rows, empty.mean()), special.bdtr(rows - hits, rows, 1 - empty.mean())
        for group in np.flatnonzero(np.minimum(*tails) < _FALSE_ALARMS / 2 / len(rows)):
            others = (empty.sum() - hits[group]) / (len(empty) - rows[group])
            yield float(hits[group] / rows[group]), float(others), f"{action!r} {relation} {spelling(labels[group])}"
