"""The epochs of `fit`: compiled calls between Keras's callbacks."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfagents_lite.runners.program import Program

SECONDS_PER_CALL = 0.25
"""Long enough to hide the cost of a call, and short enough for the progress bar and Ctrl-C."""


class Fitting:
    """One call of `fit`. A "batch", for callbacks, is one compiled call."""

    def __init__(self, agent: Any, program: Program, steps: int, epochs: int, callbacks: list[Any]) -> None:
        self._agent, self._program = agent, program
        self._first_step, self._steps = agent.env_steps, steps
        self._rollout_size = program.runner.steps * program.runner.envs.num_envs
        self._epochs = min(epochs, math.ceil(steps / self._rollout_size))
        self._rounds_per_call = 1
        self._callbacks = keras.callbacks.CallbackList(
            callbacks, add_history=True, model=agent, epochs=self._epochs, steps=None, verbose=0, env_steps=steps
        )
        self._callbacks._async_train = False  # A callback must be able to stop the next call.
        for callback in callbacks:
            if getattr(callback, "mode", None) == "auto" and str(callback.monitor).endswith("episode_return"):
                callback.mode = "max"

    def run(self, validate: Callable[[], dict[str, float]]) -> keras.callbacks.History:
        agent, logs = self._agent, None
        agent.stop_training, agent._initial_epoch = False, None
        self._callbacks.on_train_begin()
        self._program.learner.context.drain_logs()
        self._program.learner.resume()
        self._program.runner.start()
        for epoch in range(agent._initial_epoch or 0, self._epochs):
            until_steps = self._first_step + math.ceil(self._steps * (epoch + 1) / self._epochs)
            if agent.env_steps >= until_steps:  # Whole episodes can run past an epoch.
                continue
            self._callbacks.on_epoch_begin(epoch)
            logs = self._train(until_steps) | validate()
            self._callbacks.on_epoch_end(epoch, logs)
            self._forget_nan_records()
            if agent.stop_training:
                break
        self._callbacks.on_train_end(logs)
        return agent.history

    def _train(self, until_steps: int) -> dict[str, float]:
        agent, program = self._agent, self._program
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        first_step, seconds, batch, logs = agent.env_steps, 0.0, 0, {}
        while agent.env_steps < until_steps and not agent.stop_training:
            self._callbacks.on_train_batch_begin(batch)
            steps_before, started = agent.env_steps, time.perf_counter()
            finite = program.run(until_steps, self._rounds_per_call)
            took = time.perf_counter() - started
            rounds = (agent.env_steps - steps_before) / self._rollout_size
            self._rounds_per_call = max(1, min(4 * self._rounds_per_call, int(rounds * SECONDS_PER_CALL / took)))
            seconds += took
            for name, pair in program.learner.context.drain_logs().items():
                sums[name] += pair
            logs = {"env_steps": agent.env_steps, **program.runner.episodes.logs()}
            # Nothing is logged during a warm-up. 0 keeps the column, where NaN would look like divergence.
            logs |= {name: float(total / max(count, 1)) for name, (total, count) in sums.items()}
            logs |= {"steps_per_second": (agent.env_steps - first_step) / seconds}
            logs |= {} if finite else {"loss": math.nan}
            self._callbacks.on_train_batch_end(batch, logs)
            if not finite and not agent.stop_training:
                raise FloatingPointError(
                    f"The loss stopped being finite by step {agent.env_steps:,}. The agent has its last finite "
                    "weights: try a lower learning_rate, or scale the env's rewards and observations."
                )
            batch += 1
        return logs

    def _forget_nan_records(self) -> None:
        """Keras would keep the NaN of an epoch in which no episode had ended as the best value for good."""
        for callback in self._callbacks.callbacks:
            best = getattr(callback, "best", None)
            if isinstance(best, float) and math.isnan(best):
                callback.best = None
