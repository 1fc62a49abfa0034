"""The epochs of `fit`: compiled calls between Keras's callbacks."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfagents_lite.agents.callbacks import Progress
from tfagents_lite.agents.keep_best import PlayOff
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.schedules import next_budget
from tfagents_lite.sources.loop import Loop, diverged
from tfagents_lite.system import private

SECONDS_PER_CALL = 0.25
"""Long enough to hide the cost of a call, and short enough for the progress bar and Ctrl-C."""

WARMUP_STEPS_PER_CALL = 256
"""A warm-up's speed says nothing of the updates that may begin in the next call, which can be 100 times slower."""

_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


class Fitting:
    """One call of `fit`. A "batch", for callbacks, is one compiled call."""

    def __init__(
        self, agent: Any, loop: Loop, episodes: EpisodeWindow, epochs: int, callbacks: list[Any], play_off: PlayOff
    ) -> None:
        self._agent, self._loop, self._episodes, self._play_off = agent, loop, episodes, play_off
        self._source, self._trainer = loop.source, loop.source.trainer
        self._first_step, self._steps = agent.env_steps, self._source.spec.steps
        self._epochs = min(epochs, math.ceil(self._steps / self._source.rollout_size))
        self._rounds_per_call = 1
        for callback in callbacks:
            monitors_return = str(getattr(callback, "monitor", "")).endswith(("episode_return", "success_rate"))
            if monitors_return and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"
        # A callback that sets the learning rate stands in for the agent's schedule, for this fit.
        self._trainer.context.rate_is_scheduled.assign(not any(isinstance(x, _RATE_CALLBACKS) for x in callbacks))
        self._callbacks = keras.callbacks.CallbackList(
            callbacks, add_history=True, model=agent, epochs=self._epochs, steps=None, verbose=0
        )
        private.call_back_in_order(self._callbacks)

    def run(self, validate: Callable[[], dict[str, float]]) -> keras.callbacks.History:
        try:
            self._run_epochs(validate)
        finally:
            # As in Keras, an error skips `on_train_end`, where BackupAndRestore would delete its backup.
            for callback in self._callbacks.callbacks:
                if isinstance(callback, Progress):
                    callback.close()
        return self._agent.history

    def _run_epochs(self, validate: Callable[[], dict[str, float]]) -> None:
        agent, context, logs = self._agent, self._trainer.context, None
        agent.stop_training = False
        self._callbacks.on_train_begin()
        first_epoch = private.take_restored_epoch(agent)
        # BackupAndRestore turns the clock of an interrupted agent back, into a `fit` that began earlier.
        self._first_step = max(0, min(self._first_step, agent.env_steps - self._steps_after(first_epoch)))
        self._callbacks.params["last_step"] = last_step = self._first_step + self._steps
        context.budget.assign(next_budget(int(context.budget), self._first_step, last_step))
        context.drain_logs()
        self._play_off.begin(last_step)
        self._loop.start(last_step)
        is_finished = False
        for epoch in range(first_epoch, self._epochs):
            until_steps = self._first_step + self._steps_after(epoch + 1)
            if agent.env_steps >= until_steps:  # Whole episodes can run past an epoch.
                continue
            self._callbacks.on_epoch_begin(epoch)
            logs = self._train(until_steps)
            if is_finished := agent.env_steps >= last_step:
                self._trainer.finish()  # The last checkpoint is to hold the final weights.
            logs |= validate()
            self._play_off.follow(logs)
            logs |= validate() if is_finished and self._play_off.settle() else {}
            self._callbacks.on_epoch_end(epoch, logs)
            self._forget_nan_records()
            if agent.stop_training:
                break
        if not is_finished:
            self._trainer.finish()
            self._play_off.settle()
        self._callbacks.on_train_end(logs)

    def _steps_after(self, epochs: int) -> int:
        return math.ceil(self._steps * epochs / self._epochs)

    def _train(self, until_steps: int) -> dict[str, float]:
        agent, source = self._agent, self._source
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2), loss=np.zeros(2))
        first_step, epoch_started = agent.env_steps, time.perf_counter()
        for batch in itertools.count():
            self._callbacks.on_train_batch_begin(batch)
            if batch == 0:
                source.begin_epoch()
            steps_before, losses_before, started = agent.env_steps, sums["loss"][1], time.perf_counter()
            review_at = self._trainer.next_review
            finite = self._play_off.run(self._loop, until_steps, self._rounds_per_call)
            steps, ended = agent.env_steps, time.perf_counter()
            if steps >= until_steps:
                source.end_epoch()
            if steps >= review_at:
                self._play_off.follow({})
            for name, pair in self._trainer.context.drain_logs().items():
                sums[name] += pair
            self._pace(steps - steps_before, ended - started, learnt=sums["loss"][1] > losses_before)
            logs = {"env_steps": steps} | ({} if source.spec.log else self._episodes.logs())
            # Nothing is logged during a warm-up. 0 keeps the column, where NaN would look like divergence.
            logs |= {name: float(total / max(count, 1)) for name, (total, count) in sums.items()}
            logs |= self._play_off.logs()
            if self._trainer.learner.guide:
                logs["freedom"] = self._trainer.learner.leash.freedom
            # By the clock, so the first epoch's figure includes compiling.
            logs |= {"steps_per_second": (steps - first_step) / (ended - epoch_started)}
            logs |= {} if finite else {"loss": math.nan}
            self._callbacks.on_train_batch_end(batch, logs)
            if not finite and not agent.stop_training:
                raise diverged(steps)
            if steps >= until_steps or agent.stop_training:
                break
        return logs

    def _pace(self, steps: int, seconds: float, learnt: bool) -> None:
        """Sizes the next call from the last one."""
        affordable = steps * SECONDS_PER_CALL / seconds
        if not learnt:
            affordable = min(affordable, WARMUP_STEPS_PER_CALL)
        self._rounds_per_call = max(1, min(4 * self._rounds_per_call, int(affordable / self._source.rollout_size)))

    def _forget_nan_records(self) -> None:
        """Keras would keep the NaN of an epoch in which no episode had ended as the best value for good."""
        for callback in self._callbacks.callbacks:
            best = getattr(callback, "best", None)
            if isinstance(best, float) and math.isnan(best):
                callback.best = None
