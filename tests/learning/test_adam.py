import keras
import numpy as np
import pytest
import tensorflow as tf
from scripted import Scripted, quick_fit

import tfagents_lite as rl
from tfagents_lite.learning.adam import Adam


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_takes_the_steps_of_keras_adam(jit_compile):
    def descend(kind):
        weights = [keras.Variable(np.arange(1, 4), dtype=dtype) for dtype in ("float32", "float64")]
        optimizer = kind(0.1, epsilon=1e-3)
        optimizer.build(weights)
        step = tf.function(lambda: optimizer.apply([tf.sin(3 * x) for x in weights], weights), jit_compile=jit_compile)
        for _ in range(10):
            step()
        return np.concatenate([np.ravel(x) for x in [*weights, *optimizer.variables]])

    np.testing.assert_allclose(descend(Adam), descend(keras.optimizers.Adam), rtol=1e-3, atol=1e-5)


def test_an_agent_that_was_given_another_agents_optimizer_can_be_loaded(tmp_path):
    quick_fit(Scripted(), optimizer=quick_fit(Scripted()).optimizer).save(tmp_path / "agent.keras")
    assert int(rl.load(tmp_path / "agent.keras").optimizer.iterations) == 1
