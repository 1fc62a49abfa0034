"""Shape checks, so that `[m]` against `[m, 1]` fails instead of broadcasting to `[m, m]`."""

import tensorflow as tf


def check_same_shape(**tensors: tf.Tensor) -> None:
    shapes = {name: tf.TensorShape(tensor.shape) for name, tensor in tensors.items()}
    first = next(iter(shapes.values()))
    if not all(first.is_compatible_with(shape) for shape in shapes.values()):
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"These must have the same shape: {listed}.")
