"""The one way to a gradient step."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from tfagents_lite.compiling import private
from tfagents_lite.context import Context

Slots = dict[int, tuple[keras.Variable, str]]
"""For the id of an optimiser's variable: the weight that it belongs to, and its kind, such as "momentum"."""


class Minimizer(keras.Layer):
    """An optimiser and the layers or weights that it trains.

    It has slots for frozen weights too, so that its state is the same whatever is frozen when.
    """

    def __init__(self, optimizer: keras.Optimizer, parts: Sequence[Any], context: Context, name: str) -> None:
        super().__init__(name=name)
        layers = [layer for part in parts if isinstance(part, keras.Layer) for layer in private.layers_in(part)]
        if any(layer.compute_dtype == "float16" for layer in layers) and not hasattr(optimizer, "inner_optimizer"):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)  # As Keras's `compile` does.
        groups = [private.learnable_weights(part) if isinstance(part, keras.Layer) else [part] for part in parts]
        weights = list({id(weight): weight for group in groups for weight in group}.values())
        slots = build_optimizer(optimizer, weights)
        self.optimizer, self.context = optimizer, context
        # Functions, so that Keras does not take these for the weights of this layer.
        self.learnable, self.slots = lambda: weights, lambda: slots
        self.built = True

    def step(self, loss_function: Callable[[], tf.Tensor], max_grad_norm: Any = None) -> tf.Tensor:
        """Returns the loss. One that is not finite, or such a gradient, stops the run, which undoes the step."""
        optimizer, weights = self.optimizer, [weight for weight in self.learnable() if weight.trainable]
        with private.accurate_bias_gradients():  # A nested function's gradient is traced while it is called.
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([weight.value for weight in weights])
                loss = loss_function()
                scaled_loss = optimizer.scale_loss(loss)
            if not weights:
                return loss
            gradients = tape.gradient(scaled_loss, [weight.value for weight in weights])
        if unused := [weight.path for weight, found in zip(weights, gradients, strict=True) if found is None]:
            raise ValueError(f"No loss depends on the trainable weights {unused}: use them or freeze them.")
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        norm = tf.linalg.global_norm(gradients) / optimizer.scale_loss(1.0)
        # Dynamic loss scaling overflows on purpose now and then, and skips that step.
        checked = loss if hasattr(optimizer, "inner_optimizer") else loss + norm
        self.context.diverged.assign(self.context.diverged | ~tf.math.is_finite(checked))
        if max_grad_norm is not None:  # Keras's `global_clipnorm` would be a constant of the compiled program.
            gradients, _ = tf.clip_by_global_norm(gradients, max_grad_norm, use_norm=norm)
        optimizer.apply(gradients, weights)
        return loss

    def finalize(self) -> None:
        """With `use_ema`, the weights become their averages, as at the end of Keras's `fit`."""
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        if inner.use_ema and int(inner.iterations):
            frozen = [(weight, weight.numpy()) for weight in self.learnable() if not weight.trainable]
            self.optimizer.finalize_variable_values(self.learnable())
            for weight, value in frozen:
                weight.assign(value)


def build_optimizer(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> Slots:
    """Builds it, and notes which slot is whose. Keras itself knows that only by position."""
    inner, slots = getattr(optimizer, "inner_optimizer", optimizer), {}
    add_slot = inner.add_variable_from_reference

    def add_noted_slot(reference_variable: keras.Variable, name: Any = None, *args: Any, **kwargs: Any) -> Any:
        slot = add_slot(reference_variable, name, *args, **kwargs)
        slots[id(slot)] = reference_variable, name or "slot"
        return slot

    with mock.patch.object(inner, "add_variable_from_reference", add_noted_slot):
        optimizer.build(weights)
    return slots


def optimizers_in(layer: keras.Layer) -> list[keras.Optimizer]:
    """Those that the layer, or any inside it, holds as attributes."""
    return [x for part in private.layers_in(layer) for x in vars(part).values() if isinstance(x, keras.Optimizer)]


def state_of(layer: keras.Layer) -> list[tf.Variable]:
    """Every variable that training can change in a layer: its weights, its optimisers' and plain `tf.Variable`s."""
    tracked = [*layer.weights, *(x for optimizer in optimizers_in(layer) for x in optimizer.variables)]
    plain = [x for part in private.layers_in(layer) for x in vars(part).values() if isinstance(x, tf.Variable)]
    return list({id(x): x for x in [*(variable.value for variable in tracked), *plain]}.values())
