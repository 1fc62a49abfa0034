"""The policies of the Q-learning agents."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.losses.q_learning import legal_only, values_of
from tfagents_lite.models.encoders import Trunk, dense
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Nest, PolicyInput


def epsilon_greedy(scores: tf.Tensor, mask: Nest, noise: tf.Tensor | None, epsilon: Any) -> tf.Tensor:
    """The best legal choice of each row of `[N, A]`. With noise `[N, A + 1]`, each row tosses its own coin
    for a uniform legal choice instead, and ties are broken at random."""
    scores = legal_only(scores, mask)
    if noise is not None:
        passed_over = (scores < tf.reduce_max(scores, axis=1, keepdims=True)) & (noise[:, :1] >= epsilon)
        scores = legal_only(tf.where(passed_over, -1.0, noise[:, 1:]), mask)
    return tf.argmax(scores, axis=1, output_type=tf.int32)


class LayerNorm(keras.Layer):
    """Layer normalisation of `[N, size]`. It averages by matrix products, which XLA runs faster than reductions."""

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gain = self.add_weight(shape=(size,), initializer="ones", name="gain")
        self.offset = self.add_weight(shape=(size,), initializer="zeros", name="offset")
        self.built = True

    def call(self, features: tf.Tensor) -> tf.Tensor:
        size = features.shape[-1]
        average, spread = tf.fill([size, 1], 1 / size), tf.ones([1, size])
        centred = features - features @ average @ spread
        return centred * (tf.math.rsqrt(tf.square(centred) @ average + 1e-5) @ spread) * self.gain + self.offset


class QNetwork(Policy):
    """A trunk, then a head of dense layers that gives `quantiles` numbers for each action, whose mean is Q.

    A dueling head splits only in its last layer. `extra_outputs` follow the others, for a subclass.
    """

    def __init__(
        self,
        env_spaces: EnvSpaces,
        trunk: Trunk,
        *,
        hidden_units: Sequence[int],
        activation: str,
        masked: bool = False,
        dueling: bool = False,
        layer_norm: bool = False,
        quantiles: int = 1,
        extra_outputs: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(env_spaces, masked, **kwargs)
        self.trunk, self.dueling, self.quantile_count = trunk, dueling, quantiles
        self.actions, self.noise_size = self.codec.width, self.codec.width + 1
        self._activation = keras.activations.get(activation)
        outputs = (self.actions + dueling) * quantiles + extra_outputs
        self.head = [*(dense(units) for units in hidden_units), dense(outputs, gain=1.0)]
        for layer, size in zip(self.head, [trunk.size, *hidden_units], strict=True):
            layer.build((None, size))
        # With no hidden layer here, the encoder's features are the last hidden layer.
        self.norms = [LayerNorm(size) for size in hidden_units or [trunk.size] if layer_norm]
        self.epsilon = self.add_weight(shape=(), initializer="zeros", trainable=False, name="epsilon")
        self.noise_scale = self.add_weight(shape=(), initializer="zeros", trainable=False, name="noise_scale")
        self.built = True

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        return self.decide(self.outputs(inputs), inputs, noise, self.epsilon.value)

    def outputs(self, inputs: PolicyInput) -> tf.Tensor:
        return self.apply_head(self.trunk.encode(inputs.observation), self.head_weights())

    def head_weights(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return [(layer.kernel.value, layer.bias.value) for layer in self.head]

    def apply_head(self, features: tf.Tensor, weights: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        """`weights` holds each layer's kernel and bias. With a leading axis, each row has its own."""

        def affine(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
            return (tf.matmul(x, kernel) if len(kernel.shape) == 2 else tf.matmul(x[:, None], kernel)[:, 0]) + bias

        norms: list[Any] = list(self.norms) or [lambda x: x] * len(weights)
        if len(weights) == 1:
            features = norms[0](features)
        for (kernel, bias), norm in zip(weights[:-1], norms, strict=False):
            features = self._activation(norm(affine(features, kernel, bias)))
        return affine(features, *weights[-1])

    def quantiles(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, actions, quantiles]`."""
        rows = self.actions + self.dueling
        table = tf.reshape(outputs[:, : rows * self.quantile_count], [-1, rows, self.quantile_count])
        if not self.dueling:
            return table
        value, advantages = tf.split(table, [1, self.actions], axis=1)
        return value + advantages - tf.reduce_mean(advantages, axis=1, keepdims=True)

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, actions]`."""
        return tf.reduce_mean(self.quantiles(outputs), axis=2)

    def decide(self, outputs: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None, epsilon: Any) -> Decision:
        sample = epsilon_greedy(self.q_values(outputs), inputs.action_mask, noise, epsilon)
        return Decision(self.codec.to_env(sample), sample, (), self._estimates(outputs, inputs))

    def _estimates(self, outputs: tf.Tensor, inputs: PolicyInput) -> dict[str, tf.Tensor]:
        q_values = legal_only(self.q_values(outputs), inputs.action_mask)
        estimates = {"value": tf.reduce_max(q_values, axis=1), "q_values": q_values}
        return estimates | ({"quantiles": self.quantiles(outputs)} if self.quantile_count > 1 else {})


class OptionNetwork(QNetwork):
    """QUOTA's policy. Option j acts on the mean of the j-th block of quantiles, from pessimistic to optimistic.

    The state is `[1 + the option, the steps for which it has been followed]`, so zeros mean "choose one".
    """

    state_size = 2

    def __init__(self, *args: Any, options: int, termination_probability: float, **kwargs: Any) -> None:
        super().__init__(*args, extra_outputs=options, **kwargs)
        self.options, self.termination_probability = options, termination_probability
        self.noise_size += options + 2
        self.option_epsilon = self.add_weight(shape=(), initializer="zeros", trainable=False, name="option_epsilon")

    def option_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, options]`."""
        return outputs[:, -self.options :]

    def option_in(self, state: tf.Tensor) -> tf.Tensor:
        return tf.cast(state[:, 0], tf.int32) - 1

    def decide(self, outputs: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None, epsilon: Any) -> Decision:
        option, age = self.option_in(inputs.state), inputs.state[:, 1]
        if noise is None:
            # Without a coin, an option lasts exactly as long as it would on average.
            ends, option_noise = age * self.termination_probability >= 1 - 1e-6, None
        else:
            coin, option_noise, noise = tf.split(noise, [1, self.options + 1, self.actions + 1], axis=1)
            ends = coin[:, 0] < self.termination_probability
        ends |= option < 0
        option_values = self.option_values(outputs)
        option = tf.where(ends, epsilon_greedy(option_values, (), option_noise, self.option_epsilon.value), option)
        blocks = tf.reshape(
            self.quantiles(outputs), [-1, self.actions, self.options, self.quantile_count // self.options]
        )
        scores = values_of(tf.transpose(tf.reduce_mean(blocks, axis=3), [0, 2, 1]), option)
        sample = epsilon_greedy(scores, inputs.action_mask, noise, epsilon)
        state = tf.stack([tf.cast(option, tf.float32) + 1, tf.where(ends, 0.0, age) + 1], axis=1)
        estimates = self._estimates(outputs, inputs) | {"option_values": option_values}
        return Decision(self.codec.to_env(sample), sample, state, estimates)
