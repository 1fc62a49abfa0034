"""Value losses."""

import tensorflow as tf

from tfagents_lite.losses.shapes import check_same_shape


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """`mean((target - value)^2)`, with no gradient through the targets."""
    check_same_shape(values=values, targets=targets)
    return tf.reduce_mean(tf.square(tf.stop_gradient(targets) - values))


def explained_variance(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """`1 - var(target - value) / var(target)`: 1 for a perfect critic, 0 for a constant one."""
    check_same_shape(values=values, targets=targets)
    spread = tf.math.reduce_variance(targets)
    return tf.math.divide_no_nan(spread - tf.math.reduce_variance(targets - values), spread)
