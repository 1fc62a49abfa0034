"""Exploration noise that is correlated in time (Eberhard et al. 2023)."""

import numpy as np
import tensorflow as tf

from tfagents_lite.distributions import normal
from tfagents_lite.models.policy import Choice, Collector, Policy
from tfagents_lite.trajectory import PolicyInput, select

_TIME_SCALES = np.array([0.5, 4, 32], np.float32)
"""In steps. Equal shares of noise at time scales a constant factor apart make a spectrum close to 1/f."""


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
