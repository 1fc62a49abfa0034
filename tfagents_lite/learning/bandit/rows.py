"""A bandit's stored rows. Where each candidate is scored alone, a row holds only those that were picked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core import nests
from tfagents_lite.core.trajectory import Nest, PolicyInput, Trajectory, unfold_batch
from tfagents_lite.logs.arrays import chunks, pick_rows
from tfagents_lite.logs.picks import places_of
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.bandit import BanditPolicy
from tfagents_lite.replay.buffer import ReplayBuffer
from tfagents_lite.replay.data_set import CHUNK_BYTES
from tfagents_lite.replay.ring import step_specs


class Rows:
    """A row is known by its age: the latest is 0."""

    def __init__(self, policy: BanditPolicy, capacity: int) -> None:
        self._policy, specs = policy, step_specs(policy)
        self._leaf = leaf = policy.env_spaces.lists[-1] if policy.scores_items_alone else None
        observation, picks = specs.observation, policy.env_spaces.picks
        if leaf and leaf.rows:
            rows = tf.nest.map_structure(
                lambda x: tf.TensorSpec([picks, *x.shape[1:]], x.dtype), leaf.pick(observation)
            )
            observation = nests.replaced(observation, leaf.path, rows)
        specs = self._kept(specs, observation, specs.action)
        self.buffer = ReplayBuffer(specs, policy.env_spaces.observation, capacity, unpooled=[()])

    def add(self, steps: Trajectory) -> None:
        """Takes folded steps."""
        observation, action, leaf = steps.observation, steps.action, self._leaf
        if leaf:
            places, items = self._policy.picks_of(action), leaf.pick(observation)
            if leaf.rows:
                picked = tf.nest.map_structure(lambda x: tf.gather(x, places, batch_dims=1), items)
            else:
                size = leaf.space.tables[0].record.itemsize
                pieces = tf.strings.substr(items, places * size, tf.zeros_like(places) + size)
                picked = tf.strings.reduce_join(pieces, axis=1, keepdims=True)
            observation = nests.replaced(observation, leaf.path, picked)
            action = tf.reshape(tf.zeros_like(places) + tf.range(places.shape[1]), tf.shape(action))
        self.buffer.add(unfold_batch(self._kept(steps, observation, action), -1, 1))

    def add_from_log(self, steps: Transitions, rows: np.ndarray) -> None:
        policy = self._policy
        for observation, action, at in self._pieces(steps, rows):
            inputs = PolicyInput(observation, steps.masks[at] if policy.mask_size else (), (), (), ())
            ended = np.ones(len(at), bool)
            piece = Trajectory(inputs, action, np.float32(steps.rewards[at]), ended, ~ended, inputs)
            piece = tf.nest.map_structure(tf.convert_to_tensor, piece)
            piece = policy.torso.joiner.within(piece) if policy.torso.joiner else piece
            self.buffer.add(unfold_batch(self._kept(piece, piece.observation, piece.action), -1, 1))

    def read(self, ages: tf.Tensor) -> Trajectory:
        return self.buffer.ring.read(self.buffer.ring.written - 1 - ages)

    def _pieces(self, steps: Transitions, rows: np.ndarray) -> Iterator[tuple[Nest, Nest, np.ndarray]]:
        """The items are picked in NumPy, where all rows may share the bytes of one catalogue."""
        policy, leaf = self._policy, self._leaf
        is_packed = bool(leaf and not leaf.rows)
        sized = (
            nests.replaced(steps.observations, leaf.path, steps.rewards) if leaf and is_packed else steps.observations
        )
        extra = leaf.space.tables[0].record.itemsize * policy.noise_size if leaf else 0
        for piece in chunks(sized, rows, CHUNK_BYTES, policy.mask_size + extra + 64):
            at = rows[piece]
            observation, actions = pick_rows(steps.observations, at), pick_rows(steps.actions, at)
            if not leaf:
                yield observation, policy.codec.from_env(actions), at
                continue
            places, items = places_of(policy.env_spaces, actions), leaf.pick(observation)
            picked: Any
            if is_packed:
                size, pairs = leaf.space.tables[0].record.itemsize, zip(items[:, 0], places.tolist(), strict=True)
                picked = np.array([[b"".join(x[i * size : (i + 1) * size] for i in row)] for x, row in pairs], object)
            else:
                picked = tf.nest.map_structure(lambda x, i=places: x[np.arange(len(i))[:, None], i], items)
            in_order = np.broadcast_to(np.arange(places.shape[1], dtype=np.int32), places.shape)
            yield nests.replaced(observation, leaf.path, picked), in_order.reshape(actions.shape), at

    def _kept(self, steps: Trajectory, observation: Nest, action: Nest) -> Trajectory:
        """A mask matters only to a network that sees the whole list."""
        mask = steps.inputs.action_mask if self._policy.env_spaces.picks and not self._leaf else ()
        inputs = PolicyInput(observation, mask, (), (), ())
        return Trajectory(inputs, action, steps.reward, steps.terminated, steps.truncated, ())  # type: ignore[arg-type]
