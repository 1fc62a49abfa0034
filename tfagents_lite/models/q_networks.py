"""The policies of the Q-learning agents."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.distributions import ActionDistribution, logits_of, normal
from tfagents_lite.core.picks import Picks, draw
from tfagents_lite.core.trajectory import Nest, PolicyInput, shape_of
from tfagents_lite.losses.q_learning import legal_only, values_of
from tfagents_lite.models.layers import LayerNorm, NoiseScale, dense_stack, mlp
from tfagents_lite.models.policy import Choice, Policy
from tfagents_lite.models.scorer import Recall
from tfagents_lite.models.torso import Torso


def epsilon_greedy(scores: tf.Tensor, mask: Nest, noise: tf.Tensor | None, epsilon: Any) -> tf.Tensor:
    """The best legal choice of each row of `[N, A]`. With noise `[N, A + 1]`, each row instead makes
    a uniform legal choice with probability `epsilon`, and ties are broken at random. Candidates, whose number is
    not known, take noise `[N, 1]`."""
    if noise is not None and noise.shape[1] == 1:
        return draw(epsilon_greedy_chances(scores, mask, epsilon), noise[:, 0])
    scores = legal_only(scores, mask)
    if noise is not None:
        passed_over = (scores < tf.reduce_max(scores, axis=1, keepdims=True)) & (noise[:, :1] >= epsilon)
        scores = legal_only(tf.where(passed_over, -1.0, noise[:, 1:]), mask)
    return tf.argmax(scores, axis=1, output_type=tf.int32)


def epsilon_greedy_chances(scores: tf.Tensor, mask: Nest, epsilon: Any) -> tf.Tensor:
    """`[N, A]`: how often `epsilon_greedy` makes each choice."""
    legal = tf.cast(mask, tf.float32) if tf.is_tensor(mask) else tf.ones_like(scores)
    scores = legal_only(scores, mask)
    best = tf.cast(scores >= tf.reduce_max(scores, axis=1, keepdims=True), tf.float32)
    return sum(share * x / tf.reduce_sum(x, 1, keepdims=True) for share, x in [(epsilon, legal), (1 - epsilon, best)])


def dueling(outputs: tf.Tensor, axis: int) -> tf.Tensor:
    """Q-values from a state's value, which comes first along `axis`, and each action's advantage (Wang et al. 2016)."""
    value, advantages = tf.split(outputs, [1, outputs.shape[axis] - 1], axis=axis)
    return value + advantages - tf.reduce_mean(advantages, axis=axis, keepdims=True)


class QNetwork(Policy):
    """Dense layers that give `quantiles` numbers, whose mean is Q, for each action and reward stream.

    It acts on the sum over the streams, weighted by `stream_weights`. A dueling head splits only in its last
    layer. `extra_outputs` follow the others, for a subclass.

    With candidates, the same layers run on each item, and `state_head` gives what belongs to no item.
    """

    def __init__(
        self, torso: Torso, settings: Any, stream_weights: Sequence[float], quantiles: int = 1, extra_outputs: int = 0
    ) -> None:
        super().__init__(torso)
        self.dueling, self.quantile_count, self.stream_weights = settings.dueling, quantiles, tuple(stream_weights)
        self.has_candidates, self._extra_outputs = bool(self.env_spaces.picks), extra_outputs
        self.actions = self.codec.width
        self.noise_size = self._choice_noise_size = 1 if self.has_candidates else self.actions + 1
        self._activation, units = keras.activations.get(settings.activation), torso.head_units
        self._cell_shape = (len(stream_weights), quantiles)
        cell_size, self.state_head = math.prod(self._cell_shape), None
        if self.has_candidates:
            self.recall = Recall(torso)
            input_size, self._table_size, extra_outputs = torso.trunk.item_size, cell_size, 0
            if of_state := self.dueling * cell_size + self._extra_outputs:
                self.state_head = mlp(torso.size, units, settings.activation, of_state, name="state_head")
        else:
            input_size, self._table_size = torso.size, (self.actions + self.dueling) * cell_size
        self.head = dense_stack(units, None, self._table_size + extra_outputs, gain=1.0)
        for layer, size in zip(self.head, [input_size, *units], strict=True):
            layer.build((None, size))
        # With no hidden layer here, the torso's features are the last hidden layer.
        sizes = (units or [input_size]) if settings.layer_norm else ()
        self.norms = [LayerNorm(size, f"norm_{index}") for index, size in enumerate(sizes)]
        self.sigmas = [NoiseScale(x, f"sigma_{index}") for index, x in enumerate(self.head) if settings.noisy]
        self.layer_noise_size = sum(sum(sigma.kernel.shape) for sigma in self.sigmas)
        self.noise_size += self.layer_noise_size
        self.epsilon = self.add_weight((), "zeros", "float32", trainable=False, name="epsilon")
        self.noise_scale = self.add_weight((), "zeros", "float32", trainable=False, name="noise_scale")

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        features = self.torso.with_items(features, inputs) if self.has_candidates else features
        head, noise = self._drawn_head(features, noise)
        return self.decide(self.outputs(features, head), inputs, noise, self.epsilon.value)

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        """With noisy layers, under the weights that were drawn. `FixedDraws` takes the mean over its draws."""
        outputs = self.outputs(features, self._drawn_head(features, noise)[0])
        return tf.math.log(values_of(self.chances(outputs, inputs), sample))

    def sampling_distribution(self, features: Any, inputs: PolicyInput) -> Any:
        if self.sigmas or self.own_state_size:  # The action goes with the weights or the option that were drawn.
            return None
        logits = logits_of(self.chances(self.outputs(features), inputs))
        if self.has_candidates:
            return Picks(self.env_spaces, lambda _: logits, features.legal)
        return ActionDistribution(self.codec, logits, (), inputs.action_mask)

    def chances(self, outputs: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """`[N, actions]`: how often `decide` takes each when it explores."""
        return epsilon_greedy_chances(self.scores(outputs), self.legal(inputs), self.epsilon.value)

    def noisy_head(self, noise: tf.Tensor) -> list[Any]:
        """The dense layers with noise on their weights, from uniform noise `[N or 1, layer_noise_size]`."""
        noises = tf.split(normal(noise), [sum(sigma.kernel.shape) for sigma in self.sigmas], axis=1)
        return [functools.partial(x.perturbed, *rest) for x, *rest in zip(self.sigmas, self.head, noises, strict=True)]

    def outputs(self, features: tf.Tensor, head: Sequence[Callable[[tf.Tensor], tf.Tensor]] = ()) -> tf.Tensor:
        """The last layer's outputs. `head`, if given, replaces the dense layers with perturbed ones."""
        if not self.has_candidates:
            return self._run_head(features, head)
        table = features.segments.pad(self._run_head(self.recall.added_to(features), head), tf.shape(features.legal)[2])
        of_state = self.state_head(features.vector) if self.state_head else None
        if self.dueling:
            value, of_state = tf.split(of_state, [self._table_size, self._extra_outputs], axis=1)
            legal = tf.cast(features.legal[:, 0, :, None], tf.float32)
            mean = tf.reduce_sum(table * legal, axis=1) / tf.maximum(tf.reduce_sum(legal, axis=1), 1.0)
            table += (value - mean)[:, None]
        else:  # Nothing may read the summary, and an optimiser refuses weights that no loss depends on.
            table += 0.0 * tf.reduce_sum(features.vector)
        table = tf.reshape(table, [shape_of(features.vector)[0], tf.shape(table)[1] * self._table_size])
        return tf.concat([table, of_state], axis=1) if self._extra_outputs else table

    def for_head(self, features: Any, per_step: tf.Tensor) -> tf.Tensor:
        """`[N, ...]`, with a row for each row that the head takes."""
        return features.segments.spread(per_step) if self.has_candidates else per_step

    def _run_head(self, features: tf.Tensor, head: Sequence[Callable[[tf.Tensor], tf.Tensor]]) -> tf.Tensor:
        *hidden, last = head or self.head
        if self.norms and not hidden:
            features = self.norms[0](features)
        for index, layer in enumerate(hidden):
            features = layer(features)
            features = self._activation(self.norms[index](features) if self.norms else features)
        return last(features)

    def quantiles(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, actions, streams, quantiles]`."""
        if self.has_candidates:
            count, size = shape_of(outputs)
            places = (size - self._extra_outputs) // self._table_size
            return tf.reshape(outputs[:, : places * self._table_size], [count, places, *self._cell_shape])
        table = tf.reshape(outputs[:, : self._table_size], [-1, self.actions + self.dueling, *self._cell_shape])
        return dueling(table, axis=1) if self.dueling else table

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, actions, streams]`."""
        return self.mean(self.quantiles(outputs))

    def mean(self, quantiles: tf.Tensor) -> tf.Tensor:
        """The value that the last axis describes."""
        return tf.reduce_mean(quantiles, axis=-1)

    def target_layers(self) -> list[keras.Layer]:
        """The layers that a target network copies."""
        of_candidates = [self.recall, self.state_head] if self.has_candidates else []
        return [self.torso, *self.head, *self.norms, *self.sigmas, *filter(None, of_candidates)]

    def value_outputs(self) -> Any:
        cell, extras = np.indices(self._cell_shape)[0].ravel(), np.arange(self._extra_outputs) % self._cell_shape[0]
        streams = np.r_[np.resize(cell, self._table_size), extras][: self.head[-1].units]
        outputs = [(layer[-1], streams == 0) for layer in (self.head, self.sigmas) if layer]
        if self.state_head:
            outputs.append((self.state_head.layers[-1], (np.r_[cell, extras] if self.dueling else extras) == 0))
        return outputs

    def scores(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, actions]`: what the policy maximises."""
        return self.mix(self.q_values(outputs))

    def mix(self, values: tf.Tensor) -> tf.Tensor:
        """The weighted sum over axis 2, which counts the streams."""
        main, *others = tf.unstack(values, axis=2)
        return sum((weight * x for weight, x in zip(self.stream_weights[1:], others, strict=True)), main)

    def action_values(self, features: tf.Tensor, inputs: PolicyInput, action: Nest) -> tf.Tensor:
        features = self.torso.with_items(features, inputs) if self.has_candidates else features
        return values_of(self.q_values(self.outputs(features)), action)

    def decide(self, outputs: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None, epsilon: Any) -> Choice:
        sample = epsilon_greedy(self.scores(outputs), self.legal(inputs), noise, epsilon)
        return Choice(sample, self._estimates(outputs, inputs))

    def _drawn_head(self, features: Any, noise: Any) -> tuple[list[Any], Any]:
        """The head to act with, and the noise that is left."""
        if noise is None or not self.sigmas:
            return self.head, noise
        of_layers, noise = tf.split(noise, [self.layer_noise_size, -1], axis=1)
        return self.noisy_head(self.for_head(features, of_layers)), noise

    def _estimates(self, outputs: tf.Tensor, inputs: PolicyInput) -> dict[str, tf.Tensor]:
        """The values of the env's rewards alone, in the env's units."""
        q_values = self.q_values(outputs)[:, :, 0] * self.value_scale
        value = values_of(q_values, epsilon_greedy(self.scores(outputs), self.legal(inputs), None, 0.0))
        estimates = {"value": value, "q_values": legal_only(q_values, self.legal(inputs))}
        return estimates | self._quantile_estimates(self.quantiles(outputs)[:, :, 0])

    def _quantile_estimates(self, quantiles: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"quantiles": quantiles * self.value_scale} if self.quantile_count > 1 else {}


class Atoms(keras.Layer):
    """C51's atoms, in units of a typical reward.

    They are closer together near 0, so that one support suits both rare rewards and steady ones.
    """

    def __init__(self, count: int, gamma: float) -> None:
        super().__init__(name="support")
        places, reach = np.linspace(-1, 1, count), np.clip(2 / (1 - gamma + 1e-9), 30, 2000)
        self.unstretched = np.float32(reach * places * np.abs(places))
        self.log_stretch = self.add_weight((), "zeros", "float32", trainable=False, autocast=False, name="log_stretch")
        self.built = True

    def stretch(self) -> tf.Tensor:
        return tf.exp(self.log_stretch.value)

    def atoms(self) -> tf.Tensor:
        return self.unstretched * self.stretch()

    def make_room(self, values: tf.Tensor) -> None:
        """Widens the support if any value is near an end, by so little at a time that the network can follow."""
        is_cramped = tf.reduce_max(tf.abs(values)) > 0.7 * self.atoms()[-1]
        self.log_stretch.assign_add(tf.where(is_cramped, 0.005, 0.0))


class CategoricalNetwork(QNetwork):
    """C51's policy. In place of quantiles it gives the logits of `atoms` returns."""

    def __init__(self, torso: Torso, settings: Any, stream_weights: Sequence[float]) -> None:
        super().__init__(torso, settings, stream_weights, settings.atoms)
        self.support = Atoms(settings.atoms, settings.gamma)

    def mean(self, quantiles: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.nn.softmax(quantiles) * self.support.atoms(), axis=-1)

    def target_layers(self) -> list[keras.Layer]:
        return [*super().target_layers(), self.support]

    def value_outputs(self) -> Any:
        return []

    def _quantile_estimates(self, quantiles: tf.Tensor) -> dict[str, tf.Tensor]:
        return {}


class OptionNetwork(QNetwork):
    """QUOTA's policy. Option j acts on the mean of the j-th block of quantiles, from pessimistic to optimistic.

    Its own state is `[1 + the option, the steps for which it has been followed]`, so zeros mean "choose one".
    """

    own_state_size = 2

    def __init__(self, torso: Torso, settings: Any, stream_weights: Sequence[float]) -> None:
        super().__init__(torso, settings, stream_weights, settings.quantiles, settings.options * len(stream_weights))
        self.options, self.termination_probability = settings.options, settings.termination_probability
        self.noise_size += self.options + 2
        self.option_epsilon = self.add_weight((), "zeros", "float32", trainable=False, name="option_epsilon")

    def option_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, options, streams]`."""
        return tf.reshape(outputs[:, -self._extra_outputs :], [-1, self.options, len(self.stream_weights)])

    def chances(self, outputs: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """Over the option of the state, and all that may take its place."""
        option = self.option_in(inputs.state)
        ends = tf.where(option < 0, 1.0, self.termination_probability)[:, None]
        anew = epsilon_greedy_chances(self.mix(self.option_values(outputs)), (), self.option_epsilon.value)
        weights = ends * anew + (1 - ends) * tf.one_hot(option, self.options)
        legal = tf.nest.map_structure(lambda x: x[:, :, None], self.legal(inputs))
        by_option = epsilon_greedy_chances(self._option_scores(outputs), legal, self.epsilon.value)
        return tf.reduce_sum(weights[:, None] * by_option, axis=2)

    def option_in(self, state: tf.Tensor) -> tf.Tensor:
        return tf.cast(state[:, -2], tf.int32) - 1

    def decide(self, outputs: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None, epsilon: Any) -> Choice:
        option, age = self.option_in(inputs.state), inputs.state[:, -1]
        if noise is None:
            # When acting greedily, an option lasts exactly as long as it would on average.
            ends, option_noise = age * self.termination_probability >= 1 - 1e-6, None
        else:
            coin, option_noise, noise = tf.split(noise, [1, self.options + 1, self._choice_noise_size], axis=1)
            ends = coin[:, 0] < self.termination_probability
        ends |= option < 0
        option_values = self.option_values(outputs)
        best = epsilon_greedy(self.mix(option_values), (), option_noise, self.option_epsilon.value)
        option = tf.where(ends, best, option)
        scores = values_of(tf.transpose(self._option_scores(outputs), [0, 2, 1]), option)
        sample = epsilon_greedy(scores, self.legal(inputs), noise, epsilon)
        state = tf.stack([tf.cast(option, tf.float32) + 1, tf.where(ends, 0.0, age) + 1], axis=1)
        estimates = self._estimates(outputs, inputs) | {"option_values": option_values[..., 0] * self.value_scale}
        return Choice(sample, estimates, state)

    def _option_scores(self, outputs: tf.Tensor) -> tf.Tensor:
        """`[N, actions, options]`: what each option maximises."""
        quantiles = self.mix(self.quantiles(outputs))
        blocks = tf.reshape(quantiles, [*shape_of(quantiles)[:2], self.options, self.quantile_count // self.options])
        return tf.reduce_mean(blocks, axis=3)
