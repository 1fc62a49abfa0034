"""Targets and losses of action values: plain, categorical (C51) and by quantiles."""

import numpy as np
import tensorflow as tf

from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.core.trajectory import Nest, shape_of
from tfagents_lite.losses.value import check_same_shape

_NEIGHBOURS, _NEAR = 64, 0.3
_PULL = 0.05


def legal_only(q_values: tf.Tensor, mask: Nest) -> tf.Tensor:
    """`q_values` with masked actions far below all others. `mask` may be `()`."""
    return tf.where(mask, q_values, ILLEGAL) if tf.is_tensor(mask) else q_values


def values_of(q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """`q_values[n, actions[n]]`, from `[N, A, ...]` and `[N]`."""
    # The gradient of a gather is a scatter, which costs more than this product.
    chosen = tf.one_hot(actions, shape_of(q_values)[1], dtype=q_values.dtype)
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


def roughness_loss(q_values: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
    """`[N]`: draws each action's value toward its neighbours', in the streams whose values follow the actions' order.

    The pull is in proportion to the noise, and has a fixed size. So it evens out what a few noisy targets have left
    in one action's value, and barely moves a value that is sure.

    Args:
        q_values: `[N, actions, streams]`.
        errors: `[N, streams]`, the TD errors, whose size is the noise.
    """
    noise = tf.sqrt(tf.reduce_mean(tf.square(tf.stop_gradient(errors)), axis=0))
    bends = q_values[:, 2:] - 2 * q_values[:, 1:-1] + q_values[:, :-2]
    # For values in no order, the mean square of a bend is six times their variance.
    is_ordered = tf.reduce_mean(tf.square(bends), axis=[0, 1]) < 3 * tf.reduce_mean(
        tf.math.reduce_variance(q_values, 1), 0
    )
    return tf.reduce_sum(tf.abs(bends) * tf.where(is_ordered, _PULL * noise, 0.0), axis=[1, 2])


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
