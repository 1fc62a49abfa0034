"""What an algorithm provides: a policy, the shape of its rollouts, and an update."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.models.policy import Policy
from tfagents_lite.schedules import Schedule
from tfagents_lite.settings import Settings
from tfagents_lite.trajectory import Rollout


class Learner(keras.Layer):
    """Holds all of an agent's weights and optimisers. A subclass builds them in its constructor."""

    policy: Policy
    optimizer: keras.Optimizer
    whole_episodes = False
    """Whether `learn` gets whole episodes, as `[N, 1, ...]` with an N that varies."""

    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(name="learner")
        self.settings: Any = settings
        self.context = context
        self.built = True

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        """How many steps each env takes between two calls of `learn`.

        With `grouped`, each call is costly, so a learner whose rollouts are short should take several as one.
        """
        raise NotImplementedError

    def start(self, num_envs: int, steps: int) -> Policy:
        """Makes room for `[steps, num_envs]` rollouts, before `learn` is traced. Returns the policy that collects."""
        return self.policy

    def resume(self) -> None:
        """Called eagerly at each `fit`, after the callbacks have restored what they will. The envs are new."""

    def learn(self, rollout: Rollout) -> None:
        """Updates the weights, in TensorFlow ops. It logs at least `loss`."""
        raise NotImplementedError

    def tend(self) -> None:
        """Called eagerly between compiled calls, for what a graph cannot do, such as growing a buffer."""

    def suits_xla(self) -> bool:
        """Whether all of `learn` should be one XLA program."""
        return graph.suits_xla(self) and not self.whole_episodes

    def replay_arrays(self) -> dict[str, np.ndarray]:
        """What `save(replay=True)` stores."""
        return {}

    def restore_replay(self, arrays: dict[str, np.ndarray]) -> None:
        pass

    def make_optimizer(self, variables: Sequence[Any], default: Callable[[], keras.Optimizer]) -> keras.Optimizer:
        """The user's optimiser, or a copy if that is in use, or else `default()`; built for `variables`."""
        optimizer = self.settings.optimizer or default()
        if optimizer.built:
            optimizer = type(optimizer).from_config(optimizer.get_config())
        if self.settings.learning_rate is not None:
            optimizer.learning_rate = self.context.now(self.settings.learning_rate)
        optimizer.build(list(variables))
        return optimizer

    def minimize(
        self, loss_function: Callable[[], tf.Tensor], variables: Sequence[Any], optimizer: keras.Optimizer
    ) -> tf.Tensor:
        """One gradient step, with the agent's learning-rate schedule and norm limit. Returns the loss."""
        settings, context, factor = self.settings, self.context, self.rate_factor()
        rate = optimizer.learning_rate
        # A constant rate is left alone, and the factor holds only during the step, so that callbacks can set it.
        if isinstance(settings.learning_rate, Schedule):
            rate.assign(tf.where(context.rate_is_scheduled, context.now(settings.learning_rate), rate.value))
        if factor == 1:
            return minimize(loss_function, variables, optimizer, context, settings.max_grad_norm)
        unscaled = tf.identity(rate)
        rate.assign(unscaled * context.now(factor))
        loss = minimize(loss_function, variables, optimizer, context, settings.max_grad_norm)
        rate.assign(unscaled)
        return loss

    def rate_factor(self) -> float | Schedule:
        return 1.0


def minimize(
    loss_function: Callable[[], tf.Tensor],
    variables: Sequence[Any],
    optimizer: keras.Optimizer,
    context: Context,
    max_grad_norm: float | None = None,
) -> tf.Tensor:
    """One gradient step. A loss or gradient that is not finite stops the run, which undoes the step."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([variable.value for variable in variables])
        loss = loss_function()
    gradients = tape.gradient(loss, [variable.value for variable in variables])
    if unused := [variable.path for variable, found in zip(variables, gradients, strict=True) if found is None]:
        raise ValueError(f"No loss depends on the trainable weights {unused}: use them or freeze them.")
    gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    norm = tf.linalg.global_norm(gradients)
    context.diverged.assign(context.diverged | ~tf.math.is_finite(loss + norm))
    if max_grad_norm is not None:
        scale = max_grad_norm / tf.maximum(norm, max_grad_norm)
        gradients = [gradient * scale for gradient in gradients]
    optimizer.apply(gradients, list(variables))
    return loss
