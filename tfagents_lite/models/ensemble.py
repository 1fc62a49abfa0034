"""Small networks side by side, each with its own start, as one batched product."""

import itertools

import keras
import numpy as np
import tensorflow as tf

MEMBERS, _UNITS = 5, 64


class Ensemble:
    """Each member has two hidden layers, and a linear path round them for what is nearly linear. It starts at 0."""

    def __init__(self, inputs: int, outputs: int, generator: np.random.Generator) -> None:
        def variable(rows: int, columns: int, size: float = 0.0) -> keras.Variable:
            return keras.Variable(np.float32(generator.normal(0, size, (MEMBERS, rows, columns))), dtype="float32")

        self._hidden = [
            (variable(rows, columns, (2 / rows) ** 0.5), variable(1, columns))
            for rows, columns in itertools.pairwise([inputs, _UNITS, _UNITS])
        ]
        self._last = variable(inputs + _UNITS, outputs), variable(1, outputs)
        self.weights = [*itertools.chain(*self._hidden, self._last)]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        """`[MEMBERS, N, outputs]`, from each member's own `[MEMBERS, N, inputs]`."""
        features = inputs
        for kernel, bias in self._hidden:
            features = tf.nn.relu(features @ kernel.value + bias.value)
        return tf.concat([features, inputs], axis=2) @ self._last[0].value + self._last[1].value
