"""An in-graph env's observations in their space's dtype, by the rule that `reading` has for host envs."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.reading.numbers import LEAST_SLACK, MOST_SLACK, WHOLE_ULPS


def cast(value: tf.Tensor, space: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A batch `[B, ...]` in the space's dtype, and which rows that cannot hold: None if it holds any value."""
    if space.dtype.kind == "f" or np.can_cast(value.dtype.as_numpy_dtype, space.dtype):
        return tf.cast(value, space.dtype), None
    axes = list(range(1, value.shape.rank))
    if space.dtype.kind == "b":
        return tf.cast(value, tf.bool), tf.reduce_any(tf.not_equal(value, 0) & tf.not_equal(value, 1), axes)
    if not value.dtype.is_floating:
        result = tf.cast(value, space.dtype)
        return result, tf.reduce_any(tf.cast(result, tf.int64) != tf.cast(value, tf.int64), axes)
    value = value if value.dtype.size >= 4 else tf.cast(value, tf.float32)
    limits, nearest = np.iinfo(space.dtype), tf.round(value)
    slack = WHOLE_ULPS * float(np.finfo(value.dtype.as_numpy_dtype).eps) * tf.abs(nearest)
    whole = tf.abs(value - nearest) <= tf.clip_by_value(slack, LEAST_SLACK, MOST_SLACK)
    value = tf.where(whole, nearest, value)
    inside = (value >= float(limits.min)) & (value < limits.max + 1.0)
    return tf.cast(value, space.dtype), ~tf.reduce_all(whole & inside, axes)
