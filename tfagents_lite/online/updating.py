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
        self._program = FedProgram(training, state.episodes, self._rollout(np.zeros(self.size, self.layout.dtype)))
        self.snapshot = Snapshot(collector, state.inference.generator)

    def learn(self, records: np.ndarray) -> None:
        state, rollout = self._state, self._rollout(records)
        with state.updating, tf.device(state.device):
            self._stretch_budget(self.size)
            self._program.feed(rollout)
            if not self._program.run(0, 1):
                raise diverged(int(state.context.env_steps))
            self.snapshot.refresh()

    def finish(self, rest: np.ndarray) -> None:
        """Takes the steps that were too few for an update. A replay keeps them for the next."""
        training, replay = self._training, self._training.experience.buffer
        with self._state.updating, tf.device(self._state.device):
            training.context.env_steps.assign_add(len(rest))
            if len(rest) and replay and self._columns == 1 and not training.learner.env_spaces.has_screen:
                replay.add(tf.nest.map_structure(tf.constant, self._rollout(rest).trajectory))
            training.finish()

    def _rollout(self, records: np.ndarray) -> Any:
        return self.layout.rollout(records, self._columns, self._training.learner.on_policy)

    def _stretch_budget(self, steps: int) -> None:
        context = self._training.context
        budget, now = int(context.budget.numpy()), int(context.env_steps.numpy())
        if (stretched := next_budget(budget, now, now + steps)) != budget:
            context.budget.assign(stretched)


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
