"""The progress bar of `fit`."""

import sys
from typing import Any

import keras
from tqdm.auto import tqdm


class Progress(keras.callbacks.Callback):
    """A bar on a terminal, and one plain line for each epoch elsewhere."""

    def __init__(self, verbose: Any, headline: str) -> None:
        super().__init__()
        self._headline, self._draws_bar = headline, verbose == 1 or (verbose == "auto" and sys.stdout.isatty())

    def on_train_begin(self, logs: Any = None) -> None:
        print(self._headline, flush=True)
        self._first_step = self.model.env_steps
        self._bar = tqdm(total=self.params["env_steps"], unit="step", file=sys.stdout, disable=not self._draws_bar)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._bar.set_postfix_str(f"return {logs['episode_return']:.1f}", refresh=False)
        self._bar.update(min(logs["env_steps"] - self._first_step, self.params["env_steps"]) - self._bar.n)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._draws_bar:
            print(
                f"{logs['env_steps']:,} steps, return {logs['episode_return']:.1f}, "
                f"{logs['steps_per_second']:,.0f} steps/s",
                flush=True,
            )

    def on_train_end(self, logs: Any = None) -> None:
        self._bar.close()
