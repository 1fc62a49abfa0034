"""The terms that keep learning from a log close to what the log shows."""

from typing import Any

import tensorflow as tf

from tfagents_lite.losses.policy import standardize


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
