"""Shuffled passes over a rollout."""

from collections.abc import Callable

import tensorflow as tf

from tfagents_lite.context import Context
from tfagents_lite.trajectory import Nest, fold_batch, take, unfold_batch


def for_each_minibatch(
    batch: Nest,
    update: Callable[[Nest], tf.Tensor | bool],
    context: Context,
    *,
    epochs: int,
    batch_size: int,
    whole_sequences: bool = False,
) -> None:
    """Calls `update` on minibatches of about `batch_size` steps of a `[T, B, ...]` nest, until it returns False.

    A minibatch is time-major too: whole sequences of some envs, or single steps as `[1, N, ...]`. Where the
    sizes do not divide, each epoch leaves out a few at random. A sequence is cut into equal pieces only if it
    would fill two minibatches or more.
    """
    steps, envs = tf.nest.flatten(batch)[0].shape[:2]
    wanted = max(1, round(steps * envs / batch_size))
    if whole_sequences:
        pieces = max(count for count in range(1, max(1, wanted // envs) + 1) if steps % count == 0)
        columns = envs * pieces
        batch = tf.nest.map_structure(lambda x: tf.concat(tf.split(x, pieces), axis=1), batch)
    else:
        columns = steps * envs
        batch = unfold_batch(fold_batch(batch), 1, columns)
    count = min(columns, wanted)
    width = columns // count
    shuffled = tf.argsort(context.uniform([epochs, columns]), stable=True)
    order = tf.reshape(shuffled[:, : count * width], [epochs * count, width])

    def iteration(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return index + 1, tf.convert_to_tensor(update(take(batch, tf.gather(order, index), axis=1)))

    start = (tf.constant(0), tf.constant(True))
    tf.while_loop(lambda index, goes_on: goes_on & (index < epochs * count), iteration, start, parallel_iterations=1)
