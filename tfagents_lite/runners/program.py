"""The compiled training loop: many rounds of collect and learn in each call."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import graph
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.runners.learner import Learner
from tfagents_lite.runners.monitor import EpisodeWindow
from tfagents_lite.runners.runner import Runner
from tfagents_lite.runners.uneven import EpisodeRunner, LaggingRunner

_INLINE = "SINGLE_THREADED_EXECUTOR"


def make_runner(learner: Learner, envs: EnvBatch, episodes: EpisodeWindow) -> Runner:
    kind = EpisodeRunner if learner.whole_episodes else LaggingRunner if envs.lags else Runner
    policy = learner.start(envs.num_envs)
    return kind(policy, envs, learner.rollout_steps(envs.num_envs), learner.context, episodes)


def compile_loop(function: Callable[..., tf.Tensor], signature: list[tf.TensorSpec]) -> Callable[..., tf.Tensor]:
    """Traces a function that returns one tensor.

    Without an accelerator its ops run in order on the calling thread. That halves the cost of a host step,
    and keeps envs on the thread that made them. That executor cannot move tensors between devices.
    """
    traced = tf.function(function, input_signature=signature, autograph=False)
    if graph.has_accelerator():
        return traced.get_concrete_function()
    with tf.experimental.function_executor_type(_INLINE):
        concrete = traced.get_concrete_function()

    def call(*arguments: tf.Tensor) -> tf.Tensor:
        inputs, dtypes = [*arguments, *concrete.captured_inputs], [concrete.outputs[0].dtype]
        with tf.experimental.function_executor_type(_INLINE):
            return tf.raw_ops.StatefulPartitionedCall(args=inputs, Tout=dtypes, f=concrete, executor_type=_INLINE)[0]

    return call


class Program:
    """With an in-graph env the whole loop is one XLA program. With a host env it is one graph that calls
    the env, and the policy step and the update are XLA programs inside it."""

    def __init__(self, learner: Learner, runner: Runner) -> None:
        self.learner, self.runner = learner, runner
        learns_in_xla = graph.suits_xla(learner) and not learner.whole_episodes
        self._all_in_xla = learns_in_xla and runner.suits_xla
        self._collect = graph.fuse(runner.collect, runner.suits_xla and not self._all_in_xla)
        self._learn = graph.fuse(learner.learn, learns_in_xla and not self._all_in_xla)
        self._loop: Callable[..., tf.Tensor] | None = None
        optimizers = [x for layer in learner._flatten_layers() for x in vars(layer).values() if _is_optimizer(x)]
        tracked = [*learner.weights, *(variable for x in optimizers for variable in x.variables)]
        self._state = list({id(variable): variable.value for variable in tracked}.values())

    def run(self, until_steps: int, max_rounds: int) -> bool:
        """Trains until the agent has `until_steps` env steps, for at most `max_rounds` rollouts.

        Returns False if the loss stopped being finite; the weights are then as they were before the call.
        """
        if self._loop is None:
            loop, eager = graph.fuse(self._rounds, self._all_in_xla), self.learner.settings.run_eagerly
            self._loop = loop if eager else compile_loop(loop, [tf.TensorSpec([], tf.int64)] * 2)
        backup = [variable.read_value() for variable in self._state]
        try:
            self._loop(tf.constant(until_steps, tf.int64), tf.constant(max_rounds, tf.int64))
        except tf.errors.OpError as error:
            failure = error
        else:
            failure = None
        finally:
            if diverged := bool(self.learner.context.diverged):
                self.learner.context.diverged.assign(False)
                for variable, value in zip(self._state, backup, strict=True):
                    variable.assign(value)
        self.runner.raise_failure()
        if failure is not None:
            # Ctrl-C can land in TensorFlow's own wrapper around the env call.
            raise KeyboardInterrupt if "KeyboardInterrupt" in failure.message else failure
        return not diverged

    def _rounds(self, until_steps: tf.Tensor, max_rounds: tf.Tensor) -> tf.Tensor:
        context, faults = self.learner.context, self.runner.faults

        def unfinished(done: tf.Tensor) -> tf.Tensor:
            return (done < max_rounds) & (context.env_steps < until_steps) & ~context.diverged & faults.clean

        def one_round(done: tf.Tensor) -> tuple[tf.Tensor]:
            rollout = self._collect()
            if self.runner.envs.in_graph:
                graph.when(faults.clean, lambda: self._learn(rollout))
            else:
                self._learn(rollout)
            return (done + 1,)

        return tf.while_loop(unfinished, one_round, (tf.constant(0, tf.int64),), parallel_iterations=1)[0]


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, keras.Optimizer)
