"""What a log says of a policy: how like the logged actions its own are, what it would earn, and what is in doubt."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfagents_lite.analysis import estimators, reliability
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.coverage import coverage
from tfagents_lite.analysis.estimators import Decisions, Doubt, Finding
from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.log_models.ensemble import LogModel, Situation
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions

_ENOUGH_TO_WEIGHT = 300
"""With so many effective episodes, weighting is chosen over a model, as it needs no model to be right."""


class Evidence(ABC):
    """A subclass adds the models that its kind of log allows. In all methods, `among` are the rows to judge."""

    steps: Transitions

    def __init__(self, log: Log, env_spaces: EnvSpaces, seed: int) -> None:
        self.log, self.env_spaces, self.seed = log, env_spaces, seed
        self.propensities = log.propensities if estimators.is_countable(env_spaces.action) else None

    def decide(self, candidate: Candidate) -> Decisions:
        decisions = Decisions(candidate, self.steps, self.env_spaces)
        decisions.ratios = np.ones(len(self.log)) if candidate.is_logged else self._ratios(decisions)
        return decisions

    def weights(self, decisions: Decisions) -> np.ndarray:
        return estimators.cumulative(decisions.ratios, self.steps)

    def find(self, decisions: Decisions, method: str, among: np.ndarray, in_sample: bool = False) -> Finding:
        steps = self.steps
        if method == "doubly_robust":
            return self._corrected(decisions, among, in_sample)
        if method == "snips" and steps.is_one_step:  # Its model is the mean reward.
            mean = np.full(len(among), steps.rewards.mean(dtype=np.float64))
            return estimators.doubly_robust(mean, steps.rewards - mean, decisions.ratios, among)
        return estimators.importance_sampling(self.weights(decisions) * among, steps, normalized=method == "snips")

    @abstractmethod
    def best_method(self, decisions: list[Decisions], in_sample: bool) -> str: ...

    @abstractmethod
    def support(
        self, decisions: Decisions, finding: Finding, method: str, among: np.ndarray
    ) -> tuple[float, list[Doubt]]:
        """The share of the rows in which the log supports the policy's action, and the doubts about the policy."""

    @abstractmethod
    def drift(self, decisions: Decisions, finding: Finding, times: np.ndarray) -> Iterator[Doubt]: ...

    @abstractmethod
    def _corrected(self, decisions: Decisions, among: np.ndarray, in_sample: bool) -> Finding:
        """The doubly robust estimate."""

    def _ratios(self, decisions: Decisions) -> np.ndarray:
        assert self.propensities is not None
        is_random = decisions.candidate.is_random
        chances = estimators.uniform_chances(self.steps, self.env_spaces) if is_random else decisions.matches
        return chances.astype(np.float64) / self.propensities

    def _counted(self, decisions: Decisions) -> np.ndarray:
        return estimators.counted_rows(self.weights(decisions), self.steps)

    def _ruled_out(self, decisions: Decisions, counted: np.ndarray) -> np.ndarray:
        """The rows whose propensity says that the policy's action had no chance."""
        return counted & ~decisions.matches & (self.propensities is not None and self.propensities > estimators.CERTAIN)


class VectorEvidence(Evidence):
    """For a log with no lists, of which an ensemble can be learnt."""

    def __init__(self, log: Log, env_spaces: EnvSpaces, method: str, seed: int) -> None:
        super().__init__(log, env_spaces, seed)
        if method in ("ips", "snips") and self.propensities is None:
            raise ValueError(f"{method} needs a log with propensities, and actions that are choices or whole numbers.")
        self._model = LogModel.of(log, seed)
        self.steps = self._model.steps
        if method in ("doubly_robust", "model") and self.steps.is_one_step != (method == "doubly_robust"):
            raise ValueError(
                'Of the two methods with a model, "doubly_robust" is for one-step episodes and "model" for longer.'
            )

    def decide(self, candidate: Candidate) -> Decisions:
        def log_prob(situation: Situation, action: Nest) -> tf.Tensor:
            return model.behaviour(situation).log_prob(model.codec.from_env(action))

        model, decisions = self._model, super().decide(candidate)
        log_probs = model.held_out(log_prob, model.situations, decisions.actions)
        decisions.log_probs = np.where(decisions.known, log_probs, ILLEGAL)
        return decisions

    def best_method(self, decisions: list[Decisions], in_sample: bool) -> str:
        if self.steps.is_one_step:
            return "doubly_robust"
        if self.propensities is None or in_sample or not self.steps.is_unbroken:
            return "model"  # A row that was dropped takes its weight with it.
        least = min(estimators.effective(self.weights(x)[self.steps.lasts]) for x in decisions)
        return "snips" if least >= _ENOUGH_TO_WEIGHT else "model"

    def find(self, decisions: Decisions, method: str, among: np.ndarray, in_sample: bool = False) -> Finding:
        if method == "model":
            return estimators.simulate(self._model, decisions.candidate)
        return super().find(decisions, method, among, in_sample)

    def support(
        self, decisions: Decisions, finding: Finding, method: str, among: np.ndarray
    ) -> tuple[float, list[Doubt]]:
        model, counted = self._model, self._counted(decisions) & among
        ruled_out, doubts = self._ruled_out(decisions, counted), list[Doubt]()
        covered, uncovered = coverage(model, decisions, ruled_out, among, self.propensities)
        if method == "model":
            doubts += reliability.hidden_state(model, decisions, finding)
        elif self.propensities is not None:
            doubts += reliability.wrong_propensities(model, decisions, self.propensities, np.flatnonzero(counted))
        return covered, [uncovered, *doubts]

    def drift(self, decisions: Decisions, finding: Finding, times: np.ndarray) -> Iterator[Doubt]:
        return reliability.drift(self._model, times, finding, decisions.ratios)

    def _ratios(self, decisions: Decisions) -> np.ndarray:
        if self.propensities is None:
            return estimators.estimated_ratios(self._model, decisions)
        return super()._ratios(decisions)

    def _corrected(self, decisions: Decisions, among: np.ndarray, in_sample: bool) -> Finding:
        model = self._model
        rewards_of = functools.partial(model.held_out, model.rewards, model.situations)
        expected = estimators.expected_rewards(rewards_of, decisions, self.steps)
        finding = estimators.doubly_robust(expected, model.reward_errors, decisions.ratios, among)
        if decisions.candidate.is_logged:
            return finding
        if not estimators.is_countable(self.env_spaces.action):
            finding = estimators.with_model_error(finding, model, decisions)
        correction = float(np.mean(finding.weights * finding.errors))
        if in_sample and correction > 0:  # The policy may have learnt which rows were lucky, which the model has not.
            return finding._replace(contributions=finding.contributions - correction, doubts=[Doubt(slack=correction)])
        return finding._replace(doubts=[Doubt(slack=abs(correction) / 2 if self.propensities is None else 0.0)])
