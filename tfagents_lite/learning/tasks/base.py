"""Auxiliary tasks: each adds a loss on the policy's shared features, and never touches rewards."""

import re
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.recent import RecentSteps
from tfagents_lite.system import private

_SEQUENCE_STEPS = 20


class AuxiliaryTask(keras.Layer):
    """Subclass it, write `setup` and `loss`, and pass it to an agent in `auxiliary=[...]`.

    Args:
        weight: of its loss, in the agent's.
        sequence_steps: the length of the replayed sequences that `loss` gets. None is 20, or one rollout if
            that is shorter.
        batch_size: about how many steps those sequences hold together.
    """

    rewarded_share: float | None = None
    """The share of the sequences that end in an unusual reward. None draws them uniformly."""
    _takes_usual_reward_off = False

    def __init__(
        self, weight: float = 1.0, *, sequence_steps: int | None = None, batch_size: int = 64, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.weight = checks.number(0)("weight", weight)
        self.sequence_steps = checks.optional(checks.integer())("sequence_steps", sequence_steps)
        self.batch_size = checks.integer()("batch_size", batch_size)

    def attach(self, policy: Policy, context: Context, gamma: float) -> None:
        self.context, self.agent_gamma = context, gamma
        self.setup(policy)
        self.built = True

    def setup(self, policy: Policy) -> None:
        """Creates and builds the task's own layers, once. A ValueError here refuses the agent's spaces."""

    def loss(self, policy: Policy, trajectory: Trajectory) -> tf.Tensor:
        """A scalar, in TensorFlow ops, for sequences `[T, B, ...]` that are drawn anew for each gradient step."""
        raise NotImplementedError


class AuxiliaryTasks(keras.Layer):
    """An agent's tasks as one loss. With no tasks it stores nothing and adds 0."""

    def __init__(
        self, tasks: Iterable[AuxiliaryTask], policy: Policy, context: Context, gamma: float, capacity: int
    ) -> None:
        super().__init__(name="tasks")
        self.context = context
        self.tasks: list[AuxiliaryTask] = []
        self._log_names: list[str] = []
        for task in tasks:
            task.attach(policy, context, gamma)
            kind = type(task).__name__
            if unbuilt := [layer.name for layer in private.layers_in(task) if not layer.built and _has_build(layer)]:
                raise ValueError(f"{kind}.setup must build its layers, or they would not be trained: {unbuilt}.")
            earlier = sum(type(other).__name__ == kind for other in self.tasks)
            snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind).lower()
            self._log_names.append(f"{snake_case}_{earlier + 1}_loss" if earlier else f"{snake_case}_loss")
            self.tasks.append(task)
        self.replay = RecentSteps(policy, capacity) if self.tasks else None
        self.built = True

    def start(self, num_envs: int, rollout_steps: int | None) -> None:
        """With no replay, learning starts with the first rollout, so that must hold a sequence for each task."""
        if not self.replay:
            return
        capacity = self.replay.ring.capacity
        for task in self.tasks:
            steps, kind = task.sequence_steps or 1, type(task).__name__
            if rollout_steps and steps > rollout_steps:
                raise ValueError(
                    f"{kind} learns from sequences of {steps} steps, but a rollout has only {rollout_steps}: "
                    "raise rollout_steps, or lower the task's sequence_steps."
                )
            if steps * num_envs > capacity:
                raise ValueError(
                    f"{kind} learns from sequences of {steps} steps, so with {num_envs} envs "
                    f"auxiliary_replay must be at least {steps * num_envs}, not {capacity}."
                )
        self._num_envs = num_envs
        self._usual_steps = min(_SEQUENCE_STEPS, rollout_steps or capacity, capacity // num_envs)

    def resume(self) -> None:
        if self.replay:
            self.replay.resume(self._num_envs)

    def observe(self, trajectory: Trajectory) -> None:
        if self.replay:
            self.replay.add(trajectory)

    def loss(self, policy: Policy) -> Any:
        total: Any = 0
        for task, name in zip(self.tasks, self._log_names, strict=True):
            assert self.replay
            steps = task.sequence_steps or self._usual_steps
            count = max(1, round(task.batch_size / steps))
            sequences = self.replay.sample(count, steps, self.context.seed(), task.rewarded_share)
            if task._takes_usual_reward_off:
                sequences = sequences._replace(reward=self.replay.beyond_usual(sequences.reward))
            loss = task.loss(policy, sequences)
            if not tf.is_tensor(loss) or loss.shape.rank != 0:
                raise ValueError(f"{type(task).__name__}.loss must return a scalar tensor, not {loss!r}.")
            self.context.log(**{name: loss})
            total += self.context.now(task.weight, name) * loss
        return total


def _has_build(layer: keras.Layer) -> bool:
    return type(layer).build is not keras.Layer.build
