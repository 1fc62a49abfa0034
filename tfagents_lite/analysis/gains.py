"""The difference between two policies on one log. It is paired, so whatever they share cancels."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from tfagents_lite.analysis import estimators
from tfagents_lite.analysis.estimators import Decisions, Doubt, Finding
from tfagents_lite.analysis.evidence import Evidence

_LEAST_TRIED = 10
"""Fewer effective episodes say nothing of what a policy earns where the two differ."""
_UNSEEN_EVENTS = 3.7
"""Where so many events are expected, one log in 40 shows none."""
_MOST_CONCENTRATED = 20
"""How many times likelier a rare reward is taken to be, at most, in a policy's heaviest rows than in the others."""


class Difference(NamedTuple):
    finding: Finding
    """With the doubts that come from too few rows."""
    share: float
    """Of the episodes, in which the two part ways."""
    margins: tuple[float, float]
    """How far a 95% interval for chance alone reaches below the estimate, and above."""


def differing_rows(new: Decisions, old: Decisions, evidence: Evidence) -> np.ndarray:
    """Those in which the two may act differently. That must not depend on which action was drawn for the log."""
    first, second, count = new.candidate, old.candidate, len(new.known)
    if (first.is_random and second.is_random) or (first.is_logged and second.is_logged):
        return np.zeros(count, bool)
    if first.is_random or second.is_random:
        return np.ones(count, bool)
    rounding = 0 if estimators.is_countable(evidence.env_spaces.action) else 1e-5
    differs = ~np.isclose(new.asked, old.asked, rounding, 0).all(axis=1)
    if first.is_logged or second.is_logged:
        return differs | (evidence.propensities is None or evidence.propensities < 1)
    return differs


def weighted(new: Finding, old: Finding, before: np.ndarray, differs: np.ndarray, evidence: Evidence) -> Difference:
    """Of two findings that weight the logged episodes.

    Args:
        before: the weight of each row under either policy, up to the first step in which they differ.
    """
    steps, count = evidence.steps, len(new.contributions)
    parting = np.flatnonzero(differs)[np.unique(steps.episodes[differs], return_index=True)[1]]
    share = min(float(np.where(steps.elapsed == 0, 1, np.roll(before, 1))[parting].sum()) / count, 1.0)
    apart = steps.episodes[parting]
    weights, contributions = [x.weights[apart] for x in (new, old)], new.contributions - old.contributions

    effective = min(map(estimators.effective, weights))
    # Where the log hardly ever follows one of the two, the gain may be anything.
    doubts = [Doubt(slack=share * float(np.ptp(steps.returns())))] if effective < _LEAST_TRIED else []
    doubts += estimators.too_few(max(effective, 1) / max(share, 1 / count), "one of the policies")
    error = np.sqrt(contributions.var() / count + np.square(new.members - old.members).sum())
    finding = Finding(contributions, new.episodes, float(error), doubts)
    margin = estimators.margin_of_error(finding, max(effective, _LEAST_TRIED))

    # A policy whose heavy rows drew no rare reward looks both poor and certain. So, as in a score test, the variance
    # is at least what the weights imply if each policy's rewards vary as much as the other's, or the log's.
    squares = np.square(new.errors[apart] - new.errors[apart].mean())
    rise, fall = _event_size(new.errors.clip(min=0)), _event_size(new.errors.clip(max=0))
    noise = (squares.sum() + max(rise, fall) ** 2) / len(apart)  # One more event, since these rows may have none.
    noise = max(noise, *(x @ squares / (x.sum() or 1) for x in weights))
    more = (weights[0] - weights[1]) / count
    least = stats.t.ppf(0.975, max(effective, _LEAST_TRIED) - 1) * np.sqrt(noise * (more @ more))
    # And it may earn more in just those rows.
    below = math.hypot(margin, _hidden(-more, rise, noise), _hidden(more, fall, noise))
    above = math.hypot(margin, _hidden(more, rise, noise), _hidden(-more, fall, noise))
    return Difference(finding, share, (max(below, least), max(above, least)))


def _event_size(errors: np.ndarray) -> float:
    """Of the errors, all of one sign, that make up most of their sum: about 1 for rare clicks."""
    return float(abs(errors @ errors / (errors.sum() or 1)))


def _hidden(weights: np.ndarray, event: float, noise: float) -> float:
    """What events of this size could add to a weighted sum, if by chance its heaviest rows drew none."""
    heaviest = -np.sort(-weights[weights > 0])
    likeliest = min(1, _MOST_CONCENTRATED * noise / (event**2 or 1))
    return event * float(np.minimum(_UNSEEN_EVENTS * heaviest, likeliest * heaviest.cumsum()).max(initial=0))


def simulated(new: Finding, old: Finding, evidence: Evidence) -> Difference:
    """Of two findings in which the policies met the same starts and the same noise."""
    contributions, logged = new.contributions - old.contributions, evidence.steps.returns()
    share = float(np.mean(contributions != 0))
    variance = contributions.var() / len(contributions) + share * logged.var() / len(logged)
    finding = Finding(contributions, new.episodes, math.sqrt(variance + np.square(new.members - old.members).sum()), [])
    margin = estimators.margin_of_error(finding, len(logged))
    return Difference(finding, share, (margin, margin))
