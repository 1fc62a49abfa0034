"""What a policy would earn, from a log of another policy's steps."""

import dataclasses
import warnings
from typing import Any

import numpy as np
from scipy import stats

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.analysis import estimators, list_estimates, readable, reliability
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.coverage import coverage
from tfagents_lite.analysis.estimators import Decisions
from tfagents_lite.log_models.ensemble import LogModel
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions

METHODS = ("auto", "ips", "snips", "doubly_robust", "model")
_ENOUGH_TO_WEIGHT = 300
"""With so many effective episodes, weighting is chosen over a model, as it needs no model to be right."""


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The return of an episode as long as the log's, in the log's units.

    Attributes:
        mean: the estimate.
        low: with `high`, its 95% interval.
        logged: the log's own mean return.
        coverage: the share of logged states in which the log supports the policy's action.
        reliable: False if the figure should not be used. `problems` says why.
        in_sample: whether the agent learnt from this log, which can flatter it.
    """

    mean: float
    low: float
    high: float
    logged: float
    coverage: float
    reliable: bool
    method: str
    in_sample: bool = False
    problems: tuple[str, ...] = ()

    def __str__(self) -> str:
        mean, low, high, logged = map(readable, (self.mean, self.low, self.high, self.logged))
        text = f"Estimated return {mean} (95%: {low} to {high}), where the log earned {logged}. "
        text += f"Coverage {self.coverage:.0%}, method {self.method}."
        if self.in_sample:
            text += " The agent learnt from this log: rows that it has not seen are a fairer test."
        return text + ("" if self.reliable else f" NOT RELIABLE: {'; '.join(self.problems)}.")


def estimate_value(
    policy: Any, log: Log, *, method: str = "auto", seed: int | None = None, candidates: Any = None
) -> Estimate:
    """Estimates the policy's `evaluate().mean` without running it. It warns if the log cannot tell.

    Args:
        policy: an agent, which acts greedily; "random"; or a function from a row to an action. A table's row is a
            dict, and the action a value or a dict of columns.
        log: an `rl.Log` with rewards.
        method: "ips" and "snips" weight the logged rewards by their propensities, plainly or self-normalised.
            "doubly_robust" corrects a model of one-step episodes with such weights, and estimates them if there are
            none. "model" plays longer episodes in an ensemble. "auto" chooses. Lists and candidates take the first two.
        seed: of the models and the simulated episodes. None is 0, so that policies are judged alike.
        candidates: for "random" or a function, the list that the action picks from, or False. An agent knows its own.
    """
    checks.instance(Log, "an rl.Log")("log", log)
    method, seed = checks.one_of(*METHODS)("method", method), checks.optional(checks.integer(0))("seed", seed) or 0
    if log.rewards is None:
        raise ValueError("estimate_value needs rewards, and this log has none: name them with reward=...")
    in_sample = isinstance(policy, Agent) and policy.has_learnt_from(log)
    if env_spaces := list_estimates.spaces_with_lists(policy, log, candidates):
        steps, method, finding, covered, doubts = list_estimates.judge(policy, log, env_spaces, method, in_sample, seed)
    else:
        steps, method, finding, covered, doubts = _judge(policy, log, method, in_sample, seed)

    mean, returns = float(finding.contributions.mean()), steps.returns()
    reach = float(_margin_of_error(finding, len(returns)) + sum(doubt.slack for doubt in doubts))
    problems = tuple(doubt.problem for doubt in doubts if doubt.problem)
    if not problems and not reach <= max(0.5 * abs(returns.mean()), returns.std()):
        problems = ("the interval is too wide to be of use",)
    low, high = mean - reach, mean + reach
    if steps.is_one_step:  # No policy is known to earn less than the least reward, or more than the most.
        least, most = reliability.reward_range(log, steps)
        low, high = max(low, min(least, mean)), min(high, max(most, mean))
    if problems:
        warnings.warn(f"This log cannot tell what the policy would earn: {'; '.join(problems)}.", stacklevel=2)
    return Estimate(mean, low, high, float(returns.mean()), covered, not problems, method, in_sample, problems)


def _judge(policy: Any, log: Log, method: str, in_sample: bool, seed: int) -> estimators.Judgement:
    propensities = log.propensities if estimators.is_countable(log.action_space) else None
    if method in ("ips", "snips") and propensities is None:
        raise ValueError(f"{method} needs a log with propensities, and actions that are choices or whole numbers.")
    candidate, model = Candidate(policy, log, seed), LogModel.of(log, seed)
    steps = model.steps
    if method in ("doubly_robust", "model") and steps.is_one_step != (method == "doubly_robust"):
        raise ValueError(
            'Of the two methods with a model, "doubly_robust" is for one-step episodes and "model" for longer.'
        )

    decisions = Decisions(candidate, model)
    if propensities is None:
        ratios = estimators.estimated_ratios(model, decisions)
    else:
        ratios = estimators.chances(model, decisions) / propensities
    weights = estimators.cumulative(ratios, steps)
    if method == "auto":
        method = _best_method(steps, None if propensities is None or in_sample else weights)
    if method == "model":
        finding = estimators.simulate(model, candidate)
    elif method == "doubly_robust":
        finding = estimators.doubly_robust(model, decisions, weights, propensities is not None, in_sample)
    else:
        finding = estimators.importance_sampling(weights, steps, normalized=method == "snips")

    counted = estimators.counted_rows(weights, steps)
    ruled_out = counted & ~decisions.matches & (propensities is not None and propensities > estimators.CERTAIN)
    covered, uncovered = coverage(model, decisions, ruled_out)
    doubts = [uncovered, *finding.doubts]
    if propensities is not None and method != "model":
        doubts += reliability.wrong_propensities(model, decisions, propensities, np.flatnonzero(counted))
    doubts += reliability.flaws(log, steps)
    if model.times is not None:
        doubts += reliability.drift(model, model.times, finding, ratios)
    if method == "model":
        doubts += reliability.hidden_state(model, decisions, finding)
    return estimators.Judgement(steps, method, finding, covered, doubts)


def _best_method(steps: Transitions, weights: np.ndarray | None) -> str:
    if steps.is_one_step:
        return "doubly_robust"
    if weights is None or not steps.is_unbroken:
        return "model"  # A row that was dropped takes its weight with it.
    return "snips" if estimators.effective(weights[steps.lasts]) >= _ENOUGH_TO_WEIGHT else "model"


def _margin_of_error(finding: estimators.Finding, episodes: int) -> float:
    """Half the width of a 95% interval for chance alone."""
    quantile = stats.t.ppf(0.975, max(episodes - 1, 1))
    # Cornish and Fisher's term for skew: with a heavy tail, most logs understate both the mean and its error.
    spread = finding.contributions - finding.contributions.mean()
    quantile += abs(np.sum(spread**3)) / (np.sum(spread**2) ** 1.5 or 1) * (2 * quantile**2 + 1) / 6
    return quantile * finding.standard_error
