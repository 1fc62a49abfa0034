"""What a policy would earn, from a log with lists: by its propensities alone, since a model of a log takes vectors."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Discrete, MultiDiscrete

from tfagents_lite.acting.players import inference_of
from tfagents_lite.analysis import estimators, reliability, subgroups
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.coverage import MOST_IN_HOLES
from tfagents_lite.analysis.estimators import Doubt
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import ListLeaf, path_of
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs import picks
from tfagents_lite.logs.arrays import pick_rows
from tfagents_lite.logs.lists import spaces_in
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.replay.data_set import check_masks

_MOST_SEARCHED, _MOST_COLUMNS = 50_000, 32
"""Rows, and numbers of each array, in the search for a group with wrong propensities."""


def spaces_with_lists(policy: Any, log: Log, candidates: Any) -> EnvSpaces | None:
    """The spaces in which the policy is to see the log; or None if it has no lists, and the action picks no row."""
    inference = inference_of(policy, "estimate_value")
    if inference:
        own = inference.policy.env_spaces
        if candidates is not None and own.candidates != (None if candidates is False else path_of(candidates)):
            raise ValueError(f"This agent was not made with candidates={candidates!r}: leave that argument out.")
        candidates = own.candidates
    is_picked = candidates is not None and candidates is not False
    if not is_picked and not spaces_in(log.observation_space):
        return None
    env_spaces = picks.spaces_with(log, candidates if is_picked else None)
    if isinstance(policy, str) and candidates is None and isinstance(env_spaces.action, Discrete | MultiDiscrete):
        raise ValueError(
            '"random" must know whether the action is a place in one of the log\'s lists: name that list with '
            "candidates=..., or pass candidates=False."
        )
    if not inference:
        return env_spaces
    if is_picked and "action" in env_spaces.inferred:  # The log does not say how many places there are.
        env_spaces = dataclasses.replace(env_spaces, action=own.action)
    return env_spaces.read_as(own, "The log")


def judge(
    policy: Any, log: Log, env_spaces: EnvSpaces, method: str, in_sample: bool, seed: int
) -> estimators.Judgement:
    if method in ("doubly_robust", "model"):
        raise ValueError(f'"{method}" needs a model of the log, which takes no lists or candidates: use "snips".')
    if log.propensities is None or not estimators.is_countable(env_spaces.action):
        raise ValueError(
            "With lists or candidates, estimate_value needs actions that are choices, and the propensity of each: "
            "pass propensities=... to from_arrays. That of a slate is the probability of all its picks, in their order."
        )
    candidate, steps = Candidate(policy, log, seed, env_spaces), Transitions.of(log, env_spaces)
    check_masks(steps, env_spaces, None)
    if candidate.is_random:
        chosen, known = None, np.ones(len(log), bool)
        chances = estimators.uniform_chances(steps, env_spaces)
    else:
        chosen, known = candidate.act(steps.observations, steps.masks)
        if steps.counts is not None:
            known &= ~np.logical_or(*picks.faults(picks.places_of(env_spaces, chosen), steps.counts))
        chances = (known & estimators.are_equal(chosen, steps.actions)).astype(np.float64)
    ratios, method = chances / log.propensities, "snips" if method == "auto" else method
    weights = estimators.cumulative(ratios, steps)
    finding = estimators.importance_sampling(weights, steps, normalized=method == "snips")

    counted = estimators.counted_rows(weights, steps)
    never = ~known | (counted & (chances < 1) & (log.propensities > estimators.CERTAIN))
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(counted))
    covered, doubts = _support(steps, env_spaces, chosen, ratios, rows, never)
    if in_sample:
        doubts.append(Doubt("the agent learnt from this log, so the weights flatter it: use rows that it has not seen"))
    if not steps.is_unbroken:
        doubts.append(Doubt("some of its episodes lack a row, and with it a propensity"))
    doubts += [*finding.doubts, *reliability.flaws(log, steps)]
    if log.times is not None:
        doubts += reliability.drifting_returns(steps, log.times, finding)
    return estimators.Judgement(steps, method, finding, covered, doubts)


def _support(
    steps: Transitions, env_spaces: EnvSpaces, chosen: Nest, ratios: np.ndarray, rows: np.ndarray, never: np.ndarray
) -> tuple[float, list[Doubt]]:
    """The share of the rows in which the log may take the policy's action, and the doubts that the rest leave.

    With true propensities, that share is what the ratios of the counted `rows` average.
    """
    counted, doubts, searched = ratios[rows], [], rows[:_MOST_SEARCHED]
    covered = min(1 - never.mean(), counted.mean() + 2 * counted.std() / len(rows) ** 0.5)
    if len(np.unique(steps.episodes[never])) > MOST_IN_HOLES * len(steps.firsts):
        doubts.append(Doubt(f"in {never.sum():,} rows the log could not have taken the policy's action"))
    columns = subgroups.binned(dict(_columns(steps, env_spaces, chosen, searched)))
    # A ratio that is 1/p with probability p has a variance of about 1/p, and the least p so far is the safe guess.
    doubts += reliability.wrong_weights(ratios[searched], np.full(len(searched), counted.max()), lambda: columns)
    slack = (1 - covered) * np.ptp(steps.rewards) * len(steps.rewards) / len(steps.firsts)
    return float(covered), [*doubts, Doubt(slack=float(slack))]


def _columns(
    steps: Transitions, env_spaces: EnvSpaces, chosen: Nest, rows: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """What is known before the logged action. The policy's pick is known by its item, as well as by its place."""
    observations, parts = pick_rows(steps.observations, rows), [("state", env_spaces.rest, steps.observations)]
    parts += [] if chosen is None else [("the policy's action", env_spaces.action, chosen)]
    for root, space, batch in parts:
        yield from subgroups.named_columns(root, space, pick_rows(batch, rows), _MOST_COLUMNS)
    for leaf in env_spaces.lists:
        if not leaf.rows:
            yield f"the length of {leaf.name('state')}", leaf.space.lengths(leaf.pick(observations))
        if leaf.is_candidates and chosen is not None:
            counts = np.asarray(steps.counts)[rows]
            items = _items_at(leaf, observations, np.minimum(picks.places_of(env_spaces, chosen)[rows, 0], counts - 1))
            yield from subgroups.named_columns("the policy's item", leaf.space.tables[0].space, items, _MOST_COLUMNS)
    yield "the step of the episode", steps.elapsed[rows]


def _items_at(leaf: ListLeaf, observations: Nest, places: np.ndarray) -> Nest:
    """One item of each list, as a batch."""
    if leaf.rows:
        return tf.nest.map_structure(lambda x: x[np.arange(len(places)), places], leaf.pick(observations))
    table = leaf.space.tables[0]
    size, pairs = table.record.itemsize, zip(leaf.pick(observations)[:, 0], places.tolist(), strict=True)
    return spaces.pack(table.space, table.columns(b"".join(data[at * size : (at + 1) * size] for data, at in pairs)))
