"""The greedy policy as one LiteRT or ONNX file, checked in that format's own runtime."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import private
from tfagents_lite.serving import verification
from tfagents_lite.serving.signature import Signature, Tensors

_ONNX_OPSET = 18
_INWARDS = {"Maximum": 1, "Minimum": -1}


def write_litert(signature: Signature, path: Path) -> None:
    runtime = checks.require("ai_edge_litert.interpreter", "litert")
    step = _frozen(signature, float64=False)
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
    step = _frozen(signature, float64=True)
    function = tf.function(lambda *inputs: step(dict(zip(signature.specs, inputs, strict=True))), autograph=False)
    try:
        tf2onnx.convert.from_function(function, list(signature.specs.values()), _ONNX_OPSET, output_path=str(path))
        # tf2onnx leaves an op that it does not know in the file, so only loading shows that it failed.
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"The policy cannot be converted to ONNX: {str(error)[:800]}") from None
    names = [output.name for output in session.get_outputs()]
    verification.check_equal(signature, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True)))


def _frozen(signature: Signature, float64: bool) -> Callable[[Tensors], Tensors]:
    """The greedy step with its weights as constants, and without what the converters stumble over."""
    function = signature.trace(signature.greedy)
    verification.check_portable(function, signature.policy)
    frozen = private.with_constant_weights(function)
    graph, outputs = frozen.graph.as_graph_def(), function.structured_outputs
    for node in list(graph.node):
        # A custom gradient would make LiteRT's converter drop the signature, silently.
        if private.CUSTOM_GRADIENT in node.attr:
            del node.attr[private.CUSTOM_GRADIENT]
        if node.op == "Log1p":
            _expand_log1p(graph, node)
    if not float64:
        _narrow_float64(graph)

    def step(inputs: Tensors) -> Tensors:
        given = [tf.cast(x, tf.float32) if x.dtype == tf.float64 and not float64 else x for x in inputs.values()]
        feeds = {placeholder.name: x for placeholder, x in zip(frozen.inputs, given, strict=True)}
        results = tf.import_graph_def(graph, feeds, [tensor.name for tensor in frozen.outputs])
        return {name: tf.cast(x, outputs[name].dtype) for name, x in zip(sorted(outputs), results, strict=True)}

    return step


def _expand_log1p(graph: Any, node: Any) -> None:
    """ONNX has no Log1p, which softplus uses."""
    kind = node.attr["T"]
    one = {"dtype": kind, "value": {"tensor": tf.make_tensor_proto(1, kind.type)}}
    graph.node.add(name=f"{node.name}/one", op="Const", attr=one)
    graph.node.add(name=f"{node.name}/sum", op="AddV2", input=[node.input[0], f"{node.name}/one"], attr={"T": kind})
    node.op, node.input[0] = "Log", f"{node.name}/sum"


def _narrow_float64(graph: Any) -> None:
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
