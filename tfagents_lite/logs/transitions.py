"""A log as transitions: which row follows which, where an episode ends, and how late its rewards come."""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.stats
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.catalogue import chosen_ids
from tfagents_lite.core.column import Column, spelling
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs import picks
from tfagents_lite.logs.arrays import byte_counts, join_masks, pick_rows
from tfagents_lite.logs.live_steps import chained
from tfagents_lite.logs.log import Log

_MOST_ROWS, _MOST_NUMBERS, _FEATURES = 20_000, 200, 64
_LEAST_SHARE = 0.003
"""An action's effect counts if it explains this share of the reward's variance."""


class Transitions(NamedTuple):
    """All rows of a log, episode after episode, as an env with certain spaces would have given them."""

    observations: Nest
    actions: Nest
    rewards: np.ndarray
    """Zeros for a log that has none."""
    next_observations: Nest
    """A row's own observation, where its successor is not logged."""
    terminated: np.ndarray
    has_successor: np.ndarray
    goes_on: np.ndarray
    """Whether the next row is the next step."""
    episodes: np.ndarray
    elapsed: np.ndarray
    masks: Nest
    next_masks: Nest
    """bool `[N, mask_size]`, or `()` for a log that has none."""
    counts: np.ndarray | None
    """How many candidates each row has, if the action picks from some."""

    @classmethod
    def of(cls, log: Log, env_spaces: EnvSpaces) -> "Transitions":
        observations, rows = log.in_space("observations", env_spaces), np.arange(len(log))
        given = None if log.batch("next_observations") is None else log.in_space("next_observations", env_spaces)
        if log.episodes is not None:
            same = np.diff(log.episodes) == 0
        elif given is None:
            same = np.zeros(len(log) - 1, bool)
        else:
            same = chained(tf.nest.flatten(observations), tf.nest.flatten(given))
        terminated = np.zeros(len(log), bool) if log.terminated is None else log.terminated
        terminated = terminated | (given is None and not same.any())  # Episodes of one step.
        starts = np.append(True, ~same | terminated[:-1])
        steps = rows if log.batch("steps") is None else log.batch("steps")
        goes_on = np.append(~starts[1:] & (np.diff(steps) == 1), False)
        successors = pick_rows(observations, rows + goes_on) if given is None else given
        has_successor, counts = goes_on | (given is not None), None
        masks, next_masks = log.batch("masks"), log.batch("next_masks")
        if env_spaces.mask_in_observation:
            masks, next_masks = (join_masks(x[spaces.MASK_KEY]) for x in (observations, successors))
        elif masks is not None and next_masks is None:
            next_masks = masks[rows + goes_on]
            if env_spaces.picks:  # A row's own mask cannot stand in for its successor's, whose items are others.
                has_successor = goes_on
        if env_spaces.picks:
            counts = picks.candidate_counts(env_spaces, observations)
            next_counts = picks.candidate_counts(env_spaces, successors, "next_observations")
            if masks is not None:
                masks = picks.legal_masks(env_spaces, masks, counts)
                next_masks = picks.legal_masks(env_spaces, next_masks, next_counts, "next_observations")
        elif masks is not None and masks.dtype == object:
            raise ValueError("The log's masks differ in length, as only those of candidates may: pass candidates=...")
        actions = log.in_space("actions", env_spaces)
        if counts is not None:
            picks.check_actions(env_spaces, actions, counts)
        return cls(
            observations,
            actions,
            np.zeros(len(log)) if log.rewards is None else log.rewards,
            successors,
            terminated,
            has_successor,
            goes_on,
            np.cumsum(starts) - 1,
            steps - steps[np.maximum.accumulate(rows * starts)],
            () if masks is None else masks,
            () if masks is None else next_masks | ~next_masks.any(axis=1, keepdims=True),
            counts,
        )

    @property
    def is_one_step(self) -> bool:
        return bool(self.terminated.all())

    @property
    def is_unbroken(self) -> bool:
        """Whether no episode lacks a row between two others."""
        return bool(self.goes_on[np.diff(self.episodes, append=-1) == 0].all())

    @property
    def firsts(self) -> np.ndarray:
        """The row at which each episode starts."""
        return np.flatnonzero(np.diff(self.episodes, prepend=-1))

    @property
    def lasts(self) -> np.ndarray:
        return np.append(self.firsts[1:], len(self.episodes)) - 1

    def returns(self) -> np.ndarray:
        """Of each episode. A row that was dropped counts as its episode's mean."""
        return np.bincount(self.episodes, self.rewards) / np.bincount(self.episodes) * (self.elapsed[self.lasts] + 1)

    def doubts(self, log: Log) -> Iterator[str]:
        """Signs that the log misleads: rewards dropped unevenly, or episodes that end though it does not say so."""
        if log.dropped and log.dropped.uneven:
            yield log.dropped.uneven
        if log.batch("next_observations") is not None and np.mean(self.has_successor | self.terminated) < 0.5:
            yield (
                "Most of the log's next_observations are not its next rows, so their candidates have no masks: put the "
                'mask in the observations, under "action_mask", or give whole episodes.'
            )
        last = self.lasts
        # With no ids, rows that seldom lead to the next one are loose transitions, and show no episodes.
        are_loose = log.episodes is None and 3 * len(last) > len(log)
        if log.terminated is not None or len(last) == len(log) or are_loose:
            return
        is_last, sizes, lengths = np.isin(np.arange(len(log)), last), np.abs(self.rewards), self.elapsed[last] + 1
        advice = (
            "but the log does not say whether they end there or were only cut off, and the best policy depends on "
            "it. If they do end, pass terminated=True or a column; if not, terminated=False."
        )
        if sizes[last].sum() > 0.25 * sizes.sum() and sizes[last].mean() > 3 * sizes[~is_last].mean():
            yield f"Much of the reward comes in the episodes' last rows, {advice}"
        elif lengths.std() > 0.05 * lengths.mean():
            yield f"The episodes differ in length, {advice}"
        elif len(last) >= 5 and is_last.mean() >= 0.05 and _stand_apart(self.observations, is_last):
            yield f"The episodes' last rows have states that no other row has, {advice}"


def fingerprint(log: Log) -> str:
    """The same for the same rows in any order, whether numeric actions were read as choices or as amounts."""
    rewards, actions = np.zeros(0) if log.rewards is None else np.sort(log.rewards), log.actions
    if (offers := log.batch("offers")) is not None:  # By the ids, since the places follow the catalogue's order.
        actions = np.array([zlib.crc32(spelling(item).encode()) for item in chosen_ids(offers, actions)])
    elif (columns := log.columns) and any(column.may_be_amounts for column in columns.action):
        by_name, as_amounts = columns.unpack_actions(actions), []
        for column in columns.action:
            if column.may_be_amounts:
                by_name |= column.decode(by_name[column.name])
            as_amounts.append(Column.of_numbers(column.name, column.label_array) if column.may_be_amounts else column)
        actions = dataclasses.replace(columns, action=as_amounts).pack_actions(by_name)
    sums = [np.sort(x.reshape(len(x), -1).sum(axis=1, dtype=np.float64)) for x in tf.nest.flatten(actions)]
    return hashlib.sha256(np.concatenate([rewards, *sums]).tobytes()).hexdigest()[:16]


def _stand_apart(observations: Nest, rows: np.ndarray) -> bool:
    """Whether some number, such as a clock, is higher in all these rows than in any other, or lower."""
    leaves = [byte_counts(x) if x.dtype == object else x for x in tf.nest.flatten(observations)]  # A list's length.
    parts = [(leaf[rows], leaf[~rows]) for leaf in leaves]
    return any(((these.min(0) > rest.max(0)) | (these.max(0) < rest.min(0))).any() for these, rest in parts)


def pairs(demonstrations: Log, env_spaces: EnvSpaces) -> tuple[Nest, Nest]:
    """Observations and actions as the env has them. It refuses demonstrations that do not fit."""
    observations, actions = (demonstrations.in_space(name, env_spaces) for name in ("observations", "actions"))
    if env_spaces.picks:
        picks.check_actions(env_spaces, actions, picks.candidate_counts(env_spaces, observations))
    return observations, actions


def ending_rate(demonstrations: Log, time_limit: int | None) -> float | None:
    """Real endings for each step, or None if the demonstrations do not say."""
    if demonstrations.terminated is not None:
        return float(demonstrations.terminated.mean())
    if demonstrations.episodes is None:
        return None
    return float((np.bincount(demonstrations.episodes) < (time_limit or np.inf)).sum() / len(demonstrations))


class LoggedEpisodes(NamedTuple):
    """The steps whose successor is known, episode after episode."""

    observations: Nest
    actions: Nest
    next_observations: Nest
    elapsed: np.ndarray
    """Of each of those steps, since its episode began."""
    first_observations: Nest
    longest: int
    """The number of actions in the longest episode."""

    @classmethod
    def of(cls, demonstrations: Log, env_spaces: EnvSpaces) -> "LoggedEpisodes":
        if demonstrations.batch("next_observations") is None and demonstrations.episodes is None:
            raise ValueError(
                "To learn a simulator, GAIL must know what each step led to: give from_csv `episode` or "
                "`next_state`, or from_arrays `episodes` or `next_observations`."
            )
        steps = Transitions.of(demonstrations, env_spaces)
        if not steps.has_successor.any():
            raise ValueError("Every logged episode has only one row, so the log shows no transition to learn from.")
        known = (steps.observations, steps.actions, steps.next_observations, steps.elapsed)
        firsts, longest = pick_rows(steps.observations, steps.firsts), int(steps.elapsed.max()) + 1
        return cls._make([*pick_rows(known, steps.has_successor), firsts, longest])

    def stretches(self, horizon: int) -> tuple[Nest, np.ndarray]:
        """The first state and the length of each piece, when episodes are cut every `horizon` steps."""
        firsts = np.flatnonzero(self.elapsed % horizon == 0)
        return pick_rows(self.observations, firsts), np.diff(firsts, append=len(self.elapsed))


def hidden_delay(steps: Transitions, longest: int) -> int:
    """The most steps later that a choice bears on the reward in a way that the next state does not explain, or 0.

    Values that are bootstrapped sooner than that would see what the action costs, and not what it earns.
    """
    random, count = np.random.default_rng(0), len(steps.rewards)
    rows = random.permutation(np.flatnonzero(steps.goes_on))[:_MOST_ROWS]
    leaves = [leaf.reshape(count, -1) for leaf in tf.nest.flatten(steps.observations)]
    if steps.counts is not None or any(leaf.dtype == object for leaf in leaves):
        return 0  # The test needs a state that is a vector, and actions that mean the same in every row.
    if len(rows) < 5 * _FEATURES or sum(leaf.shape[1] for leaf in leaves) > _MOST_NUMBERS:
        return 0
    states = _standard_ranks(np.hstack([leaf[at] for leaf in leaves for at in (rows, rows + 1)]))
    # Random ReLU features stand for whatever the state and the next state could explain.
    projected = states @ random.normal(size=(states.shape[1], _FEATURES)) / states.shape[1] ** 0.5
    known = np.hstack([np.ones((len(rows), 1)), states, np.maximum(projected + random.normal(size=_FEATURES), 0)])
    parts = [part for leaf in tf.nest.flatten(steps.actions) for part in leaf.reshape(count, -1)[rows].T]
    choices = np.hstack([part[:, None] == _commonest(part) for part in parts])

    later = rows[:, None] + np.arange(1, longest + 1)
    unbroken, later = np.cumsum(np.append(0, ~steps.goes_on)), np.minimum(later, count)
    rewards = np.append(scipy.stats.rankdata(steps.rewards) - (count + 1) / 2, 0)[later]
    rewards *= unbroken[later] == unbroken[rows, None]

    basis = scipy.linalg.orth(known)
    unexplained = scipy.linalg.orth(choices - basis @ (basis.T @ choices), 1e-6)
    shares = np.square(unexplained.T @ rewards).sum(axis=0) / (np.square(rewards).sum(axis=0) + 1e-12)
    by_chance = scipy.stats.chi2.isf(1e-5, max(unexplained.shape[1], 1)) / len(rows)
    return int(np.flatnonzero(shares > max(_LEAST_SHARE, by_chance)).max(initial=-1)) + 1


def _commonest(choices: np.ndarray) -> np.ndarray:
    values, counts = np.unique(choices, return_counts=True)
    return values[np.argsort(-counts)[:20]]


def _standard_ranks(columns: np.ndarray) -> np.ndarray:
    """Ranks, so that neither units nor outliers matter."""
    ranks = scipy.stats.rankdata(columns, axis=0)
    return (ranks - ranks.mean(axis=0)) / (ranks.std(axis=0) + 1e-12)
