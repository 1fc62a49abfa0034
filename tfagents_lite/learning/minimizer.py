"""The one way to a gradient step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.context import Context
from tfagents_lite.system import private

Slots = dict[int, tuple[keras.Variable, str]]
"""For the id of an optimiser's variable: the weight that it belongs to, and its kind, such as "momentum"."""


@keras.saving.register_keras_serializable("tfagents_lite")
class Adam(keras.optimizers.Adam):
    """Keras's Adam under one name. Keras numbers names, and TensorFlow keeps 35 kB for each new variable name."""

    def __init__(self, *arguments: Any, name: str = "adam", **options: Any) -> None:
        super().__init__(*arguments, name=name, **options)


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
        # Beside convolutions, which run without XLA, each of Adam's many ops would be a pass over all the weights.
        self._fuses_optimizer = type(optimizer) is Adam and not all(map(graph.suits_xla, layers))
        # Held in functions, so that Keras does not take them for the weights of this layer.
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
        graph.fuse(lambda given: optimizer.apply(given, weights), self._fuses_optimizer)(gradients)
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
    """Builds it, and tells which slot is whose: a slot is named `<its weight's path>_<kind>`, and has its shape."""
    optimizer.build(weights)
    namesakes = defaultdict(list)
    for weight in weights:
        namesakes[weight.path.replace("/", "_") + "_", weight.shape].append(weight)
    turns: dict[Any, Iterator[keras.Variable]] = {}
    slots = {}
    for slot in optimizer.variables:
        prefixes = [prefix for prefix, shape in namesakes if slot.name.startswith(prefix) and slot.shape == shape]
        if prefixes:
            prefix = max(prefixes, key=len)
            # Weights of one path and shape get their slots in their own order.
            owners = turns.setdefault((slot.name, slot.shape), itertools.cycle(namesakes[prefix, slot.shape]))
            slots[id(slot)] = next(owners), slot.name.removeprefix(prefix)
    return slots


def state_of(layer: keras.Layer) -> list[tf.Variable]:
    """Every variable that training can change in a layer: its weights, its optimisers' and plain `tf.Variable`s."""
    attributes = [value for part in private.layers_in(layer) for value in vars(part).values()]
    optimizers = [value for value in attributes if isinstance(value, keras.Optimizer)]
    tracked = [*layer.weights, *(variable for optimizer in optimizers for variable in optimizer.variables)]
    plain = [value for value in attributes if isinstance(value, tf.Variable)]
    return list({id(x): x for x in [*(variable.value for variable in tracked), *plain]}.values())
