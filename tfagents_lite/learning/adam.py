"""The agents' default optimiser."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling import private


@keras.saving.register_keras_serializable("tfagents_lite")
class Adam(keras.optimizers.Adam):
    """Keras's Adam with one op for each weight, where Keras traces about forty. The arithmetic is the same."""

    def __init__(self, *arguments: Any, name: str = "adam", **options: Any) -> None:
        # Keras would number the name, and TensorFlow keeps 35 kB for each new name of a variable, for good.
        super().__init__(*arguments, name=name, **options)

    def apply(self, *arguments: Any, **options: Any) -> Any:
        self._shared: dict[str, Any] = {}
        try:
            return super().apply(*arguments, **options)
        finally:
            del self._shared

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        if variable.dtype != tf.float32 or self.amsgrad:
            return super().update_step(gradient, variable, learning_rate)
        if not self._shared:
            numbers = {"beta1": self.beta_1, "beta2": self.beta_2, "epsilon": self.epsilon, "lr": learning_rate}
            shared = {name: tf.cast(number, tf.float32) for name, number in numbers.items()}
            step = tf.cast(self.iterations + 1, tf.float32)
            self._shared = shared | {f"{name}_power": shared[name] ** step for name in ("beta1", "beta2")}
        momentum, velocity = (slot.value.handle for slot in private.adam_slots(self, variable))
        tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=momentum, v=velocity, grad=gradient, **self._shared)
