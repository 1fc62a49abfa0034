"""An LSTM between the encoder and the heads."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.graph import scan
from tfagents_lite.trajectory import PolicyInput, zero_where


class Memory(keras.Layer):
    """Its state is `[h, c, the previous action's features]`; the last part may be empty."""

    def __init__(self, input_size: int, units: int, action_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.action_size = units, action_size
        self.state_size = 2 * units + action_size
        self.cell = keras.layers.LSTMCell(units)
        self.cell.build((None, input_size + (action_size + 1 if action_size else 0)))
        self.built = True

    def step(self, features: tf.Tensor, inputs: PolicyInput) -> tuple[tf.Tensor, tf.Tensor]:
        """One step on `[N, ...]` from the state in `inputs`. Returns the new h and c."""
        return self._advance(self._extend(features, inputs), self._cells(inputs.state))

    def unroll(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """h for `[T, B, ...]`, from the first row's state, cleared before each episode's first step."""

        def advance(cells: tuple[tf.Tensor, ...], row: tuple[tf.Tensor, ...]) -> tuple[Any, tf.Tensor]:
            cells = self._advance(row[0], zero_where(row[1], cells))
            return cells, cells[0]

        start = self._cells(inputs.state[0])
        return scan(advance, start, (self._extend(features, inputs), tf.equal(inputs.elapsed, 0)), start[0])[1]

    def next_state(self, cells: tuple[tf.Tensor, tf.Tensor], action_features: tf.Tensor) -> tf.Tensor:
        return tf.concat([*cells, action_features] if self.action_size else list(cells), axis=-1)

    def _advance(self, features: tf.Tensor, cells: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        _, (hidden, cell) = self.cell(features, list(cells))
        return hidden, cell

    def _cells(self, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return state[:, : self.units], state[:, self.units : 2 * self.units]

    def _extend(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        if not self.action_size:
            return features
        # Large rewards would saturate the gates; this keeps their order and is nearly linear around 0.
        reward = tf.sign(inputs.reward) * tf.math.log(1 + tf.abs(inputs.reward))
        return tf.concat([features, inputs.state[..., 2 * self.units :], reward[..., None]], axis=-1)
