"""From a live system's answered steps to an agent's updates."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.learning.exploration import ParameterNoise
from tfagents_lite.learning.training import Training
from tfagents_lite.online.records import Layout
from tfagents_lite.online.snapshot import Snapshot
from tfagents_lite.replay.experience import ReplayedTransitions
from tfagents_lite.runners.program import FedProgram, diverged
from tfagents_lite.schedules import next_budget

_STEPS_WITH_MEMORY = 256
"""A replay's sequences run within one batch of answered steps, which many episodes may share."""


class Updater:
    """Holds the compiled update and the snapshot that acts. `state` is the agent's."""

    def __init__(self, state: Any, columns: int, expected_steps: int | None) -> None:
        training: Training = state.training
        _check(training)
        if isinstance(training.experience, ReplayedTransitions):
            columns = 1
        steps = training.experience.rollout_steps(columns, grouped=True)
        if columns == 1 and training.learner.settings.memory:
            steps = max(steps, _STEPS_WITH_MEMORY)
        self._state, self._training, self._columns, self.size = state, training, columns, steps * columns
        self.layout, collector = Layout(training.learner.policy), training.start(columns, steps)
        self._stretch_budget(expected_steps or 0)
        training.context.rate_is_scheduled.assign(True)
        self._rate_share = training.context.rate_share = tf.Variable(1.0, trainable=False)
        self._recent = np.zeros(0, self.layout.dtype)
        if replay := training.experience.buffer:
            # Waiting for a second warm-up, loops that are short and saved without their replay would never learn.
            training.experience.resume()
            training.experience.unsaved_steps = max(0, int(training.context.env_steps) - int(replay.ring.written))
        self._program = FedProgram(training, state.episodes, self._rollout(np.zeros(self.size, self.layout.dtype)))
        self.snapshot = Snapshot(collector, state.inference.generator)

    def learn(self, records: np.ndarray) -> None:
        """Fewer steps than a rollout are filled up with those before them, and learnt at their share of the rate."""
        state, self._recent = self._state, np.concatenate([self._recent, records])[-self.size :]
        rollout = self._rollout(_repeated(self._recent, self.size))
        with state.updating, tf.device(state.device):
            self._stretch_budget(len(records))
            self._rate_share.assign(len(records) / self.size * self._replay_share())
            if len(records) < self.size:
                state.context.env_steps.assign_sub(self.size - len(records))  # The program counts a whole rollout.
            self._program.feed(rollout)
            if not self._program.run(0, 1):
                raise diverged(int(state.context.env_steps))
            self.snapshot.refresh()

    def finish(self) -> None:
        with self._state.updating, tf.device(self._state.device):
            self._training.context.rate_share, self._training.experience.unsaved_steps = None, 0
            self._training.finish()

    def _replay_share(self) -> float:
        """The rate rises while an empty replay fills again, so that its first few steps do not undo the policy."""
        experience = self._training.experience
        warmup_steps = getattr(experience.settings, "warmup_steps", 0)
        if not (experience.buffer and experience.unsaved_steps and warmup_steps):
            return 1.0
        return min(1.0, (int(experience.buffer.ring.written.numpy()) + self.size) / warmup_steps)

    def _rollout(self, records: np.ndarray) -> Any:
        return self.layout.rollout(records, self._columns, self._training.learner.on_policy)

    def _stretch_budget(self, steps: int) -> None:
        context = self._training.context
        budget, now = int(context.budget.numpy()), int(context.env_steps.numpy())
        if (stretched := next_budget(budget, now, now + steps)) != budget:
            context.budget.assign(stretched)


def _repeated(records: np.ndarray, size: int) -> np.ndarray:
    """`size` rows. Each copy of an episode counts as another one, so that its steps still follow each other."""
    if len(records) == size:
        return records
    copies, rows = np.divmod(np.arange(size), len(records))
    repeated = records[rows]
    repeated["episode"] += copies * (records["episode"].max() + 1)
    return repeated


def _check(training: Training) -> None:
    settings = training.learner.settings.given
    if not training.learner.tolerates_lag():
        raise ValueError("This agent learns only from its very latest policy, so it cannot learn online: use rl.PPO.")
    reasons = {
        "previous_action_reward": settings.previous_action_reward and "the previous reward may not have come yet",
        "hindsight": getattr(settings, "hindsight", None) and "there is no env to say what other goals would earn",
        "append_time": getattr(settings, "append_time", False) and "a live system has no time limit",
        "ParameterNoise": isinstance(getattr(settings, "exploration", None), ParameterNoise)
        and "it needs a fixed number of envs: use noisy=True",
    }
    for option, reason in reasons.items():
        if reason:
            raise ValueError(f"online cannot take {option}, since {reason}.")
