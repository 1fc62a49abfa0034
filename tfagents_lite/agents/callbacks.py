"""Callbacks for what Keras's own do not cover: a progress bar, and a target return."""

import math
import sys
import time
from typing import Any

import keras
from tqdm.auto import tqdm

from tfagents_lite import checks
from tfagents_lite.sources.source import Source
from tfagents_lite.system import backend


class Progress(keras.callbacks.Callback):
    """A bar on a terminal, and one plain line for each epoch elsewhere."""

    def __init__(self, verbose: Any, source: Source, metrics: list[str]) -> None:
        super().__init__()
        self._source, self._metrics = source, metrics
        self._draws_bar = verbose == 1 or (verbose == "auto" and sys.stdout.isatty())
        self._bar: Any = None
        self._warm: tuple[float, int] | None = None  # The time and the step at which the first call ended.
        self._validation = ""

    def on_train_begin(self, logs: Any = None) -> None:
        agent, source = self.model, self._source
        clipping = " with rewards clipped to [-1, 1]," if agent.settings.clip_rewards else ""
        length = f"{source.spec.steps:,} {'updates' if source.spec.log else 'steps'}"
        print(f"{agent.name} on {source.description},{clipping} using {backend.device()}, for {length}", flush=True)
        self._started, self._first_step = time.perf_counter(), self.model.env_steps

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._draws_bar and self._bar is None:
            self._bar = tqdm(
                desc="starting",
                initial=self._first_step,
                total=self.params["last_step"],
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
                miniters=0,
                dynamic_ncols=True,
                file=sys.stdout,
            )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._warm = self._warm or (time.perf_counter(), int(logs["env_steps"]))
        if hint := self._source.hint():
            tqdm.write(hint, sys.stdout)
        if self._bar is not None:
            self._bar.set_description_str(self._status(logs), refresh=False)
            self._bar.update(min(logs["env_steps"], self._bar.total) - self._bar.n)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "val_episode_return" in logs:
            self._validation = f" (validation {logs['val_episode_return']:.1f})"
        if self._bar is None:
            print(self._status(logs), flush=True)
        else:
            self._bar.set_description_str(self._status(logs))

    def on_train_end(self, logs: Any = None) -> None:
        self.close()
        if self._warm:
            print(
                f"{self.model.env_steps - self._first_step:,} steps in {time.perf_counter() - self._started:,.1f} s, "
                f"of which {self._warm[0] - self._started:,.1f} s for the first rollout and any compiling",
                flush=True,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _status(self, logs: dict[str, float]) -> str:
        assert self._warm is not None
        steps, (warm_time, warm_steps) = int(logs["env_steps"]), self._warm
        if "episode_return" not in logs:
            score = f"loss {logs['loss']:.3g}"
        else:
            score = "no episode yet" if math.isnan(logs["episode_return"]) else f"return {logs['episode_return']:.1f}"
        if "self_play_return" in logs:
            score += " against random play"
        score += self._validation
        limits = self.model.settings.constraints or {}
        for name in self._metrics:
            if math.isfinite(logs.get(name, math.nan)):
                score += f", {name} {limits[name].beside(logs[name]) if name in limits else f'{logs[name]:.3g}'}"
        status = f"{steps:,} steps, {score}, {logs['steps_per_second']:,.0f} steps/s"
        if steps == warm_steps:  # Compiling happens once, so it says nothing about the time left.
            return status
        left = max(0, self.params["last_step"] - steps) * (time.perf_counter() - warm_time) / (steps - warm_steps)
        return f"{status}, {tqdm.format_interval(left)} left"


class StopAtReturn(keras.callbacks.Callback):
    """Stops `fit` after the first epoch whose return is at least `target`.

    It reads `val_episode_return` when `fit` has a validation env, and otherwise `episode_return`. An agent with
    `constraints` must be within them too.

    Args:
        target: the mean raw return to reach.
        min_episodes: `episode_return` counts once so many episodes have ended, so that one lucky
            episode does not end the run.

    Attributes:
        reached_at: the agent's env steps when the last `fit` reached the target, or None.
    """

    def __init__(self, target: float, *, min_episodes: int = 10) -> None:
        super().__init__()
        self.target = checks.number()("target", target)
        self.min_episodes = checks.integer()("min_episodes", min_episodes)
        self.reached_at: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.reached_at = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "val_episode_return" in logs:
            reached = logs["val_episode_return"] >= self.target
        else:
            reached = logs["episode_return"] >= self.target and logs["episodes"] >= self.min_episodes
        if reached and logs.get("over_limits", 0) == 0:
            self.reached_at, self.model.stop_training = int(logs["env_steps"]), True
