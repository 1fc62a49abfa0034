"""Policy losses. All arguments have the same shape, and each loss is a mean over it."""

from typing import Any

import tensorflow as tf

from tfagents_lite.losses.shapes import check_same_shape


def policy_gradient_loss(log_probs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """`-mean(log pi(a|s) * weight)`, with no gradient through the weights (Williams 1992)."""
    check_same_shape(log_probs=log_probs, weights=weights)
    return -tf.reduce_mean(log_probs * tf.stop_gradient(weights))


def clipped_surrogate_loss(log_ratios: tf.Tensor, advantages: tf.Tensor, clip_ratio: Any) -> tf.Tensor:
    """PPO's `-mean(min(rho * A, clip(rho, 1 - e, 1 + e) * A))` (Schulman et al. 2017)."""
    check_same_shape(log_ratios=log_ratios, advantages=advantages)
    ratios, advantages = tf.exp(log_ratios), tf.stop_gradient(advantages)
    clipped = tf.clip_by_value(ratios, 1 - clip_ratio, 1 + clip_ratio)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


def approximate_kl(log_ratios: tf.Tensor) -> tf.Tensor:
    """`mean(rho - 1 - log rho)`: an unbiased, never negative estimate of KL(old || new)."""
    return tf.reduce_mean(tf.math.expm1(log_ratios) - log_ratios)


def standardize(values: tf.Tensor) -> tf.Tensor:
    centred = values - tf.reduce_mean(values)
    return centred / (tf.sqrt(tf.reduce_mean(tf.square(centred))) + 1e-8)
