"""One version of a SavedModel, run as TensorFlow Serving runs it: in a session of its own."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from tfagents_lite.serving.protocol import GREEDY, Arrays, RequestError, Spec, UnknownSignature
from tfagents_lite.system import private

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
DESCRIPTION_FILE = "assets.extra/policy.json"

_MISREAD = re.compile("[*?[\ud800-\udfff]" if os.name == "nt" else "[*?[\\\\\ud800-\udfff]")


class Method:
    """One signature of a loaded model."""

    def __init__(self, session: tf.compat.v1.Session, definition: SignatureDef) -> None:
        self.inputs = specs_of(definition.inputs)
        self.outputs = sorted(definition.outputs)
        self.has_ignored_an_input = False
        options = CallableOptions(
            feed=[definition.inputs[name].name for name in self.inputs],
            fetch=[definition.outputs[name].name for name in self.outputs],
        )
        # `Session.run` looks up every tensor on each call, which costs more than a small policy.
        self._run = private.session_callable(session, options)

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            return dict(zip(self.outputs, self._run(*(inputs[name] for name in self.inputs)), strict=True))
        except tf.errors.InvalidArgumentError as error:
            refusal = re.search(r"assertion failed: \[(.*)\]", error.message)
            raise RequestError(refusal[1] if refusal else error.message) from None


class Servable:
    """A loaded version. Its memory is freed when the last request that holds it ends."""

    def __init__(self, path: str | Path, cpu_only: bool = False) -> None:
        session = tf.compat.v1.Session(graph=tf.Graph(), config=_session_config(cpu_only))
        with plain_path(Path(path)) as folder:
            self.signature_defs = dict(private.saved_model_loader(str(folder)).load(session, ["serve"]).signature_def)
            warmup = folder / WARMUP_FILE
            records = tf.data.TFRecordDataset(str(warmup)).as_numpy_iterator() if warmup.exists() else ()
            self.warmup_records: list[bytes] = list(records)
        inputs = description_of(Path(path)).get("inputs", {})
        self.lengths: dict[str, str] = {name: x["length"] for name, x in inputs.items() if "length" in x}
        """For each array of a list, the input that gives its length."""
        self.methods = {
            name: Method(session, definition) for name, definition in self.signature_defs.items() if definition.inputs
        }
        if not self.methods:
            raise ValueError("The SavedModel has no signatures.")

    def method(self, name: str) -> Method:
        if (name or GREEDY) not in self.methods:
            known = sorted(self.methods)
            raise UnknownSignature(f"Serving signature name {name[:80]!r} not found: the model has {known}.")
        return self.methods[name or GREEDY]


def description_of(version: Path) -> dict[str, Any]:
    """Empty for a SavedModel that something else wrote."""
    with suppress(OSError, ValueError):
        return json.loads((version / DESCRIPTION_FILE).read_bytes())
    return {}


def specs_of(tensors: Mapping[str, Any]) -> dict[str, Spec]:
    """The inputs or outputs of a SignatureDef."""
    return {
        name: Spec(np.dtype(tf.as_dtype(x.dtype).as_numpy_dtype), tuple(dim.size for dim in x.tensor_shape.dim[1:]))
        for name, x in sorted(tensors.items())
    }


def _session_config(cpu_only: bool) -> Any:
    # A blank config would claim all of every GPU, whatever the user has set through tf.config.
    config = private.session_config()
    config.ClearField("graph_options")  # Serving has none of this process's graph rewrites, such as XLA.
    # With no pool of its own, a request runs on the caller's thread and saves two hand-overs.
    config.inter_op_parallelism_threads = -1
    if cpu_only:
        config.device_count.update({kind: 0 for kind in config.device_count if kind != "CPU"})
        config.ClearField("gpu_options")
        config.ClearField("pluggable_device_options")
    return config


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """Yields the folder, or else a stand-in with a plain name.

    TensorFlow needs UTF-8, and reads a checkpoint's path as a glob pattern. So under its own name,
    `lr[0.1]` would not be found, or would get the weights in `lr0`.
    """
    folder = folder.absolute()
    if not _MISREAD.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(dir="/tmp" if _MISREAD.search(tempfile.gettempdir()) else None) as place:
        stand_in = Path(place, "model")
        try:
            stand_in.symlink_to(folder, target_is_directory=True)
        except OSError:  # On Windows, links need a privilege.
            shutil.copytree(folder, stand_in)
        yield stand_in
