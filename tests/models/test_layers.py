import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite.compiling import graph
from tfagents_lite.models.layers import convolutions


def test_a_small_grids_matrix_product_is_a_convolution_and_suits_xla():
    (layer,) = convolutions(Box(0, 1, (6, 9, 3)), None)
    grids = np.random.default_rng(0).random((2, 6, 9, 3), np.float32)
    np.testing.assert_allclose(layer(grids), tf.nn.conv2d(grids, layer.kernel, 1, "VALID"), atol=1e-5)
    assert graph.suits_xla(layer)
    assert not any(map(graph.suits_xla, convolutions(Box(0, 1, (15, 15, 8)))))
