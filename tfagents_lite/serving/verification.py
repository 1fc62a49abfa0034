"""What an export must pass before it is put in place."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.serving.protocol import Arrays
from tfagents_lite.serving.signature import Signature
from tfagents_lite.system import private

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def check_portable(function: Any, policy: keras.Model) -> None:
    """Refuses a graph that would load in a stock runtime and then fail on its first request."""
    for variable in function.variables:
        if variable.dtype.is_floating and not np.isfinite(variable.numpy()).all():
            raise ValueError(f"The policy cannot be exported: its weight {variable.name} is not finite.")
    for outer, node in nodes_in(function):
        if node.op in _PYTHON_OPS:
            problem = "calls Python (tf.numpy_function or tf.py_function), which a server cannot. Use TensorFlow ops."
        elif node.op.startswith("Xla") or (private.MUST_COMPILE in node.attr and node.attr[private.MUST_COMPILE].b):
            problem = (
                "needs XLA, which TensorFlow Serving turns off. Remove jit_compile=True; on a CPU, Keras also "
                "uses XLA for grouped and channels_first convolutions."
            )
        else:
            continue
        culprit = layer_of(outer, policy) or f"the op {outer!r}"
        raise ValueError(f"The policy cannot be exported: {culprit} {problem}")


def check_equal(signature: Signature, exported: Callable[[Arrays], Arrays]) -> None:
    """Compares an exported greedy policy with the live one, on each trial batch and on its first row.

    Both run on the CPU: a recent GPU multiplies in TF32, whose rounding would fail a good export.
    """
    for inputs in signature.trials():
        _check_equal_on(inputs, signature, exported)


def _check_equal_on(inputs: Arrays, signature: Signature, exported: Callable[[Arrays], Arrays]) -> None:
    with tf.device("/CPU:0"):
        tensors = signature.greedy({name: tf.constant(array) for name, array in inputs.items()})
    live = signature.settle_ties(inputs, {name: tensor.numpy() for name, tensor in tensors.items()})
    for count in (8, 1):
        outputs = signature.settle_ties(inputs, exported({name: array[:count] for name, array in inputs.items()}))
        for name, array in live.items():
            ours, theirs = array[:count], outputs[name]
            # Rounding may break a near tie the other way, and a next state may hold that choice.
            allowed = 1 if name in signature.actions or name == "next_state" else 0
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype or _rows_that_differ(ours, theirs) > allowed:
                raise ValueError(
                    f"The exported {name!r} differs from the live policy's, so nothing was written. Does a layer "
                    "draw random numbers, or depend on Python state that changes from call to call?"
                )


def nodes_in(function: Any) -> Iterator[tuple[str, Any]]:
    """Every node of a concrete function, at any depth, with a name that has the scopes of all its callers."""
    graph = function.graph.as_graph_def()
    library = {inner.signature.name: inner for inner in graph.library.function}

    def walk(nodes: Any, scope: str) -> Iterator[tuple[str, Any]]:
        for node in nodes:
            yield scope + node.name, node
            for called in (x.name for value in node.attr.values() for x in (value.func, *value.list.func)):
                if called in library:
                    yield from walk(library[called].node_def, f"{scope}{node.name}/")

    return walk(graph.node, "")


def layer_of(op_name: str, policy: keras.Model) -> str | None:
    """The innermost layer among an op's name scopes, as words. TensorFlow may have numbered a scope."""
    layers = {layer.name: layer for layer in private.layers_in(policy)}
    for scope in reversed(op_name.split("/")[:-1]):
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            if name in layers:
                return f"the layer {name!r} ({type(layers[name]).__name__})"
    return None


def _rows_that_differ(ours: np.ndarray, theirs: np.ndarray) -> int:
    if ours.dtype.kind == "f":
        # Where most actions are illegal, their value would make any error in the others look small.
        legal = ours[ours > np.float64(ILLEGAL / 2)]
        scale = max(1.0, float(np.median(np.abs(legal)))) if legal.size else 1.0
        same = np.isclose(ours, theirs, rtol=1e-3, atol=1e-3 * scale)
    else:
        same = ours == theirs
    return int((~same.reshape(len(ours), -1).all(axis=1)).sum())
