"""Distributional Q-learning on a fixed support (Bellemare et al. 2017)."""

import numpy as np
import tensorflow as tf


def project(values: tf.Tensor, probabilities: tf.Tensor, support: np.ndarray) -> tf.Tensor:
    """Moves the probability of each value to the two atoms around it, so that the mean stays the same.

    Args:
        values, probabilities: `[..., K]`. Values beyond the support go to its ends.
        support: `[atoms]`, rising, in steps of any size.

    Returns:
        `[..., atoms]`.
    """
    gaps = np.diff(support)
    distances = tf.clip_by_value(values, support[0], support[-1])[..., None] - support
    shares = tf.minimum(1 + distances / np.r_[gaps[:1], gaps], 1 - distances / np.r_[gaps, gaps[-1:]])
    return tf.reduce_sum(tf.maximum(shares, 0.0) * probabilities[..., None], axis=-2)
