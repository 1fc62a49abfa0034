"""Shuffled passes over a batch. A minibatch is time-major too: sequences, or single steps as `[1, N, ...]`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import take, unfold_batch

_SEQUENCE_STEPS = 16


def for_each_minibatch(
    batch: Batch, update: Callable[[Batch], Any], context: Context, *, epochs: int, batch_size: int, sequences: bool
) -> None:
    """Calls `update` on minibatches of about `batch_size` steps, until it returns a false tensor.

    Where the sizes do not divide, each epoch leaves out a few at random. A sequence is cut into equal pieces
    only if it would fill two minibatches or more.
    """
    steps, envs = batch.weight.shape
    wanted = max(1, round(steps * envs / batch_size))
    if not sequences:
        batch = unfold_batch(batch.folded(), 1, steps * envs)
    elif not batch.burn_in:
        pieces = max(count for count in range(1, max(1, wanted // envs) + 1) if steps % count == 0)
        batch = tf.nest.map_structure(lambda x: tf.concat(tf.split(x, pieces), axis=1), batch)
    columns = batch.weight.shape[1]
    count = min(columns, wanted)
    width = columns // count
    shuffled = tf.argsort(context.uniform([epochs, columns]), stable=True)
    order = tf.reshape(shuffled[:, : count * width], [epochs * count, width])

    def iteration(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        goes_on = update(take(batch, tf.gather(order, index), axis=1))
        return index + 1, tf.constant(True) if goes_on is None else goes_on

    start = (tf.constant(0), tf.constant(True))
    tf.while_loop(lambda index, goes_on: goes_on & (index < epochs * count), iteration, start, parallel_iterations=1)


def for_each_filled_minibatch(
    batch: Batch, update: Callable[[Batch], Any], context: Context, *, epochs: int, batch_size: int, sequences: bool
) -> None:
    """The same for a batch whose length varies. All minibatches have one shape, so `update` compiles once.

    An epoch's last minibatch is filled up from its first rows, and a sequence can start at any step.
    """
    steps, length = batch.folded(), min(_SEQUENCE_STEPS, batch_size) if sequences else 1
    rows, width = tf.size(batch.weight), batch_size // length
    shuffled = tf.argsort(context.uniform([epochs, rows]), stable=True)
    places = tf.range((rows + batch_size - 1) // batch_size * width) % rows
    starts = tf.reshape(tf.gather(shuffled, places, axis=1), [-1, width])
    later = tf.range(length)[:, None] * batch.weight.shape[1]
    graph.repeat(tf.shape(starts)[0], lambda index: update(take(steps, (tf.gather(starts, index) + later) % rows)))
