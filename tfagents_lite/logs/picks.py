"""A log whose actions are places in a list: its action space, its masks, and the rules that its rows must keep."""

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Discrete, MultiDiscrete

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import MOST_ITEMS, find_lists, path_of, picks_and_places
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs.lists import LoggedRow
from tfagents_lite.logs.log import Log
from tfagents_lite.reading.candidates import CandidateRules
from tfagents_lite.system import limits

_EVIDENCE = 20
"""If chance would have broken a rule in so many rows, a log that never does keeps it on purpose."""


def spaces_with(log: Log, candidates: object) -> EnvSpaces:
    """The log's spaces for an agent with these `candidates`, which may be None.

    The highest logged place says nothing of how long a later list may be, so an inferred action has room for any.
    """
    if log.catalogue and candidates is not None and path_of(candidates) != (log.catalogue.name,):
        raise ValueError(f"The candidates are the items of the log's catalogue: leave out candidates={candidates!r}.")
    if candidates is None or log.catalogue:
        return log.env_spaces
    observation, path, inferred = log.observation_space, path_of(candidates), log.inferred
    if "action" not in inferred:
        return EnvSpaces(observation, log.action_space, inferred=inferred, candidates=path)
    actions, rows = log.actions, find_lists(observation, path, ())[-1].rows
    if not isinstance(actions, np.ndarray) or actions.ndim > 2:
        raise ValueError("With candidates, the log's actions are places in the list: [steps], or [steps, picks].")
    if log.propensities is not None and log.propensities.max() > 1:  # Places that are floats passed for a Box.
        raise ValueError("With candidates, propensities are probabilities, but this log has some above 1.")
    places, shape = rows or MOST_ITEMS, actions.shape[1:]
    action = MultiDiscrete(np.full(shape, places)) if shape not in ((), (1,)) else Discrete(places)
    inferred = tuple(role for role in inferred if role != "action" or not rows)  # Rows do say how many there are.
    return EnvSpaces(observation, action, inferred=inferred, candidates=path)


def forgotten_candidates(env_spaces: EnvSpaces, observations: Nest, actions: Nest) -> str | None:
    """A warning, if the log keeps a rule of picks that an agent with no `candidates` would break."""
    if env_spaces.picks or not isinstance(env_spaces.action, Discrete | MultiDiscrete):
        return None
    places, generator = places_of(env_spaces, actions), np.random.default_rng(0)
    # Each part of the action from another row: what would be logged if the rule did not hold.
    unrelated = generator.permuted(places, axis=0)
    for leaf in spaces.leaves(env_spaces.observation):
        if leaf.is_list:
            counts = leaf.space.lengths(leaf.pick(observations))
        elif len(leaf.space.shape) > 1 and leaf.space.shape[0] == places.max() + 1:
            counts = np.full(len(places), leaf.space.shape[0])
        else:
            continue
        if not np.any(faults(places, counts)) and np.logical_or(*faults(unrelated, counts)).sum() >= _EVIDENCE:
            return (
                f"The log's actions look like picks from {leaf.name('observation')}: none is past its end, or takes an "
                "item twice. This agent may do either. If they are picks, make one with candidates=..."
            )
    return None


def candidate_counts(env_spaces: EnvSpaces, observations: Nest, name: str = "observations") -> np.ndarray:
    """`[N]`. It refuses a list that is too long, or too short where an action follows."""
    rules, leaves = CandidateRules(env_spaces, LoggedRow(name)), tf.nest.flatten(observations)
    rules.check_lengths(leaves, _may_be_over(name, len(leaves[0])))
    return np.array(rules.lengths(leaves))


def places_of(env_spaces: EnvSpaces, actions: np.ndarray) -> np.ndarray:
    """`[N, picks]`, counted from 0."""
    return actions.reshape(len(actions), -1).astype(np.int64) - spaces.categories(env_spaces.action)[1]


def faults(places: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row picks past the end of its list, and whether it picks an item twice."""
    return places.max(axis=1) >= counts, (np.diff(np.sort(places, axis=1), axis=1) == 0).any(axis=1)


def check_actions(env_spaces: EnvSpaces, actions: np.ndarray, counts: np.ndarray) -> None:
    is_past_end, repeats = faults(places_of(env_spaces, actions), counts)
    for row in np.flatnonzero(is_past_end | repeats)[:1]:
        where = env_spaces.lists[-1].name("observation")
        problem = f"past the end of {where}, which has {counts[row]} items" if is_past_end[row] else "an item twice"
        raise ValueError(f"In row {row} of the log, the action {actions[row].tolist()} picks {problem}.")


def legal_masks(env_spaces: EnvSpaces, masks: np.ndarray, counts: np.ndarray, name: str = "observations") -> np.ndarray:
    """bool `[N, picks * places]`, from logged masks of any size that an env may give."""
    picks, places = picks_and_places(env_spaces.action)
    if places == MOST_ITEMS and "action" in env_spaces.inferred:
        example = "Discrete(n)" if picks == 1 else f"MultiDiscrete([n] * {picks})"
        raise ValueError(
            "With masks, each step stores an entry for every place, so the action space must say how many there can "
            f"be: pass action_space={example} to from_arrays, from an agent's first log on."
        )
    limits.check_room("With a mask for each of the action's places, the log's rows", len(masks), 2 * picks * places)
    each = [np.frombuffer(mask, bool) for mask in masks[:, 0]] if masks.dtype == object else list(masks)
    return CandidateRules(env_spaces, LoggedRow(name)).legal(counts.tolist(), each, _may_be_over(name, len(masks)))


def _may_be_over(name: str, rows: int) -> range:
    """No action is logged in a next observation, so it may leave nothing to pick."""
    return range(rows if name == "next_observations" else 0)
