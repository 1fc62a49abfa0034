"""Runs `fit`, and keeps the run folder up to date. It imports Keras, so `train` loads it late."""

import math
import shlex
import sys
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

import keras
import numpy as np

import tfagents_lite as rl
from tfagents_lite.cli.run_folder import Config, Row, RunFolder
from tfagents_lite.sources.loop import diverged
from tfagents_lite.system import stopping

USUAL_SECONDS = 60
MOST_TIME_SAVING = 0.05
"""By default the clock's checkpoints take at most this share of the time. A large replay is slow to write."""


class Checkpoints(keras.callbacks.Callback):
    """Saves after each epoch and by the clock, and lets a signal stop training between compiled calls.

    Args:
        overwrite: whether to clear the folder once training begins.
        seconds: the longest time between checkpoints, or None for the default.
    """

    def __init__(self, folder: RunFolder, config: Config, overwrite: bool, seconds: float | None) -> None:
        super().__init__()
        self._folder, self._config, self._overwrite, self._seconds = folder, config, overwrite, seconds
        self._interruption = stopping.Interruption(self._save_at_a_stop, self._farewell)
        self._saving = threading.RLock()
        self._logs: Row = {}
        self._saved_steps: int | None = None
        self._began = False

    def run(self, agent: Any, env: Any, start_from: Any) -> int:
        """Fits the agent for the rest of the run's steps. Returns the exit code of a signal that stopped it, or 0."""
        config, steps = self._config, self._config.steps - agent.env_steps
        with self._interruption as interruption:
            try:
                agent.fit(
                    env,
                    steps,
                    num_envs=config.num_envs,
                    epochs=math.ceil(config.epochs * steps / config.steps),
                    validation_env=env if config.validation_episodes else None,
                    validation_episodes=config.validation_episodes or 1,
                    callbacks=[self],
                    workers=config.workers,
                    processes=config.processes,
                    keep=config.keep,
                    info_metrics=config.info_metrics,
                    start_from=start_from,
                )
            except (stopping.Stopped, Exception):
                # A signal to the process group also ends the envs' own processes, which looks like their failure.
                if not (interruption.exit_code and stopping.between_updates):
                    self._after_a_failure()
                    raise
                self._save_at_a_stop()
        if interruption.exit_code:
            with suppress(OSError):  # The terminal may be gone.
                print(self._farewell(), file=sys.stderr)
        return interruption.exit_code

    def on_train_begin(self, logs: Any = None) -> None:
        # Not sooner: `fit` has now accepted the env and the arguments, so a mistake in them costs no old run.
        with self._saving:
            self._interruption.take_signals()
            if self._overwrite:
                self._folder.clear()
            self._folder.begin(self._config, self.model)
            self._saved_steps = self.model.env_steps if self._folder.agent.exists() else None
            self._due, self._began = monotonic() + (self._seconds or USUAL_SECONDS), True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """A run that collapsed before it was stopped can still go back, as it would have without the stop."""
        if not self._logs and self._folder.best.exists():
            with suppress(ValueError):  # A damaged file must not stop a run whose checkpoint is whole.
                self.model.recall(lambda: rl.load(self._folder.best), self._folder.best_validation_score())

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        stopping.stop_point(updates_follow=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._logs = logs
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True
            return
        stopping.stop_point(updates_follow=False)
        if monotonic() >= self._due:
            self._save(None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._save(logs) or not math.isfinite(logs["loss"]):
            raise diverged(self.model.env_steps)

    def _save_at_a_stop(self) -> bool:
        """Saves what has been learnt, from any thread. False means that it must wait for an update to end."""
        with self._saving:
            if not (self._began and stopping.between_updates):
                return not self._logs  # The first call is one round, and compiles: no update has finished.
            steps = self.model.env_steps
            if steps != self._saved_steps:
                self._save(self._logs | {"env_steps": steps} if self._logs else None)
            return True

    def _after_a_failure(self) -> None:
        if self._folder.agent.exists():
            with suppress(OSError):  # The first error is the one to show.
                self._save_at_a_stop()
        elif self._began:  # So that the same command can be tried again.
            self._folder.clear()

    def _farewell(self) -> str:
        if not self._folder.agent.exists() or (self._overwrite and not self._began):
            return "Stopped before the first update, so there is no checkpoint."
        command = f"tfagents-lite train --resume --out {shlex.quote(str(self._folder.path))}"
        return f"Stopped. To go on from the last checkpoint: {command}"

    def _save(self, row: Row | None) -> bool:
        # An update can overflow the weights one step before any loss shows it.
        if not all(np.isfinite(weight).all() for weight in self.model.get_weights()):
            return False
        with self._saving:
            started = monotonic()
            self._folder.checkpoint(self.model, row)
            self._saved_steps, now = self.model.env_steps, monotonic()
            self._due = now + (self._seconds or max(USUAL_SECONDS, (now - started) / MOST_TIME_SAVING))
        return True
