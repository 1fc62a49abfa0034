"""What each env has seen lately, so that a bonus pays less for seeing it again. A new `fit` starts with none."""

import numpy as np
import tensorflow as tf

from tfagents_lite.core.trajectory import Nest, Trajectory, fold_batch, shape_of, unfold_batch
from tfagents_lite.models.layers import flatten

_REMEMBERED_STEPS = 512
_LIKE_COLOUR = 0.04
"""Of the range of a pixel. Views whose mean colours differ by much more are taken for different places."""


class _Recent:
    """One value for each of an env's latest steps. `blank`, `[B, ...]`, stands for the steps before the first."""

    def __init__(self, blank: tf.Tensor) -> None:
        self._values = tf.Variable(tf.repeat(blank[None], _REMEMBERED_STEPS - 1, axis=0), trainable=False)

    def add(self, values: tf.Tensor) -> tf.Tensor:
        """Takes a rollout's `[T, B, ...]`, and returns `[T, age, B, ...]`. Age 0 is the step's own."""
        history = tf.concat([self._values, values], axis=0)
        self._values.assign(history[1 - _REMEMBERED_STEPS :], read_value=False)
        steps = tf.range(shape_of(values)[0]) + _REMEMBERED_STEPS - 1
        return tf.gather(history, steps[:, None] - tf.range(_REMEMBERED_STEPS))


class Habituation:
    """Measures a view's error against those of the env's latest views of a like colour.

    A predictor never masters fine texture, so its bare error pays for staring at a wall. Here a wall's views cancel
    each other, and a room that was not seen lately stands out. The memory outlasts an episode, or dying would pay.
    """

    def __init__(self, num_envs: int, channels: int) -> None:
        self._colours, self._errors = _Recent(tf.zeros([num_envs, channels])), _Recent(tf.zeros([num_envs]))

    def update(self, colours: tf.Tensor, squared_errors: tf.Tensor) -> tf.Tensor:
        """`[T, B]` from `[T, B, channels]` and `[T, B]`. It is about 1 while the colour and the error stay the same."""
        errors = tf.sqrt(squared_errors) + 1e-12  # So that only a blank is 0.
        recent = self._errors.add(errors)
        distances = tf.reduce_mean(tf.square(self._colours.add(colours) - colours[:, None]), axis=-1)
        likeness = tf.exp(-distances / _LIKE_COLOUR**2)
        return errors * tf.reduce_sum(tf.sign(recent), axis=1) / tf.reduce_sum(likeness * recent, axis=1)


class FirstVisits:
    """Finds the steps that lead to an observation which is new in its episode, by fingerprints of the latest ones."""

    def __init__(self, num_envs: int) -> None:
        self._recent = _Recent(tf.zeros([num_envs], tf.int64))

    def update(self, trajectory: Trajectory) -> tf.Tensor:
        """bool `[T, B]`, for a rollout that follows on from the last one."""
        steps, envs = shape_of(trajectory.reward)
        before, after = (
            unfold_batch(_fingerprints(fold_batch(x)), steps, envs)
            for x in (trajectory.observation, trajectory.next_observation)
        )
        earlier = self._recent.add(before)
        in_episode = tf.range(_REMEMBERED_STEPS)[:, None] <= trajectory.inputs.elapsed[:, None]
        return ~tf.reduce_any(tf.equal(earlier, after[:, None]) & in_episode, axis=1)


def _fingerprints(observation: Nest) -> tf.Tensor:
    """int64 `[N]`: a weighted sum of the bits. Whole numbers, since a sum of floats can depend on the row's place."""
    generator, total = np.random.default_rng(0), 0
    for leaf in map(flatten, tf.nest.flatten(observation)):
        if leaf.dtype == tf.string:
            leaf = tf.strings.to_hash_bucket_fast(leaf, 2**31)
        bits = flatten(tf.bitcast(leaf, tf.int16)) if leaf.dtype.is_floating else leaf
        total += tf.reduce_sum(tf.cast(bits, tf.int64) * generator.integers(2**30, size=bits.shape[1]), axis=1)
    return total
