"""Whether the system changed while it was logged, so that its past does not tell what a policy would earn now."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from tfagents_lite.analysis.weighting import Finding, predicted_rewards
from tfagents_lite.learning.log_model import LogModel

_LATEST_SHARES = (0.5, 0.25, 0.1, 0.04)
_SUSPECT, _FALSE_ALARMS = 2.0, 0.002
"""A change of so many standard errors widens the interval. One that chance gives this rarely clears the flag."""
_LEAST_CHANGE = 0.05
"""In standard deviations. In a system without noise, the model's own small errors are significant too."""
_MOST_ROWS = 50_000


class _Changes(NamedTuple):
    """From the whole log to its end, for each way to weigh the end and each column: `[ways, columns]`."""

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

    The models are not told the time, so a change shows in their errors: in those of all rows, or in those of the rows
    that `ratios` pick for being like the policy's.
    """
    steps, problems = model.steps, []
    length, starts = len(times) / len(steps.firsts), times[steps.firsts[finding.episodes]]
    # This one also sees episodes that start in other states than they used to.
    slack = _changes(finding.contributions[:, None], np.ones(len(starts)), starts, finding.episodes).suspected
    rows, reward_errors = model.sample[:_MOST_ROWS], steps.rewards - predicted_rewards(model, steps.actions)
    state_errors = None if steps.is_one_step else model.held_out(model.errors, rows)
    for weights in (np.ones(len(times)), ratios):
        rewards = _changes(reward_errors[:, None], weights, times, steps.episodes)
        slack = max(slack, rewards.suspected * length if weights is ratios else 0)
        if rewards.certain(finding.error / length):
            problems.append("what an action earns")
        if state_errors is not None:
            states = _changes(state_errors, weights[rows], times[rows], steps.episodes[rows])
            if states.certain(_LEAST_CHANGE):
                problems.append("what an action leads to")
    return slack, [
        f"{what} drifts with the order of the rows: use only the latest, or put the cause in the state"
        for what in dict.fromkeys(problems)
    ]


def _changes(values: np.ndarray, weights: np.ndarray, times: np.ndarray, episodes: np.ndarray) -> _Changes:
    """Regresses weighted `values` `[N, columns]` on the time, and on steps near its end. Episodes are independent."""
    ranks = stats.rankdata(times) / len(times)
    weights = weights / (weights.sum() or 1)
    values = values - weights @ values
    sizes, scores = [], []
    for shape in (ranks, *(np.float64(ranks > 1 - share) for share in _LATEST_SHARES)):
        shape = shape - weights @ shape
        spread = weights @ shape**2
        # The sum of these times the values is the fitted value at the log's end.
        shares = weights * shape * shape.max() / spread if spread > 1e-12 else 0 * shape
        terms = np.stack([np.bincount(episodes, shares * column) for column in values.T], axis=1)
        # A few rows can all miss a rare reward, and then their own spread is too small.
        variance = np.maximum(np.square(terms).sum(axis=0), np.square(shares).sum() * (weights @ values**2))
        sizes.append(np.abs(terms.sum(axis=0)))
        scores.append(sizes[-1] / np.sqrt(variance + 1e-30))
    return _Changes(np.array(sizes), np.array(scores))
