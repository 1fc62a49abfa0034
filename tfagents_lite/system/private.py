"""Every private name of a dependency that the package uses. Each has a test that says so when it goes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import gymnasium as gym
import keras
import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow_probability.python import bijectors, distributions

# TensorFlow Probability

tfb, tfd = bijectors, distributions
"""Under their public names, the first use imports all of setuptools, which takes a quarter of a second."""

# TensorFlow. A name that only one feature needs is imported late, so that its loss would break only that feature.

MUST_COMPILE = "_XlaMustCompile"
"""The attribute of a call that runs under XLA."""
CUSTOM_GRADIENT = "_gradient_op_type"
TRACE_LABELS = ("_class", CUSTOM_GRADIENT, "_user_specified_name")
"""Attributes that differ from trace to trace, and that mean nothing inside XLA."""
_PATCHING = threading.RLock()


def has_function(name: str) -> bool:
    return context().has_function(name)


def add_function(definition: Any) -> None:
    """Gives the runtime a FunctionDef, which can then be called by its name."""
    context().add_function_def(definition)


def python_token(function: Any) -> str:
    """The name by which a `PyFunc` op calls `function`, for as long as that lives."""
    from tensorflow.python.ops.script_ops import _py_funcs

    return _py_funcs.insert(function)


def call_unchecked(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function without matching the arguments to its signature."""
    return function._call_flat(tensors, function.captured_inputs)


def with_constant_weights(function: Any) -> Any:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(function, lower_control_flow=False)


@contextmanager
def accurate_bias_gradients() -> Iterator[None]:
    """Outside XLA, TensorFlow keeps the running sum of a bfloat16 bias's gradient in bfloat16, where it stops growing
    after a few hundred terms. Gradients that are taken in here use `reduce_sum`, which does not.

    TensorFlow has no public way to do this: a tape ignores `gradient_override_map`, and `dispatch_for_api` ignores
    plain tensors. A custom gradient would have to be inside each of a user's layers.
    """
    from tensorflow.python.ops import gen_nn_ops

    def gradient(out_backprop: tf.Tensor, data_format: Any = None) -> tf.Tensor:
        if out_backprop.dtype != tf.bfloat16:
            return usual(out_backprop, data_format)
        axes = list(range(out_backprop.shape.rank))
        del axes[1 if data_format in ("NCHW", b"NCHW") else -1]
        return tf.reduce_sum(out_backprop, axes)

    with _PATCHING:
        usual = gen_nn_ops.bias_add_grad
        with mock.patch.object(gen_nn_ops, "bias_add_grad", gradient):
            yield


def saved_model_loader(path: str) -> Any:
    """Reads a SavedModel into a session, as TensorFlow Serving does."""
    from tensorflow.python.saved_model.loader_impl import SavedModelLoader

    return SavedModelLoader(path)


def is_op_determinism_enabled() -> bool:
    from tensorflow.python.framework.config import is_op_determinism_enabled

    return is_op_determinism_enabled()


def memory_limit(device: str) -> int:
    """The bytes that TensorFlow may use on a device. Listing them with the user's own config claims no others."""
    from tensorflow.python.client.device_lib import list_local_devices

    return next(x.memory_limit for x in list_local_devices(context().config) if device.endswith(x.name))


def session_config() -> Any:
    """A new ConfigProto with what the user set through `tf.config`: visible devices, memory growth, threads."""
    return context().config


def session_callable(session: Any, options: Any) -> Any:
    """A function that runs fixed feeds and fetches, without looking them up on each call."""
    return session._make_callable_from_options(options)


# Keras


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself, and all that it holds at any depth."""
    return layer._flatten_layers()


def children(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def learnable_weights(layer: keras.Layer) -> list[keras.Variable]:
    """What `trainable_weights` would be if nothing were frozen."""
    learnable = {id(weight) for part in layers_in(layer) for weight in part._trainable_variables}
    return [weight for weight in layer.weights if id(weight) in learnable]


def own_losses(layer: keras.Layer) -> list[tf.Tensor]:
    """What the layer's latest call gave to `add_loss`, without the losses of the layers inside it."""
    return layer._get_own_losses()


def clear_losses(layer: keras.Layer) -> None:
    """Forgets what earlier calls gave to `add_loss`."""
    layer._clear_losses()


def call_back_in_order(callbacks: keras.callbacks.CallbackList) -> None:
    """Keras would run batch hooks on another thread, too late to stop the next batch."""
    callbacks._async_train = False


def take_restored_epoch(model: keras.Model) -> int:
    """The epoch that `BackupAndRestore` has gone back to, or 0."""
    epoch, model._initial_epoch = getattr(model, "_initial_epoch", None), None
    return epoch or 0


# Gymnasium

TIME_LIMIT = "_max_episode_steps"
"""Where a `TimeLimit` wrapper keeps its limit."""


def find_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    """The spec that `gym.make` would use. Unlike `gym.spec`, it takes `module:id` and ids with no version."""
    return gym.envs.registration._find_spec(env_id)


# Ray


def ray_without_api_server() -> AbstractContextManager[Any]:
    """Even with the dashboard and statistics off, Ray starts an API server that asks cloud metadata addresses
    where it is running. Actors do not need that server."""
    return mock.patch("ray._private.node.Node.start_api_server")


@contextmanager
def ray_on_loopback() -> Iterator[dict[str, Any]]:
    """Yields the options with which `ray.init` stays on this machine."""
    with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False), ray_without_api_server():
        yield {"_node_ip_address": "127.0.0.1"}
