"""What every part of an agent shares while it trains: the step count, randomness and the logs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.schedules import LEAST_BUDGET, Linear, OverBudget, Schedule, interpolate

MOST_LOGS = 128
_MOST_NUMBERS = 128


class Context:
    """All of it lives in variables, so it can be used anywhere inside a compiled program."""

    def __init__(self, seed: int) -> None:
        self.env_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.budget = tf.Variable(LEAST_BUDGET, dtype=tf.int64, trainable=False)
        self.draws = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.key = tf.Variable(seed, dtype=tf.int64, trainable=False)
        self.diverged = tf.Variable(False, trainable=False)
        self.rate_is_scheduled = tf.Variable(True, trainable=False)
        """False while a Keras callback sets the learning rate in place of an agent's default schedule."""
        self.rate_share: tf.Variable | None = None
        """A further factor on the learning rate, for an `online` update that has few new steps."""
        # One table, made now: a variable that is made during tracing has TensorFlow trace everything twice.
        self._sums = tf.Variable(tf.zeros([MOST_LOGS, 2]), trainable=False)
        self._rows: dict[str, int] = {}
        self._numbers = tf.Variable(tf.zeros([_MOST_NUMBERS]), trainable=False)
        self._places: dict[tuple[str, float], int] = {}

    def seed(self) -> tf.Tensor:
        """A new int32 `[2]` seed for `tf.random.stateless_*`."""
        return tf.cast(tf.stack([self.key.read_value(), self.draws.assign_add(1)]), tf.int32)

    def uniform(self, shape: Sequence[Any]) -> tf.Tensor:
        """New float32 noise in [0, 1)."""
        # Philox takes a key and a counter as they are. Scrambling a seed first would triple what XLA compiles.
        key, counter = self.key.read_value()[None], self.draws.assign_add(1) * tf.constant([0, 1], tf.int64)
        return tf.raw_ops.StatelessRandomUniformV2(
            shape=tf.convert_to_tensor(shape, dtype_hint=tf.int32),
            key=tf.bitcast(key, tf.uint64),
            counter=tf.bitcast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
        )

    def now(self, value: float | Schedule, name: str) -> Any:
        """A number, or a schedule's value at the current step.

        A traced program reads the number from a variable, so that another value needs no other program.
        """
        if type(value) is Linear:
            parts = [self.now(getattr(value, part), f"{name}.{part}") for part in ("start", "end", "steps")]
            return interpolate(self.env_steps, *parts)
        if isinstance(value, OverBudget):
            start, end, share = [self.now(getattr(value, part), f"{name}.{part}") for part in ("start", "end", "share")]
            return interpolate(self.env_steps, start, end, share * tf.cast(self.budget, tf.float32))
        if isinstance(value, Schedule):
            return value(self.env_steps)
        if tf.executing_eagerly():
            return value
        place = self._places.setdefault((name, value), len(self._places))
        if place >= _MOST_NUMBERS:
            return value
        with tf.init_scope():
            self._numbers[place].assign(value)
        return self._numbers[place]

    def log(self, **values: Any) -> None:
        """Adds scalars to the epoch's logs, which show the mean of each."""
        for name, value in values.items():
            if name not in self._rows and len(self._rows) == MOST_LOGS:
                raise ValueError(f"An agent can log {MOST_LOGS} names, and {name!r} would be one more.")
            row = self._rows.setdefault(name, len(self._rows))
            pair = tf.stack([tf.cast(value, tf.float32), 1.0])[None]
            self._sums.assign_add(tf.pad(pair, [[row, MOST_LOGS - row - 1], [0, 0]]), read_value=False)

    def drain_logs(self) -> dict[str, np.ndarray]:
        """The sum and the count of each logged value since the last call."""
        sums = self._sums.numpy().astype(np.float64)
        self._sums.assign(np.zeros(sums.shape, np.float32), read_value=False)
        return {name: sums[row] for name, row in self._rows.items()}
