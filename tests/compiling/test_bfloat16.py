"""Biases learn in bfloat16 as in float32 outside XLA, where convolutional networks train."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfagents_lite.core.context import Context
from tfagents_lite.learning.minimizer import Minimizer
from tfagents_lite.system import private


class InAFunction(layers.Dense):
    def call(self, inputs):
        return tf.function(super().call)(inputs)


@pytest.mark.parametrize(
    "run", [lambda step: step(), lambda step: tf.function(step, autograph=False)()], ids=["eager", "graph"]
)
@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        (layers.Dense, (4,), (4096, 3)),
        (layers.Conv2D, (4, 3), (64, 10, 10, 3)),
        (layers.GRU, (4,), (2048, 2, 3)),
        (InAFunction, (4,), (4096, 3)),
    ],
)
def test_the_step_of_a_bias_on_a_large_batch_matches_float32(kind, arguments, shape, run):
    inputs = tf.constant(np.random.default_rng(0).uniform(size=shape), tf.float32)

    def change_of_bias(policy):
        layer = kind(*arguments, dtype=policy)
        layer.build(shape)
        layer.set_weights([np.full(weight.shape, 0.125) for weight in layer.weights])
        minimizer = Minimizer(keras.optimizers.SGD(1.0), [layer], Context(0), "minimizer")
        run(lambda: minimizer.step(lambda: tf.reduce_mean(tf.cast(layer(inputs), tf.float32))))
        return layer.get_weights()[-1] - 0.125

    found, exact = change_of_bias("mixed_bfloat16"), change_of_bias("float32")
    assert np.linalg.norm(found - exact) < 0.03 * np.linalg.norm(exact)


def test_a_bias_before_the_spatial_axes_is_summed_over_the_others():
    bias = tf.zeros([3], tf.bfloat16)
    with private.accurate_bias_gradients(), tf.GradientTape() as tape:
        tape.watch(bias)
        outputs = tf.nn.bias_add(tf.zeros([128, 3, 4, 2], tf.bfloat16), bias, "NCHW")
        assert tape.gradient(outputs, bias).numpy().tolist() == [128 * 4 * 2] * 3
