"""What a log with lists says of a policy. It rests on the propensities, since a `LogModel` takes only vectors."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from tfagents_lite.analysis import estimators, reliability, subgroups
from tfagents_lite.analysis.candidates import own_spaces
from tfagents_lite.analysis.coverage import MOST_IN_HOLES
from tfagents_lite.analysis.estimators import Decisions, Doubt, Finding
from tfagents_lite.analysis.evidence import Evidence
from tfagents_lite.analysis.item_rewards import ItemRewards, items_at
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import path_of
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs import picks
from tfagents_lite.logs.arrays import pick_rows
from tfagents_lite.logs.lists import spaces_in
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.replay.data_set import check_masks

_MOST_SEARCHED, _MOST_COLUMNS = 50_000, 32
"""Rows, and numbers of each array, in the search for a group with wrong propensities."""


def spaces_with_lists(policies: list[Any], log: Log, candidates: Any) -> EnvSpaces | None:
    """The spaces in which the policies are to see the log; or None if it has no lists, and the action picks no row."""
    built = [own for policy in policies if (own := own_spaces(policy, log))]
    if log.catalogue:
        return picks.spaces_with(log, candidates)
    own = next((x for x in built if x.picks), built[0] if built else None)
    if own:
        if candidates is not None and own.candidates != (None if candidates is False else path_of(candidates)):
            raise ValueError(f"This agent was not made with candidates={candidates!r}: leave that argument out.")
        candidates = own.candidates
    is_picked = candidates is not None and candidates is not False
    if not is_picked and not spaces_in(log.observation_space):
        return None
    env_spaces = picks.spaces_with(log, candidates if is_picked else None)
    if (
        "random" in policies
        and not own
        and candidates is None
        and isinstance(env_spaces.action, Discrete | MultiDiscrete)
    ):
        raise ValueError(
            '"random" must know whether the action is a place in one of the log\'s lists: name that list with '
            "candidates=..., or pass candidates=False."
        )
    if not own:
        return env_spaces
    if is_picked and "action" in env_spaces.inferred:  # The log does not say how many places there are.
        env_spaces = dataclasses.replace(env_spaces, action=own.action)
    return env_spaces.read_as(own, "The log")


class ListEvidence(Evidence):
    def __init__(self, log: Log, env_spaces: EnvSpaces, method: str, seed: int) -> None:
        super().__init__(log, env_spaces, seed)
        self.steps = Transitions.of(log, env_spaces)
        self._has_model = self.steps.is_one_step and bool(env_spaces.picks)
        if method == "model" or (method == "doubly_robust" and not self._has_model):
            raise ValueError(
                f'"{method}" needs a model of the log. With lists there is only that of "doubly_robust", for one-step '
                'episodes with candidates: use "snips".'
            )
        if self.propensities is None:
            raise ValueError(
                "With lists or candidates, estimate_value needs actions that are choices, and the propensity of each: "
                "pass propensities=... to from_arrays, or propensity=... to a table's reader. That of a slate is the "
                "probability of all its picks, in their order."
            )
        check_masks(self.steps, env_spaces, None)

    def best_method(self, decisions: list[Decisions], in_sample: bool) -> str:
        return "doubly_robust" if self._has_model else "snips"

    def support(
        self, decisions: Decisions, finding: Finding, method: str, among: np.ndarray
    ) -> tuple[float, list[Doubt]]:
        """With true propensities, the share that the log supports is what the ratios of the counted rows average."""
        steps, counted = self.steps, self._counted(decisions) & among
        never = among & ~decisions.known | self._ruled_out(decisions, counted)
        rows = np.random.default_rng(self.seed).permutation(np.flatnonzero(counted))
        ratios, searched = decisions.ratios[rows], rows[:_MOST_SEARCHED]
        lacking = max(never.mean(), among.mean() * (1 - ratios.mean() - 2 * ratios.std() / len(rows) ** 0.5))
        doubts = [Doubt(slack=float(lacking * np.ptp(steps.rewards) * len(steps.rewards) / len(steps.firsts)))]
        if len(np.unique(steps.episodes[never])) > MOST_IN_HOLES * len(steps.firsts):
            doubts.append(Doubt(f"in {never.sum():,} rows the log could not have taken the policy's action"))
        columns = subgroups.binned(dict(_columns(steps, self.env_spaces, decisions.actions, searched)))
        # A ratio that is 1/p with probability p has a variance of about 1/p, and the least p so far is the safe guess.
        variances = np.full(len(searched), ratios.max())
        doubts += reliability.wrong_weights(decisions.ratios[searched], variances, lambda: columns)
        if not steps.is_unbroken:
            doubts.append(Doubt("some of its episodes lack a row, and with it a propensity"))
        return float(1 - lacking), doubts

    def drift(self, decisions: Decisions, finding: Finding, times: np.ndarray) -> Iterator[Doubt]:
        return reliability.drifting_returns(self.steps, times, finding)

    def _corrected(self, decisions: Decisions, among: np.ndarray, in_sample: bool) -> Finding:
        expected = estimators.expected_rewards(self._rewards.of, decisions, self.steps)
        return estimators.doubly_robust(expected, self._rewards.errors, decisions.ratios, among)

    @functools.cached_property
    def _rewards(self) -> ItemRewards:
        return ItemRewards(self.steps, self.env_spaces, self.seed)


def _columns(
    steps: Transitions, env_spaces: EnvSpaces, chosen: Nest, rows: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """What is known before the logged action. The policy's pick is known by its item, as well as by its place."""
    observations, chosen = pick_rows((steps.observations, chosen), rows)
    yield from subgroups.named_columns("state", env_spaces.rest, observations, _MOST_COLUMNS)
    yield from subgroups.named_columns("the policy's action", env_spaces.action, chosen, _MOST_COLUMNS)
    for leaf in env_spaces.lists:
        if not leaf.rows:
            yield f"the length of {leaf.name('state')}", leaf.space.lengths(leaf.pick(observations))
        if leaf.is_candidates:
            items = items_at(leaf, observations, picks.places_of(env_spaces, chosen)[:, 0])
            yield from subgroups.named_columns("the policy's item", leaf.space.tables[0].space, items, _MOST_COLUMNS)
    yield "the step of the episode", steps.elapsed[rows]
