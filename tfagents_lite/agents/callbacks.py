"""Callbacks for what Keras's own do not cover."""

from typing import Any

import keras

from tfagents_lite import checks


class StopAtReturn(keras.callbacks.Callback):
    """Stops `fit` after the first epoch whose return is at least `target`.

    It reads `val_episode_return` when `fit` has a validation env, and otherwise `episode_return`.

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
        if reached:
            self.reached_at, self.model.stop_training = int(logs["env_steps"]), True
