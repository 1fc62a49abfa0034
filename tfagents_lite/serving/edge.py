"""The greedy policy as one LiteRT or ONNX file, checked in that format's own runtime."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfagents_lite import checks
from tfagents_lite.serving import verification
from tfagents_lite.serving.signature import Signature, Tensors


def write_litert(signature: Signature, path: Path) -> None:
    runtime = checks.require("ai_edge_litert.interpreter", "litert")
    function = _frozen(signature)
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert())
    run = runtime.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    verification.check_equal(signature, lambda inputs: run(**inputs))


def write_onnx(signature: Signature, path: Path) -> None:
    tf2onnx, runtime = checks.require("tf2onnx", "onnx"), checks.require("onnxruntime", "onnx")
    function = _frozen(signature)
    specs = list(signature.specs.values())
    tf2onnx.convert.from_function(
        tf.function(lambda *x: function(*x), autograph=False), specs, opset=18, output_path=str(path)
    )
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    verification.check_equal(signature, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True)))


def _frozen(signature: Signature) -> Any:
    function = signature.trace(signature.greedy)
    verification.check_portable(function, signature.policy)
    frozen = convert_variables_to_constants_v2(function)

    def step(inputs: Tensors) -> Tensors:
        return tf.nest.pack_sequence_as(function.structured_outputs, frozen(*inputs.values()))

    return signature.trace(step)
