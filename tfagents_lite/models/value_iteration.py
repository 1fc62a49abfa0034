"""Value iteration networks (Tamar et al. 2016)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.core.trajectory import shape_of

_WINDOW = 9
"""The cells of a 3x3 neighbourhood."""
_GATE_GAIN = 4.0
"""Lets a discount get from one end of its sigmoid to the other at the learning rates that suit an agent."""


@keras.saving.register_keras_serializable("tfagents_lite")
class ValueIteration(keras.Layer):
    """An encoder that plans: it turns a map into a small MDP, and runs value iteration on that.

        Q[move, cell] = sum over neighbours n of P[move, n] * (reward[n] + discount[n] * V[n])
        V[cell] = max over moves of Q[move, cell]

    It learns P, and each cell's reward and discount from that cell's planes. P is a distribution and the
    discounts are below 1, so more iterations cannot blow the values up. No weight depends on the map's size.

    It takes `[N, height, width, planes]`, where the last two planes mark the goals and the agent, and returns
    `[N, 9]`: Q at the agent's cell.

    Args:
        iterations: how many cells a value can travel. It must cover the longest path.
    """

    def __init__(self, iterations: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iterations = checks.integer()("iterations", iterations)

    def build(self, input_shape: Any) -> None:
        is_image = isinstance(input_shape, tuple | list) and len(input_shape) == 4 and isinstance(input_shape[-1], int)
        if not is_image or input_shape[-1] < 2:
            raise ValueError(
                "ValueIteration takes one array [batch, height, width, planes], whose last two planes mark the "
                f"goals and the agent, not {input_shape}."
            )
        planes, constant = input_shape[-1] - 1, keras.initializers.Constant
        # Inside a user's model Keras saves these by position, so their order must stay.
        # The maximum spreads only what is positive, so a goal that began as a penalty would never be planned for.
        self.reward_kernel = self.add_weight((planes,), constant(np.eye(planes)[-1]), name="reward_kernel")
        self.reward_bias = self.add_weight((), "zeros", name="reward_bias")
        self.discount_kernel = self.add_weight((planes,), "zeros", name="discount_kernel")
        self.discount_bias = self.add_weight((), constant(2 / _GATE_GAIN), name="discount_bias")
        # Each move starts out going to a neighbour of its own.
        self.move_logits = self.add_weight((_WINDOW, _WINDOW), constant(8 * np.eye(_WINDOW)), name="move_logits")

    def call(self, observations: tf.Tensor) -> tf.Tensor:
        cells = observations.shape[1] * observations.shape[2]
        position = tf.argmax(tf.reshape(tf.cast(observations[..., -1], tf.float32), [-1, cells]), axis=1)
        return tf.gather(tf.reshape(self.plan(observations), [-1, cells, _WINDOW]), position, batch_dims=1)

    def plan(self, observations: tf.Tensor) -> tf.Tensor:
        """`[N, height, width, 9]`: what the layer would return for an agent in each cell."""
        if not self.built:
            self.build(tuple(observations.shape))
        # With the batch last, a 3x3 convolution is a matrix product on long rows, which XLA runs well on a CPU.
        planes = tf.transpose(tf.cast(observations, self.compute_dtype), [3, 1, 2, 0])[:-1]
        grid, planes = shape_of(planes)[1:], tf.reshape(planes, [planes.shape[0], -1])

        def of_each_cell(kernel: Any, bias: Any) -> tf.Tensor:
            return tf.reduce_sum(kernel[:, None] * planes, axis=0) + bias

        rewards = of_each_cell(self.reward_kernel, self.reward_bias)
        discounts = tf.sigmoid(_GATE_GAIN * of_each_cell(self.discount_kernel, self.discount_bias))
        moves = tf.nn.softmax(self.move_logits)

        def backup(values: tf.Tensor) -> tf.Tensor:
            return tf.matmul(moves, _windows(tf.reshape(rewards + discounts * values, grid)))

        (values,) = tf.while_loop(
            lambda _: True,
            lambda values: (tf.reduce_max(backup(values), axis=0),),
            (tf.zeros_like(rewards),),
            maximum_iterations=self.iterations,
        )
        return tf.transpose(tf.reshape(backup(values), [_WINDOW, *grid]), [3, 1, 2, 0])

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, int]:
        return input_shape[0], _WINDOW

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"iterations": self.iterations}


def _windows(plane: tf.Tensor) -> tf.Tensor:
    """`[height, width, N]` as `[9, height * width * N]`: each cell's neighbourhood, with zeros off the map."""
    height, width = plane.shape[:2]
    padded = tf.pad(plane, [[1, 1], [1, 1], [0, 0]])
    shifted = [padded[row : row + height, column : column + width] for row in range(3) for column in range(3)]
    return tf.reshape(tf.stack(shifted), [_WINDOW, -1])
