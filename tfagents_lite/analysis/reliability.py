"""Checks of a log that an estimate rests on: its propensities, its episodes, and what its states leave out."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from tfagents_lite.analysis import subgroups
from tfagents_lite.analysis.estimators import Decisions, Doubt, Finding
from tfagents_lite.log_models.ensemble import LogModel
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions

_LEAST_EPISODES, _MOST_MISSING = 10, 0.05
_MOST_UNREWARDED = 0.01
"""Less, since a reward that was never logged may be unlike any that was."""
_LATEST_SHARES = (0.5, 0.25, 0.1, 0.04)
_LAGS = (1, 3, 10, 30)
_SUSPECT, _FALSE_ALARMS = 2.0, 0.002
"""A change of so many standard errors widens the interval. One that chance gives this rarely clears the flag."""
_LEAST_CHANGE = 0.05
"""In standard deviations. In a system without noise, the model's own small errors are significant too."""

_Regressor = tuple[np.ndarray, float]
"""A centred value for each row, and its value where the estimate has to hold."""


def wrong_propensities(
    model: LogModel, decisions: Decisions, propensities: np.ndarray, rows: np.ndarray
) -> Iterator[Doubt]:
    """With true propensities, the weights of the policy's actions average 1 in any group of the counted `rows`."""
    weights = decisions.matches[rows] / propensities[rows]
    # A group in which the action is rare may have drawn it never, and then its own spread is too small.
    variances = np.maximum(np.exp(-np.maximum(decisions.log_probs[rows], -7)) - 1, weights.var())
    return wrong_weights(weights, variances, lambda: subgroups.columns_of(model, decisions, rows))


def wrong_weights(
    weights: np.ndarray, variances: np.ndarray, columns: Callable[[], subgroups.Columns]
) -> Iterator[Doubt]:
    """Each weight has at least its one of `variances`."""
    if not weights.any():
        return
    advice = "so the propensities are wrong, or the log never takes some of the policy's actions"
    mean = weights.mean()
    if abs(mean - 1) > 0.05 + 4 * weights.std() / len(weights) ** 0.5:
        yield Doubt(f"the importance weights average {mean:.2f} in place of 1, {advice}")
        return
    if group := subgroups.off_centre(columns(), weights - mean, variances):
        yield Doubt(
            f"the importance weights average {weights[group.rows].mean():.2f} in place of 1 in a group of rows that is "
            f"marked by {' and '.join(group.names)}, {advice}"
        )


def flaws(log: Log, steps: Transitions) -> Iterator[Doubt]:
    """Of the log itself, whatever the policy and the method."""
    yield from incomplete_episodes(log, steps)
    yield from dropped_rows(log, steps)
    yield from (Doubt(sentence.rstrip(".")) for sentence in steps.doubts(log))


def incomplete_episodes(log: Log, steps: Transitions) -> Iterator[Doubt]:
    lengths, ended = steps.elapsed[steps.lasts] + 1, steps.terminated[steps.lasts]
    # With no ids, rows that lead to each other show their episodes only if these break off at one time limit.
    if log.episodes is None and (lengths[:-1][~ended[:-1]] < max(lengths.max(), 2)).any():
        advice = "give episode=... to the table's reader or to act, or episodes=... to from_arrays"
        yield Doubt(f"its rows do not all end an episode, and their episodes are unknown: {advice}")
        return
    if len(lengths) < _LEAST_EPISODES:
        yield Doubt(f"the log has only {len(lengths)} episodes")
    # An episode is known to be still under way only if others show how one finishes.
    truncated, longest, unfinished = log.batch("truncated"), lengths == lengths.max(), np.zeros_like(ended)
    if truncated is not None and (finished := ended | truncated[steps.lasts]).any():
        unfinished = ~finished
    elif longest.sum() >= _LEAST_EPISODES and ended[longest].all():
        unfinished = ~ended
    missing = unfinished.sum() * lengths[~unfinished].mean()
    if log.batch("steps") is not None:  # An episode may have begun before the log did.
        missing += log.batch("steps")[steps.firsts].sum()
    share = missing / lengths.sum()
    yield Doubt(slack=float(share * np.sqrt(np.mean(np.square(steps.returns())))))
    if share > _MOST_MISSING:
        yield Doubt("too many of its episodes are unfinished, or lack their first rows")


def dropped_rows(log: Log, steps: Transitions) -> Iterator[Doubt]:
    """The rows that missing="drop" left out may have paid any reward."""
    if (dropped := log.dropped) is None:
        return
    (least, most), lengths = reward_range(log, steps), steps.elapsed[steps.lasts] + 1
    yield Doubt(slack=max(dropped.share, dropped.unrewarded) * (most - least) * lengths.mean())
    if dropped.uneven:
        return  # `Transitions.doubts` names it.
    if dropped.unrewarded > _MOST_UNREWARDED:
        advice = "if empty means that nothing was earned, fill in 0 with missing={column: 0}"
        advice = "if silence means that nothing was earned, give rl.Journal a default_reward" if log.journal else advice
        yield Doubt(f"{dropped.unrewarded:.1%} of its rows were dropped for an empty reward: {advice}")
    elif dropped.share > _MOST_MISSING:
        advice = "fill those with missing={column: value}"
        yield Doubt(f"{dropped.share:.1%} of its rows were dropped for an empty cell: {advice}")


def reward_range(log: Log, steps: Transitions) -> tuple[float, float]:
    """The least and the most that a step is known to pay, dropped rows included."""
    rewards = np.append(steps.rewards, [log.dropped.least, log.dropped.most] if log.dropped else [])
    return float(rewards.min()), float(rewards.max())


class _Changes(NamedTuple):
    """How a model's errors change from the log's mean to where the estimate has to hold, `[regressors, columns]`."""

    sizes: np.ndarray
    scores: np.ndarray
    """In standard errors."""

    @property
    def suspected(self) -> float:
        """The size of the clearest change, if it is clear enough."""
        return float(self.sizes.flat[self.scores.argmax()]) if self.scores.max() > _SUSPECT else 0.0

    def certain(self, least: float) -> bool:
        return bool(((self.scores > stats.norm.isf(_FALSE_ALARMS / 2 / self.scores.size)) & (self.sizes > least)).any())


def drift(model: LogModel, times: np.ndarray, finding: Finding, ratios: np.ndarray) -> Iterator[Doubt]:
    """Whether the model's errors depend on the time. The slack lets the interval hold the return at the log's end.

    A change shows in the errors of all rows, or in those of the rows that `ratios` pick for being like the policy's.
    """
    steps, drifting = model.steps, []
    length = len(times) / len(steps.firsts)
    # The estimate's own terms also show episodes that start in other states than they used to.
    slack = _contributions_over_time(steps, times, finding).suspected
    for weights in (np.ones(len(times)), ratios):
        rewards = _over_time(model.reward_errors[:, None], weights, times, steps.episodes)
        slack = max(slack, rewards.suspected * length if weights is ratios else 0)
        if rewards.certain(finding.standard_error / length):
            drifting.append("what an action earns")
        if not steps.is_one_step:
            rows, errors = model.state_errors
            if _over_time(errors, weights[rows], times[rows], steps.episodes[rows]).certain(_LEAST_CHANGE):
                drifting.append("what an action leads to")
    yield Doubt(slack=slack)
    for what in dict.fromkeys(drifting):
        yield Doubt(f"{what} drifts with the order of the rows: use only the latest, or put the cause in the state")


def drifting_returns(steps: Transitions, times: np.ndarray, finding: Finding) -> Iterator[Doubt]:
    """`drift`, where there is no model: only the estimate's own terms can show it."""
    changes = _contributions_over_time(steps, times, finding)
    yield Doubt(slack=changes.suspected)
    if changes.certain(finding.standard_error):
        yield Doubt("what the policy earns drifts with the order of the rows: use only the latest")


def drifting_gain(steps: Transitions, times: np.ndarray, gain: Finding) -> Iterator[Doubt]:
    """A drift that moves both policies alike leaves their difference as it is."""
    if _contributions_over_time(steps, times, gain).certain(gain.standard_error):
        yield Doubt("the gain drifts with the order of the rows: use only the latest")


def _contributions_over_time(steps: Transitions, times: np.ndarray, finding: Finding) -> _Changes:
    starts = times[steps.firsts[finding.episodes]]
    return _over_time(finding.contributions[:, None], np.ones(len(starts)), starts, finding.episodes)


def hidden_state(model: LogModel, decisions: Decisions, finding: Finding) -> Iterator[Doubt]:
    """Whether the errors depend on earlier actions. A simulation misses a late effect that the state does not carry."""
    steps, (rows, errors) = model.steps, model.state_errors
    length, regressors = len(steps.rewards) / len(steps.firsts), list(_departures(model, decisions))
    problem = (
        "depends on earlier actions, which the state does not show: add columns for them, or for what they depend on"
    )
    rewards = _changes(model.reward_errors[:, None], np.ones(len(steps.rewards)), regressors, steps.episodes)
    yield Doubt(slack=rewards.suspected * length)
    if rewards.certain((finding.standard_error + sum(doubt.slack for doubt in finding.doubts)) / length):
        yield Doubt(f"what an action earns {problem}")
    sampled = [(values[rows], target) for values, target in regressors]
    if _changes(errors, np.ones(len(rows)), sampled, steps.episodes[rows]).certain(_LEAST_CHANGE):
        yield Doubt(f"what an action leads to {problem}")


def _departures(model: LogModel, decisions: Decisions) -> Iterator[_Regressor]:
    """How far an episode's last few actions were from the policy's: in its usual direction, and in any."""
    steps, rows = model.steps, np.arange(len(decisions.known))
    differences = np.asarray(model.action_features(steps.actions) - model.action_features(decisions.actions), float)
    for distances in (differences @ differences.mean(axis=0), np.linalg.norm(differences, axis=1)):
        sums = np.append(0, distances.cumsum())
        for lag in _LAGS:
            recent = sums[rows] - sums[np.maximum(rows - lag, steps.firsts[steps.episodes])]
            usual = np.bincount(steps.elapsed, recent) / np.maximum(np.bincount(steps.elapsed), 1)
            yield recent - usual[steps.elapsed], -recent.mean()


def _over_time(values: np.ndarray, weights: np.ndarray, times: np.ndarray, episodes: np.ndarray) -> _Changes:
    """Regresses on the time, and on steps near its end."""
    ranks = stats.rankdata(times) / len(times)
    shapes = (ranks, *(np.float64(ranks > 1 - share) for share in _LATEST_SHARES))
    centred = [shape - weights @ shape / (weights.sum() or 1) for shape in shapes]
    return _changes(values, weights, [(shape, shape.max()) for shape in centred], episodes)


def _changes(
    values: np.ndarray, weights: np.ndarray, regressors: Iterable[_Regressor], episodes: np.ndarray
) -> _Changes:
    """Regresses weighted `values` `[N, columns]` on each regressor alone. Episodes are independent."""
    weights = weights / (weights.sum() or 1)
    values = values - weights @ values
    sizes, scores = [], []
    for shape, target in regressors:
        spread = weights @ shape**2
        # The sum of these times the values is the fitted value at the target.
        shares = weights * shape * target / spread if spread > 1e-12 else 0 * shape
        terms = np.stack([np.bincount(episodes, shares * column) for column in values.T], axis=1)
        # A few rows can all miss a rare reward, and then their own spread is too small.
        variance = np.maximum(np.square(terms).sum(axis=0), np.square(shares).sum() * (weights @ values**2))
        sizes.append(np.abs(terms.sum(axis=0)))
        scores.append(sizes[-1] / np.sqrt(variance + 1e-30))
    return _Changes(np.array(sizes), np.array(scores))
