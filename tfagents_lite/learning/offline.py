"""Training on a log: its rows fill a replay once, and the learner is updated from that."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.learning.settings import ReplaySettings
from tfagents_lite.learning.training import Training
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.normalization import review_normalizers
from tfagents_lite.replay.buffer import ReplayBuffer
from tfagents_lite.replay.experience import LoggedTransitions
from tfagents_lite.settings import LiveSettings
from tfagents_lite.spaces import bytes_of
from tfagents_lite.trajectory import PolicyInput, Trajectory, unfold_batch, zero_where

_CHUNK_BYTES = 2**24


def default_updates(steps: Transitions) -> int:
    """One-step rows have no values to pass back, and more passes only learn their noise."""
    rows = len(steps.rewards)
    return int(np.clip(rows // 10, 1000, 50_000) if steps.is_one_step else np.clip(rows // 4, 5000, 100_000))


class LogTraining:
    """What a program runs in place of rollouts. `is_new` says that the statistics have not seen these rows."""

    def __init__(self, training: Training, steps: Transitions, is_new: bool) -> None:
        self.training, self.learner, self._steps = training, training.learner, steps
        learner = self.learner
        # Cloning needs no successor. A value does, and a row that was merely the last is no ending.
        self._rows = np.flatnonzero(steps.has_successor | steps.terminated | learner.on_policy)
        given = {k: x for k, x in learner.settings.given.as_dict().items() if k in ReplaySettings.names()}
        settings = dataclasses.replace(ReplaySettings(**given), replay_capacity=len(self._rows))
        self.experience = LoggedTransitions(
            LiveSettings(settings, learner.context), learner.policy, learner.streams, learner.context
        )
        self.experience.buffer.open(1, 1)
        for chunk in self._chunks(self._rows):
            self.experience.buffer.add(unfold_batch(chunk, len(chunk.reward), 1))
        if is_new:
            self._adapt_normalizer()
        if not int(learner.optimizer.iterations):
            self._start_values()

    def update(self) -> None:
        learner, context = self.learner, self.learner.context
        batch = self.experience.sample(None)  # type: ignore[arg-type]
        learner.learn_from_log(batch)
        self.experience.prioritize(batch, context.notes.get("td_error"))
        context.notes.clear()
        context.env_steps.assign_add(1)
        learner.between_rollouts()

    def suits_xla(self) -> bool:
        return graph.suits_xla(self.learner) and not self.experience.buffer.is_apart

    def hand_over(self, replay: ReplayBuffer | None) -> None:
        """Starts an env's replay with the log, so that the first updates there do not rest on a few steps."""
        if replay and not self.learner.env_spaces.has_screen:
            replay.open(1, 1)
            for chunk in self._chunks(self._rows[-replay.capacity :]):
                replay.add(unfold_batch(chunk, len(chunk.reward), 1))

    def _adapt_normalizer(self) -> None:
        """In a random order, since values far from the earlier ones count for less."""
        preprocessor, rows = self.learner.torso.trunk.preprocessor, np.random.default_rng(0).permutation(self._rows)
        size = max(1, _CHUNK_BYTES // bytes_of(preprocessor.space))
        for first in range(0, len(rows) if preprocessor.moments else 0, size):
            preprocessor.update(pick_rows(self._steps.observations, rows[first : first + size]))
        review_normalizers(preprocessor)

    def _chunks(self, rows: np.ndarray) -> Iterator[Trajectory]:
        steps, policy = self._steps, self.learner.policy
        goes_on = steps.goes_on[rows] & np.append(np.diff(rows) == 1, False)
        size = max(1, _CHUNK_BYTES // (bytes_of(policy.env_spaces.observation) + 4 * policy.state_size + 64))
        for first in range(0, len(rows), size):
            at = rows[first : first + size]
            has_before = (at > 0) & steps.goes_on[at - 1]
            inputs = self._inputs(steps.observations, steps.masks, at, at - 1, has_before, 0)
            successor = self._inputs(steps.next_observations, steps.next_masks, at, at, at >= 0, 1)
            action, terminated = policy.codec.from_env(pick_rows(steps.actions, at)), steps.terminated[at]
            truncated = ~goes_on[first : first + size] & ~terminated
            chunk = Trajectory(inputs, action, successor.reward, terminated, truncated, successor)
            chunk = tf.nest.map_structure(tf.convert_to_tensor, chunk)
            yield policy.torso.joiner.within(chunk) if policy.torso.joiner else chunk

    def _inputs(self, observations: Any, masks: Any, at: Any, before: Any, has_before: Any, later: int) -> PolicyInput:
        """A memory's state is not logged, so each sequence starts it from zeros and burns it in."""
        steps, policy, state = self._steps, self.learner.policy, ()
        if memory := policy.torso.memory:
            taken = policy.codec.features(policy.codec.from_env(pick_rows(steps.actions, before)))
            cells = tf.zeros([len(at), policy.state_size - policy.codec.width * policy.uses_reward])
            state = memory.next_state(cells, zero_where(tf.constant(~has_before), taken))
        reward, elapsed = np.float32(steps.rewards[before] * has_before), np.int32(steps.elapsed[at] + later)
        return PolicyInput(pick_rows(observations, at), masks[at] if policy.mask_size else (), state, reward, elapsed)

    def _start_values(self) -> None:
        """Values start at the log's mean, and are scaled by the rewards' spread, so an offset hides no differences."""
        learner, stream, steps = self.learner, self.learner.streams.all[0], self._steps
        rewards = stream.adapt(steps.rewards, steps.terminated)
        goes_on = learner.settings.given.gamma * (1 - steps.terminated.mean())
        value = rewards.mean() / max(1 - goes_on, 1e-3)
        if stream.return_scale:
            variance = rewards.var() if rewards.std() > 1e-6 * abs(rewards.mean()) else rewards.mean() ** 2
            stream.return_scale.moments.variance.assign(variance + learner.on_policy * value**2)
            stream.return_scale.moments.count.assign(len(rewards))
        learner.policy.value_scale.assign(stream.scale())
        learner.policy.value_offset.assign(stream.value_offset())
        learner.shift_values(float(value / stream.scale().numpy()))
