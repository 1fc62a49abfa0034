"""What a policy would earn, from a log of another policy's steps."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.analysis import weighting
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.figures import readable
from tfagents_lite.analysis.simulated import LEAST_COVERAGE, simulate
from tfagents_lite.learning.log_model import LogModel
from tfagents_lite.learning.support import Support
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.logs.transitions import fingerprint

METHODS = ("auto", "ips", "snips", "doubly_robust", "model")
_LEAST_EPISODES, _ROWS_FOR_COVERAGE = 10, 20_000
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
        text += " The agent learnt from this log: rows that it has not seen are a fairer test." * self.in_sample
        return text + ("" if self.reliable else f" NOT RELIABLE: {'; '.join(self.problems)}.")


def estimate_value(policy: Any, log: Log, *, method: str = "auto", seed: int | None = None) -> Estimate:
    """Estimates the policy's `evaluate().mean` without running it. It warns if the log cannot tell.

    Args:
        policy: an agent, which acts greedily; "random"; or a function from a row to an action. A table's row is a
            dict, and the action a value or a dict of columns.
        log: an `rl.Log` with rewards.
        method: "ips" and "snips" weight the logged rewards by their propensities, plainly or self-normalised.
            "doubly_robust" corrects a model of one-step episodes with such weights, and estimates them if there are
            none. "model" plays longer episodes in an ensemble. "auto" chooses.
        seed: of the models and the simulated episodes. None is 0, so that policies are judged alike.
    """
    checks.instance(Log, "an rl.Log")("log", log)
    method, seed = checks.one_of(*METHODS)("method", method), checks.optional(checks.integer(0))("seed", seed) or 0
    if log.rewards is None:
        raise ValueError("estimate_value needs rewards, and this log has none: name them with reward=...")
    has_propensities = log.propensities is not None and weighting.is_countable(log.action_space)
    if method in ("ips", "snips") and not has_propensities:
        raise ValueError(f"{method} needs a log with propensities, and actions that are choices or whole numbers.")
    generator = np.random.default_rng(seed)
    candidate, model = Candidate(policy, log, generator), LogModel.of(log, seed)
    steps, support = model.steps, Support(model)
    if method in ("doubly_robust", "model") and steps.is_one_step != (method == "doubly_robust"):
        raise ValueError(
            'Of the two methods with a model, "doubly_robust" is for one-step episodes and "model" for longer.'
        )

    every_row = steps.is_one_step or has_propensities
    rows = np.arange(len(log)) if every_row else model.sample[:_ROWS_FOR_COVERAGE]
    chosen, known = candidate.act(*pick_rows((steps.observations, steps.masks), rows))
    coverage, weights = _coverage(support, model, rows, chosen, known), None
    if has_propensities:
        ratios = known * weighting.chances(candidate, chosen, steps, log.action_space) / log.propensities
        weights = weighting.cumulative(ratios, steps)
    in_sample = isinstance(policy, Agent) and fingerprint(log) in policy._state.log_prints
    if method == "auto":
        weighs = weights is not None and weighting.effective(weights[steps.lasts]) >= _ENOUGH_TO_WEIGHT
        method = "doubly_robust" if steps.is_one_step else "snips" if weighs and not in_sample else "model"
    if method == "model":
        finding = simulate(candidate, model, support, generator)
    elif method == "doubly_robust":
        finding = weighting.doubly_robust(candidate, chosen, model, weights, in_sample)
    else:
        assert weights is not None
        finding = weighting.importance_sampling(weights, steps, method == "snips", generator)

    estimate = _judged(finding, model, coverage, method, in_sample, list(steps.doubts(log)))
    if not estimate.reliable:
        warnings.warn(f"This log cannot tell what the policy would earn: {'; '.join(estimate.problems)}.", stacklevel=2)
    return estimate


def _coverage(support: Support, model: LogModel, rows: np.ndarray, chosen: Any, known: np.ndarray) -> float:
    def strangeness(at: np.ndarray) -> tf.Tensor:
        observations, masks = pick_rows((model.steps.observations, model.steps.masks), rows[at])
        return support.strangeness(observations, pick_rows(chosen, at), tf.nest.map_structure(tf.constant, masks))

    places = np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_FOR_COVERAGE)).astype(np.int64)
    return float(np.mean((weighting.in_chunks(strangeness, places) <= 1) & known[places]))


def _judged(
    finding: weighting.Finding, model: LogModel, coverage: float, method: str, in_sample: bool, doubts: list[str]
) -> Estimate:
    returns, problems = model.steps.returns(), [*finding.problems, *(doubt.rstrip(".") for doubt in doubts)]
    if coverage < LEAST_COVERAGE:
        problems.insert(0, f"the log supports its action in only {coverage:.0%} of the logged states")
    if len(returns) < _LEAST_EPISODES:
        problems.append(f"the log has only {len(returns)} episodes")
    reach = float(stats.t.ppf(0.975, max(len(returns) - 1, 1))) * finding.error + finding.slack
    if not reach <= max(0.5 * abs(returns.mean()), returns.std()):
        problems.append("the interval is too wide to be of use")
    low, high = finding.mean - reach, finding.mean + reach
    if model.steps.is_one_step:  # No policy is known to earn less than the least reward, or more than the most.
        low, high = max(low, min(returns.min(), finding.mean)), min(high, max(returns.max(), finding.mean))
    figures = map(float, (finding.mean, low, high, returns.mean(), coverage))
    return Estimate(*figures, not problems, method, in_sample, tuple(problems))  # type: ignore[call-arg, arg-type]
