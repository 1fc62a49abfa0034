"""Whether a journal's answered decisions can stand for all of them."""

import warnings

import numpy as np

from tfagents_lite.core.columns import Dropped

_MOST_PENDING, _MOST_PENDING_IF_UNEVEN = 0.25, 0.02
"""Of the older half of the decisions. It is less where the reward seems to decide which are answered."""
_FEW = 10
_STANDARD_ERRORS = 3.5


def fair_part(times: np.ndarray, answered_at: np.ndarray, rewards: np.ndarray) -> tuple[int, Dropped | None]:
    """How many of the first decisions to read, and what those that have no answer may hide.

    The arrays are in the order of the decisions, and NaN where a ticket is pending.
    """
    is_pending = np.isnan(rewards)
    answered = np.flatnonzero(~is_pending)
    count, known = answered[-1] + 1, rewards[answered]
    # A ticket that has waited longer than nearly all the answered ones did is lost. The others are the tail.
    waits = np.searchsorted(times, answered_at[answered], "right") - answered
    is_lost = is_pending & (len(times) - np.arange(len(times)) > np.quantile(waits, 0.99) + 1)
    if some_come_sooner := _order_follows_reward(answered_at[answered], known):
        count = min([count, *np.flatnonzero(is_pending & ~is_lost)[:1]])
    older = is_pending[: (count + 1) // 2]
    share, is_one_sided = older.mean() if count else 1.0, known.min() > 0 or known.max() < 0
    most = _MOST_PENDING_IF_UNEVEN if is_one_sided or some_come_sooner else _MOST_PENDING
    if count <= answered[0] or (older.sum() >= _FEW and share > most):
        sign = ", and no reward is 0" if is_one_sided else ""
        raise ValueError(
            f"{share:.0%} of the journal's older decisions have no reward{sign}, "
            "so the answered ones alone would mislead. If silence means that nothing was earned, say so: "
            "rl.Journal(path, default_reward=0, default_after=seconds). If those rewards are still to come, read the "
            'time before them with until=... If it has nothing to do with the outcome, pass pending="drop".'
        )
    if left_out := int((answered >= count).sum()):
        warnings.warn(
            f"The latest {left_out:,} answered decisions are left out of this log. Some rewards come sooner than "
            "others, so these would mislead while their neighbours are pending. A later log will have them.",
            stacklevel=4,
        )
    lost = float(is_lost[:count].mean())
    hidden = Dropped(lost, lost, min(float(known.min()), 0.0), max(float(known.max()), 0.0), "")
    return int(count), hidden if lost else None


def _order_follows_reward(answered_at: np.ndarray, rewards: np.ndarray) -> bool:
    """Of two neighbours, is the one with the higher reward answered first, or last? A trend does not fool this."""
    higher, later = np.sign(np.diff(rewards)), np.sign(np.diff(answered_at))
    if len(higher) < _FEW or not (higher.std() and later.std()):
        return False
    return bool(abs(np.corrcoef(higher, later)[0, 1]) * len(higher) ** 0.5 > _STANDARD_ERRORS)
