"""Refuses lists that the networks could not take in the free memory. The system would end the process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from tfagents_lite.compiling import devices
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.items import items_of
from tfagents_lite.core.trajectory import Nest, Rollout, Trajectory, fold_batch

_BEGINNING = "The lists in "
_FORWARD, _FOR_EACH_BLOCK = 6, 14
"""About how many tensors of `[items, units]` are held at once: in a forward pass, and for a gradient."""


class ListMemory:
    """Lengths are known only as they come, so its checks are ops. It leaves out the memory of a user's encoder."""

    def __init__(self, env_spaces: EnvSpaces, settings: Any) -> None:
        self._lists, self._units = env_spaces.lists, settings.item_units
        self._batch_size = settings.as_dict().get("batch_size")
        self._rollout_name = "rollout_steps or num_envs" if settings.rollout_steps else "rollout_size"
        self._free = tf.Variable(0.0, trainable=False)

    def measure(self) -> None:
        """Called eagerly, before training goes on."""
        self._free.assign(devices.free_bytes(devices.current()))

    def checked_rollout(self, rollout: Rollout) -> Rollout:
        return self._checked(rollout, self._bytes(rollout.trajectory) * _FORWARD, "a rollout", self._rollout_name)

    def checked_batch(self, batch: Batch) -> Batch:
        needed = self._bytes(batch.trajectory) * _FOR_EACH_BLOCK * (len(self._units) + 1)
        if not self._batch_size:
            return self._checked(batch, needed, "an update", self._rollout_name)
        # It takes the gradient of so many steps at a time.
        share = tf.minimum(1.0, self._batch_size / tf.cast(tf.size(batch.weight), tf.float32))
        return self._checked(batch, needed * share, "an update", "batch_size")

    def _bytes(self, steps: Trajectory) -> tf.Tensor:
        """Of one tensor with a row for each item, and two for each edge."""
        rows = 0.0
        for leaf in self._lists:
            items = items_of(leaf, fold_batch(steps.observation))
            count = tf.reduce_sum(tf.cast(items.lengths, tf.float32))
            edges = tf.reduce_sum(tf.cast(items.edges.lengths, tf.float32)) if items.edges else 0.0
            rows += count + 2 * (count if leaf.is_ordered else edges)
        return rows * max(self._units, default=64) * 4

    def _checked(self, steps: Nest, needed: tf.Tensor, where: str, argument: str) -> Nest:
        problem = f"{_BEGINNING}{where} need {{}} MB of memory, but {{}} MB is free: lower {argument}, or shorten them."
        message = tf.strings.format(problem, [tf.cast(size / 1e6, tf.int64) for size in (needed, self._free)])
        with tf.control_dependencies([tf.raw_ops.Assert(condition=needed <= self._free, data=[message])]):
            return tf.nest.map_structure(tf.identity, steps)


@contextmanager
def raising_refusals() -> Iterator[None]:
    """Around a compiled call, from which a failed check comes as TensorFlow's own error."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := re.search(rf"{_BEGINNING}[^\]]+", error.message):
            raise ValueError(found[0]) from None
        raise
