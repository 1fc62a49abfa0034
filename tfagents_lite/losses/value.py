"""Losses of state values, and the check of shapes that all losses share."""

import tensorflow as tf


def check_same_shape(**tensors: tf.Tensor) -> None:
    shapes = {name: tf.TensorShape(tensor.shape) for name, tensor in tensors.items()}
    first = next(iter(shapes.values()))
    if not all(first.is_compatible_with(shape) for shape in shapes.values()):
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"These must have the same shape: {listed}.")


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """`mean((target - value)^2)`, with no gradient through the targets."""
    check_same_shape(values=values, targets=targets)
    return tf.reduce_mean(tf.square(tf.stop_gradient(targets) - values))


def explained_variance(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """`1 - var(target - value) / var(target)`: 1 for a perfect critic, 0 for a constant one."""
    check_same_shape(values=values, targets=targets)
    spread = tf.math.reduce_variance(targets)
    return tf.math.divide_no_nan(spread - tf.math.reduce_variance(targets - values), spread)
