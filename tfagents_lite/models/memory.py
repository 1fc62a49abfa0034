"""A recurrent cell between the encoder and the heads."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling.graph import scan
from tfagents_lite.core.distributions import join
from tfagents_lite.core.trajectory import Nest, PolicyInput, fold_batch, select, shape_of, unfold_batch
from tfagents_lite.system import private

CELLS = {"lstm": keras.layers.LSTMCell, "gru": keras.layers.GRUCell}


class Memory(keras.Layer):
    """Its part of a policy's state is the cell's states side by side, then the previous action if it sees that.

    The cell's states are kept as their distance from its initial ones, so that zeros always start an episode.
    """

    def __init__(self, cell: Any, units: int, input_size: int, action_size: int) -> None:
        super().__init__(name="memory")
        self._is_plain_lstm = cell == "lstm"
        self.cell = CELLS[cell](units, dtype="float32", name=cell) if isinstance(cell, str) else cell
        self._action_size, example = action_size, tf.zeros([1, input_size + (action_size + 1 if action_size else 0)])
        try:
            if not self.cell.built:
                self.cell.build((None, example.shape[1]))
            self._cell_size = sum(math.prod(x.shape[1:]) for x in tf.nest.flatten(self._initial()))
            self.size: int = self._advance(example, tf.zeros([1, self._cell_size]), False)[0].shape[-1]
        except Exception as error:
            raise ValueError(
                f"The memory {self.cell.name!r} must be a Keras RNN cell that takes {example.shape[1]} features, "
                f"but it raised {type(error).__name__}: {error}"
            ) from error
        self.state_size = self._cell_size + action_size
        self.built = True

    def step(
        self, features: tf.Tensor, inputs: PolicyInput, cells: Any = None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The output and the cell's next state, for `[N, ...]`: from `cells`, or else from the state in `inputs`."""
        cells = inputs.state[:, : self._cell_size] if cells is None else cells
        return self._advance(self._extend(features, inputs), cells, training)

    def unroll(self, features: tf.Tensor, inputs: PolicyInput, before: Any, training: bool) -> tuple[tf.Tensor, Any]:
        """The same for sequences `[T, B, ...]`. The features and the results are folded.

        `before` is the cell's state and the `elapsed` of the step before the first, or None. A row that does
        not follow from the one before starts from its own stored state, which is zeros at an episode's start.
        """
        stored, (steps, columns) = inputs.state[..., : self._cell_size], shape_of(inputs.reward)
        cells, elapsed = before or (stored[0], inputs.elapsed[0])
        restarts = tf.not_equal(inputs.elapsed, tf.concat([elapsed[None], inputs.elapsed[:-1]], 0) + 1)
        if tf.is_tensor(inputs.restarts):
            restarts |= inputs.restarts
        features = self._extend(features, fold_batch(inputs))
        if self._is_plain_lstm:
            features = tf.matmul(features, self.cell.kernel) + self.cell.bias

        def advance(cells: tf.Tensor, row: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, Nest]:
            cells = select(row[1], row[2], cells)
            if self._is_plain_lstm:
                output, cells = self._lstm(row[0], cells)
            else:
                output, cells = self._advance(row[0], cells, training)
            return cells, (output, cells)

        like = tf.TensorSpec([inputs.reward.shape[1], self.size]), cells
        outputs = scan(advance, cells, (unfold_batch(features, steps, columns), restarts, stored), like)[1]
        private.clear_losses(self.cell)  # They belong to the loop's own graph.
        return fold_batch(outputs)

    def next_state(self, cells: tf.Tensor, action_features: tf.Tensor) -> tf.Tensor:
        return join([cells, action_features]) if self._action_size else cells

    def _initial(self) -> Nest:
        if hasattr(self.cell, "get_initial_state"):
            return self.cell.get_initial_state(batch_size=1)
        return [tf.zeros([1, size]) for size in tf.nest.flatten(self.cell.state_size)]

    def _advance(self, features: tf.Tensor, cells: tf.Tensor, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        initial = self._initial()
        origins = [tf.cast(x, tf.float32) for x in tf.nest.flatten(initial)]
        pieces = tf.split(cells, [math.prod(x.shape[1:]) for x in origins], axis=1)
        states = [tf.reshape(x, [-1, *origin.shape[1:]]) + origin for x, origin in zip(pieces, origins, strict=True)]
        output, states = self.cell(features, tf.nest.pack_sequence_as(initial, states), training=training)
        for layer in private.layers_in(self.cell):
            if hasattr(layer, "reset_dropout_mask"):  # Keras's cells keep their masks until they are told.
                layer.reset_dropout_mask()
                layer.reset_recurrent_dropout_mask()
        pairs = zip(tf.nest.flatten(states), origins, pieces, strict=True)
        cells = join([tf.reshape(tf.cast(x, tf.float32) - origin, [-1, old.shape[1]]) for x, origin, old in pairs])
        return tf.cast(output, tf.float32), cells

    def _lstm(self, projected: tf.Tensor, cells: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`LSTMCell`, with the inputs already multiplied by its kernel.

        Doing that once for a whole sequence makes PPO 1.5 times as fast as calling the cell at each step.
        """
        hidden, cell = tf.split(cells, 2, axis=1)
        gates = projected + tf.matmul(hidden, self.cell.recurrent_kernel)
        input_gate, forget_gate, cell_gate, output_gate = tf.split(gates, 4, axis=1)
        cell = tf.sigmoid(forget_gate) * cell + tf.sigmoid(input_gate) * tf.tanh(cell_gate)
        hidden = tf.sigmoid(output_gate) * tf.tanh(cell)
        return hidden, join([hidden, cell])

    def _extend(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        if not self._action_size:
            return features
        # Large rewards would saturate the gates; this keeps their order and is nearly linear around 0.
        reward = tf.sign(inputs.reward) * tf.math.log(1 + tf.abs(inputs.reward))
        return join([features, inputs.state[:, self._cell_size : self.state_size], reward[:, None]])
