"""The progress bar of `fit`."""

import math
import sys
import time
from typing import Any

import keras
from tqdm.auto import tqdm

from tfagents_lite.envs.graph_env import GymnasiumView
from tfagents_lite.envs.steppers import EnvList

_SLOW_STEP = 3e-4
"""The seconds for a step of one env from which a round trip to another process pays."""


class Progress(keras.callbacks.Callback):
    """A bar on a terminal, and one plain line for each epoch elsewhere."""

    def __init__(self, verbose: Any, headline: str, metrics: list[str]) -> None:
        super().__init__()
        self._metrics = metrics
        self._headline, self._draws_bar = headline, verbose == 1 or (verbose == "auto" and sys.stdout.isatty())
        self._bar: Any = None
        self._warm: tuple[float, int] | None = None  # The time and the step at which the first call ended.
        self._validation = ""

    def on_train_begin(self, logs: Any = None) -> None:
        print(self._headline, flush=True)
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
        self._suggest_processes()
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

    def _suggest_processes(self) -> None:
        """Once in an agent's life."""
        state = self.model._state
        envs = state.program.runner.envs if hasattr(state.program, "runner") else None
        if not envs or type(envs.stepper) is not EnvList or len(envs.stepper.owned) < 2 or "processes" in state.warned:
            return
        if envs.seconds_per_step >= _SLOW_STEP and not isinstance(envs.stepper.envs[0], GymnasiumView):
            state.warned.add("processes")
            from loky import cpu_count  # It knows a container's limit.

            count = min(envs.num_envs, max(2, cpu_count()))
            line = (
                f"Each step of this env takes {1000 * envs.seconds_per_step:.1f} ms: processes={count} may be faster."
            )
            tqdm.write(line, sys.stdout)

    def _status(self, logs: dict[str, float]) -> str:
        assert self._warm is not None
        steps, (warm_time, warm_steps) = int(logs["env_steps"]), self._warm
        if "episode_return" not in logs:
            score = f"loss {logs['loss']:.3g}"
        else:
            score = "no episode yet" if math.isnan(logs["episode_return"]) else f"return {logs['episode_return']:.1f}"
        score += " against random play" * ("self_play_return" in logs) + self._validation
        score += "".join(
            f", {name} {logs[name]:.3g}" for name in self._metrics if math.isfinite(logs.get(name, math.nan))
        )
        status = f"{steps:,} steps, {score}, {logs['steps_per_second']:,.0f} steps/s"
        if steps == warm_steps:  # Compiling happens once, so it says nothing about the time left.
            return status
        left = max(0, self.params["last_step"] - steps) * (time.perf_counter() - warm_time) / (steps - warm_steps)
        return f"{status}, {tqdm.format_interval(left)} left"
