"""Networks with batch normalisation and weights of unit length, which stay easy to optimise as their targets move."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.distributions import join
from tfagents_lite.models.layers import Critics, dense

_MOMENTUM, _EPSILON = 0.99, 1e-3


class BatchNorm(keras.Layer):
    """Batch normalisation of `[N, size]`. Its gradient is written out, with the sums as matrix products, which XLA
    runs faster than Keras's own layer."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.gain = self.add_weight((size,), "ones", name="gain")
        self.offset = self.add_weight((size,), "zeros", name="offset")
        self.mean = self.add_weight((size,), "zeros", trainable=False, name="mean")
        self.variance = self.add_weight((size,), "ones", trainable=False, name="variance")
        self.built = True

    def call(self, features: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and self.trainable):
            return (features - self.mean) * (self.gain * tf.math.rsqrt(self.variance + _EPSILON)) + self.offset
        outputs, mean, variance = _normalize(features, *map(tf.convert_to_tensor, (self.gain, self.offset)))
        self.mean.assign(_MOMENTUM * self.mean + (1 - _MOMENTUM) * mean)
        self.variance.assign(_MOMENTUM * self.variance + (1 - _MOMENTUM) * variance)
        return outputs


@tf.custom_gradient
def _normalize(features: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor) -> Any:
    count = features.shape[0]

    def average(rows: tf.Tensor) -> tf.Tensor:
        return (tf.fill([1, count], 1 / count) @ rows)[0]

    mean = average(features)
    variance = average(tf.square(features - mean))
    inverse_std = tf.math.rsqrt(variance + _EPSILON)
    standardized = (features - mean) * inverse_std

    def gradient(slopes: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        of_offset, of_gain = average(slopes), average(slopes * standardized)
        return gain * inverse_std * (slopes - of_offset - standardized * of_gain), count * of_gain, count * of_offset

    return (standardized * gain + offset, mean, variance), gradient


class NormalizedNetwork(keras.Layer):
    """Batch norm on the inputs; hidden layers of dense, batch norm and the activation; and a linear layer."""

    def __init__(self, inputs: int, hidden_units: Sequence[int], activation: str, outputs: int, name: str) -> None:
        super().__init__(name=name)
        sizes, self._activation = [inputs, *hidden_units], keras.activations.get(activation)
        self.norms = [BatchNorm(size, f"norm_{index}") for index, size in enumerate(sizes)]
        self.layers = [dense(size, use_bias=False, name=f"layer_{index}") for index, size in enumerate(hidden_units)]
        self.layers.append(dense(outputs, name=f"layer_{len(hidden_units)}", dtype="float32"))
        for layer, size in zip(self.layers, sizes, strict=True):
            layer.build((None, size))
        self.built = True
        self.project()

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.layers[-1](self.hidden(inputs, training))

    def hidden(self, inputs: tf.Tensor, training: bool) -> tf.Tensor:
        """What the last layer takes."""
        features = self.norms[0](inputs, training=training)
        for layer, norm in zip(self.layers[:-1], self.norms[1:], strict=True):
            features = self._activation(norm(layer(features), training=training))
        return features

    def project(self) -> None:
        """Gives each unit's weights length 1. They would otherwise grow, and so shrink the effect of every step."""
        for kernel in (layer.kernel for layer in self.layers if layer.trainable):
            squares = tf.ones([1, kernel.shape[0]]) @ tf.square(kernel)
            kernel.assign(kernel * tf.math.rsqrt(tf.maximum(squares, 1e-12)))


class CategoricalCritics(Critics):
    """Two networks, each with logits for the soft return's `atoms`, and a plain value for each reward stream.

    Both are learnt in multiples of `unit`.
    """

    def __init__(
        self,
        inputs: int,
        hidden_units: Sequence[int],
        activation: str,
        atoms: np.ndarray,
        streams: int,
        unit: keras.Variable,
    ) -> None:
        keras.Layer.__init__(self, name="critics")
        # In a function, so that a target network does not take it for a weight of this layer.
        self._atoms, self._unit, count = atoms, lambda: unit, len(atoms)
        self.networks = [NormalizedNetwork(inputs, hidden_units, activation, count, f"critic_{i}") for i in range(2)]
        self.heads = [dense(streams, gain=0.01, name=f"plain_{i}", dtype="float32") for i in range(2)]
        for head in self.heads:
            head.build((None, hidden_units[-1]))
        self.built = True

    def outputs(self, features: tf.Tensor, action: tf.Tensor, training: bool, rows: Any = slice(None)) -> Any:
        """Logits `[2, N, atoms]` and plain values `[2, N, streams]` for some `rows`. All count in the statistics."""
        logits, values = [], []
        for network, head in zip(self.networks, self.heads, strict=True):
            hidden = network.hidden(join([features, action]), training)[rows]
            logits.append(network.layers[-1](hidden))
            # A value that is only reported does not shape the features.
            values.append(head(hidden if head.units > 1 else tf.stop_gradient(hidden)))
        return tf.stack(logits), tf.stack(values) * self._unit()

    def values(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        logits, values = self.outputs(features, action, training=False)
        return tf.unstack(join([self.mean(logits)[..., None], values]))

    def mean(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.nn.softmax(logits) * self._atoms, axis=-1) * self._unit()

    def last_layers(self, values: int = 1) -> list[tuple[keras.layers.Dense, np.ndarray]]:
        return []
