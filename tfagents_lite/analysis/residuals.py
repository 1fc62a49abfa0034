"""Whether a model's errors depend on what it is not told: the time, or the episode's earlier actions."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from tfagents_lite.analysis.evidence import Decisions
from tfagents_lite.analysis.weighting import Finding, predicted_rewards
from tfagents_lite.learning.log_model import LogModel
from tfagents_lite.logs.transitions import Transitions

_LATEST_SHARES = (0.5, 0.25, 0.1, 0.04)
_LAGS = (1, 3, 10, 30)
_SUSPECT, _FALSE_ALARMS = 2.0, 0.002
"""A change of so many standard errors widens the interval. One that chance gives this rarely clears the flag."""
_LEAST_CHANGE = 0.05
"""In standard deviations. In a system without noise, the model's own small errors are significant too."""
_MOST_ROWS = 50_000

_Regressor = tuple[np.ndarray, float]
"""A centred value for each row, and its value where the estimate has to hold."""


class _Changes(NamedTuple):
    """From the log's mean to where the estimate has to hold, `[regressors, columns]`."""

    sizes: np.ndarray
    scores: np.ndarray
    """In standard errors."""

    @property
    def suspected(self) -> float:
        """The size of the clearest change, if it is clear enough."""
        return float(self.sizes.flat[self.scores.argmax()]) if self.scores.max() > _SUSPECT else 0.0

    def certain(self, least: float) -> bool:
        return bool(((self.scores > stats.norm.isf(_FALSE_ALARMS / 2 / self.scores.size)) & (self.sizes > least)).any())


def drift(model: LogModel, times: np.ndarray, finding: Finding, ratios: np.ndarray) -> tuple[float, list[str]]:
    """How much to widen the interval so that it holds the return at the log's end, and the problems.

    A change shows in the errors of all rows, or in those of the rows that `ratios` pick for being like the policy's.
    """
    steps, rows, problems = model.steps, model.sample[:_MOST_ROWS], []
    length, starts = len(times) / len(steps.firsts), times[steps.firsts[finding.episodes]]
    # This one also sees episodes that start in other states than they used to.
    slack = _over_time(finding.contributions[:, None], np.ones(len(starts)), starts, finding.episodes).suspected
    for weights in (np.ones(len(times)), ratios):
        rewards = _over_time(model.derived(_reward_errors), weights, times, steps.episodes)
        slack = max(slack, rewards.suspected * length if weights is ratios else 0)
        if rewards.certain(finding.error / length):
            problems.append("what an action earns")
        if not steps.is_one_step:
            states = _over_time(model.derived(_state_errors), weights[rows], times[rows], steps.episodes[rows])
            if states.certain(_LEAST_CHANGE):
                problems.append("what an action leads to")
    advice = "use only the latest, or put the cause in the state"
    return slack, [f"{what} drifts with the order of the rows: {advice}" for what in dict.fromkeys(problems)]


def hidden_state(model: LogModel, decisions: Decisions, finding: Finding) -> tuple[float, list[str]]:
    """The same for a simulation's blind spot: an action's late effect, if no column of the state carries it."""
    steps, rows, problems = model.steps, model.sample[:_MOST_ROWS], []
    length, regressors = len(steps.rewards) / len(steps.firsts), list(_departures(model, decisions))
    rewards = _changes(model.derived(_reward_errors), np.ones(len(steps.rewards)), regressors, steps.episodes)
    if rewards.certain((finding.error + finding.slack) / length):
        problems.append("what an action earns")
    sampled = [(values[rows], target) for values, target in regressors]
    if _changes(model.derived(_state_errors), np.ones(len(rows)), sampled, steps.episodes[rows]).certain(_LEAST_CHANGE):
        problems.append("what an action leads to")
    advice = "add columns for them, or for what they depend on"
    problems = [f"{what} depends on earlier actions, which the state does not show: {advice}" for what in problems]
    return rewards.suspected * length, problems


def _reward_errors(model: LogModel) -> np.ndarray:
    return (model.steps.rewards - predicted_rewards(model, model.steps.actions))[:, None]


def _state_errors(model: LogModel) -> np.ndarray:
    return model.held_out(model.errors, model.sample[:_MOST_ROWS])


def _departures(model: LogModel, decisions: Decisions) -> Iterator[_Regressor]:
    """How far an episode's last few actions were from the policy's: in its usual direction, and in any."""
    steps = model.steps
    differences = np.asarray(model.action_features(steps.actions) - model.action_features(decisions.actions), float)
    for distances in (differences @ differences.mean(axis=0), np.linalg.norm(differences, axis=1)):
        for lag in _LAGS:
            recent = _sum_before(distances, lag, steps)
            usual = np.bincount(steps.elapsed, recent) / np.maximum(np.bincount(steps.elapsed), 1)
            yield recent - usual[steps.elapsed], -recent.mean()


def _sum_before(values: np.ndarray, lag: int, steps: Transitions) -> np.ndarray:
    """Over up to `lag` earlier rows of each row's episode."""
    sums, rows = np.append(0, values.cumsum()), np.arange(len(values))
    return sums[rows] - sums[np.maximum(rows - lag, steps.firsts[steps.episodes])]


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
