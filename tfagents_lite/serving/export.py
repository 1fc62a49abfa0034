"""Writes a policy as a SavedModel, LiteRT or ONNX, checks it, and only then puts it in place."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

import tfagents_lite
from tfagents_lite import checks
from tfagents_lite.acting.inference import Inference
from tfagents_lite.core.columns import Columns
from tfagents_lite.models.sampling import for_sampling, within_modes
from tfagents_lite.serving import converters, verification, versions
from tfagents_lite.serving.catalogue_signature import CatalogueSignature
from tfagents_lite.serving.list_signature import ListSignature
from tfagents_lite.serving.protocol import ANY_WIDTH, GREEDY, SAMPLE, Arrays
from tfagents_lite.serving.servable import DESCRIPTION_FILE, WARMUP_FILE, Servable, plain_path
from tfagents_lite.serving.signature import Signature, recurrent_layers_with
from tfagents_lite.serving.table_signature import TableSignature
from tfagents_lite.system import atomic, private

_CONVERTERS = {"litert": converters.write_litert, "onnx": converters.write_onnx}


def export(
    inference: Inference,
    directory: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    compatible: bool = True,
    columns: Columns | None = None,
    min_probability: float | None = None,
) -> str:
    """Writes the policy, and returns the path of what it wrote.

    A SavedModel becomes the next numbered version under `directory`. One that would break the last version's clients
    is refused, unless `compatible` is False. "litert" and "onnx" have no versions: `directory` is the file to write,
    or an existing folder to write it in.
    """
    checks.one_of("saved_model", *_CONVERTERS)("format", format)
    checks.flag("compatible", compatible)
    if min_probability and format != "saved_model":
        raise ValueError(f"min_probability is a floor for sampling, and {format} holds only the greedy policy.")
    atomic.check_local(directory)
    policy, path = inference.policy, Path(directory)
    plain = ListSignature if policy.env_spaces.lists else Signature
    # Where there is a GPU, Keras would trace an op that no CPU can run.
    with recurrent_layers_with(policy, use_cudnn=False):
        if format == "saved_model":
            policy = for_sampling(within_modes(policy), min_probability)
            table = CatalogueSignature if columns and columns.catalogue else TableSignature
            signature = table(policy, columns) if columns else plain(policy)
            return str(_export_version(signature, path, compatible, min_probability))
        file = versions.single_file(path, format)
        with atomic.replacing(file) as draft:
            _CONVERTERS[format](plain(policy), draft)  # These formats take a table's label as its index.
        return str(file)


def _export_version(signature: Signature, base: Path, compatible: bool, min_probability: float | None) -> Path:
    versions.check_writable(base)
    with atomic.drafts(base) as folder:
        draft = Path(folder, "version")
        draft.mkdir()
        with plain_path(draft) as stand_in:
            _write_saved_model(signature, stand_in, min_probability)
            if not stand_in.samefile(draft):
                shutil.copytree(stand_in, draft, dirs_exist_ok=True)
        return versions.publish(draft, base, compatible)


def _write_saved_model(signature: Signature, path: Path, min_probability: float | None) -> None:
    """Writes the model, loads it as a server would, and checks it against the live policy."""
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
    served = functions | signature.other_functions()
    tf.saved_model.save(module, str(path), served, tf.saved_model.SaveOptions(experimental_custom_gradients=False))

    example = signature.examples(1)
    (path / WARMUP_FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(path / WARMUP_FILE)) as writer:
        for name in functions:
            writer.write(_prediction_log(name, example))
    description = _describe(signature, served, example) | {"min_probability": min_probability}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in description.items()]
    (path / DESCRIPTION_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    servable = Servable(path, cpu_only=True)
    verification.check_equal(signature, servable.method(GREEDY))
    servable.method(SAMPLE)(example)


def _describe(signature: Signature, functions: dict[str, Any], example: Arrays) -> dict[str, Any]:
    def tensors(specs: dict[str, Any]) -> dict[str, Any]:
        shapes = {name: [ANY_WIDTH if size is None else size for size in x.shape[1:]] for name, x in specs.items()}
        return {
            name: {"dtype": spec.dtype.name, "shape": [-1, *shapes[name]]} | signature.describe(name)
            for name, spec in specs.items()
        }

    greedy, sampled = (functions[name].structured_outputs for name in (GREEDY, SAMPLE))
    return {
        "format_version": 1,
        "written_by": f"tfagents-lite {tfagents_lite.__version__}",
        **signature.describe_spaces(),
        "signatures": list(functions),
        "inputs": tensors(signature.specs),
        "outputs": tensors(greedy),
        "sample_outputs": tensors({name: x for name, x in sampled.items() if name not in greedy}),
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
