"""How a Q-learning agent explores. Only acting changes: the clean network is what learns and is evaluated."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks, graph
from tfagents_lite.losses.q_learning import legal_only
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.models.q_networks import QNetwork
from tfagents_lite.runners.context import Context
from tfagents_lite.schedules import Linear, Schedule, scheduled
from tfagents_lite.trajectory import Nest, PolicyInput, select

_EPSILON = Linear(1.0, 0.1, 20_000)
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

    def adapt(self, network: QNetwork, inputs: PolicyInput, context: Context) -> None:
        """Called after each gradient step, with its batch."""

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
        adaptation: the factor by which that moves at each gradient step.
    """

    def __init__(
        self, epsilon: float | Schedule = _EPSILON, initial_scale: float = 0.01, adaptation: float = 1.01
    ) -> None:
        super().__init__(epsilon)
        self.initial_scale = checks.number(*_SCALE_BOUNDS)("initial_scale", initial_scale)
        self.adaptation = checks.number(1)("adaptation", adaptation)

    def setup(self, network: QNetwork) -> None:
        network.noise_scale.assign(self.initial_scale)

    def collector(self, network: QNetwork, num_envs: int) -> Policy:
        return PerturbedPolicy(network, num_envs)

    def adapt(self, network: QNetwork, inputs: PolicyInput, context: Context) -> None:
        features = network.trunk.encode(inputs.observation)
        clean, noisy = (
            tf.nn.log_softmax(legal_only(network.q_values(network.apply_head(features, weights)), inputs.action_mask))
            for weights in (network.head_weights(), _perturbed(network, context.seed()))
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
        # Not weights: they belong to these envs' episodes, and are neither saved nor sent to workers.
        copies = tf.nest.map_structure(lambda x: tf.zeros([num_envs, *x.shape]), network.head_weights())
        self._copies = graph.Carried(copies)
        self.built = True

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        assert noise is not None
        network, starts = self.network, tf.equal(inputs.elapsed, 0)

        def redraw() -> None:
            fresh = _perturbed(network, tf.cast(noise[0, :2] * 2**30, tf.int32), starts.shape[0])
            self._copies.write(select(starts, fresh, self._copies.read()))

        graph.when(tf.reduce_any(starts), redraw)
        outputs = network.apply_head(network.trunk.encode(inputs.observation), self._copies.read())
        return network.decide(outputs, inputs, noise[:, 2:], epsilon=0.0)


def _perturbed(network: QNetwork, seed: tf.Tensor, *copies: int) -> Nest:
    """The head's kernels and biases plus Gaussian noise, with a leading axis of `copies` if that is given."""
    weights = tf.nest.flatten(network.head_weights())
    sizes = [weight.shape.num_elements() for weight in weights]
    noises = tf.split(network.noise_scale * tf.random.stateless_normal([*copies, sum(sizes)], seed), sizes, axis=-1)
    noisy = [x + tf.reshape(noise, [*copies, *x.shape]) for x, noise in zip(weights, noises, strict=True)]
    return tf.nest.pack_sequence_as(network.head_weights(), noisy)
