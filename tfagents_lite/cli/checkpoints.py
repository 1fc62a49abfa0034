"""The callback that keeps a run folder up to date. It imports Keras, so `train` loads it late."""

import math
from typing import Any

import keras
import numpy as np

from tfagents_lite.agents.fitting import diverged
from tfagents_lite.cli.config import Config
from tfagents_lite.cli.interruption import Interruption
from tfagents_lite.cli.run_folder import RunFolder


class Checkpoints(keras.callbacks.Callback):
    """Saves after each epoch, and ends the epoch early for a signal or a loss that is not finite."""

    def __init__(self, folder: RunFolder, config: Config, interruption: Interruption) -> None:
        super().__init__()
        self._folder, self._config, self._interruption = folder, config, interruption
        self.began = False

    def on_train_begin(self, logs: Any = None) -> None:
        # Not sooner: `fit` has now accepted the env and the arguments, so a mistake in them costs no old run.
        self._folder.begin(self._config, self.model)
        self.began = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._interruption.exit_code or not math.isfinite(logs["loss"]):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # An update can overflow the weights one step before any loss shows it.
        finite = all(np.isfinite(weight).all() for weight in self.model.get_weights())
        if finite:
            with self._interruption.saving:
                self._folder.checkpoint(self.model, logs)
        if not finite or not math.isfinite(logs["loss"]):
            raise diverged(self.model.env_steps)
        if self._interruption.exit_code:
            self.model.stop_training = True
