"""The latest steps of all envs, in variables that a compiled program updates in place."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import devices
from tfagents_lite.compiling.packing import Packing
from tfagents_lite.core.trajectory import Trajectory, fold_batch, shape_of
from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.list_table import BYTES_EACH, ListTable
from tfagents_lite.replay.tables import Head, counter, put, put_head

_LISTS = tf.string.name
_CALL_GROWTH = 4
"""A compiled call takes at most so many times the steps of the one before."""


def step_specs(policy: Policy) -> Trajectory:
    """The shapes and dtypes of one step of one env."""
    inputs, flag = policy.input_specs(), tf.TensorSpec([None], tf.bool)
    if joiner := policy.torso.joiner:
        inputs = inputs._replace(observation=joiner.specs([None]))
    batched = Trajectory(inputs, policy.codec.sample_specs(), inputs.reward, flag, flag, inputs)
    return tf.nest.map_structure(lambda spec: tf.TensorSpec(spec.shape[1:], spec.dtype), batched)


class Ring:
    """Holds the latest `capacity` steps, counted over all envs.

    Steps are numbered as they arrive, row by row, and the ring holds the numbers from `oldest` to `written - 1`.
    The same env's next step is `num_envs` further on. Each step remembers that stride, so the number of envs
    may change, after a `cut`.

    Args:
        specs: one step of one env, as from `step_specs`. Leaves that are not wanted can be `()`.
    """

    def __init__(self, specs: Trajectory, capacity: int) -> None:
        self.capacity, self._packing = capacity, _packing(specs)
        tables = self._packing.table_specs(capacity)
        self._lists = ListTable(*tables.pop(_LISTS).shape) if _LISTS in tables else None
        self._tables = {name: tf.Variable(tf.zeros(x.shape, x.dtype), trainable=False) for name, x in tables.items()}
        self.written, self.oldest, self.stride = counter(), counter(), counter()
        self._checked = 0, 0
        """The steps that had been written at the last `check_lists`, and the bytes of their lists."""

    @staticmethod
    def step_bytes(specs: Trajectory) -> int:
        """Without the items of its lists."""
        rows = _packing(specs).table_specs(1)
        return sum((BYTES_EACH if name == _LISTS else row.dtype.size) * row.shape[1] for name, row in rows.items())

    @property
    def size(self) -> tf.Tensor:
        return self.written - self.oldest

    def add(self, trajectory: Trajectory) -> tf.Tensor:
        """Appends `[T, B, ...]`. Returns the numbers of the steps that were stored."""
        envs = trajectory.reward.shape[1]
        steps = fold_batch(trajectory)
        count = shape_of(steps.reward)[0]
        numbers = self.written + tf.range(count, dtype=tf.int64)
        if not isinstance(count, int) or count > self.capacity:
            steps, numbers = tf.nest.map_structure(lambda x: x[-self.capacity :], (steps, numbers))
        self._write(numbers, steps, tf.zeros_like(numbers) + envs)
        written = self.written.assign_add(tf.cast(count, tf.int64))
        self.oldest.assign(tf.maximum(self.oldest, written - self.capacity))
        self.stride.assign(envs)
        return numbers

    def cut(self) -> None:
        """Marks each env's latest step as truncated. Call it eagerly when the next steps will not follow on."""
        numbers = tf.range(tf.maximum(self.written - self.stride, self.oldest), self.written)
        if len(numbers):
            steps, strides = self.read_with_strides(numbers)
            self._write(numbers, steps._replace(truncated=~steps.terminated), strides)
        self._checked = self._fill()

    def check_lists(self, steps_to_come: int, argument: str) -> None:
        """Called eagerly. It refuses once the lists so far show that those to come will not fit in memory."""
        if not self._lists:
            return
        (written_before, held_before), (written, held) = self._checked, self._fill()
        self._checked = written, held
        if written <= written_before:
            return
        used = min(written, self.capacity)
        planned = min(used + steps_to_come, self.capacity)
        # Lists that are getting longer take more even in a full ring, so the next call's must fit too.
        next_call = (held - held_before) * min(_CALL_GROWTH, steps_to_come / (written - written_before))
        growth, free = max((planned - used) * held / used, next_call), devices.free_bytes(devices.HOST)
        if growth > free:
            raise ValueError(
                f"The lists in a replay of {planned:,} steps need at least {(held + growth) / 1e9:,.1f} GB of memory, "
                f"but {(held + free) / 1e9:,.1f} GB is free: lower {argument} to under "
                f"{int(planned * (held + free) / (held + growth)):,}, or give shorter lists."
            )

    def read(self, numbers: tf.Tensor) -> Trajectory:
        """The steps with these int64 numbers, which can have any shape."""
        return self.read_with_strides(numbers)[0]

    def numbers_in(self, slots: tf.Tensor) -> tf.Tensor:
        """The number of the latest step that was written to each slot."""
        newest = self.written - 1
        return newest - (newest - slots) % self.capacity

    def draw(self, count: int, seed: tf.Tensor, length: int = 1) -> tf.Tensor:
        """`count` uniform numbers of steps that have `length - 1` more rows after them."""
        choices = tf.maximum(self.size - (length - 1) * self.stride, 1)
        return self.oldest + tf.random.stateless_uniform([count], seed, 0, 2**62, tf.int64) % choices

    def window(self, starts: tf.Tensor, length: int) -> tuple[Trajectory, tf.Tensor]:
        """`[length, N, ...]`: one env's consecutive steps from each of `starts`, and their numbers.

        A window runs on through the ends of episodes, which its flags mark. It never crosses the write head:
        it repeats its last step instead. Any step that the next row does not follow from is marked as truncated.
        """
        if length == 1:
            return self.read(starts[None]), starts[None]
        stride = self.read_with_strides(starts, with_lists=False)[1]
        rows = tf.minimum(tf.range(length, dtype=tf.int64)[:, None], (self.written - 1 - starts) // stride)
        numbers = starts + rows * stride
        steps, strides = self.read_with_strides(numbers)
        broken = tf.not_equal(numbers[:-1] + strides[:-1], numbers[1:])
        broken = tf.concat([broken, tf.zeros_like(broken[:1])], axis=0)
        return steps._replace(truncated=steps.truncated | (broken & ~steps.terminated)).with_restarts(), numbers

    def sample(self, count: int, length: int, seed: tf.Tensor) -> Trajectory:
        """`[length, count, ...]`: windows whose env and start are drawn independently."""
        return self.window(self.draw(count, seed, length), length)[0]

    def arrays(self) -> dict[str, Any]:
        used = min(int(self.written), self.capacity)
        tables = {name: Head(table, used) for name, table in self._tables.items()}
        tables |= self._lists.arrays(used) if self._lists else {}
        return {**tables, "counters": np.array([int(x) for x in (self.written, self.oldest, self.stride)])}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        for name, table in self._tables.items():
            put_head(table, arrays[name])
        if self._lists:
            self._lists.restore(arrays)
        for variable, value in zip((self.written, self.oldest, self.stride), arrays["counters"], strict=True):
            variable.assign(value)

    def _write(self, numbers: tf.Tensor, steps: Trajectory, strides: tf.Tensor) -> None:
        slots = numbers % self.capacity
        for name, rows in self._packing.pack((steps, strides)).items():
            if self._lists and name == _LISTS:
                self._lists.put(slots, rows)
            else:
                put(self._tables[name], slots, rows)

    def _fill(self) -> tuple[int, int]:
        return (int(self.written.numpy()), int(self._lists.total_bytes.numpy())) if self._lists else (0, 0)

    def read_with_strides(self, numbers: tf.Tensor, with_lists: bool = True) -> tuple[Trajectory, tf.Tensor]:
        """Without its lists, which then come empty, a step is cheap to read."""
        slots = numbers % self.capacity
        tables = {name: table.sparse_read(slots) for name, table in self._tables.items()}
        if self._lists and with_lists:
            tables[_LISTS] = self._lists.strings.sparse_read(slots)
        elif self._lists:
            tables[_LISTS] = tf.zeros([*shape_of(slots), self._lists.strings.shape[1]], tf.string)
        return self._packing.unpack(tables)


def _packing(specs: Trajectory) -> Packing:
    """A step and its stride. TensorFlow keeps int32 variables on the host, where XLA on a GPU cannot reach them."""
    return Packing((specs, tf.TensorSpec([], tf.int64)), {"int32": "int64"})
