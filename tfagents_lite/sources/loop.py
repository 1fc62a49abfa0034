"""The one training loop: many rounds of collect and learn in each compiled call."""

from collections.abc import Callable

import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.compiling.executor import compile_loop
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.learning.list_memory import raising_refusals
from tfagents_lite.learning.minimizer import state_of
from tfagents_lite.sources.source import Source
from tfagents_lite.system import private


class Loop:
    """Runs a source's rounds. All of it is one XLA program where the source and the networks allow that.

    With a host env it is one graph that calls the env, and the policy step and the update are XLA programs inside it.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._program: Callable[..., tf.Tensor]
        self._traced_for: tuple[int, list[bool]] | None = None

    def start(self, last_step: int) -> None:
        self.source.trainer.last_step = 0 if self.source.spec.log else last_step
        self.source.start(last_step)
        learner = self.source.trainer.learner
        if modes := learner.policy.modes:  # Only a log holds the policy to actions like its own.
            modes.applies.assign(0 if self.source.spec.log is None else 1)
        self._trainable = [x.trainable for x in (*private.layers_in(learner), *learner.weights)]

    def run(self, until_steps: int, max_rounds: int) -> bool:
        """Trains until the agent has `until_steps` env steps, for at most `max_rounds` rounds.

        Returns False if the loss stopped being finite. The weights are then as they were before the call.
        """
        trainer = self.source.trainer
        context, backup = trainer.context, None
        until_steps = min(until_steps, trainer.next_pause())
        try:
            while max_rounds and context.env_steps.numpy() < until_steps and not context.diverged.numpy():
                arrival = self.source.wait()
                self._trace_if_needed(arrival)
                backup = backup or self._read_state()
                max_rounds -= self._call(until_steps, 1 if arrival else max_rounds, arrival)
        finally:
            if has_diverged := bool(context.diverged.numpy()):
                context.diverged.assign(False)
                for variable, value in zip(self._state, backup or (), strict=True):
                    variable.assign(value)
        trainer.between_calls()
        return not has_diverged

    def compile(self) -> None:
        """Compiles now, by running no rounds, so that the first real one is quick."""
        arrival = self.source.wait()
        self._trace_if_needed(arrival)
        self._call(0, 0, arrival)

    def _call(self, until_steps: int, max_rounds: int, arrival: Nest) -> int:
        limits = (tf.constant(limit, tf.int64) for limit in (until_steps, max_rounds))
        with raising_refusals():
            return int(self.source.call(self._program, *limits, *map(tf.constant, tf.nest.flatten(arrival))).numpy())

    def _trace_if_needed(self, arrival: Nest) -> None:
        source, trainer = self.source, self.source.trainer
        if self._traced_for == (source.version, self._trainable):
            return
        context, specs = trainer.context, source.specs_of(arrival)
        all_in_xla = trainer.suits_xla() and source.suits_xla
        update_in_xla = trainer.suits_xla() and not all_in_xla
        learn = graph.fuse(trainer.learn, update_in_xla and not source.fixed_shape)

        def collect_and_learn(played: Nest) -> None:
            rollout = source.collect(played)
            if (is_sound := source.is_sound()) is True:
                learn(rollout)
            else:
                graph.when(is_sound, lambda: learn(rollout))

        # Launching an XLA program costs as much as a small update, so `collect` joins the update's where it can.
        finish_round = graph.fuse(collect_and_learn, update_in_xla and source.fixed_shape)

        def rounds(until_steps: tf.Tensor, max_rounds: tf.Tensor, *arrived: tf.Tensor) -> tf.Tensor:
            def goes_on(done: tf.Tensor) -> tf.Tensor:
                return (done < max_rounds) & (context.env_steps < until_steps) & ~context.diverged & source.is_sound()

            def one_round(done: tf.Tensor) -> tuple[tf.Tensor]:
                finish_round(source.play(tf.nest.pack_sequence_as(specs, arrived)))
                return (done + 1,)

            return tf.while_loop(goes_on, one_round, (tf.constant(0, tf.int64),), parallel_iterations=1)[0]

        signature = [tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.int64), *tf.nest.flatten(specs)]
        self._program = compile_loop(graph.fuse(rounds, all_in_xla), signature, trainer.learner, source.envs)
        self._state = state = state_of(trainer.learner)
        self._read_state = tf.function(lambda: [x.read_value() for x in state], autograph=False).get_concrete_function()
        self._traced_for = source.version, self._trainable


def diverged(steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"The loss stopped being finite by step {steps:,}, and the agent keeps its last finite weights: "
        "try a lower learning_rate, or scale the env's rewards and observations."
    )
