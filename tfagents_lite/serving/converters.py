"""The greedy policy as one LiteRT or ONNX file, checked in that format's own runtime."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.models.preprocessing import Preprocessor
from tfagents_lite.serving import verification
from tfagents_lite.serving.signature import Signature, Tensors, recurrent_layers_with
from tfagents_lite.system import private
from tfagents_lite.system.startup import stderr_hidden

_ONNX_OPSET = 18
_INWARDS = {"Maximum": 1, "Minimum": -1}
_SEGMENT_OPS = {"UnsortedSegmentSum": ("add", 0), "UnsortedSegmentMax": ("max", np.finfo(np.float32).min)}
"""ONNX's name for each reduction, and what an empty segment gets."""
_NAMED_OP = re.compile(r"'tf\.(\w+)' op|No Op registered for (\w+)")
_SCOPED_NAME = re.compile(r"import/([\w.\-/]+)")


def write_litert(signature: Signature, path: Path) -> None:
    runtime = checks.require("ai_edge_litert.interpreter", "litert")
    with ExitStack() as narrowed:
        for layer in private.layers_in(signature.policy.trunk):
            if isinstance(layer, Preprocessor):
                narrowed.enter_context(layer.without_64_bits("LiteRT"))
        try:
            # LiteRT takes a loop over time only for a fixed batch size.
            with recurrent_layers_with(signature.policy, unroll=True):
                function = signature.trace(signature.greedy)
        except ValueError:  # The number of time steps is not known. The conversion will name the layer.
            function = signature.trace(signature.greedy)
    step = _frozen(signature, function, "LiteRT")
    with _converting(signature, function, "LiteRT"):
        model = tf.lite.TFLiteConverter.from_concrete_functions([signature.trace(step)], tf.Module()).convert()
        runner = runtime.Interpreter(model_content=model).get_signature_runner()
        for inputs in (signature.examples(1), *signature.trials()):
            runner(**inputs)  # Some ops convert, and then have no kernel for their types, or fail on an empty list.
    verification.check_equal(signature, lambda inputs: runner(**inputs))
    path.write_bytes(model)


def write_onnx(signature: Signature, path: Path) -> None:
    tf2onnx, runtime = checks.require("tf2onnx", "onnx"), checks.require("onnxruntime", "onnx")
    function = signature.trace(signature.greedy)
    step = _frozen(signature, function, "ONNX")
    flat = tf.function(lambda *inputs: step(dict(zip(signature.specs, inputs, strict=True))), autograph=False)
    with _converting(signature, function, "ONNX"):
        handlers: Any = {op: (_scatter, []) for op in _SEGMENT_OPS} if signature.policy.env_spaces.lists else None
        specs = list(signature.specs.values())
        model = tf2onnx.convert.from_function(flat, specs, _ONNX_OPSET, None, handlers)[0].SerializeToString()
        # tf2onnx leaves an op that it does not know in the file, so only loading shows that it failed.
        session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
        for inputs in (signature.examples(1), *signature.trials()):
            session.run(None, inputs)
    names = [output.name for output in session.get_outputs()]
    verification.check_equal(signature, lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)))
    path.write_bytes(model)


@contextmanager
def _converting(signature: Signature, function: Any, target: str) -> Iterator[None]:
    """Turns a converter's pages of output into one sentence that names the layer."""
    try:
        with _converter_logs_hidden():
            yield
    except Exception as error:
        reason = _reason(str(error), signature, function, target) or " ".join(str(error).split())[:200]
        raise ValueError(f"The policy cannot be converted to {target}: {reason}.") from None


def _reason(report: str, signature: Signature, function: Any, target: str) -> str | None:
    ops = {litert or onnx for litert, onnx in _NAMED_OP.findall(report)}
    suspects = [(name, node.op) for name, node in verification.nodes_in(function) if node.op in ops]
    suspects += [(name, name.rpartition("/")[2]) for name in _SCOPED_NAME.findall(report)]
    named = [(verification.layer_of(name, signature.policy), op) for name, op in suspects]
    for layer, op in sorted(named, key=lambda pair: pair[0] is None):
        return f"{layer or 'it'} needs the op {op}, which {target} lacks or cannot run on such inputs"
    return None


@contextmanager
def _converter_logs_hidden() -> Iterator[None]:
    """As with TensorFlow's own logs, `TF_CPP_MIN_LOG_LEVEL=0` shows them. LiteRT's come from C++."""
    with ExitStack() as restoring:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
            logger = logging.getLogger("tf2onnx")
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
            restoring.enter_context(stderr_hidden())
        yield


def _frozen(signature: Signature, function: Any, target: str) -> Callable[[Tensors], Tensors]:
    """The traced step with its weights as constants, and without what the target's converter stumbles over."""
    verification.check_portable(function, signature.policy)
    frozen, has_float64 = private.with_constant_weights(function), target == "ONNX"
    graph, outputs = frozen.graph.as_graph_def(), function.structured_outputs
    for node in list(graph.node):
        # A custom gradient would make LiteRT's converter drop the signature, silently.
        if private.CUSTOM_GRADIENT in node.attr:
            del node.attr[private.CUSTOM_GRADIENT]
        if node.op == "Log1p" or (target == "ONNX" and node.op in ("Erfc", "Expm1")):
            _expand(graph, node)
        if node.op == "StridedSlice" and target == "LiteRT" and signature.policy.env_spaces.lists:
            _add_axes_first(graph, node)
    if not has_float64:
        _narrow_float64(graph)

    def step(inputs: Tensors) -> Tensors:
        given = [tf.cast(x, tf.float32) if x.dtype == tf.float64 and not has_float64 else x for x in inputs.values()]
        feeds = {placeholder.name: x for placeholder, x in zip(frozen.inputs, given, strict=True)}
        results = tf.import_graph_def(graph, feeds, [tensor.name for tensor in frozen.outputs])
        return {name: tf.cast(x, outputs[name].dtype) for name, x in zip(sorted(outputs), results, strict=True)}

    return step


def _expand(graph: Any, node: Any) -> None:
    """Spells out an op that ONNX lacks: Log1p in softplus, Erfc in gelu, and Expm1 in celu."""
    kind, x, one, inner = node.attr["T"], node.input[0], f"{node.name}/one", f"{node.name}/inner"
    (inner_op, *inner_inputs), (outer_op, *outer_inputs) = {
        "Log1p": (("AddV2", x, one), ("Log", inner)),
        "Erfc": (("Erf", x), ("Sub", one, inner)),
        "Expm1": (("Exp", x), ("Sub", inner, one)),
    }[node.op]
    graph.node.add(name=one, op="Const", attr={"dtype": kind, "value": {"tensor": tf.make_tensor_proto(1, kind.type)}})
    graph.node.add(name=inner, op=inner_op, input=inner_inputs, attr={"T": kind})
    node.op, node.input[:1] = outer_op, outer_inputs


def _add_axes_first(graph: Any, node: Any) -> None:
    """LiteRT cannot add an axis in a slice, as `x[:, :, None]` does, where two sizes are open."""
    if node.attr["ellipsis_mask"].i or not (new := node.attr["new_axis_mask"].i):
        return
    for axis in (axis for axis in range(new.bit_length()) if new >> axis & 1):
        name, value = f"{node.name}/axis_{axis}", tf.make_tensor_proto(axis)
        graph.node.add(name=f"{name}/at", op="Const", attr={"dtype": {"type": value.dtype}, "value": {"tensor": value}})
        graph.node.add(name=name, op="ExpandDims", input=[node.input[0], f"{name}/at"], attr={"T": node.attr["T"]})
        node.input[0] = name
    node.attr["new_axis_mask"].i = 0
    for side in ("begin_mask", "end_mask"):
        node.attr[side].i |= new


def _scatter(graph: Any, node: Any, *_: Any) -> None:
    """A segment op for tf2onnx. Its own fails on no rows, and pads every segment to the longest."""
    from tf2onnx import utils

    def make(op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else graph.make_const(utils.make_name("const"), x).output[0] for x in inputs]
        return graph.make_node(op, names, attributes).output[0]

    (rows, owners, count), (reduction, empty) = node.input, _SEGMENT_OPS[node.type]
    dtype, int64 = utils.map_onnx_to_numpy_type(graph.get_dtype(rows)), utils.map_numpy_to_onnx_dtype(np.int64)
    count = make("Reshape", make("Cast", count, to=int64), np.ones(1, np.int64))
    start = make("Expand", np.array(empty, dtype), make("Concat", count, make("Shape", rows, start=1), axis=0))
    if (rank := graph.get_rank(rows)) > 1:
        owners = make("Expand", make("Unsqueeze", owners, np.arange(1, rank, dtype=np.int64)), make("Shape", rows))
    node.type = "Identity"
    graph.replace_inputs(node, [make("ScatterElements", start, owners, rows, reduction=reduction)])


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
