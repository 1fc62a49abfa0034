"""The dense and convolutional layers of our own networks. Each has a name, under which it is saved."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import join
from tfagents_lite.system import private

HIDDEN_GAIN = math.sqrt(2)
SCREEN_CONVOLUTIONS = {"nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "compact": [(32, 8, 4), (32, 4, 2)]}
"""Filters, kernel size and stride. The compact ones are for a screen that has been shrunk."""
SCREEN_FEATURES = {"nature": 512, "compact": 256}
_SMALL_GRID = 1024
"""Beyond so many numbers, copying a grid's patches costs more than XLA saves."""


def dense(units: int, activation: Any = None, gain: float = HIDDEN_GAIN, **options: Any) -> keras.layers.Dense:
    return keras.layers.Dense(units, activation, kernel_initializer=keras.initializers.Orthogonal(gain), **options)


def dense_stack(hidden_units: Sequence[int], activation: Any, outputs: int, gain: float) -> list[keras.layers.Dense]:
    """The last layer is linear, and float32 under any dtype policy."""
    hidden = [dense(units, activation, name=f"layer_{index}") for index, units in enumerate(hidden_units)]
    return [*hidden, dense(outputs, None, gain, name=f"layer_{len(hidden)}", dtype="float32")]


def mlp(
    inputs: int, hidden_units: Sequence[int], activation: Any, outputs: int, *, gain: float = 1.0, name: str
) -> keras.Sequential:
    """Hidden layers, then a linear layer whose initial weights have the given gain. It is built."""
    network = keras.Sequential(dense_stack(hidden_units, activation, outputs, gain), name=name)
    network.build((None, inputs))
    return network


class Critics(keras.Layer):
    """Independent networks, each from `inputs` features and action values to `outputs` numbers."""

    def __init__(self, inputs: int, hidden_units: Sequence[int], activation: str, outputs: int, count: int = 2) -> None:
        super().__init__(name="critics")
        if not hidden_units:
            raise ValueError("A critic with no hidden_units is linear in the action: give it some.")
        self.networks = [mlp(inputs, hidden_units, activation, outputs, name=f"critic_{i}") for i in range(count)]
        self.built = True

    def values(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        """Each network's `[N, outputs]`, for flat actions."""
        both = join([features, action])
        return [network(both) for network in self.networks]

    def last_layers(self, values: int = 1) -> list[tuple[keras.layers.Dense, np.ndarray]]:
        """As `Policy.value_outputs` gives them, where the first `values` outputs are values of the env's rewards."""
        return [(x.layers[-1], np.arange(x.layers[-1].units) < values) for x in self.networks]

    def least(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """`[N, outputs]`: the minimum, against the bias of maximising over a noisy critic."""
        return functools.reduce(tf.minimum, self.values(features, action))


def convolutions(space: gym.Space, activation: Any = "relu", cnn: str = "nature") -> list[keras.Layer]:
    """Those of the named CNN for a screen, and a lighter stack for a smaller image."""
    side = spaces.image_side(space)
    if spaces.is_screen(space):
        shapes = SCREEN_CONVOLUTIONS[cnn]
    elif side >= 16:
        shapes = [(16, 4, 2), (32, 3, 2)]
    else:
        shapes = [(16, 3, 1)]
    kind = GridConvolution if side < 16 and math.prod(space.shape or ()) <= _SMALL_GRID else keras.layers.Conv2D
    return [
        kind(
            *shape,
            data_format="channels_last",
            activation=activation,
            kernel_initializer=keras.initializers.Orthogonal(HIDDEN_GAIN),
            name=f"convolution_{index}",
        )
        for index, shape in enumerate(shapes)
    ]


class GridConvolution(keras.layers.Conv2D):
    """A convolution with stride 1 as one matrix product, so that a network on a small grid can run under XLA."""

    is_matrix_product = True

    def convolution_op(self, inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
        height, width, _, filters = kernel.shape
        rows, columns = inputs.shape[1] - height + 1, inputs.shape[2] - width + 1
        shifted = [inputs[:, y : y + rows, x : x + columns] for y in range(height) for x in range(width)]
        kernel = tf.reshape(kernel, [-1, filters])
        patches = tf.reshape(tf.concat(shifted, axis=3), [-1, kernel.shape[0]])
        return tf.reshape(patches @ kernel, [-1, rows, columns, filters])


class LayerNorm(keras.Layer):
    """Layer normalisation of `[N, size]`. It averages by matrix products, which XLA runs faster than the
    reductions of Keras's own layer."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.gain = self.add_weight(shape=(size,), initializer="ones", name="gain")
        self.offset = self.add_weight(shape=(size,), initializer="zeros", name="offset")
        self.built = True

    def call(self, features: tf.Tensor) -> tf.Tensor:
        size = features.shape[-1]
        average, spread = tf.fill([size, 1], 1 / size), tf.ones([1, size])
        centred = features - features @ average @ spread
        return centred * (tf.math.rsqrt(tf.square(centred) @ average + 1e-5) @ spread) * self.gain + self.offset


class NoiseScale(keras.Layer):
    """The learnt size of the noise on each weight of a dense layer (Fortunato et al. 2018)."""

    def __init__(self, layer: keras.layers.Dense, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        start = keras.initializers.Constant(0.1 / math.sqrt(layer.kernel.shape[0]))
        self.kernel = self.add_weight(layer.kernel.shape, start, name="kernel")
        self.bias = self.add_weight(layer.bias.shape, start, name="bias")
        self.built = True

    def perturbed(self, layer: keras.layers.Dense, noise: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
        """The layer's outputs under factorised noise: Normal `[N or 1, inputs + outputs]`."""
        of_inputs, of_outputs = tf.split(tf.sign(noise) * tf.sqrt(tf.abs(noise)), list(self.kernel.shape), axis=1)
        offsets = (tf.matmul(tf.cast(features, tf.float32) * of_inputs, self.kernel) + self.bias) * of_outputs
        return tf.cast(layer(features), tf.float32) + offsets


def flatten(batch: tf.Tensor) -> tf.Tensor:
    return batch if len(batch.shape) == 2 else tf.reshape(batch, [-1, math.prod(batch.shape[1:])])


@contextmanager
def full_precision(model: keras.Layer) -> Iterator[None]:
    """Inside it, layers with a mixed dtype policy compute in the dtype of their weights."""
    mixed = [(x, x.dtype_policy) for x in private.layers_in(model) if x.dtype_policy.name.startswith("mixed")]
    try:
        for layer, policy in mixed:
            layer.dtype_policy = policy.variable_dtype
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy
