"""A log as transitions: which row follows which, and where an episode ends."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.logs.columns import Column
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_arrays import join_masks, pick_rows
from tfagents_lite.trajectory import Nest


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

    @classmethod
    def of(cls, log: Log, env_spaces: spaces.EnvSpaces) -> "Transitions":
        observations, rows = log.in_space("observations", env_spaces), np.arange(len(log))
        given = None if log.next_observations is None else log.in_space("next_observations", env_spaces)
        if log.episodes is not None:
            same = np.diff(log.episodes) == 0
        else:
            same = np.zeros(len(log) - 1, bool) if given is None else _chained(observations, given)
        terminated = np.zeros(len(log), bool) if log.terminated is None else log.terminated
        terminated = terminated | (given is None and not same.any())  # Episodes of one step.
        starts = np.append(True, ~same | terminated[:-1])
        steps = rows if log.batch("steps") is None else log.batch("steps")
        goes_on = np.append(~starts[1:] & (np.diff(steps) == 1), False)
        successors = pick_rows(observations, rows + goes_on) if given is None else given
        masks, next_masks = log.batch("masks"), log.batch("next_masks")
        if env_spaces.mask_in_observation:
            masks, next_masks = (join_masks(x[spaces.MASK_KEY]) for x in (observations, successors))
        elif masks is not None and next_masks is None:
            next_masks = masks[rows + goes_on]
        return cls(
            observations,
            log.in_space("actions", env_spaces),
            np.zeros(len(log)) if log.rewards is None else log.rewards,
            successors,
            terminated,
            goes_on | (given is not None),
            goes_on,
            np.cumsum(starts) - 1,
            steps - steps[np.maximum.accumulate(rows * starts)],
            *(((), ()) if masks is None else (masks, next_masks | ~next_masks.any(axis=1, keepdims=True))),
        )

    @property
    def is_one_step(self) -> bool:
        return bool(self.terminated.all())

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
    if (columns := log.columns) and any(column.may_be_amounts for column in columns.action):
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
    parts = [(leaf[rows], leaf[~rows]) for leaf in tf.nest.flatten(observations)]
    return any(((these.min(0) > rest.max(0)) | (these.max(0) < rest.min(0))).any() for these, rest in parts)


def _chained(observations: Nest, successors: Nest) -> np.ndarray:
    """Whether each row but the last led to the row after it."""
    leaves = zip(tf.nest.flatten(observations), tf.nest.flatten(successors), strict=True)
    return np.all([(now[1:] == then[:-1]).all(axis=tuple(range(1, now.ndim))) for now, then in leaves], axis=0)
