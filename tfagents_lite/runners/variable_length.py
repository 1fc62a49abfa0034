"""Rollouts whose envs need different numbers of steps. The rows that are kept have no gaps."""

from collections.abc import Callable

import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.trajectory import Nest, Rollout, select, take
from tfagents_lite.envs.batch import Outcome
from tfagents_lite.runners.runner import Runner, StepRecord

LONGEST_EPISODE = 100_000
"""`EpisodeRunner` cuts an episode here, unless its env declares more, so that an endless one cannot fill the memory."""


class _UnevenRunner(Runner):
    fixed_shape = False

    def _step_until(
        self,
        carry: tuple[Nest, StepRecord],
        satisfied: Callable[[tf.Tensor, StepRecord, Outcome], tf.Tensor],
        hold_after_end: bool,
    ) -> tuple[Nest, Nest]:
        """Steps until `satisfied(real steps so far, record, its outcome)` has held once for every env.

        Returns the carry, and for `finish`: the record before the first, all records, which of them are real,
        and which of those came before that point.
        """
        count, first = self.envs.num_envs, carry[1]
        like = (self._record_specs(first), *[tf.TensorSpec([count], tf.bool)] * 2)

        def draw_and_step(index: tf.Tensor, carry: Nest, taken: tf.Tensor, done: tf.Tensor, arrays: Nest) -> Nest:
            hold = [tf.reduce_min(taken) + 1 >= self.steps] if hold_after_end and not self.envs.lags else []
            carry, record = self._step(carry, draw_one(), *hold)
            outcome = self.envs.unpack(record.outcome)
            taken += tf.cast(outcome.real, tf.int32)
            arrays = graph.write_row(arrays, index, (record, outcome.real, outcome.real & ~done))
            return index + 1, carry, taken, done | satisfied(taken, record, outcome), arrays

        draw_one = graph.fuse(lambda: take(self._draw(1), 0), self.envs.supports_xla)
        start = (tf.constant(0), carry, tf.zeros([count], tf.int32), tf.zeros([count], tf.bool))
        _, carry, _, _, arrays = tf.while_loop(
            lambda index, carry, taken, done, arrays: ~tf.reduce_all(done),
            draw_and_step,
            (*start, graph.row_arrays(like)),
            parallel_iterations=1,
        )
        return carry, (first, *graph.stack_rows(arrays, like))


class LaggingRunner(_UnevenRunner):
    """For a next-step vector env that cannot be reset by mask, where an env spends a step on each reset.

    It steps until every env has `steps` real transitions. An env that got more loses the surplus, and its
    last kept step is marked as truncated, so that nothing is learnt across the gap.
    """

    def play(self) -> Nest:
        assert self._carry is not None
        carry, played = self._step_until(
            self._carry.read(), lambda taken, *_: taken >= self.steps, hold_after_end=False
        )
        self._carry.write(carry)
        return played

    def finish(self, played: Nest) -> Rollout:
        first, records, real, kept = played
        rows = self._rows(first, records)
        everything, following, _ = rows.rollout
        self._account(rows, everything.ended, tf.math.count_nonzero(real))

        def by_env(tensor: tf.Tensor) -> tf.Tensor:
            return tf.experimental.numpy.swapaxes(tensor, 0, 1)

        places = tf.reshape(tf.where(by_env(kept))[:, ::-1], [self.envs.num_envs, self.steps, 2])
        trajectory = tf.nest.map_structure(lambda x: tf.gather_nd(x, by_env(places)), everything)
        cut = tf.reduce_any(real & ~kept, axis=0)
        last_row = tf.range(self.steps)[:, None] == self.steps - 1
        following = select(cut & ~trajectory.ended[-1], take(trajectory.successor, self.steps - 1), following)
        return Rollout(trajectory._replace(truncated=trajectory.truncated | (last_row & cut)), following)


class PackingRunner(_UnevenRunner):
    """For players who leave and join, whose columns have gaps. It steps until there are enough real transitions,
    and lays each player's end to end. The few that are over are dropped."""

    def play(self) -> Nest:
        assert self._carry is not None
        wanted = self.steps * self.envs.num_envs
        carry, played = self._step_until(
            self._carry.read(), lambda taken, *_: tf.reduce_sum(taken) >= wanted, hold_after_end=False
        )
        self._carry.write(carry)
        return played

    def finish(self, played: Nest) -> Rollout:
        first, records, real, _ = played
        rows, shape = self._rows(first, records), [self.envs.num_envs, self.steps]
        everything = rows.rollout.trajectory
        self._account(rows, everything.ended, tf.math.count_nonzero(real))
        places = tf.reshape(tf.where(tf.transpose(real))[: shape[0] * shape[1], ::-1], [*shape, 2])
        places = tf.transpose(places, [1, 0, 2])
        steps = tf.nest.map_structure(lambda x: tf.gather_nd(x, places), everything)
        follows = tf.pad(tf.reduce_all(places[1:] - places[:-1] == [1, 0], axis=2), [[0, 1], [0, 0]])
        steps = steps._replace(truncated=steps.truncated | ~(follows | steps.terminated))
        return Rollout(steps, take(steps.successor, self.steps - 1))


class EpisodeRunner(_UnevenRunner):
    """Collects whole episodes, joined end to end as one column `[N, 1, ...]`.

    Each env takes `steps` steps and then finishes the episode that it is in. Choosing episodes by when
    they start, not by whether they finish in time, favours neither short nor long ones.
    """

    def start(self) -> None:
        self._steps_taken.assign(0)

    def play(self) -> Nest:
        def satisfied(taken: tf.Tensor, record: StepRecord, outcome: Outcome) -> tf.Tensor:
            ended = outcome.terminated | outcome.truncated | self._too_long(record.tally[:, 1] + 1)
            return (taken >= self.steps) & ended & outcome.real

        return self._step_until(self._reset(), satisfied, hold_after_end=True)[1]

    def finish(self, played: Nest) -> Rollout:
        first, records, real, kept = played
        rows = self._rows(first, records)
        whole = rows.rollout.trajectory
        # A vector env cannot wait for the others. Its surplus steps were really taken, so they count.
        counted = kept if self.envs.in_graph else real
        self._account(rows, whole.ended & counted, tf.math.count_nonzero(counted))

        places = tf.where(tf.transpose(kept))[:, None, ::-1]
        whole = whole._replace(truncated=whole.truncated | self._too_long(whole.successor.elapsed))
        trajectory = tf.nest.map_structure(lambda tensor: tf.gather_nd(tensor, places), whole)
        return Rollout(trajectory, take(trajectory.inputs, 0))

    def _too_long(self, lengths: tf.Tensor) -> tf.Tensor:
        declared = self.envs.stepper.longest_episode if self.envs.stepper else self.envs.env_spaces.time_limit
        return lengths >= min(max(LONGEST_EPISODE, self.steps, declared or 0), lengths.dtype.max)
