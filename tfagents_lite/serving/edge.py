"""The greedy policy as one LiteRT or ONNX file, checked in that format's own runtime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfagents_lite import checks
from tfagents_lite.serving import verification
from tfagents_lite.serving.signature import Signature, Tensors

_ONNX_OPSET = 18
_INWARDS = {"Maximum": 1, "Minimum": -1}


def write_litert(signature: Signature, path: Path) -> None:
    runtime = checks.require("ai_edge_litert.interpreter", "litert")
    frozen, outputs = _frozen(signature)
    graph = _without_float64(frozen.graph.as_graph_def())

    def step(inputs: Tensors) -> Tensors:
        narrow = [tf.cast(x, tf.float32) if x.dtype == tf.float64 else x for x in inputs.values()]
        feeds = {placeholder.name: x for placeholder, x in zip(frozen.inputs, narrow, strict=True)}
        results = tf.import_graph_def(graph, feeds, [tensor.name for tensor in frozen.outputs])
        return {name: tf.cast(x, outputs[name].dtype) for name, x in zip(sorted(outputs), results, strict=True)}

    try:
        model = tf.lite.TFLiteConverter.from_concrete_functions([signature.trace(step)], tf.Module()).convert()
    except Exception as error:
        ops = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
        reason = f"LiteRT lacks these ops: {', '.join(ops)}." if ops else str(error)[:500]
        raise ValueError(f"The policy cannot be converted. {reason}") from None
    path.write_bytes(model)
    run = runtime.Interpreter(model_content=model).get_signature_runner()
    verification.check_equal(signature, lambda inputs: run(**inputs))


def write_onnx(signature: Signature, path: Path) -> None:
    tf2onnx, runtime = checks.require("tf2onnx", "onnx"), checks.require("onnxruntime", "onnx")
    frozen, outputs = _frozen(signature)
    step = tf.function(lambda *inputs: dict(zip(sorted(outputs), frozen(*inputs), strict=True)), autograph=False)
    try:
        tf2onnx.convert.from_function(step, list(signature.specs.values()), _ONNX_OPSET, output_path=str(path))
        # tf2onnx leaves an op that it does not know in the file, so only loading shows that it failed.
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"The policy cannot be converted to ONNX: {str(error)[:800]}") from None
    names = [output.name for output in session.get_outputs()]
    verification.check_equal(signature, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True)))


def _frozen(signature: Signature) -> tuple[Any, Tensors]:
    """The greedy step with its weights as constants, and its outputs. It returns those sorted by name."""
    function = signature.trace(signature.greedy)
    verification.check_portable(function, signature.policy)
    return convert_variables_to_constants_v2(function), function.structured_outputs


def _without_float64(graph: Any) -> Any:
    """LiteRT has no float64 arithmetic. Bounds are rounded inwards, so that an action stays in its space."""
    double, single = tf.float64.as_datatype_enum, tf.float32.as_datatype_enum
    inwards = {node.input[1]: _INWARDS[node.op] for node in graph.node if node.op in _INWARDS}
    for node in graph.node:
        for value in node.attr.values():
            if value.type == double:
                value.type = single
            elif value.tensor.dtype == double:
                exact, side = tf.make_ndarray(value.tensor), inwards.get(node.name, 0)
                rounded = exact.astype(np.float32)
                if side:
                    outside = rounded < exact if side > 0 else rounded > exact
                    rounded = np.where(outside, np.nextafter(rounded, np.float32(side * np.inf)), rounded)
                value.tensor.CopyFrom(tf.make_tensor_proto(rounded))
    return graph
