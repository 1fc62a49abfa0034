"""What every part of an agent shares while it trains: the step count, randomness and the logs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.schedules import Schedule, value_at


class Context:
    """All of it lives in variables, so it can be used anywhere inside a compiled program."""

    def __init__(self, seed: int) -> None:
        self.env_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.draws = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.key = tf.Variable(seed, dtype=tf.int64, trainable=False)
        self.diverged = tf.Variable(False, trainable=False)
        self._sums: dict[str, tf.Variable] = {}

    def seed(self) -> tf.Tensor:
        """A new int32 `[2]` seed for `tf.random.stateless_*`."""
        return tf.cast(tf.stack([self.key.read_value(), self.draws.assign_add(1)]), tf.int32)

    def uniform(self, shape: Sequence[Any]) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self.seed())

    def now(self, value: float | Schedule) -> Any:
        """A number, or a schedule's value at the current step."""
        return value_at(value, self.env_steps)

    def log(self, **values: Any) -> None:
        """Adds scalars to the epoch's logs, which show the mean of each."""
        for name, value in values.items():
            if name not in self._sums:
                with tf.init_scope():
                    self._sums[name] = tf.Variable([0.0, 0.0], trainable=False)
            self._sums[name].assign_add(tf.stack([tf.cast(value, tf.float32), 1.0]), read_value=False)

    def drain_logs(self) -> dict[str, np.ndarray]:
        """The sum and the count of each logged value since the last call."""
        sums = {name: variable.numpy().astype(np.float64) for name, variable in self._sums.items()}
        for variable in self._sums.values():
            variable.assign([0.0, 0.0], read_value=False)
        return sums
