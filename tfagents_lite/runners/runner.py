"""Batched rollouts. The loop body is the same for a host env and an in-graph env."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.compiling.joining import Joined
from tfagents_lite.core import spaces
from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import Nest, PolicyInput, Rollout, Trajectory, select, zero_where
from tfagents_lite.envs.batch import EnvBatch, Outcome
from tfagents_lite.envs.graph_env import FaultFinder
from tfagents_lite.envs.host.batch import HostCalls
from tfagents_lite.envs.host.info_metrics import GREEDY
from tfagents_lite.envs.host.steppers import with_remedy
from tfagents_lite.learning.guidance.teacher import Teacher
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners.episodes import EpisodeWindow


class StepRecord(NamedTuple):
    """One step of all envs, with little in it that can be derived afterwards."""

    outcome: Nest
    """As the envs gave it, still packed."""
    sample: Nest
    state: Nest
    """The policy's, after it chose."""
    tally: tf.Tensor
    """float64 `[B, 2]`: the raw return and the length of each episode, before this step."""


class Rows(NamedTuple):
    """Step records, unpacked."""

    rollout: Rollout
    score: tf.Tensor
    """The raw return of each step's episode, up to and with that step."""
    misfits: Any


class Runner:
    """Collects `steps` transitions from each env with every call of `collect`.

    That is `play`, which does as little as it can for each step, then `finish`, which does the rest in one batch.
    """

    fixed_shape = True
    greedy_policy: Policy | None = None
    """For an agent with constraints: it acts in the episodes that the envs mark as greedy."""

    def __init__(
        self,
        policy: Policy,
        envs: EnvBatch,
        steps: int,
        context: Context,
        episodes: EpisodeWindow,
        teacher: Teacher | None = None,
    ) -> None:
        self.policy, self.envs, self.steps, self.context, self.episodes = policy, envs, steps, context, episodes
        self.faults = FaultFinder(envs.env_spaces)
        self._xla = graph.suits_xla(policy)
        self.teacher, self._host = teacher, envs if isinstance(envs, HostCalls) else teacher and HostCalls()
        self.suits_xla = self._xla and envs.supports_xla and self.fixed_shape and not teacher
        """Whether `play` can be part of an XLA program."""
        # Where the whole rollout cannot be one program, its heavy parts still can.
        self._act = graph.fuse(self._decide, self._xla and not self.suits_xla)
        self._step_envs = graph.fuse(envs.step, envs.supports_xla and not self.suits_xla)
        self._carry: graph.Carried | None = None
        self._steps_taken = tf.Variable(0, dtype=tf.int64, trainable=False)

    def start(self) -> None:
        """Resets the envs. Call it eagerly, before the first `collect`."""
        with self.envs.in_use():
            carry = self._reset()
        self._carry = self._carry or graph.Carried(carry)
        self._carry.write(carry)
        self._steps_taken.assign(0)

    def go_on_from(self, earlier: "Runner") -> None:
        """In place of `start`: it takes up the episodes that a runner has left under way in the same envs."""
        self._carry = earlier._carry

    def steps_under_way(self) -> np.ndarray:
        """For each env, those of the episode that it has not finished."""
        if self._carry is None:
            return np.zeros(self.envs.num_envs)
        last = self._carry.read()[1]
        return self._after(last, self.envs.unpack(last.outcome))[0].elapsed.numpy()

    def collect(self) -> Rollout:
        return self.finish(self.play())

    def play(self) -> Nest:
        """Steps the envs. Returns what `finish` takes."""
        assert self._carry is not None
        _, first = carry = self._carry.read()
        carry, records = graph.scan(self._step, carry, self._draw(self.steps), self._record_specs(first))
        self._carry.write(carry)
        return first, records

    def finish(self, played: Nest) -> Rollout:
        rows = self._rows(*played)
        self._account(rows, rows.rollout.trajectory.ended, self.steps * self.envs.num_envs)
        return rows.rollout

    def call(self, program: Callable[..., Nest], *arguments: tf.Tensor) -> Nest:
        """Calls a compiled function that steps these envs. If they fail, their own error is raised."""
        failure: BaseException | None = None
        try:
            with self.envs.in_use():
                result = program(*arguments)
        except tf.errors.OpError as error:
            # Ctrl-C can land in TensorFlow's own wrapper around the env call.
            failure = KeyboardInterrupt() if "KeyboardInterrupt" in error.message else error
        if self._host:
            self._host.raise_failure()
        try:
            self.faults.raise_fault()
        except ValueError as error:
            raise with_remedy(error) from None
        if failure is not None:
            raise failure
        return result

    def _reset(self) -> tuple[Nest, StepRecord]:
        env_state, outcome = self.envs.reset(self.context.seed())
        count = self.envs.num_envs
        return env_state, StepRecord(
            outcome, (), self.policy.zero_inputs(count).state, tf.zeros([count, 2], tf.float64)
        )

    def _draw(self, steps: int) -> Nest:
        noise = self.context.uniform([steps, self.envs.num_envs, self.policy.noise_size])
        return noise, self.envs.draw(steps, self.context.seed()) if self.envs.in_graph else ()

    def _step(
        self, carry: tuple[Nest, StepRecord], drawn: Nest, *hold_after_end: Any
    ) -> tuple[tuple[Nest, StepRecord], StepRecord]:
        (env_state, last), (noise, env_drawn) = carry, drawn
        action, *decided = self._act(last, noise, self._advice(last))
        env_state, outcome = self._step_envs(env_state, action, env_drawn, *hold_after_end)
        record = StepRecord(outcome, *decided)
        return (env_state, record._replace(sample=())), record

    def _decide(self, last: StepRecord, noise: tf.Tensor, advice: Nest) -> tuple[Nest, Nest, Nest, tf.Tensor]:
        outcome = self.envs.unpack(last.outcome)
        inputs, tally = self._after(last, outcome)
        inputs = inputs._replace(advice=advice)
        decided = self.policy.step(inputs, noise)[:3]
        if self.greedy_policy:
            decided = select(outcome.extras[GREEDY] > 0, self.greedy_policy.step(inputs, None)[:3], decided)
        return *decided, tally

    def _advice(self, last: StepRecord) -> Nest:
        """The answers of the rule that the agent starts from, which is Python."""
        if not (self.teacher and self._host):
            return ()
        teacher, view, env_spaces = self.teacher, self.envs.unpack(last.outcome).next, self.policy.env_spaces
        if (joiner := self.policy.torso.joiner) and isinstance(view.observation, Joined):
            leaves = joiner.apart(view.observation)
            view = view._replace(observation=spaces.pack(env_spaces.observation, leaves))

        def answer(*arrays: np.ndarray) -> list[np.ndarray]:
            return tf.nest.flatten(teacher.answer(*tf.nest.pack_sequence_as(view, arrays)))

        return self._host.call(
            answer, tf.nest.flatten(view), spaces.tensor_specs(env_spaces.action, self.envs.num_envs)
        )

    def _after(self, record: StepRecord, outcome: Outcome) -> tuple[PolicyInput, tf.Tensor]:
        """What the policy sees after a step, or after each of many, and the tally. An ending clears both."""
        tally = record.tally + tf.cast(tf.stack([outcome.reward, tf.ones_like(outcome.reward)], -1), tf.float64)
        starts = outcome.terminated | outcome.truncated | ~outcome.real
        state, reward, tally = zero_where(starts, (record.state, outcome.reward, tally))
        return PolicyInput(*outcome.next, state, reward, tf.cast(tally[..., 1], tf.int32)), tally

    def _record_specs(self, like: StepRecord) -> StepRecord:
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, like)
        return specs._replace(sample=self.policy.codec.sample_specs(self.envs.num_envs))

    def _rows(self, first: StepRecord, records: StepRecord) -> Rows:
        outcome = self.envs.unpack(records.outcome)
        earlier, extras = self.envs.unpack(first.outcome), outcome.extras
        before, after = self._after(first, earlier)[0], self._after(records, outcome)[0]
        if self.greedy_policy:  # An outcome marks the step after it.
            extras = extras | {GREEDY: tf.concat([earlier.extras[GREEDY][None], extras[GREEDY][:-1]], 0)}
        inputs = tf.nest.map_structure(lambda x, later: tf.concat([x[None], later[:-1]], 0), before, after)
        successor = PolicyInput(*outcome.final, records.state, outcome.reward, inputs.elapsed + 1)
        trajectory = Trajectory(
            inputs, records.sample, outcome.reward, outcome.terminated, outcome.truncated, successor, extras
        )
        following = tf.nest.map_structure(lambda x: x[-1], after)
        score = records.tally[..., 0] + tf.cast(outcome.reward, tf.float64)
        return Rows(Rollout(trajectory, following), score, outcome.misfits)

    def _account(self, rows: Rows, ended: tf.Tensor, env_steps: Any) -> None:
        trajectory = rows.rollout.trajectory
        self.context.env_steps.assign_add(tf.cast(env_steps, tf.int64))
        self.episodes.record(ended, rows.score, trajectory.successor.elapsed)
        if self.envs.in_graph:
            self.faults.inspect(trajectory, rows.misfits, self._steps_taken.read_value())
            self._steps_taken.assign_add(tf.shape(ended, tf.int64)[0])
