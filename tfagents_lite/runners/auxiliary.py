"""Auxiliary tasks: each adds a loss on the policy's shared features, and never touches rewards."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.models.actor_critic import ActorCritic
from tfagents_lite.runners.context import Context
from tfagents_lite.trajectory import Trajectory


class AuxiliaryTask(keras.Layer):
    """Subclass it, write `setup` and `loss`, and pass it to an agent in `auxiliary=[...]`."""

    def __init__(self, weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = checks.number(0)("weight", weight)

    def attach(self, policy: ActorCritic, context: Context) -> None:
        self.context = context
        self.setup(policy)
        self.built = True

    def setup(self, policy: ActorCritic) -> None:
        """Builds the task's own layers, once."""

    def loss(self, policy: ActorCritic, trajectory: Trajectory) -> tf.Tensor:
        raise NotImplementedError


class AuxiliaryTasks(keras.Layer):
    """An agent's tasks as one loss."""

    def __init__(self, tasks: list[AuxiliaryTask], policy: ActorCritic, context: Context) -> None:
        super().__init__()
        self.tasks, self.context = tasks, context
        for task in tasks:
            task.attach(policy, context)
        self.built = True

    def start(self, num_envs: int, rollout_steps: int) -> None:
        pass

    def observe(self, trajectory: Trajectory) -> None:
        self._trajectory = lambda: trajectory

    def loss(self, policy: ActorCritic) -> Any:
        return sum(task.weight * task.loss(policy, self._trajectory()) for task in self.tasks)
