"""How likely an env's action is: the density or mass of Box values, and probabilities with a floor."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite.core import spaces

LOG_RANGE = 700.0
"""float64 holds the exponential of this, and of its negative."""


def log_bounds(action_space: gym.Space) -> tuple[float, float]:
    return -LOG_RANGE, LOG_RANGE if spaces.has_floats(action_space) else 0.0


def propensity_of(log_propensity: tf.Tensor, action_space: gym.Space) -> tf.Tensor:
    """As float64, since float32 would round that of a long slate to 0. Rounding never takes a probability over 1."""
    return tf.exp(tf.clip_by_value(tf.cast(log_propensity, tf.float64), *log_bounds(action_space)))


def with_floor(probabilities: tf.Tensor, legal: tf.Tensor, floor: float) -> tf.Tensor:
    """Raises each legal choice along the last axis to `floor`, at the cost of those above it, in proportion to their
    excess. So a distribution that is above the floor stays as it is. If too many are legal, it is uniform."""
    legal = tf.cast(legal, tf.float32)
    count = tf.maximum(tf.reduce_sum(legal, axis=-1, keepdims=True), 1.0)
    least = tf.minimum(floor, 1 / count)
    excess = tf.nn.relu(probabilities - least)
    shares = tf.math.divide_no_nan(excess, tf.reduce_sum(excess, axis=-1, keepdims=True))
    return legal * least + tf.nn.relu(1 - count * least) * shares


class UniformSquash:
    """Takes a standard normal number to a uniform one from -1 to 1. It has the methods of a `Squash`."""

    def inverse(self, sample: tf.Tensor) -> tf.Tensor:
        return math.sqrt(2) * tf.math.erfinv(tf.clip_by_value(sample, -1 + 1e-12, 1 - 1e-12))

    def log_slopes(self, raw: tf.Tensor) -> tf.Tensor:
        return math.log(2) + _normal_log_density(raw)


def log_box_propensity(
    action_space: gym.Space, sample: tf.Tensor, mean: tf.Tensor, log_std: tf.Tensor, squash: Any = None
) -> tf.Tensor:
    """Of the env's Box values that a Normal sample `[..., size]` becomes, summed over the last axis.

    A value within its bounds has a density, in the env's units. A whole number, and a value that was clipped to a
    bound, have the probability of all the samples that give it.

    Args:
        squash: what took the Normal's draw to the sample, if anything.
    """
    low, high, centre, half_width, is_whole = _dimensions(action_space)
    is_fixed = (low == high) | tf.math.is_inf(log_std)
    half_width = np.where(half_width, half_width, 1)
    sample, mean, log_std = (tf.cast(x, tf.float64) for x in (sample, mean, log_std))
    inverse = squash.inverse if squash else tf.identity

    def share_below(edge: tf.Tensor) -> tf.Tensor:
        return 0.5 * tf.math.erfc((mean - inverse(edge)) / tf.exp(log_std) / math.sqrt(2))

    # The samples from `first` to `last` give this value. At a bound, so do all those beyond.
    whole = tf.clip_by_value(tf.round(centre + half_width * sample), low, high)
    first = tf.where(is_whole, (whole - 0.5 - centre) / half_width, np.float64(1.0))
    last = tf.where(is_whole, (whole + 0.5 - centre) / half_width, np.float64(-1.0))
    at_low = tf.where(is_whole, whole <= low, (sample <= -1) & np.isfinite(low))
    at_high = tf.where(is_whole, whole >= high, (sample >= 1) & np.isfinite(high))
    mass = tf.where(at_high, np.float64(1), share_below(last)) - tf.where(at_low, np.float64(0), share_below(first))

    raw = inverse(sample)
    log_density = _normal_log_density((raw - mean) / tf.exp(log_std)) - log_std - np.log(half_width)
    if squash:
        log_density -= tf.cast(squash.log_slopes(tf.cast(raw, tf.float32)), tf.float64)
    # Beside a mass that float64 rounds to 0, the density is the better guess.
    logs = tf.where((is_whole | at_low | at_high) & (mass > 0), tf.math.log(mass), log_density)
    return tf.cast(tf.reduce_sum(tf.where(is_fixed, np.float64(0), logs), axis=-1), tf.float32)


def box_frame(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half-width that take -1 and 1 to the bounds. An open side gets a half-width of 1."""
    # Integer bounds move out by 0.5, so that rounding gives the end values as wide an interval as the others.
    low, high = spaces.finite_bounds(space, 0.0 if space.dtype.kind == "f" else 0.5)
    return (low + high) / 2, (high - low) / 2


def _dimensions(action_space: gym.Space) -> list[np.ndarray]:
    """For all Box values side by side: the low and high bounds, the frame, and whether they are whole numbers."""
    boxes = [leaf.space for leaf in spaces.leaves(action_space) if isinstance(leaf.space, Box)]
    rows = [(*spaces.bounds(x), *box_frame(x), np.full(x.shape, x.dtype.kind != "f")) for x in boxes]
    return [np.concatenate([np.ravel(x) for x in column]) for column in zip(*rows, strict=True)]


def _normal_log_density(deviation: tf.Tensor) -> tf.Tensor:
    return -0.5 * (tf.square(deviation) + math.log(2 * math.pi))
