"""Batched rollouts. The loop body is the same for a host env and an in-graph env."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite import graph
from tfagents_lite.envs.batch import EnvBatch, View
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners.context import Context
from tfagents_lite.runners.monitor import EpisodeWindow, FaultFinder
from tfagents_lite.trajectory import Nest, PolicyInput, Rollout, Trajectory, zero_where


class Carry(NamedTuple):
    env_state: Nest
    inputs: PolicyInput
    score: tf.Tensor
    """The raw return of each env's episode so far."""


class Row(NamedTuple):
    """One step of all envs, with nothing in it that can be derived afterwards."""

    inputs: PolicyInput
    sample: Nest
    state: Nest
    reward: tf.Tensor
    terminated: tf.Tensor
    truncated: tf.Tensor
    final: View
    score: tf.Tensor

    def trajectory(self) -> Trajectory:
        successor = PolicyInput(*self.final, self.state, self.reward, self.inputs.elapsed + 1)
        return Trajectory(self.inputs, self.sample, self.reward, self.terminated, self.truncated, successor)


class Runner:
    """Collects `steps` transitions from each env with every call of `collect`."""

    fixed_shape = True

    def __init__(self, policy: Policy, envs: EnvBatch, steps: int, context: Context, episodes: EpisodeWindow) -> None:
        self.policy, self.envs, self.steps, self.context, self.episodes = policy, envs, steps, context, episodes
        self.faults = FaultFinder(envs.env_spaces)
        self._xla = graph.suits_xla(policy)
        self.suits_xla = self._xla and envs.supports_xla and self.fixed_shape
        """Whether `collect` can be part of an XLA program."""
        # Where the whole rollout cannot be one program, its heavy parts still can.
        self._act = graph.fuse(self._decide, self._xla and not self.suits_xla)
        self._step_envs = graph.fuse(envs.step, envs.supports_xla and not self.suits_xla)
        self._carry: graph.Carried | None = None
        self._steps_taken = tf.Variable(0, dtype=tf.int64, trainable=False)

    def start(self) -> None:
        """Resets the envs. Call it eagerly, before the first `collect` of each `fit`."""
        carry = self._reset()
        self._carry = self._carry or graph.Carried(carry)
        self._carry.write(carry)
        self._steps_taken.assign(0)

    def collect(self) -> Rollout:
        assert self._carry is not None

        def step(carry: Carry, drawn: Nest) -> tuple[Carry, Row]:
            return self._step(carry, drawn)[:2]

        carry, rows = graph.scan(step, self._carry.read(), self._draw(self.steps), self._row_specs())
        self._carry.write(carry)
        self._account(rows, self.steps * self.envs.num_envs)
        return Rollout(rows.trajectory(), carry.inputs)

    def raise_failure(self) -> None:
        self.envs.raise_failure()
        self.faults.raise_fault()

    def _decide(self, inputs: PolicyInput, noise: tf.Tensor) -> tuple[Nest, Nest, Nest]:
        return self.policy.step(inputs, noise)[:3]

    def _draw(self, steps: int) -> Nest:
        noise = self.context.uniform([steps, self.envs.num_envs, self.policy.noise_size])
        return noise, self.envs.draw(steps, self.context.seed()) if self.envs.in_graph else ()

    def _reset(self) -> Carry:
        env_state, view = self.envs.reset(self.context.seed())
        inputs = self.policy.zero_inputs(self.envs.num_envs)._replace(**view._asdict())
        return Carry(env_state, inputs, tf.zeros([self.envs.num_envs], tf.float64))

    def _step(self, carry: Carry, drawn: Nest, *park: Any) -> tuple[Carry, Row, tf.Tensor]:
        inputs, (noise, env_drawn) = carry.inputs, drawn
        action, sample, state = self._act(inputs, noise)
        env_state, outcome = self._step_envs(carry.env_state, action, env_drawn, *park)
        reward, terminated, truncated, final, following, real = outcome
        score = carry.score + tf.cast(reward, tf.float64)
        row = Row(inputs, sample, state, reward, terminated, truncated, final, score)
        starts = terminated | truncated | ~real if self.envs.lags else terminated | truncated
        *memory, score = zero_where(starts, (state, reward, inputs.elapsed + 1, score))
        return Carry(env_state, PolicyInput(*following, *memory), score), row, real

    def _row_specs(self) -> Row:
        count = self.envs.num_envs
        inputs, flag = self.policy.input_specs(count), tf.TensorSpec([count], tf.bool)
        sample, final = self.policy.codec.sample_specs(count), View(inputs.observation, inputs.action_mask)
        return Row(inputs, sample, inputs.state, inputs.reward, flag, flag, final, tf.TensorSpec([count], tf.float64))

    def _account(self, rows: Row, env_steps: Any) -> None:
        self.context.env_steps.assign_add(tf.cast(env_steps, tf.int64))
        self.episodes.record(rows.terminated | rows.truncated, rows.score, rows.inputs.elapsed + 1)
        if self.envs.in_graph:
            self.faults.inspect(rows.trajectory(), self._steps_taken.read_value())
            self._steps_taken.assign_add(tf.shape(rows.reward, tf.int64)[0])
