"""The parts of off-policy agents with Box actions."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.compiling.private import tfb
from tfagents_lite.distributions import join
from tfagents_lite.models.layers import mlp


class Squash:
    """Takes the real line onto the range of each dimension of a sample: by tanh between two bounds, by softplus
    away from one, and unchanged where there is none."""

    def __init__(self, action_space: Any) -> None:
        sides = [np.reshape(spaces.bounds(leaf.space), (2, -1)) for leaf in spaces.leaves(action_space)]
        has_low, has_high = np.isfinite(np.concatenate(sides, axis=1))
        above = tfb.Chain([tfb.Shift(-1.0), tfb.Softplus()])
        kinds = [
            (has_low & has_high, tfb.Tanh()),
            (has_low & ~has_high, above),
            (~has_low & has_high, tfb.Chain([tfb.Scale(-1.0), above, tfb.Scale(-1.0)])),
            (~has_low & ~has_high, tfb.Identity()),
        ]
        self._kinds = [(where, bijector) for where, bijector in kinds if where.any()]

    def forward(self, raw: tf.Tensor) -> tf.Tensor:
        return self._by_dimension([bijector.forward(raw) for _, bijector in self._kinds])

    def log_slopes(self, raw: tf.Tensor) -> tf.Tensor:
        """From the value before squashing, so that it stays finite where tanh has rounded to 1."""
        return self._by_dimension([bijector.forward_log_det_jacobian(raw, 0) for _, bijector in self._kinds])

    def _by_dimension(self, values: list[tf.Tensor]) -> tf.Tensor:
        chosen = values[0]
        for (where, _), value in zip(self._kinds[1:], values[1:], strict=True):
            chosen = tf.where(where, value, chosen)
        return chosen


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
        """As `Policy.value_outputs` gives them, if the first so many outputs are of the env's rewards."""
        return [(x.layers[-1], np.arange(x.layers[-1].units) < values) for x in self.networks]

    def least(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """`[N, outputs]`: the minimum, against the bias of maximising over a noisy critic."""
        return functools.reduce(tf.minimum, self.values(features, action))
