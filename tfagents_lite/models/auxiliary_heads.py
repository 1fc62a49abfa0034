"""The head of pixel control."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.models.layers import dense, dense_stack

_DENSE_CELLS = 64
"""Up to this many cells, a dense layer is smaller and quicker than a transposed convolution."""


class CellQValues(keras.Layer):
    """A duelling Q head for each cell of a grid `(rows, columns)`, or of a flat `(count,)`."""

    def __init__(self, feature_size: int, grid: tuple[int, ...], actions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells, self.actions = math.prod(grid), actions
        if len(grid) == 1 or self.cells <= _DENSE_CELLS:
            layers = dense_stack([128], "relu", self.cells * (actions + 1), gain=0.1)
        else:
            coarse = [math.ceil(side / 3) for side in grid]
            layers = [
                dense(math.prod(coarse) * 32, "relu", name="layer_0"),
                keras.layers.Reshape((*coarse, 32)),
                keras.layers.Conv2DTranspose(actions + 1, 4, 3, data_format="channels_last", name="upsampling"),
                keras.layers.Cropping2D(
                    tuple((0, 3 * few + 1 - side) for few, side in zip(coarse, grid, strict=True)), "channels_last"
                ),
            ]
        self.network = keras.Sequential(layers, name="network")
        self.network.build((None, feature_size))
        self.built = True

    def call(self, features: tf.Tensor) -> tf.Tensor:
        """`[N, cells, actions]`: `value + advantage - mean advantage`."""
        outputs = tf.reshape(tf.cast(self.network(features), tf.float32), [-1, self.cells, self.actions + 1])
        value, advantages = outputs[..., :1], outputs[..., 1:]
        return value + advantages - tf.reduce_mean(advantages, axis=-1, keepdims=True)
