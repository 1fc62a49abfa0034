"""A failure here means that a dependency has dropped or changed a private name: mend compiling/private.py."""

import ast
from pathlib import Path

import gymnasium as gym
import keras
import pytest
import tensorflow as tf

import tfagents_lite as rl
from tfagents_lite.system import private


def test_tensorflows_function_library():
    definition = tf.function(lambda: tf.constant(3)).get_concrete_function().function_def
    definition.signature.name = "a_function_of_this_test"
    assert not private.has_function("a_function_of_this_test")
    private.add_function(definition)
    assert tf.raw_ops.StatefulPartitionedCall(args=[], Tout=[tf.int32], f="a_function_of_this_test")[0] == 3


def test_tensorflows_call_flat_and_constant_folding():
    weight = tf.Variable(2.0)
    function = tf.function(lambda x: x * weight).get_concrete_function(tf.TensorSpec([]))
    assert private.call_unchecked(function, [tf.constant(4.0)]) == 8
    assert not private.with_constant_weights(function).variables


def test_tensorflows_python_functions():
    def double(x):
        return 2 * x

    call = tf.function(
        lambda: tf.raw_ops.PyFunc(
            input=[tf.constant(1.5, tf.float64)], token=private.python_token(double), Tout=[tf.float64]
        )
    )
    assert call()[0] == 3


def test_tensorflows_node_attributes():
    @tf.custom_gradient
    def custom(x):
        return x, lambda gradient: gradient

    function = tf.function(lambda x: tf.function(tf.abs, jit_compile=True)(custom(x)))
    nodes = function.get_concrete_function(1.0 * tf.ones([])).graph.as_graph_def().node
    assert {private.MUST_COMPILE, private.CUSTOM_GRADIENT} <= {name for node in nodes for name in node.attr}


def test_tensorflows_saved_model_loader(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    assert private.saved_model_loader(str(tmp_path)).get_meta_graph_def_from_tags(["serve"])


def test_tensorflows_determinism_flag_and_memory_limits():
    assert private.is_op_determinism_enabled() is False
    assert private.memory_limit(tf.zeros(1).device) > 0


def test_tensorflows_session_config_and_callable():
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    config = private.session_config()
    assert config.allow_soft_placement == tf.config.get_soft_device_placement()
    assert config is not private.session_config()
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        assert private.session_callable(session, CallableOptions(fetch=[tf.constant(3).name]))() == [3]


def test_keras_layer_tree_and_frozen_weights():
    norm = keras.layers.BatchNormalization(trainable=False)
    inner = keras.Sequential([norm])
    outer = keras.Sequential([keras.Input((2,)), inner])
    assert norm in private.layers_in(outer) and inner in private.children(outer)
    assert norm not in private.children(outer) and private.own_weights(outer) == []
    assert [x.name for x in private.own_weights(norm)] == ["gamma", "beta", "moving_mean", "moving_variance"]
    assert [x.name for x in private.learnable_weights(outer)] == ["gamma", "beta"]


def test_keras_clear_losses():
    layer = keras.layers.ActivityRegularization(l1=1.0)
    layer(tf.ones([1, 1]))
    assert private.own_losses(layer) == layer.losses != []
    private.clear_losses(layer)
    assert not layer.losses


def test_keras_callback_internals(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    backup = keras.callbacks.BackupAndRestore(tmp_path)
    callbacks = keras.callbacks.CallbackList([backup], model=model)
    before = set(vars(callbacks))
    private.call_back_in_order(callbacks)
    assert set(vars(callbacks)) == before, "Keras no longer has the flag that this sets."
    callbacks.on_epoch_end(2)
    callbacks.on_train_begin()
    assert [private.take_restored_epoch(model) for _ in range(2)] == [3, 0]


def test_gymnasiums_find_spec_and_time_limit():
    assert private.find_spec("gymnasium:CartPole-v1").id == "CartPole-v1"
    assert getattr(gym.make("CartPole-v1"), private.TIME_LIMIT) == 500


def test_rays_api_server_and_loopback():
    ray = pytest.importorskip("ray")
    with private.ray_on_loopback() as options:  # Patching fails if a name has gone.
        source = Path(ray._private.worker.__file__).read_text()
    assert all(f'"{name}"' in source for name in options)


def test_tensorflow_probabilitys_modules_are_the_public_ones():
    import tensorflow_probability as tfp

    assert private.tfd.Normal is tfp.distributions.Normal and private.tfb.Tanh is tfp.bijectors.Tanh


def test_no_other_module_imports_a_dependencys_internals():
    for path in set(Path(rl.__file__).parent.rglob("*.py")) - {Path(private.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.module.startswith(("tfagents_lite", "__future__")):
                names = [f"{node.module}.{item.name}" for item in node.names]
                assert not any(part in name for name in names for part in ("._", ".src.", ".python.")), path
