"""Finds a change in the rewards. A cheap alarm says when it may have come, and the evidence says how much to forget."""

import numpy as np

from tfagents_lite.learning.bandit import ridge

_ALARM, _LEAST_LOG_ODDS = 4.0, 6.0
_STRETCH = 32
_SHARES = 4.0 ** -np.arange(11)


def alarm(errors: np.ndarray, arms: np.ndarray, gaps: np.ndarray, noise: float, largest: float) -> int:
    """How many of the latest rewards hold a run of decisions whose errors lean one way, or 0.

    The arrays have the latest reward first. Clicks may be reported long before their absence is, so runs are taken in
    the order of the decisions, and one whose reward is not here counts as the `largest` error against the alarm.
    All arms together count only if they pay less than expected: if they pay more, nothing need change.
    """
    order = np.argsort(places := np.cumsum(gaps) - gaps, kind="stable")
    missing = np.maximum(np.diff(places[order], prepend=places.min()) - 1, 0)
    # The run ends before the latest decisions, of which many still wait.
    sparseness = np.convolve(missing, np.ones(_STRETCH), "valid")
    end = int(np.argmax(sparseness <= sparseness.min() + 1))
    order, missing = order[end:], np.append(0, missing[end + 1 :])
    errors, arms, best = errors[order], arms[order], (_ALARM, 0)
    groups = [(np.ones(len(arms), bool), -1.0)]
    if np.ptp(arms):
        groups += [(arms == arm, sign) for arm in np.unique(arms[:_STRETCH]) for sign in (-1.0, 1.0)]
    for is_member, sign in groups:
        own, count = errors * is_member, np.cumsum(is_member)
        lean = sign * np.cumsum(own) - largest * np.cumsum(missing) * count / np.arange(1, len(own) + 1)
        # The errors' own size keeps a few rare, large rewards from counting as a change.
        scores = lean / np.sqrt(np.maximum(np.cumsum(own**2), noise * count) + 1e-300)
        best = max(best, (scores.max(), int(order[: scores.argmax() + 1].max()) + 1))
    return best[1]


def by_period(moments: np.ndarray, is_new: np.ndarray, start: float, end: float) -> list[np.ndarray]:
    """A log's new rows in the order of time: those from before the period of the latest log, amid it, and after it.

    New rows among known ones are those whose rewards were slow. They may be all zeros, and say nothing of a change.
    """
    # Rows of the same time may be sorted by anything, such as their outcome.
    rows = np.flatnonzero(is_new)[np.lexsort((np.random.default_rng(0).random(is_new.sum()), moments[is_new]))]
    times, known = moments[rows], moments[~is_new]
    is_older = (times < start) & (times > known[known < start].max(initial=-np.inf))
    is_later = times > known.max(initial=end)
    return [rows[is_older], rows[~is_older & ~is_later], rows[is_later]]


def share_to_keep(before: np.ndarray, after: np.ndarray, penalties: np.ndarray, noise: float) -> float:
    """The weight on the sums `before` that best predicts those `after`: 1, unless another is far likelier.

    This is a power prior (Ibrahim and Chen 2000), with its power chosen by the marginal likelihood.
    """
    played = after[:, 0, 0] > 0
    before, after, scores = before[played], after[played], []
    for share in _SHARES:
        known = ridge.log_evidence(share * before, penalties, noise)
        scores.append(ridge.log_evidence(share * before + after, penalties, noise) - known)
        if scores[-1] < max(scores) - _LEAST_LOG_ODDS:
            break
    return float(_SHARES[np.argmax(scores)]) if max(scores) > scores[0] + _LEAST_LOG_ODDS else 1.0
