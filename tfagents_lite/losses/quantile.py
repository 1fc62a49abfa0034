"""Quantile regression."""

import numpy as np
import tensorflow as tf

from tfagents_lite.losses.q_learning import squared_loss
from tfagents_lite.losses.shapes import check_same_shape


def quantile_loss(quantiles: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The quantile Huber loss of each row (Dabney et al. 2018), with no gradient through the targets.

        u[i, k] = targets[k] - quantiles[i],  tau[i] = (i + 1/2) / I
        loss = sum over i of mean over k of |tau[i] - (u[i, k] < 0)| * huber(u[i, k])

    Args:
        quantiles: `[N, I]`, predicted, from the lowest to the highest.
        targets: `[N, K]`, samples of the target distribution in any order.

    Returns:
        `[N]`.
    """
    quantiles, targets = tf.convert_to_tensor(quantiles), tf.convert_to_tensor(targets)
    check_same_shape(quantile_rows=tf.TensorSpec(quantiles.shape[:-1]), target_rows=tf.TensorSpec(targets.shape[:-1]))
    count = quantiles.shape[-1]
    levels = tf.constant((np.arange(count)[:, None] + 0.5) / count, quantiles.dtype)
    errors = tf.stop_gradient(targets)[..., None, :] - quantiles[..., None]
    losses = tf.where(errors < 0, 1 - levels, levels) * _huber(errors)
    return tf.reduce_sum(tf.reduce_mean(losses, axis=-1), axis=-1)


def mean_and_quantile_loss(quantiles: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Like `quantile_loss`, but that moves only the quantiles' spread, and a squared error moves their mean.

    Ten quantiles alone are blind to any outcome that comes less than once in 20 times, however large it is.
    """
    mean = tf.reduce_mean(quantiles, axis=-1, keepdims=True)
    of_spread = quantile_loss(quantiles - mean + tf.stop_gradient(mean), targets)
    # For small errors this is as steep as the quantile loss would be.
    return of_spread + quantiles.shape[-1] / 2 * squared_loss(mean[..., 0], tf.reduce_mean(targets, axis=-1))


def _huber(errors: tf.Tensor) -> tf.Tensor:
    """`e^2 / 2` within 1 of zero, and `|e| - 1/2` beyond."""
    size = tf.abs(errors)
    return tf.where(size < 1, 0.5 * tf.square(errors), size - 0.5)
