"""The bootstrap and the loss of Q-learning."""

import tensorflow as tf

from tfagents_lite.distributions import ILLEGAL
from tfagents_lite.losses.shapes import check_same_shape
from tfagents_lite.trajectory import Nest

_NEIGHBOURS, _NEAR = 64, 0.3


def legal_only(q_values: tf.Tensor, mask: Nest) -> tf.Tensor:
    """`q_values` with masked actions far below all others. `mask` may be `()`."""
    return tf.where(mask, q_values, ILLEGAL) if tf.is_tensor(mask) else q_values


def values_of(q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """`q_values[n, actions[n]]`, from `[N, A, ...]` and `[N]`."""
    # The gradient of a gather is a scatter, which costs more than this product.
    chosen = tf.one_hot(actions, q_values.shape[1], dtype=q_values.dtype)
    return tf.reduce_sum(q_values * chosen[(..., *[None] * (len(q_values.shape) - 2))], axis=1)


def double_q_values(selector: tf.Tensor, evaluator: tf.Tensor, mask: Nest = ()) -> tf.Tensor:
    """`evaluator[argmax over legal a of selector[a]]`, without gradients (van Hasselt et al. 2016).

    Args:
        selector: `[N, A]`, the online network's values of the successors. The target network's give plain
            Q-learning.
        evaluator: `[N, A]`, the target network's values, or its quantiles `[N, A, K]`.
        mask: bool `[N, A]`, the successors' legal actions, or `()`.
    """
    selector, evaluator = tf.convert_to_tensor(selector), tf.convert_to_tensor(evaluator)
    check_same_shape(selector=selector, evaluator=tf.TensorSpec(evaluator.shape[:2]))
    mask = mask if isinstance(mask, tuple) else tf.cast(mask, tf.bool)
    return tf.stop_gradient(values_of(evaluator, tf.argmax(legal_only(selector, mask), axis=1)))


def squared_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Half of each squared error, with no gradient through the targets. Both have the same shape."""
    check_same_shape(values=values, targets=targets)
    return 0.5 * tf.square(tf.stop_gradient(targets) - values)


def huber_weights(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """They give `squared_loss` the gradient of the Huber loss.

    That learns something near the median, and so takes a gamble whose rare losses outweigh its gains.
    """
    return tf.stop_gradient(1 / tf.maximum(tf.abs(targets - values), 1.0))


def noise_weights(values: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """`1 / max(1, noise)^2` for each step, so that states with noisy targets do not drown the others.

    A step's noise is the mean size of the errors of other steps with a value near its own. Its own error has no say,
    as it does in the Huber loss, so each value still settles at the mean of its targets.

    Args:
        values: `[N, streams]`, like `targets` and the result.
        valid: bool `[N]`.
    """
    check_same_shape(values=values, targets=targets)
    values, errors = tf.stop_gradient(values), tf.stop_gradient(tf.abs(targets - values))
    count, valid = tf.shape(values)[0], tf.cast(valid, values.dtype)[:, None]
    others = tf.minimum(count, _NEIGHBOURS)  # All pairs would take quadratic memory.
    total = tf.maximum(tf.reduce_sum(valid), 1.0)
    deviations = values - tf.reduce_sum(values * valid, axis=0) / total
    width = _NEAR * tf.sqrt(tf.reduce_sum(tf.square(deviations) * valid, axis=0) / total) + 1e-6
    places = tf.transpose(deviations / width)
    nearness = tf.square(1 / (1 + tf.square(places[:, :, None] - places[:, None, :others])))
    nearness *= (1 - tf.eye(count, others)) * valid[:others, 0]
    noise = tf.reduce_sum(nearness * tf.transpose(errors[:others])[:, None], axis=-1)
    noise = tf.math.divide_no_nan(noise, tf.reduce_sum(nearness, axis=-1))
    return tf.transpose(1 / tf.square(tf.maximum(noise, 1.0)))
