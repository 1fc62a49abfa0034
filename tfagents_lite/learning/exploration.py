"""How a Q-learning agent explores. Only acting changes: the clean network is what learns and is evaluated."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.losses.q_learning import legal_only
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.models.q_networks import QNetwork
from tfagents_lite.replay.ring import put
from tfagents_lite.schedules import Linear, Schedule, scheduled
from tfagents_lite.trajectory import Nest, PolicyInput

_EPSILON = Linear(1.0, 0.1, 20_000)
_ADAPT_EVERY = 8
"""In gradient steps. Drawing the noise costs more than one of those."""
_SCALE_BOUNDS = (1e-5, 10.0)
"""Nearly flat Q-values give a small KL however large the noise, which would drive its scale up for ever."""


class Exploration:
    """Holds arguments only, so one object can serve many agents. What changes is in the network's weights."""

    def __init__(self, epsilon: float | Schedule = _EPSILON) -> None:
        self.epsilon = scheduled(checks.number(0, 1))("epsilon", epsilon)

    def setup(self, network: QNetwork) -> None:
        pass

    def collector(self, network: QNetwork, num_envs: int) -> Policy:
        return network

    def adapt(self, network: QNetwork, inputs: PolicyInput, context: Context, updates: tf.Tensor) -> None:
        """Called after each gradient step, with its batch and the number of such steps so far."""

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

    def adapt(self, network: QNetwork, inputs: PolicyInput, context: Context, updates: tf.Tensor) -> None:
        graph.when(tf.equal((updates - 1) % _ADAPT_EVERY, 0), lambda: self._rescale(network, inputs, context))

    def _rescale(self, network: QNetwork, inputs: PolicyInput, context: Context) -> None:
        features = network.trunk.encode(inputs.observation)
        clean, noisy = (
            tf.nn.log_softmax(legal_only(network.q_values(network.apply_head(features, weights)), inputs.action_mask))
            for weights in (network.head_weights(), _as_head(network, _perturbed(network, context.seed())))
        )
        distance = tf.reduce_mean(tf.reduce_sum(tf.exp(clean) * (clean - noisy), axis=1))
        wanted = -tf.math.log(1 - network.epsilon.value * (1 - 1 / network.actions))
        scale = network.noise_scale * tf.where(distance < wanted, self.adaptation, 1 / self.adaptation)
        network.noise_scale.assign(tf.clip_by_value(scale, *_SCALE_BOUNDS))
        context.log(noise_scale=network.noise_scale.value, noise_kl=distance)


class PerturbedPolicy(Policy):
    """Keeps a copy of the head for each env, and replaces it when that env starts an episode."""

    def __init__(self, network: QNetwork, num_envs: int) -> None:
        super().__init__(network.env_spaces, bool(network.mask_size), name="perturbed")
        self.network, self.state_size, self.noise_size = network, network.state_size, network.noise_size + 2
        # Not a weight: each row belongs to one env's episode, and is neither saved nor sent to workers.
        self._copies = tf.Variable(tf.zeros([num_envs, sum(_sizes(network))]), trainable=False)
        self.built = True

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        assert noise is not None
        network, starts_so_far = self.network, tf.cumsum(tf.cast(tf.equal(inputs.elapsed, 0), tf.int32))

        def redraw(index: tf.Tensor) -> None:
            env = tf.reduce_sum(tf.cast(starts_so_far <= index, tf.int32))
            seed = tf.cast(tf.gather(noise, env)[:2] * 2**30, tf.int32)
            put(self._copies, env[None], _perturbed(network, seed)[None])

        # The draw must depend on the loop's index: XLA would otherwise move it out, and pay for it at every step.
        graph.repeat(starts_so_far[-1], redraw)
        features = network.trunk.encode(inputs.observation)
        outputs = network.apply_head(features, _as_head(network, self._copies.read_value()))
        return network.decide(outputs, inputs, noise[:, 2:], epsilon=0.0)


def _sizes(network: QNetwork) -> list[int]:
    return [weight.shape.num_elements() for weight in tf.nest.flatten(network.head_weights())]


def _perturbed(network: QNetwork, seed: tf.Tensor) -> tf.Tensor:
    """The head's kernels and biases as one vector, plus Gaussian noise."""
    flat = tf.concat([tf.reshape(weight, [-1]) for weight in tf.nest.flatten(network.head_weights())], axis=0)
    return flat + network.noise_scale.value * tf.random.stateless_normal(flat.shape, seed)


def _as_head(network: QNetwork, flat: tf.Tensor) -> Nest:
    """Such a vector, or a row of them for each env, as kernels and biases again."""
    pieces = tf.nest.pack_sequence_as(network.head_weights(), tf.split(flat, _sizes(network), axis=-1))
    return tf.nest.map_structure(
        lambda piece, like: tf.reshape(piece, [*flat.shape[:-1], *like.shape]), pieces, network.head_weights()
    )
