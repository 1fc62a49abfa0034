"""Losses and targets of policies: policy gradients, advantage-weighted cloning, and TDL's target distributions."""

from typing import Any

import tensorflow as tf

from tfagents_lite.losses.value import check_same_shape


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


def standardize(values: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
    """Values whose `mask` is 0 do not count, and become 0."""
    if mask is not None:
        count = tf.maximum(tf.reduce_sum(mask), 1.0)
        centred = mask * (values - tf.reduce_sum(mask * values) / count)
        return centred / (tf.sqrt(tf.reduce_sum(tf.square(centred)) / count) + 1e-8)
    centred = values - tf.reduce_mean(values)
    return centred / (tf.sqrt(tf.reduce_mean(tf.square(centred))) + 1e-8)


def expectile_loss(errors: tf.Tensor, expectile: Any) -> tf.Tensor:
    """`|expectile - (e < 0)| * e^2` for each error, which is a target less its estimate (Newey and Powell 1987)."""
    return tf.where(errors < 0, 1 - expectile, expectile) * tf.square(errors)


def advantage_weights(advantages: tf.Tensor, weight: Any, most_exponent: float) -> tf.Tensor:
    """`exp(weight * standardised advantage)`, clipped, for `[N]`. They have a mean of 1 and no gradient."""
    weights = tf.exp(tf.minimum(weight * standardize(advantages), most_exponent))
    return tf.stop_gradient(weights / tf.reduce_mean(weights))


def conservative_gap(candidates: tf.Tensor, taken: tf.Tensor) -> tf.Tensor:
    """CQL's term (Kumar et al. 2020): the soft maximum of `[N, actions]` values, less that of the logged action."""
    return tf.reduce_logsumexp(candidates, axis=1) - taken


# Target distribution learning (Zhang, Li and Li 2019). An action is `mean + std * noise`. Noise is `[N, D]`,
# advantages are `[N]`, and a shift is in units of the std.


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
