"""What a policy would earn, from a log of another policy's steps."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.analysis import estimators, gains, readable, reliability
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.estimators import Decisions, Doubt, Finding
from tfagents_lite.analysis.evidence import Evidence, VectorEvidence
from tfagents_lite.analysis.exported import Exported
from tfagents_lite.analysis.list_estimates import ListEvidence, spaces_with_lists
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.logs.log import Log

METHODS = ("auto", "ips", "snips", "doubly_robust", "model")
_FLATTERED = Doubt("the agent learnt from this log, so the weights flatter it: use rows that it has not seen")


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


@dataclasses.dataclass(frozen=True)
class Gain(Estimate):
    """How much more the policy would earn than the old one. `coverage` is the lesser of theirs, where rows in which
    they act alike count as covered. `in_sample` says whether either learnt from the log.

    Attributes:
        differing: the share of the episodes in which they act differently.
        left_out: how many of a journal's first rows do not count, since the policy learnt from them.
    """

    differing: float = 0.0
    left_out: int = 0

    @property
    def is_better(self) -> bool:
        """Whether the log shows, reliably, that the policy earns more."""
        return self.reliable and self.low > 0

    def __str__(self) -> str:
        mean, low, high, logged = map(readable, (self.mean, self.low, self.high, self.logged))
        text = f"Estimated gain {mean} (95%: {low} to {high}), where the log earned {logged}. The policies differ in "
        text += f"{100 * self.differing:.3g}% of the episodes. Coverage {self.coverage:.0%}, method {self.method}."
        if self.left_out:
            text += f" The journal's first {self.left_out:,} rows are left out, as the new policy learnt from them."
        if not self.reliable:
            return f"{text} NOT RELIABLE: {'; '.join(self.problems)}."
        if self.in_sample and self.differing:
            text += " The old policy learnt from this log, so the gain may be higher than estimated."
        if self.is_better:
            return f"{text} Reliably better."
        return f"{text} Reliably worse." if self.high < 0 else f"{text} Not shown to be better."


def estimate_value(
    policy: Any, log: Log, *, against: Any = None, method: str = "auto", seed: int | None = None, candidates: Any = None
) -> Estimate:
    """Estimates the policy's `evaluate().mean` without running it. It warns if the log cannot tell.

    Args:
        policy: an agent, which acts greedily; "random"; or a function from a row to an action. A table's row is a
            dict, and the action a value or a dict of columns.
        log: an `rl.Log` with rewards.
        against: an old policy, to get the difference as an `rl.Gain`. It may also be "logged", for the policy that
            made the log; or the path of an exported version, or of a folder of them, for the newest.
        method: "ips" and "snips" weight the logged rewards by their propensities, plainly or self-normalised.
            "doubly_robust" corrects a model of one-step episodes with such weights, and estimates them if there are
            none. "model" plays longer episodes in an ensemble, which takes no lists. "auto" chooses.
        seed: of the models and the simulated episodes. None is 0, so that policies are judged alike.
        candidates: for "random" or a function, the list that the action picks from, or False. An agent knows its own.
    """
    checks.instance(Log, "an rl.Log")("log", log)
    method, seed = checks.one_of(*METHODS)("method", method), checks.optional(checks.integer(0))("seed", seed) or 0
    if log.rewards is None:
        raise ValueError("estimate_value needs rewards, and this log has none: name them with reward=...")
    if _is_path(policy) or policy == "logged":
        raise TypeError(f'policy must be an agent, "random" or a function, not {policy!r}. Only against takes more.')
    policies, rows = {"policy": policy}, len(log)
    if against is not None:
        policies["against"] = Exported(against) if _is_path(against) else against
        if isinstance(policy, Agent):
            log = log.after(policy.learnt_rows(log)) or log

    with_lists = spaces_with_lists(list(policies.values()), log, candidates)
    env_spaces = with_lists or EnvSpaces(log.observation_space, log.action_space)
    players = [Candidate(given, log, env_spaces, seed, name) for name, given in policies.items()]
    evidence = (ListEvidence if with_lists else VectorEvidence)(log, env_spaces, method, seed)
    decisions = [evidence.decide(player) for player in players]
    in_sample = [isinstance(given, Agent) and given.has_learnt_from(log) for given in policies.values()]
    if method == "auto":
        method = evidence.best_method(decisions, in_sample[0])
    if against is None:
        estimate, question = _value(evidence, decisions[0], method, in_sample[0]), "what the policy would earn"
    else:
        gain = _gain(evidence, decisions, method, in_sample)
        estimate, question = dataclasses.replace(gain, left_out=rows - len(log)), "which policy is better"
    if estimate.problems:
        warnings.warn(f"This log cannot tell {question}: {'; '.join(estimate.problems)}.", stacklevel=2)
    return estimate


def _is_path(given: Any) -> bool:
    if isinstance(given, str):
        return given not in ("random", "logged") and (os.sep in given or os.path.exists(given))
    return isinstance(given, os.PathLike)


def _value(evidence: Evidence, decisions: Decisions, method: str, in_sample: bool) -> Estimate:
    log, steps, rows = evidence.log, evidence.steps, np.ones(len(evidence.log), bool)
    finding = evidence.find(decisions, method, rows, in_sample)
    covered, doubts = _doubts(evidence, decisions, finding, method, rows)
    if finding.weights is not None:
        doubts += estimators.too_few(estimators.effective(finding.weights), "this policy")
    if in_sample and isinstance(evidence, ListEvidence):
        doubts.append(_FLATTERED)
    doubts += reliability.flaws(log, steps)
    if log.times is not None:
        doubts += evidence.drift(decisions, finding, log.times)
    # In one step, no policy is known to earn less than the least reward, or more than the most.
    bounds = reliability.reward_range(log, steps) if steps.is_one_step else (-np.inf, np.inf)
    margin = estimators.margin_of_error(finding, len(steps.firsts))
    found = _interval(evidence, finding, (margin, margin), doubts, bounds)
    return Estimate(**found, coverage=covered, method=method, in_sample=in_sample)


def _gain(evidence: Evidence, both: list[Decisions], method: str, in_sample: list[bool]) -> Gain:
    log, steps, (new, old) = evidence.log, evidence.steps, both
    differs = gains.differing_rows(new, old, evidence)
    about: dict[str, Any] = {"method": method, "in_sample": any(in_sample)}
    # In longer episodes, a step in which the two act alike matters if one of them comes to it more often.
    among = differs if steps.is_one_step else np.ones(len(log), bool)
    ours, theirs = (evidence.find(decisions, method, among) for decisions in both)
    if not differs.any() and (method != "model" or np.array_equal(ours.contributions, theirs.contributions)):
        return Gain(0.0, 0.0, 0.0, float(steps.returns().mean()), coverage=1.0, reliable=True, **about)
    if method == "model":
        finding, share, margins = gains.simulated(ours, theirs, evidence)
    else:
        finding, share, margins = gains.weighted(ours, theirs, evidence.weights(new), differs, evidence)

    covered, doubts = 1.0, [_FLATTERED] if in_sample[0] else []
    for name, decisions, own in (("new", new, ours), ("old", old, theirs)):
        if not decisions.candidate.is_logged:
            own_share, own_doubts = _doubts(evidence, decisions, own, method, among)
            if method == "model" and log.times is not None:
                own_doubts += evidence.drift(decisions, own, log.times)
            covered, weight = min(covered, own_share), 1 if steps.is_one_step else share
            doubts += [Doubt(x.problem and f"for the {name} policy, {x.problem}", weight * x.slack) for x in own_doubts]
    doubts += [*finding.doubts, *reliability.flaws(log, steps), Doubt(slack=1e-9 * np.abs(steps.rewards).max())]
    if log.times is not None:
        doubts += reliability.drifting_gain(steps, log.times, finding)
    least, most = reliability.reward_range(log, steps)
    widest = most - least if steps.is_one_step else (max(most, 0) - min(least, 0)) * float(steps.elapsed.max() + 1)
    found = _interval(evidence, finding, margins, doubts, (-widest, widest))
    if in_sample[1]:  # The old policy is flattered by an unknown amount, so only the lower end holds.
        found["high"] = max(found["high"], share * widest)
    return Gain(**found, coverage=covered, differing=share, **about)


def _doubts(
    evidence: Evidence, decisions: Decisions, finding: Finding, method: str, among: np.ndarray
) -> tuple[float, list[Doubt]]:
    """The policy's coverage, and all that is in doubt about it alone."""
    covered, doubts = evidence.support(decisions, finding, method, among)
    if any(doubt.problem for doubt in doubts):
        unknown = decisions.candidate.unknown_labels.items()
        doubts += [Doubt(f"it has no action for rows whose {column!r} is {label!r}") for column, label in unknown]
    return covered, [*doubts, *finding.doubts]


def _interval(
    evidence: Evidence, finding: Finding, margins: tuple[float, float], doubts: list[Doubt], bounds: tuple[float, float]
) -> dict[str, Any]:
    """The fields of an estimate that say how far it can be trusted."""
    mean, returns = float(finding.contributions.mean()), evidence.steps.returns()
    below, above = (float(margin + sum(doubt.slack for doubt in doubts)) for margin in margins)
    problems = tuple(doubt.problem for doubt in doubts if doubt.problem)
    if not problems and not (below + above) / 2 <= max(0.5 * abs(returns.mean()), returns.std()):
        problems = ("the interval is too wide to be of use",)
    low, high = max(mean - below, min(bounds[0], mean)), min(mean + above, max(bounds[1], mean))
    trust = {"reliable": not problems, "problems": problems}
    return {"mean": mean, "low": low, "high": high, "logged": float(returns.mean()), **trust}
