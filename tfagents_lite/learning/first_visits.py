"""Tells the steps that lead to an observation which their episode has not seen."""

import numpy as np
import tensorflow as tf

from tfagents_lite.models.layers import flatten
from tfagents_lite.trajectory import Nest, Trajectory, fold_batch, shape_of, unfold_batch

REMEMBERED_STEPS = 512


class FirstVisits:
    """Keeps a fingerprint of each env's latest observations. They are not saved, as a new `fit` starts new episodes."""

    def __init__(self, num_envs: int) -> None:
        self._recent = tf.Variable(tf.zeros([REMEMBERED_STEPS - 1, num_envs], tf.int64), trainable=False)

    def update(self, trajectory: Trajectory) -> tf.Tensor:
        """bool `[T, B]`, for a rollout that follows on from the last one."""
        steps, envs = shape_of(trajectory.reward)
        before, after = (
            unfold_batch(_fingerprints(fold_batch(x)), steps, envs)
            for x in (trajectory.observation, trajectory.next_observation)
        )
        history, ages = tf.concat([self._recent, before], axis=0), tf.range(REMEMBERED_STEPS)
        self._recent.assign(history[1 - REMEMBERED_STEPS :], read_value=False)
        earlier = tf.gather(history, tf.range(steps)[:, None] + REMEMBERED_STEPS - 1 - ages)
        in_episode = ages[:, None] <= trajectory.inputs.elapsed[:, None]
        return ~tf.reduce_any(tf.equal(earlier, after[:, None]) & in_episode, axis=1)


def _fingerprints(observation: Nest) -> tf.Tensor:
    """int64 `[N]`: a weighted sum of the bits. Whole numbers, since a sum of floats can depend on the row's place."""
    generator, total = np.random.default_rng(0), 0
    for leaf in map(flatten, tf.nest.flatten(observation)):
        bits = flatten(tf.bitcast(leaf, tf.int16)) if leaf.dtype.is_floating else leaf
        total += tf.reduce_sum(tf.cast(bits, tf.int64) * generator.integers(2**30, size=bits.shape[1]), axis=1)
    return total
