"""A log as a source. It has no rollouts: each round is one update from a data set."""

import warnings
from contextlib import ExitStack

import numpy as np
import tensorflow as tf

from tfagents_lite.core.columns import Columns
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.journal.marks import Marks
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.logs.arrays import chunks, pick_rows, shared_lists
from tfagents_lite.logs.column_types import FEW_CHOICES
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.overlap import known_beginning, shares_rows
from tfagents_lite.logs.picks import forgotten_candidates, spaces_with
from tfagents_lite.logs.transitions import Transitions, fingerprint
from tfagents_lite.models.normalization import review_normalizers
from tfagents_lite.replay.data_set import CHUNK_BYTES, DataSet, check_masks
from tfagents_lite.replay.experience import Experience
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.sources.source import Needs, Request, Source, Spec


class LogSource(Source):
    """
    Args:
        known: the fingerprints of the logs that the agent has learnt from.
        marks: the agent's, for a log that is from a journal.
        learns_values: whether it needs rewards, and the truth about endings. Cloning does not.
    """

    rollout_size = 1

    def __init__(self, log: Log, known: frozenset[str], marks: Marks, learns_values: bool) -> None:
        self.log, self.fingerprint, self.description = log, fingerprint(log), f"a log of {len(log):,} rows"
        self._is_new, self._learns_values = self.fingerprint not in known, learns_values
        self._known, self._marks = known, marks
        self._data_set: DataSet | None = None

    def open(self, request: Request, needs: Needs, cleanup: ExitStack) -> None:
        if request.num_envs or request.workers:
            raise ValueError("A log has no envs to run: leave num_envs and workers out.")
        log, is_first = self.log, needs.env_spaces is None
        columns = log.columns if is_first else needs.columns
        if columns and is_first and not needs.takes(log.action_space):
            columns = columns.with_ranked_actions()
        rows = log.in_columns(columns) if columns and log.columns not in (None, columns) else log
        if log.catalogue and not columns:
            raise ValueError("This agent first learnt without a catalogue, so it cannot take one: make a new agent.")
        columns = columns and columns.followed_by(rows.columns)
        env_spaces = needs.env_spaces or spaces_with(rows, needs.candidates)
        self._steps = steps = Transitions.of(rows, env_spaces)
        check_masks(steps, env_spaces, needs.masks)
        if self._learns_values and self._is_new:
            for doubt in steps.doubts(log):
                raise ValueError(doubt)
        if is_first and "action" in env_spaces.inferred and not env_spaces.picks:
            _refuse_codes_as_floats(log)
        if is_first and (problem := forgotten_candidates(env_spaces, steps.observations, steps.actions)):
            warnings.warn(problem, stacklevel=4)
        self.spec = Spec(env_spaces, request.steps or default_updates(steps), columns=columns, log=steps)

    def connect(self, trainer: Trainer, episodes: EpisodeWindow) -> None:
        if hasattr(self, "trainer"):
            return
        learner = trainer.learner
        if own := trainer.experience.take_log(self._steps, self.log.batch("moments"), self._is_new_row):
            self.trainer = Trainer(learner, own)
            return
        self._data_set = DataSet(learner, self._steps)
        self._data_set.resume()
        self.trainer = Trainer(learner, self._data_set)
        if self._is_new:
            rows = self._data_set.rows
            _adapt_normalizer(learner, _with_each_offer_once(self._steps, rows, self.spec.columns), rows)
            self._is_new = False
        if not int(learner.optimizer.iterations):
            _start_values(learner, self._steps)

    def _is_new_row(self) -> np.ndarray:
        """For each row, whether the agent has yet to learn from it."""
        log, columns = self.log, self.spec.columns
        if log.journal:
            return ~self._marks.cover(log.journal, log.batch("spans"))
        start = known_beginning(log, columns, self._known)
        if shares_rows(log, columns, self._known, start):
            raise ValueError(
                "This agent has already learnt from some of this log's rows, and would count them twice. Give it "
                "only the new rows, or the earlier log with those at its end; or fit a new agent on all of them."
            )
        return np.arange(len(log)) >= start

    def end_epoch(self) -> None:
        self.trainer.experience.end_epoch()

    def mark_as_learnt(self) -> None:
        if self.log.journal:
            self._marks.add(self.log.journal, self.log.batch("spans"))

    def collect(self, played: Nest) -> None:
        self.trainer.context.env_steps.assign_add(1)

    def hand_over(self, experience: Experience) -> None:
        """Starts an env's replay with the log, so that the first updates there do not rest on a few steps."""
        if self._data_set and experience.buffer and not self.spec.env_spaces.has_screen:
            self._data_set.copy_to(experience.buffer)


def default_updates(steps: Transitions) -> int:
    """One-step rows have no values to pass back, and more passes only learn their noise."""
    rows = len(steps.rewards)
    return int(np.clip(rows // 10, 1000, 50_000) if steps.is_one_step else np.clip(rows // 4, 5000, 100_000))


def _refuse_codes_as_floats(log: Log) -> None:
    """Plain arrays have no labels to answer with, and floats would make a Box. Codes and prices are not negative."""
    leaves = [leaf.reshape(len(leaf), -1) for leaf in tf.nest.flatten(log.actions)]
    if any(leaf.dtype.kind != "f" or leaf.min() < 0 for leaf in leaves):
        return
    found = [np.unique(column) for leaf in leaves for column in leaf.T]
    if 1 < max(map(len, found)) <= min(FEW_CHOICES, len(log) / 5):
        raise ValueError(
            f"The log's actions are floats with only a few values, such as {found[0][:4]}, and a policy would answer "
            "with others between them. To keep to these, use rl.Log.from_frame, or pass integers from 0. If any "
            "amount will do, pass action_space=Box(...) to from_arrays."
        )


def _with_each_offer_once(steps: Transitions, rows: np.ndarray, columns: Columns | None) -> Transitions:
    """For the statistics of these rows, which would take the time of rows times items to learn nothing more."""
    if not (columns and columns.catalogue):
        return steps
    packed = steps.observations[columns.catalogue.name]
    firsts, once = rows[shared_lists(packed[rows])[0]], np.full_like(packed, b"")
    once[firsts] = packed[firsts]
    return steps._replace(observations=steps.observations | {columns.catalogue.name: once})


def _adapt_normalizer(learner: Learner, steps: Transitions, rows: np.ndarray) -> None:
    """In a random order, since values far from the earlier ones count for less."""
    trunk, rows = learner.torso.trunk, np.random.default_rng(0).permutation(rows)
    if learner.env_spaces.lists or trunk.preprocessor.moments or learner.env_spaces.cnn == "compact":
        for chunk in chunks(steps.observations, rows, CHUNK_BYTES):
            trunk.update_statistics(pick_rows(steps.observations, rows[chunk]))
    review_normalizers(trunk)


def _start_values(learner: Learner, steps: Transitions) -> None:
    """Values start at the log's mean, and are scaled by the rewards' spread, so an offset hides no differences."""
    stream = learner.streams.all[0]
    rewards = stream.adapt(steps.rewards, steps.terminated)
    discount = learner.settings.given.gamma * (1 - steps.terminated.mean())
    value = rewards.mean() / max(1 - discount, 1e-3)
    if stream.return_scale:
        variance = rewards.var() if rewards.std() > 1e-6 * abs(rewards.mean()) else rewards.mean() ** 2
        stream.return_scale.moments.variance.assign(variance + (value**2 if learner.on_policy else 0))
        stream.return_scale.moments.count.assign(len(rewards))
    learner.policy.value_scale.assign(stream.scale())
    learner.policy.value_offset.assign(stream.value_offset())
    learner.shift_values(float(value / stream.scale().numpy()))
