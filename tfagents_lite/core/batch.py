"""What a learner learns from, wherever it came from."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tfagents_lite.core.trajectory import (
    Nest,
    PolicyInput,
    Trajectory,
    fold_batch,
    select,
    shape_of,
    take,
    unfold_batch,
)


class Batch(NamedTuple):
    """Steps `[T, B, ...]`: the latest rollout, replayed sequences, or replayed transitions with T = 1."""

    trajectory: Trajectory
    valid: tf.Tensor
    """bool: False for rows that only fill up a sequence."""
    weight: tf.Tensor
    """The importance weight of each step's loss."""
    extras: dict[str, Nest]
    """Further tensors for each step: `rewards`, with a last axis for the streams, and what `prepare` adds."""
    keys: Nest = ()
    """Where in the replay each step's priority is."""
    burn_in: Nest = ()
    """The policy's inputs `[burn_in, B, ...]` just before the first row, on which its memory catches up."""

    @classmethod
    def of(cls, trajectory: Trajectory, **extras: Nest) -> Batch:
        return cls(trajectory, tf.ones_like(trajectory.terminated), tf.ones_like(trajectory.reward), extras)

    @property
    def inputs(self) -> PolicyInput:
        return self.trajectory.inputs

    @property
    def action(self) -> Nest:
        return self.trajectory.action

    @property
    def successor(self) -> PolicyInput:
        return self.trajectory.successor

    def folded(self) -> Batch:
        """The steps as `[T * B, ...]`, which is how networks take and give them."""
        return fold_batch(self._replace(burn_in=()))

    def with_extras(self, **folded: Nest) -> Batch:
        """Adds tensors `[T * B, ...]`, such as targets."""
        return self._replace(extras=self.extras | unfold_batch(folded, *shape_of(self.weight)))

    def mean(self, losses: tf.Tensor) -> tf.Tensor:
        """The weighted mean of one loss for each valid step."""
        valid = tf.cast(self.valid, tf.float32)
        losses = tf.ensure_shape(losses, [valid.shape.num_elements()] if len(losses.shape) == 1 else valid.shape)
        total = tf.reduce_sum(tf.reshape(losses, shape_of(valid)) * self.weight * valid)
        return total / tf.maximum(tf.reduce_sum(valid), 1.0)

    def targets(self, next_values: tf.Tensor) -> tf.Tensor:
        """The n-step targets of replayed steps, without gradients.

        Takes the value of each step's successor, `[T * B, streams, ...]`, and gives the same shape.
        """
        reward_sum, discount = fold_batch((self.extras["reward_sum"], self.extras["discount"]))
        widen = (..., *[None] * (len(next_values.shape) - 2))
        return tf.stop_gradient(reward_sum[widen] + discount[widen] * self.bootstrapped(next_values))

    def bootstrapped(self, of_successors: Nest) -> Nest:
        """For each step, the row of `[T * B, ...]` that belongs to the successor n steps later."""
        return of_successors if self.weight.shape[0] == 1 else take(of_successors, self.last_rows())

    def last_rows(self) -> tf.Tensor:
        """`[T * B]`: the folded row at which each step's sum of rewards stops."""
        rows, columns = shape_of(self.extras["steps"])
        return tf.range(rows * columns) + (fold_batch(self.extras["steps"]) - 1) * columns

    def past_endings(self, following: PolicyInput) -> Batch:
        """Makes the start of the next episode the successor of each real ending.

        A stream that is not episodic bootstraps from there, and the others do not look past an ending at all.
        """
        successor = select(self.trajectory.terminated, following, self.successor)
        return self._replace(trajectory=self.trajectory._replace(successor=successor))
