"""One version of a SavedModel, run as TensorFlow Serving runs it: in a session of its own."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from tfagents_lite.compiling import private
from tfagents_lite.serving.names import GREEDY
from tfagents_lite.serving.protocol import RequestError, Spec

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


class Method:
    """One signature of a loaded model."""

    def __init__(self, session: tf.compat.v1.Session, definition: SignatureDef) -> None:
        self.inputs = {
            name: Spec(
                np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype), tuple(dim.size for dim in info.tensor_shape.dim[1:])
            )
            for name, info in sorted(definition.inputs.items())
        }
        self.outputs = sorted(definition.outputs)
        options = CallableOptions(
            feed=[definition.inputs[name].name for name in self.inputs],
            fetch=[definition.outputs[name].name for name in self.outputs],
        )
        # `Session.run` looks up every tensor on each call, which costs more than a small policy.
        self._run = session._make_callable_from_options(options)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self.outputs, self._run(*(inputs[name] for name in self.inputs)), strict=True))
        except tf.errors.InvalidArgumentError as error:
            refusal = re.search(r"assertion failed: \[(.*)\]", error.message)
            raise RequestError(refusal[1] if refusal else error.message) from None


class Servable:
    """Its memory is freed when the last request that holds it ends."""

    def __init__(self, path: Path) -> None:
        # With no pool of its own, a request runs on the caller's thread and saves two hand-overs.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)
        session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        definitions = private.saved_model_loader(str(path)).load(session, ["serve"]).signature_def
        self.signature_defs = dict(definitions)
        self.methods = {
            name: Method(session, definition) for name, definition in self.signature_defs.items() if definition.inputs
        }

    def method(self, name: str) -> Method:
        if (name or GREEDY) not in self.methods:
            raise RequestError(f"Serving signature name {name[:80]!r} not found: the model has {sorted(self.methods)}.")
        return self.methods[name or GREEDY]


def versions_in(base: Path) -> dict[int, Path]:
    """The numbered folders under `base`."""
    return {int(x.name): x for x in base.iterdir() if x.name.isascii() and x.name.isdigit() and x.is_dir()}
