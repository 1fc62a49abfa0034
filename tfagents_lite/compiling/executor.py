"""How a traced loop is run."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling import devices, graph, shared_programs
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.system.startup import garbage_collection_paused

_INLINE = "SINGLE_THREADED_EXECUTOR"


@garbage_collection_paused()
def compile_loop(
    function: Callable[..., Nest], signature: list[tf.TensorSpec], learner: keras.Layer, envs: Any = None
) -> Callable[..., Nest]:
    """Traces a function of tensors, for the executor that suits the learner.

    Small networks on a CPU run op by op on the calling thread, which halves the cost of a host step. That
    executor cannot move tensors between devices, and its loops miss oneDNN's convolutions. With the other,
    the `envs` that the function steps serve its calls on this thread.
    """
    if learner.settings.run_eagerly:
        return function
    traced = tf.function(function, input_signature=signature, autograph=False)
    if devices.has_accelerator() or not graph.is_light(learner):
        # A `tf.device` scope holds for one thread, and `serve` runs the graph on another.
        threaded = functools.partial(_call_on, devices.current(), traced.get_concrete_function())
        return threaded if envs is None else lambda *arguments: envs.serve(lambda: threaded(*arguments))
    with tf.experimental.function_executor_type(_INLINE):
        concrete = traced.get_concrete_function()
    name = shared_programs.register(concrete)[-1].signature.name
    dtypes = [output.dtype for output in concrete.outputs]

    def call(*arguments: tf.Tensor) -> Nest:
        inputs = [*arguments, *concrete.captured_inputs]
        with tf.experimental.function_executor_type(_INLINE):
            outputs = tf.raw_ops.StatefulPartitionedCall(args=inputs, Tout=dtypes, f=name, executor_type=_INLINE)
        return tf.nest.pack_sequence_as(concrete.structured_outputs, outputs)

    return call


def executor_for(layer: keras.Layer) -> Callable[[], AbstractContextManager[Any]]:
    """Makes the scope in which to trace and call one step of a network. The choice is that of `compile_loop`."""
    if devices.has_accelerator() or not graph.is_light(layer):
        return nullcontext
    return functools.partial(tf.experimental.function_executor_type, _INLINE)


def _call_on(device: str, function: Callable[..., Nest], *arguments: tf.Tensor) -> Nest:
    with tf.device(device):
        return function(*arguments)
