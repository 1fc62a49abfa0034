"""One version of a TensorFlow Serving model."""

import json
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

import tfagents_lite
from tfagents_lite.compiling import private
from tfagents_lite.serving import verification
from tfagents_lite.serving.names import GREEDY, SAMPLE
from tfagents_lite.serving.paths import plainly_named
from tfagents_lite.serving.servable import WARMUP_FILE, Servable
from tfagents_lite.serving.signature import Arrays, Signature

DESCRIPTION_FILE = "assets.extra/policy.json"


def write(signature: Signature, path: Path) -> None:
    """Writes the model, loads it as a server would, and checks it against the live policy."""
    path.mkdir()
    with plainly_named(path) as folder:
        _write(signature, folder)
        if not folder.samefile(path):
            shutil.copytree(folder, path, dirs_exist_ok=True)


def _write(signature: Signature, path: Path) -> None:
    functions = {
        name: signature.trace(signature.guarded(step))
        for name, step in ((GREEDY, signature.greedy), (SAMPLE, signature.sample))
    }
    for function in functions.values():
        verification.check_portable(function, signature.policy)
    # A bare module with the variables that the step reads: nothing of Keras, and nothing that only learning needs.
    module = tf.Module()
    module.weights = list({id(x): x for function in functions.values() for x in function.variables}.values())
    module.tables = [x.lookup_table for x in private.layers_in(signature.policy) if hasattr(x, "lookup_table")]
    module.tables += signature.tables
    tf.saved_model.save(module, str(path), functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False))

    example = signature.examples(1)
    (path / WARMUP_FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(path / WARMUP_FILE)) as writer:
        for name in functions:
            writer.write(_prediction_log(name, example))
    description = _describe(signature, functions[GREEDY].structured_outputs, example)
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in description.items()]
    (path / DESCRIPTION_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    servable = Servable(path, cpu_only=True)
    verification.check_equal(signature, servable.method(GREEDY))
    servable.method(SAMPLE)(example)


def _describe(signature: Signature, outputs: dict[str, tf.Tensor], example: Arrays) -> dict[str, Any]:
    def tensors(specs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: {"dtype": spec.dtype.name, "shape": [-1, *spec.shape[1:]]} | signature.describe(name)
            for name, spec in specs.items()
        }

    env_spaces = signature.policy.env_spaces.to_json()
    return {
        "format_version": 1,
        "written_by": f"tfagents-lite {tfagents_lite.__version__}",
        "observation_space": env_spaces["observation"],
        "action_space": env_spaces["action"],
        "signatures": [GREEDY, SAMPLE],
        "inputs": tensors(signature.specs),
        "outputs": tensors(outputs),
        "example_request": {"instances": [{name: array.tolist()[0] for name, array in example.items()}]},
    }


def _prediction_log(signature_name: str, inputs: Arrays) -> bytes:
    """A serialised `tensorflow.serving.PredictionLog`, so that exporting needs no `tensorflow-serving-api`."""
    request = _field(1, _field(3, signature_name.encode()))  # model_spec.signature_name
    for name, array in inputs.items():
        request += _field(2, _field(1, name.encode()) + _field(2, tf.make_tensor_proto(array).SerializeToString()))
    return _field(6, _field(1, request))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field. `BytesValue` writes one as field 1; only the tag byte differs."""
    return bytes([number << 3 | 2]) + BytesValue(value=payload).SerializeToString()[1:]
