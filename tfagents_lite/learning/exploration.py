"""How agents explore: epsilon-greedy, parameter noise and pink noise. What learns and is evaluated has none of it."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.context import Context
from tfagents_lite.core.distributions import normal
from tfagents_lite.core.trajectory import PolicyInput, select, shape_of, zero_where
from tfagents_lite.losses.q_learning import legal_only
from tfagents_lite.models.policy import Choice, Collector, Policy
from tfagents_lite.models.q_networks import QNetwork
from tfagents_lite.replay.tables import put
from tfagents_lite.schedules import OverBudget, Schedule, scheduled

_EPSILON = OverBudget(1.0, 0.02, share=0.15)
_ADAPT_EVERY = 8
"""In gradient steps. Drawing the noise takes longer than a gradient step."""
_SCALE_BOUNDS = (1e-5, 10.0)
"""Nearly flat Q-values give a small KL however large the noise, which would drive its scale up for ever."""
_TIME_SCALES = np.array([0.5, 4, 32], np.float32)
"""In steps. Equal shares of noise at time scales a constant factor apart make a spectrum close to 1/f."""


class Exploration:
    """Holds arguments only, so one object can serve many agents. What changes is in the network's weights."""

    def __init__(self, epsilon: float | Schedule = _EPSILON) -> None:
        self.epsilon = scheduled(checks.number(0, 1))("epsilon", epsilon)

    def setup(self, network: QNetwork) -> None:
        pass

    def collector(self, network: QNetwork, num_envs: int) -> Policy:
        return network

    def adapt(self, learner: Any, batch: Batch) -> None:
        """Called after each gradient step."""

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Exploration":
        return cls(**{name: keras.saving.deserialize_keras_object(value) for name, value in config.items()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


@keras.saving.register_keras_serializable("tfagents_lite")
class EpsilonGreedy(Exploration):
    """Each env takes a uniformly random legal action with probability `epsilon`, a number or a schedule."""


@keras.saving.register_keras_serializable("tfagents_lite")
class ParameterNoise(Exploration):
    """Each env acts greedily on its own perturbed copy of the head, drawn anew for each episode (Plappert et
    al. 2018). The encoder and the layer norms are not perturbed.

    Args:
        epsilon: the noise is scaled to change the policy, by KL divergence, as much as this epsilon would.
        initial_scale: the noise's first standard deviation.
        adaptation: the factor by which that moves at every eighth gradient step.
    """

    def __init__(
        self, epsilon: float | Schedule = _EPSILON, initial_scale: float = 0.01, adaptation: float = 1.05
    ) -> None:
        super().__init__(epsilon)
        self.initial_scale = checks.number(*_SCALE_BOUNDS)("initial_scale", initial_scale)
        self.adaptation = checks.number(1)("adaptation", adaptation)

    def setup(self, network: QNetwork) -> None:
        network.noise_scale.assign(self.initial_scale)

    def collector(self, network: QNetwork, num_envs: int) -> Policy:
        return PerturbedPolicy(network, num_envs)

    def adapt(self, learner: Any, batch: Batch) -> None:
        learner.every(_ADAPT_EVERY, lambda: self._rescale(learner.policy, batch.folded().inputs, learner.context))

    def _rescale(self, network: QNetwork, inputs: PolicyInput, context: Context) -> None:
        features, legal = network.torso.step(inputs)[0], network.legal(inputs)
        clean, noisy = (
            tf.nn.log_softmax(legal_only(network.scores(network.outputs(features, head)), legal))
            for head in (network.head, _as_head(network, _perturbed(network, context.seed())))
        )
        distance = tf.reduce_mean(tf.reduce_sum(tf.exp(clean) * (clean - noisy), axis=1))
        choices = network.actions
        if network.has_candidates:
            choices = tf.reduce_mean(tf.reduce_sum(tf.cast(legal, tf.float32), axis=1))
        wanted = -tf.math.log(1 - network.epsilon.value * (1 - 1 / choices))
        scale = network.noise_scale * tf.where(distance < wanted, self.adaptation, 1 / self.adaptation)
        network.noise_scale.assign(tf.clip_by_value(scale, *_SCALE_BOUNDS))
        context.log(noise_scale=network.noise_scale.value, noise_kl=distance)


class PerturbedPolicy(Collector):
    """Keeps a copy of the head for each env, and replaces it when that env starts an episode."""

    def __init__(self, network: QNetwork, num_envs: int) -> None:
        super().__init__(network, extra_noise=2)
        # Not a weight: each row belongs to one env's episode, and is neither saved nor sent to workers.
        self._copies = tf.Variable(tf.zeros([num_envs, sum(_sizes(network))]), trainable=False)

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        assert noise is not None
        network, starts_so_far = self.policy, tf.cumsum(tf.cast(tf.equal(inputs.elapsed, 0), tf.int32))

        def redraw(index: tf.Tensor) -> None:
            env = tf.reduce_sum(tf.cast(starts_so_far <= index, tf.int32))
            seed = tf.cast(tf.gather(noise, env)[:2] * 2**30, tf.int32)
            put(self._copies, env[None], _perturbed(network, seed)[None])

        # The draw must depend on the loop's index: XLA would otherwise move it out, and pay for it at every step.
        graph.repeat(starts_so_far[-1], redraw)
        outputs = network.outputs(features, _as_head(network, network.for_head(features, self._copies.read_value())))
        return network.decide(outputs, inputs, noise[:, 2:], epsilon=0.0)


def _head_weights(network: QNetwork) -> list[tf.Tensor]:
    return [weight.value for layer in network.head for weight in (layer.kernel, layer.bias)]


def _sizes(network: QNetwork) -> list[int]:
    return [weight.shape.num_elements() for weight in _head_weights(network)]


def _perturbed(network: QNetwork, seed: tf.Tensor) -> tf.Tensor:
    """The head's kernels and biases as one vector, plus Gaussian noise."""
    flat = tf.concat([tf.reshape(weight, [-1]) for weight in _head_weights(network)], axis=0)
    return flat + network.noise_scale.value * tf.random.stateless_normal(flat.shape, seed)


def _as_head(network: QNetwork, flat: tf.Tensor) -> list[Any]:
    """Such a vector, or a row of them for each env, as dense layers again."""
    pairs = zip(tf.split(flat, _sizes(network), axis=-1), _head_weights(network), strict=True)
    weights = [tf.reshape(piece, [*shape_of(flat)[:-1], *like.shape]) for piece, like in pairs]
    return [functools.partial(_affine, *pair) for pair in zip(weights[::2], weights[1::2], strict=True)]


def _affine(kernel: tf.Tensor, bias: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return (tf.matmul(x, kernel) if len(kernel.shape) == 2 else tf.matmul(x[:, None], kernel)[:, 0]) + bias


class PinkNoise(Collector):
    """Gives a policy noise that is still uniform in each step, but drifts from step to step within an episode.

    White noise cancels out over a few steps, so it never pushes one way for long.
    """

    def __init__(self, policy: Policy, num_envs: int) -> None:
        super().__init__(policy, extra_noise=(len(_TIME_SCALES) - 1) * policy.noise_size)
        # Not a weight: each row belongs to one env's episode, and is neither saved nor sent to workers.
        self._drifts = tf.Variable(tf.zeros([num_envs, policy.noise_size, len(_TIME_SCALES)]), trainable=False)

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        pink, drifts = drift(self._drifts, noise, inputs.elapsed)
        self._drifts.assign(drifts, read_value=False)
        return self.policy.choose(features, inputs, pink)


def drift(drifts: tf.Tensor, noise: tf.Tensor, elapsed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Pink noise `[N, size]` and the next drifts `[N, size, time scales]`, from a uniform number for each drift."""
    fresh, kept = tf.reshape(normal(noise), drifts.shape), np.exp(-1 / _TIME_SCALES)
    drifts = select(tf.equal(elapsed, 0), fresh, kept * drifts + np.sqrt(1 - kept**2) * fresh)
    pink = tf.reduce_sum(drifts, axis=2) / len(_TIME_SCALES) ** 0.5
    return (1 + tf.math.erf(pink / 2**0.5)) / 2, drifts


def expected_drift(drifts: tf.Tensor, elapsed: tf.Tensor) -> tf.Tensor:
    """`[N, size, 2]`: given these drifts, the mean and log-std of the next pink noise, once it is made normal."""
    kept = np.exp(-1 / _TIME_SCALES)
    mean = tf.reduce_sum(kept * drifts, axis=2) / len(_TIME_SCALES) ** 0.5
    log_std = tf.zeros_like(mean) + 0.5 * np.log(np.mean(1 - kept**2))
    return zero_where(tf.equal(elapsed, 0), tf.stack([mean, log_std], axis=2))
