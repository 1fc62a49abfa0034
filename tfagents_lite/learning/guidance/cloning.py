"""Trains a guide's clone on states and the actions that were wanted there."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import Nest, PolicyInput, Trajectory, take, unfold_batch
from tfagents_lite.learning.minimizer import Adam
from tfagents_lite.logs.arrays import chunks, count_rows, pick_rows
from tfagents_lite.models.guide import Clone
from tfagents_lite.models.normalization import RunningMoments, review_normalizers
from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.data_set import CHUNK_BYTES
from tfagents_lite.system import private

_BATCH_SIZE, _MOST_UPDATES_IN_A_CALL = 128, 100
_FIRST_RATE, _LAST_RATE = 5e-3, 5e-5
_MOST_COLUMNS = 256
_NEAR = 0.1
"""Where the bounds are -1 and 1."""


class Examples(NamedTuple):
    """NumPy rows, as the env gives and takes them."""

    observation: Nest
    action_mask: Nest
    action: Nest


class Cloning:
    def __init__(self, clone: Clone, seed: int, run_eagerly: bool) -> None:
        self._clone, self._random, self._run_eagerly = clone, np.random.default_rng(seed), run_eagerly
        self._weights, self._optimizer = private.learnable_weights(clone), Adam()
        self._optimizer.build(self._weights)

    def notice(self, examples: Examples) -> None:
        """Shows new rows to the normaliser, in a random order, since values far from earlier ones count for less."""
        trunk, observation = self._clone.trunk, examples.observation
        rows = self._random.permutation(count_rows(observation))
        for chunk in chunks(observation, rows, CHUNK_BYTES):
            trunk.update_statistics(pick_rows(observation, rows[chunk]))
        review_normalizers(trunk)

    def fit(self, examples: Examples, updates: int) -> None:
        count = count_rows(examples.action)
        batch_bytes = _BATCH_SIZE * sum(x.nbytes for x in tf.nest.flatten(examples)) // count
        in_a_call = int(np.clip(CHUNK_BYTES // batch_bytes, 1, _MOST_UPDATES_IN_A_CALL))
        rates = np.geomspace(_FIRST_RATE, _LAST_RATE, updates // in_a_call * in_a_call, dtype=np.float32)
        for of_call in rates.reshape(-1, in_a_call):
            batches = pick_rows(examples, self._random.integers(count, size=(in_a_call, _BATCH_SIZE)))
            self._program(tf.nest.map_structure(tf.constant, batches), tf.constant(of_call))

    def agreement(self, examples: Examples) -> float:
        """In what share of the latest examples the clone's action is the wanted one, or a number is near it."""
        clone, count = self._clone, count_rows(examples.action)
        latest = pick_rows(examples, np.arange(max(0, count - 4 * _BATCH_SIZE), count))
        observation, mask, action = tf.nest.map_structure(tf.constant, latest)
        inputs = _inputs(observation, mask, count_rows(latest.action))
        pairs = (tf.nest.flatten(clone.codec.from_env(x)) for x in (clone.step(inputs, None).action, action))
        gaps = [np.abs(x - y).reshape(len(x), -1).max(axis=1) for x, y in zip(*pairs, strict=True)]
        return float(np.mean(np.max(gaps, axis=0) <= _NEAR))

    @functools.cached_property
    def _program(self) -> Any:
        if self._run_eagerly:
            return self._updates
        return tf.function(self._updates, autograph=False, jit_compile=graph.suits_xla(self._clone))

    def _updates(self, batches: Examples, rates: tf.Tensor) -> None:
        def update(index: tf.Tensor) -> None:
            observation, mask, action = take(batches, index)
            zero, no = tf.zeros([_BATCH_SIZE]), tf.zeros([_BATCH_SIZE], tf.bool)
            inputs = _inputs(observation, mask, _BATCH_SIZE)
            steps = Trajectory(inputs, self._clone.codec.from_env(action), zero, no, no, inputs)
            with tf.GradientTape() as tape:
                loss = self._clone.cloning_loss(Batch.of(unfold_batch(steps, 1, _BATCH_SIZE)))
            gradients = tape.gradient(loss, [x.value for x in self._weights], unconnected_gradients="zero")
            self._optimizer.learning_rate.assign(tf.gather(rates, index))
            self._optimizer.apply(tf.clip_by_global_norm(gradients, 1.0)[0], self._weights)

        graph.repeat(rates.shape[0], update)


def check_order(clone: Clone, policy: Policy) -> None:
    """Refuses a log whose numbers do not look like those that the env has shown, but would in another order."""
    moments = ([x for x in private.layers_in(y.trunk) if isinstance(x, RunningMoments)] for y in (clone, policy))
    for logged, seen in zip(*moments, strict=False):
        shape = tuple(logged.mean.shape)
        if shape != tuple(seen.mean.shape) or len(shape) != 1 or shape[0] > _MOST_COLUMNS or not seen.count.numpy():
            continue
        gaps = np.abs(seen.mean.numpy()[:, None] - logged.mean.numpy()) / (np.sqrt(logged.variance.numpy()) + 1e-6)
        places, columns = scipy.optimize.linear_sum_assignment(np.square(gaps))
        if gaps.diagonal().max() > 4 and gaps[places, columns].max() < 2:
            raise ValueError(
                "The start_from log's state seems to be in another order than the env's observation: its means are "
                f"{logged.mean.numpy().round(2)}, and the env's {seen.mean.numpy().round(2)}. They fit if you give "
                f"its columns in the order {(columns + 1).tolist()}, counting from 1."
            )


def _inputs(observation: Nest, action_mask: Nest, count: int) -> PolicyInput:
    return PolicyInput(observation, action_mask, (), tf.zeros([count]), tf.zeros([count], tf.int32))
