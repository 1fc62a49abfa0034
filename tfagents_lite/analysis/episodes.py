"""Whether a log shows whole episodes, and for how long they could have lasted."""

import numpy as np

from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions

LEAST_EPISODES = 10
_MOST_MISSING = 0.05
_MOST_UNREWARDED = 0.01
"""Less, since a reward that was never logged may be unlike any that was."""


def check(log: Log, steps: Transitions) -> tuple[float, list[str]]:
    """How far off a return may be for want of some episodes' steps, and the problems."""
    lengths, ended = steps.elapsed[steps.lasts] + 1, steps.terminated[steps.lasts]
    # With no ids, rows that lead to each other show their episodes only if these break off at one time limit.
    broken_off = lengths[:-1][~ended[:-1]]
    if log.episodes is None and (broken_off < max(lengths.max(), 2)).any():
        advice = "give episode=... to the table's reader or to act, or episodes=... to from_arrays"
        return 0.0, [f"its rows do not all end an episode, and their episodes are unknown: {advice}"]
    problems = []
    if len(lengths) < LEAST_EPISODES:
        problems.append(f"the log has only {len(lengths)} episodes")
    unfinished = _unfinished(log, steps)
    missing = unfinished.sum() * lengths[~unfinished].mean()
    if log.batch("steps") is not None:  # An episode may have begun before the log did.
        missing += log.batch("steps")[steps.firsts].sum()
    share = missing / lengths.sum()
    if share > _MOST_MISSING:
        problems.append("too many of its episodes are unfinished, or lack their first rows")
    return float(share * np.sqrt(np.mean(np.square(steps.returns())))), problems


def dropped_rows(log: Log, steps: Transitions) -> tuple[float, list[str]]:
    """How far off a return may be if the rows that missing="drop" left out can pay any reward, and the problems."""
    if (dropped := log.dropped) is None:
        return 0.0, []
    problems = []
    if dropped.uneven:
        pass  # `Transitions.doubts` names it.
    elif dropped.unrewarded > _MOST_UNREWARDED:
        advice = "if empty means that nothing was earned, fill in 0 with missing={column: 0}"
        problems.append(f"{dropped.unrewarded:.1%} of its rows were dropped for an empty reward: {advice}")
    elif dropped.share > _MOST_MISSING:
        advice = "fill those with missing={column: value}"
        problems.append(f"{dropped.share:.1%} of its rows were dropped for an empty cell: {advice}")
    least, most = reward_range(log, steps)
    return max(dropped.share, dropped.unrewarded) * (most - least) * (steps.elapsed[steps.lasts] + 1).mean(), problems


def reward_range(log: Log, steps: Transitions) -> tuple[float, float]:
    """The least and the most that a step is known to pay, dropped rows included."""
    rewards = np.append(steps.rewards, [log.dropped.least, log.dropped.most] if log.dropped else [])
    return float(rewards.min()), float(rewards.max())


def time_limits(steps: Transitions, generator: np.random.Generator) -> np.ndarray:
    """For each episode, after how many steps the log would have cut it off.

    One that really ended might have lasted longer under another policy, so its limit is drawn from the limits that it
    had not yet met. Their distribution is Kaplan and Meier's.
    """
    lengths, ended = steps.elapsed[steps.lasts] + 1, steps.terminated[steps.lasts]
    cut = np.bincount(lengths, ~ended)
    longer = len(lengths) - np.cumsum(np.bincount(lengths))
    uncut = np.cumprod(1 - cut / np.maximum(cut + longer, 1))
    drawn = np.searchsorted(-uncut, -uncut[lengths - 1] * generator.random(len(lengths)), "right")
    return np.where(ended, np.minimum(drawn, lengths.max()), lengths)


def _unfinished(log: Log, steps: Transitions) -> np.ndarray:
    """The episodes that were still under way, in a log whose others show how an episode finishes."""
    lengths, ended = steps.elapsed[steps.lasts] + 1, steps.terminated[steps.lasts]
    truncated, longest = log.batch("truncated"), lengths == lengths.max()
    if truncated is not None and (finished := ended | truncated[steps.lasts]).any():
        return ~finished
    if longest.sum() >= LEAST_EPISODES and ended[longest].all():
        return ~ended
    return np.zeros(len(lengths), bool)
