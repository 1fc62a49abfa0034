"""Acting while the learner is busy."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.learning.pink_noise import PinkNoise, drift
from tfagents_lite.models.layers import full_precision
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners.copied_weights import OnCopiedWeights
from tfagents_lite.trajectory import Nest, PolicyInput, zeros


class Carry(NamedTuple):
    """What an episode takes from one step to the next: tensors with one row, or `()`."""

    state: Nest
    drifts: Nest


class Acted(NamedTuple):
    action: Nest
    sample: Nest
    log_propensity: Nest
    carry: Carry


class Snapshot:
    """One exploring step on a copy of the weights. An update locks the variables themselves for as long as it runs."""

    def __init__(self, collector: Policy, generator: np.random.Generator) -> None:
        is_pink = isinstance(collector, PinkNoise)
        self._policy = policy = collector.policy if is_pink else collector
        self._generator, self._noise_size = generator, collector.noise_size
        inputs = policy.input_specs(1)
        drifts = tf.TensorSpec([1, policy.noise_size, self._noise_size // policy.noise_size]) if is_pink else ()
        elapsed, noise = inputs.elapsed if is_pink else (), tf.TensorSpec([1, self._noise_size])
        given, carry = (inputs.observation, inputs.action_mask, elapsed, noise), Carry(inputs.state, drifts)
        self._function, self._is_pink = OnCopiedWeights(policy, self._step, (given, carry)), is_pink
        self.refresh()
        self.first_carry: Carry = zeros(carry)
        # The first call optimises the graph.
        first = self.act(zeros(inputs.observation), zeros(inputs.action_mask), 0, self.first_carry)
        self.knows_propensities = tf.is_tensor(first.log_propensity)

    def refresh(self) -> None:
        self._weights = self._function.copy_weights()

    def act(self, observation: Nest, mask: Nest, elapsed: int, carry: Carry) -> Acted:
        noise = self._generator.random((1, self._noise_size), np.float32)
        given = tf.nest.flatten((observation, mask, np.array([elapsed], np.int32) if self._is_pink else (), noise))
        tensors = [*map(tf.constant, given), *(x for x in carry if not isinstance(x, tuple))]
        return self._function(tensors, self._weights)

    def _step(self, given: Nest, carry: Carry) -> Acted:
        (observation, mask, elapsed, noise), policy = given, self._policy
        inputs, drifts = PolicyInput(observation, mask, carry.state, tf.zeros([1]), tf.zeros([1], tf.int32)), ()
        if tf.is_tensor(carry.drifts):
            noise, drifts = drift(carry.drifts, noise, elapsed)
        with full_precision(policy):
            decision = policy.step(inputs, noise)
            chance: Any = policy.log_propensity(policy.features(inputs), inputs, noise, decision.sample)
        return Acted(decision.action, decision.sample, () if chance is None else chance, Carry(decision.state, drifts))
