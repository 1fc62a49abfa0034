"""The compiled training loop: many rounds of collect and learn in each call."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfagents_lite.compiling import graph, private
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.host import HostBatch
from tfagents_lite.learning.minimizer import state_of
from tfagents_lite.learning.offline import LogTraining
from tfagents_lite.learning.training import Training
from tfagents_lite.runners.continuing import HeldEnvs
from tfagents_lite.runners.executor import call_with_envs, compile_loop
from tfagents_lite.runners.monitor import EpisodeWindow
from tfagents_lite.runners.runner import Runner
from tfagents_lite.runners.uneven import EpisodeRunner, LaggingRunner, PackingRunner
from tfagents_lite.trajectory import Nest, Rollout


def make_runner(training: Training, envs: EnvBatch, episodes: Any, steps: int) -> Runner:
    kind = EpisodeRunner if training.learner.whole_episodes else LaggingRunner if envs.lags else Runner
    if envs.env_spaces.game == "parallel":
        if training.learner.whole_episodes:
            raise ValueError(
                "This agent learns from whole episodes, which players who come and go do not give: use PPO."
            )
        kind = PackingRunner
    if isinstance(envs, HostBatch):
        envs.lay_out(training.learner.torso.joiner)
    return kind(training.start(envs.num_envs, steps), envs, steps, training.context, episodes)


def diverged(steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"The loss stopped being finite by step {steps:,}, and the agent keeps its last finite weights: "
        "try a lower learning_rate, or scale the env's rewards and observations."
    )


class Program:
    """Rounds of collecting and learning. A subclass says where the rollouts come from."""

    last_step = 0
    """Where the present `fit` is to end."""
    _epoch_end: int | None = None

    def __init__(self, training: Training, episodes: EpisodeWindow, rollout_size: int) -> None:
        self.training, self.episodes, self.rollout_size = training, episodes, rollout_size
        self._state = state = state_of(training.learner)
        read_state = tf.function(lambda: [variable.read_value() for variable in state], autograph=False)
        self._read_state = read_state.get_concrete_function()

    def start(self) -> None:
        """Call it at each `fit`, once the callbacks have restored what they will."""
        self.training.resume()

    def run(self, until_steps: int, max_rounds: int) -> bool:
        """Trains until the agent has `until_steps` env steps, for at most `max_rounds` rollouts.

        Returns False if the loss stopped being finite; the weights are then as they were before the call.
        """
        if until_steps != self._epoch_end:
            self._epoch_end = until_steps
            self._begin_epoch()
        backup = self._read_state()
        try:
            self._advance(min(until_steps, self.training.next_pause()), max_rounds)
        finally:
            if diverged := bool(self.training.context.diverged.numpy()):
                self.training.context.diverged.assign(False)
                for variable, value in zip(self._state, backup, strict=True):
                    variable.assign(value)
        self.training.between_calls()
        if self.training.context.env_steps.numpy() >= until_steps:
            self._end_epoch()
        return not diverged

    def logs(self) -> dict[str, float]:
        """What the episodes so far add to the logs."""
        return self.episodes.logs()

    def _advance(self, until_steps: int, max_rounds: int) -> None:
        raise NotImplementedError

    def _begin_epoch(self) -> None:
        pass

    def _end_epoch(self) -> None:
        pass

    def _frozen_now(self) -> list[bool]:
        learner = self.training.learner
        return [not x.trainable for x in (*private.layers_in(learner), *learner.weights)]


class LogProgram(Program):
    """A round is one update from a log, and a call is one XLA program."""

    def __init__(self, offline: LogTraining, episodes: EpisodeWindow, log: Any) -> None:
        super().__init__(offline.training, episodes, 1)
        self.offline, self._log, self._frozen = offline, log, self._frozen_now()
        self._loop: Callable[..., tf.Tensor] | None = None

    def suits(self, log: Any) -> bool:
        return log is self._log and self._frozen == self._frozen_now()

    def start(self) -> None:
        self.training.learner.between_rollouts()

    def logs(self) -> dict[str, float]:
        return {}

    def _advance(self, until_steps: int, max_rounds: int) -> None:
        def updates(count: tf.Tensor) -> tf.Tensor:
            graph.repeat(count, lambda _: self.offline.update())
            return tf.identity(count)

        if self._loop is None:
            loop = graph.fuse(updates, self.offline.suits_xla())
            self._loop = compile_loop(loop, [tf.TensorSpec([], tf.int64)], self.training.learner)
        self._loop(tf.constant(min(max_rounds, until_steps - int(self.training.context.env_steps)), tf.int64))


class FedProgram(Program):
    """A round is one rollout `[steps, columns]` that the caller hands in. It compiles when it is made."""

    def __init__(self, training: Training, episodes: EpisodeWindow, like: Rollout) -> None:
        super().__init__(training, episodes, like.trajectory.reward.size)

        def learn(count: tf.Tensor, *tensors: tf.Tensor) -> tf.Tensor:
            def one_round(_: tf.Tensor) -> None:
                training.context.env_steps.assign_add(self.rollout_size)
                training.learn(tf.nest.pack_sequence_as(like, tensors))

            graph.repeat(count, one_round)
            return tf.identity(count)

        self.start()
        self.feed(like)
        signature = [tf.TensorSpec([], tf.int32), *map(tf.TensorSpec.from_tensor, self._tensors)]
        self._loop = compile_loop(graph.fuse(learn, training.suits_xla()), signature, training.learner)
        self._advance(0, 0)

    def feed(self, rollout: Rollout) -> None:
        self._tensors = [tf.constant(array) for array in tf.nest.flatten(rollout)]

    def _advance(self, until_steps: int, max_rounds: int) -> None:
        self._loop(tf.constant(max_rounds), *self._tensors)


class LocalProgram(Program):
    """With an in-graph env the whole loop is one XLA program. With a host env it is one graph that calls
    the env, and the policy step and the update are XLA programs inside it."""

    def __init__(self, training: Training, envs: EnvBatch, steps: int, episodes: EpisodeWindow) -> None:
        self.runner = runner = make_runner(training, envs, episodes, steps)
        super().__init__(training, episodes, runner.steps * envs.num_envs)
        self._all_in_xla = training.suits_xla() and runner.suits_xla
        self._play = graph.fuse(runner.play, runner.suits_xla and not self._all_in_xla)
        # Launching an XLA program costs as much as a small update, so `finish` joins the update's where it can.
        fuses = training.suits_xla() and not self._all_in_xla
        self._learn = graph.fuse(training.learn, fuses and not runner.fixed_shape)
        self._finish = graph.fuse(self._finish_and_learn, fuses and runner.fixed_shape)
        self._loop: Callable[..., tf.Tensor] | None = None
        self._frozen = self._frozen_now()
        self.held: HeldEnvs | None = None

    def suits(self, envs: EnvBatch, steps: int) -> bool:
        """Whether it would be traced the same again."""
        return (self.runner.envs.key, self.runner.steps, self._frozen) == (envs.key, steps, self._frozen_now())

    def start(self) -> None:
        assert self.held is not None
        earlier, self._epoch_end = self.held.begin_fit(self.runner), None
        if earlier is None:
            self._restart()
        elif earlier is self.runner:  # The replay's last steps lead straight on to the next ones.
            self.training.learner.resume()
            self.training.learner.between_rollouts()
        else:
            super().start()
            self.runner.go_on_from(earlier)

    def _restart(self) -> None:
        super().start()
        self.runner.start()

    def _begin_epoch(self) -> None:
        if self.runner.envs.begin_epoch():
            self._loop = None

    def _end_epoch(self) -> None:
        if stepper := self.runner.envs.stepper:
            stepper.end_epoch()

    def _advance(self, until_steps: int, max_rounds: int) -> None:
        if self._loop is None:
            loop, signature = graph.fuse(self._rounds, self._all_in_xla), [tf.TensorSpec([], tf.int64)] * 2
            self._loop = compile_loop(loop, signature, self.training.learner, self.runner.envs)
        if self.runner.envs.disturbed:  # By validation or a callback, so the episodes under way count as cut.
            self._restart()
        call_with_envs(self._loop, self.runner, tf.constant(until_steps, tf.int64), tf.constant(max_rounds, tf.int64))
        if stepper := self.runner.envs.stepper:
            self.episodes.record_infos(stepper.tally.drain())

    def _rounds(self, until_steps: tf.Tensor, max_rounds: tf.Tensor) -> tf.Tensor:
        context = self.training.context

        def unfinished(done: tf.Tensor) -> tf.Tensor:
            goes_on = (done < max_rounds) & (context.env_steps < until_steps) & ~context.diverged
            return goes_on & self.runner.faults.clean if self.runner.envs.in_graph else goes_on

        def one_round(done: tf.Tensor) -> tuple[tf.Tensor]:
            self._finish(self._play())
            return (done + 1,)

        return tf.while_loop(unfinished, one_round, (tf.constant(0, tf.int64),), parallel_iterations=1)[0]

    def _finish_and_learn(self, played: Nest) -> None:
        rollout = self.runner.finish(played)
        if self.runner.envs.in_graph:
            graph.when(self.runner.faults.clean, lambda: self._learn(rollout))
        else:
            self._learn(rollout)
