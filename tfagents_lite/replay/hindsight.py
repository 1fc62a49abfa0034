"""Hindsight experience replay (Andrychowicz et al. 2017).

Once a step's episode is over, it gets `GOALS` goals that were reached later, and the env says what the steps from it
on would have earned. That happens between compiled calls, so an update never leaves XLA.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.spaces import ACHIEVED, DESIRED
from tfagents_lite.core.trajectory import PolicyInput, Trajectory, select
from tfagents_lite.replay.experience import ReplayedTransitions
from tfagents_lite.replay.goals import Goals, RestCheck
from tfagents_lite.replay.tables import check_fits, put

GOALS = 4
"""For each step, beside its real one."""
EVERY = 512
"""Env steps between relabellings."""
_DOUBLINGS, _CHUNK = 10, 2**14
"""A goal is at most `2 ** _DOUBLINGS` steps ahead, so that an endless episode gets goals too."""


class HindsightTransitions(ReplayedTransitions):
    """Its tables follow from the replay, so they are not saved."""

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        self.goals: Goals | None = None
        self._space = learner.env_spaces.observation[DESIRED]
        self._tables: dict[str, tf.Variable] = {}
        self._waiting, self._seen, self._period = np.zeros(0, np.int64), 0, -1
        self._rows = self._burn_in + self._length()

    def use_goals(self, goals: Goals) -> None:
        self.goals = goals

    def resume(self) -> None:
        super().resume()
        if not self._tables:
            self._allocate()
            self._rest_check = RestCheck() if self.context.env_steps.numpy() == 0 else None
        self._relabel_new()

    def next_pause(self) -> int:
        return (int(self.context.env_steps.numpy()) // EVERY + 1) * EVERY

    def between_calls(self) -> None:
        super().between_calls()
        if self.next_pause() != self._period:
            self._relabel_new()

    def _allocate(self) -> None:
        wide = tf.as_dtype(self._space.dtype if self._space.dtype.kind == "f" else np.int64)
        shapes = {"goal": (self._space.shape, wide), "outcome": ((self._rows, 2), tf.float32), "number": ((), tf.int64)}
        slots = GOALS * self.buffer.capacity
        with tf.device(self.buffer.device):
            check_fits(slots * sum(int(np.prod(x)) * dtype.size for x, dtype in shapes.values()), self.buffer.capacity)
            for name, (shape, dtype) in shapes.items():
                self._tables[name] = tf.Variable(tf.fill([slots, *shape], tf.cast(-1, dtype)), trainable=False)
        numbers = tf.TensorSpec([None], tf.int64)
        self._read = tf.function(self._needed, autograph=False).get_concrete_function(numbers)

    def _needed(self, numbers: tf.Tensor) -> tuple[tf.Tensor, ...]:
        steps, strides = self.buffer.ring.read_with_strides(numbers, with_lists=False)
        reached, wanted = steps.next_observation[ACHIEVED], steps.observation[DESIRED]
        return reached, wanted, steps.reward, steps.terminated, steps.ended, strides

    def _relabel_new(self) -> None:
        self._period, ring = self.next_pause(), self.buffer.ring
        oldest, written = int(ring.oldest.numpy()), int(ring.written.numpy())
        for first in range(max(self._seen, oldest), written if self.goals else 0, _CHUNK):
            self._seen = min(first + _CHUNK, written)
            self._relabel(np.append(self._waiting[self._waiting >= oldest], np.arange(first, self._seen)))

    def _relabel(self, numbers: np.ndarray) -> None:
        """Takes rising numbers, and with each all those of its episode that follow."""
        reached, wanted, reward, terminated, ended, strides = (x.numpy() for x in self._read(tf.constant(numbers)))
        places, at_head = np.arange(len(numbers)), ~ended & (numbers + strides > numbers[-1])
        last = np.where(ended | at_head, places, np.searchsorted(numbers, numbers + strides))
        for _ in range(_DOUBLINGS):
            last = last[last]
        ready = np.flatnonzero(~at_head[last])
        self._waiting = np.delete(numbers, ready)
        if not len(ready):
            return
        ahead = ((numbers[last] - numbers) // strides)[ready, None]
        generator = np.random.default_rng([int(self.context.key.numpy()), numbers[-1]])
        is_final = self.settings.hindsight == "final"
        chosen = ahead if is_final else generator.integers(ahead + 1, size=(len(ready), GOALS))

        def rows_at(offsets: np.ndarray) -> np.ndarray:
            return np.searchsorted(numbers, numbers[ready, None] + offsets * strides[ready, None])

        goal_rows, window = rows_at(chosen), rows_at(np.minimum(np.arange(self._rows), ahead))
        goals = reached[goal_rows].astype(wanted.dtype)
        outcomes = self._outcomes(goal_rows, window, reached, wanted, reward, terminated)
        goals, outcomes = (np.broadcast_to(x, (len(ready), GOALS, *x.shape[2:])) for x in (goals, outcomes))
        slots = tf.constant((numbers[ready, None] % self.buffer.capacity * GOALS + np.arange(GOALS)).ravel())
        rows = {"goal": goals, "outcome": outcomes, "number": numbers[ready, None].repeat(GOALS, axis=1)}
        for name, table in self._tables.items():
            put(table, slots, np.array(rows[name], table.dtype.as_numpy_dtype).reshape(-1, *table.shape[1:]))
        self.streams.notice(tf.constant(outcomes[:, :, 0, 0].ravel(), tf.float32))

    def _outcomes(self, goal_rows: Any, window: Any, reached: Any, wanted: Any, reward: Any, terminated: Any) -> Any:
        """`[N, goals, rows, 2]`: the reward and ending of each row of `window`, aimed at what `goal_rows` reached."""
        assert self.goals
        used = np.unique(window)
        rest = self.goals.unexplained(reached[used], wanted[used], reward[used], terminated[used])
        if self._rest_check:
            self._rest_check.see(reward[used] - rest.reward, rest.reward)
        # The env is asked about each pair of a step and a goal only once.
        pairs = window[:, None] * len(reached) + goal_rows[:, :, None]
        distinct, inverse = np.unique(pairs, return_inverse=True)
        rows, aims = np.divmod(distinct, len(reached))
        achieved, desired, places = reached[rows], reached[aims].astype(wanted.dtype), np.searchsorted(used, rows)
        rewards = self.goals.rewards(achieved, desired)
        endings = self.goals.endings(achieved, desired) | (rewards >= rest.ends_from[places])
        return np.stack([rewards + rest.reward[places], endings], axis=-1)[inverse.reshape(pairs.shape)]

    def _revised(self, steps: Trajectory, numbers: tf.Tensor) -> Trajectory:
        which = tf.cast(self.context.uniform(numbers.shape) * (GOALS + 1), tf.int64)
        slots = numbers % self.buffer.capacity * GOALS + tf.minimum(which, GOALS - 1)
        goal, outcome, number = (table.sparse_read(slots) for table in self._tables.values())
        # A last row beyond the table's serves only as what follows an ending.
        spare = steps.reward.shape[0] - self._rows
        outcome = tf.pad(tf.transpose(outcome, [1, 0, 2]), [[0, spare], [0, 0], [0, 0]])
        same_episode = tf.equal(tf.cumsum(tf.cast(steps.ended, tf.float32), exclusive=True), 0)
        applies = same_episode & (which < GOALS) & tf.equal(number, numbers)

        def aimed(inputs: PolicyInput) -> PolicyInput:
            real = inputs.observation[DESIRED]
            imagined = tf.broadcast_to(tf.cast(goal, real.dtype), real.shape)
            return inputs._replace(observation=inputs.observation | {DESIRED: select(applies, imagined, real)})

        terminated = tf.where(applies, outcome[..., 1] > 0, steps.terminated)
        reward, truncated = tf.where(applies, outcome[..., 0], steps.reward), steps.ended & ~terminated
        inputs, successor = aimed(steps.inputs), aimed(steps.successor)
        return Trajectory(inputs, steps.action, reward, terminated, truncated, successor, steps.extras)
