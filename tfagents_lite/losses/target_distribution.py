"""The targets of target distribution learning (Zhang, Li and Li 2019, arXiv 1905.11041).

An action is `mean + std * noise`. Noise is `[N, D]`, advantages are `[N]`, and a shift is in units of the std.
"""

from typing import Any

import tensorflow as tf

from tfagents_lite.losses.shapes import check_same_shape


def direct_shifts(noise: tf.Tensor, advantages: tf.Tensor, max_kl: Any) -> tf.Tensor:
    """Toward a good action and away from a bad one, shrunk so that `|shift|^2 / 2`, the KL, is at most `max_kl`."""
    check_same_shape(noise=noise[:, 0], advantages=advantages)
    divergence = 0.5 * tf.reduce_sum(tf.square(noise), axis=-1)
    shrink = tf.sqrt(tf.math.divide_no_nan(tf.minimum(divergence, max_kl), divergence))
    return (tf.sign(advantages) * shrink)[:, None] * noise


def es_shifts(noise: tf.Tensor, advantages: tf.Tensor, step: Any) -> tf.Tensor:
    """The share `step` of the way to a good action, as in an evolution strategy. A bad action moves nothing."""
    check_same_shape(noise=noise[:, 0], advantages=advantages)
    return tf.where(advantages[:, None] > 0, step * noise, 0.0)


def std_factors(noise: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """`[D]`: `sqrt(mean(m))`, where m is the squared noise of a good action and 1 for a bad one."""
    check_same_shape(noise=noise[:, 0], advantages=advantages)
    return tf.sqrt(tf.reduce_mean(tf.where(advantages[:, None] >= 0, tf.square(noise), 1.0), axis=0))
