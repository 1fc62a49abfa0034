"""An LSTM between the encoder and the heads."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling.graph import scan
from tfagents_lite.trajectory import PolicyInput, fold_batch, shape_of, unfold_batch, zero_where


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
        return self._advance(self._project(features, inputs), self._cells(inputs.state))

    def unroll(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """h for `[T, B, ...]`, from the first row's state, cleared before each episode's first step."""

        def advance(cells: tuple[tf.Tensor, ...], row: tuple[tf.Tensor, ...]) -> tuple[Any, tf.Tensor]:
            cells = self._advance(row[0], zero_where(row[1], cells))
            return cells, cells[0]

        start = self._cells(inputs.state[0])
        projected = unfold_batch(self._project(*fold_batch((features, inputs))), *shape_of(inputs.reward))
        return scan(advance, start, (projected, tf.equal(inputs.elapsed, 0)), start[0])[1]

    def next_state(self, cells: tuple[tf.Tensor, tf.Tensor], action_features: tf.Tensor) -> tf.Tensor:
        return tf.concat([*cells, action_features] if self.action_size else list(cells), axis=-1)

    def _project(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """The inputs' share of the gates. It needs no state, so one product serves a whole sequence."""
        return tf.matmul(self._extend(features, inputs), self.cell.kernel) + self.cell.bias

    def _advance(self, projected: tf.Tensor, cells: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        admit, keep, candidate, show = tf.split(projected + tf.matmul(cells[0], self.cell.recurrent_kernel), 4, axis=1)
        cell = tf.sigmoid(keep) * cells[1] + tf.sigmoid(admit) * tf.tanh(candidate)
        return tf.sigmoid(show) * tf.tanh(cell), cell

    def _cells(self, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return state[:, : self.units], state[:, self.units : 2 * self.units]

    def _extend(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        if not self.action_size:
            return features
        # Large rewards would saturate the gates; this keeps their order and is nearly linear around 0.
        reward = tf.sign(inputs.reward) * tf.math.log(1 + tf.abs(inputs.reward))
        return tf.concat([features, inputs.state[..., 2 * self.units :], reward[..., None]], axis=-1)
