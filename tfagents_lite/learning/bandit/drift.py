"""Finds a change in the rewards. A cheap alarm says when it may have come, and the evidence says how much to forget."""

import numpy as np

from tfagents_lite.learning.bandit import ridge

_ALARM, _LEAST_LOG_ODDS = 4.0, 6.0
_SHARES = 4.0 ** -np.arange(11)


def alarm(errors: np.ndarray, arms: np.ndarray, noise: float, longest: int) -> int:
    """For how many of the latest rewards the errors have leant one way, or 0. They come with the latest first.

    All arms together count only if they pay less than expected: if they pay more, nothing need change.
    """
    errors, arms, best = errors[:longest], arms[:longest], (_ALARM, 0)
    groups = [(np.ones(len(arms), bool), -1.0)]
    if np.ptp(arms):
        groups += [(arms == arm, sign) for arm in np.unique(arms[:32]) for sign in (-1.0, 1.0)]
    for is_member, sign in groups:
        own = errors * is_member
        # The errors' own size keeps a few rare, large rewards from counting as a change.
        scores = sign * np.cumsum(own) / np.sqrt(np.maximum(np.cumsum(own**2), noise * np.cumsum(is_member)) + 1e-300)
        best = max(best, (scores.max(), int(scores.argmax()) + 1))
    return best[1]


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
