"""Runs SavedModels with the C++ loader and runtime that TensorFlow Serving uses, with XLA off as it is there.

This is a script that never imports tensorflow. It reads a pickled list of jobs from the file that it is given
and writes a pickled list of results over it. `run` is the other side. SERVING_PYTHON names another Python, whose
TensorFlow then stands in for an older server's.
"""

import ctypes
import importlib.util
import os
import pickle
import subprocess
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

LIBRARY = Path(importlib.util.find_spec("tensorflow").origin).with_name("libtensorflow_cc.so.2")
CODES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "int64": 9,
    "bool": 10,
    "float16": 19,
}
DTYPES = {code: name for name, code in CODES.items()}


def run(jobs, folder):
    """A job is `(path, signature name, inputs for each step)`. Its result is outputs for each step, or an error."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    described = []
    for path, name, steps in jobs:
        signature = SavedModel.FromString(Path(path, "saved_model.pb").read_bytes()).meta_graphs[0].signature_def[name]
        names = [{key: info.name for key, info in side.items()} for side in (signature.inputs, signature.outputs)]
        described.append((str(path), *names, steps))
    file = folder / "jobs.pickle"
    file.write_bytes(pickle.dumps(described))
    subprocess.run([os.environ.get("SERVING_PYTHON", sys.executable), __file__, file], check=True, timeout=300)
    return pickle.loads(file.read_bytes())


class Output(ctypes.Structure):
    _fields_ = [("operation", c_void_p), ("index", c_int)]


class Runtime:
    def __init__(self):
        self.library = ctypes.CDLL(str(LIBRARY))
        self.library._ZN10tensorflow21DisableXlaCompilationEv()
        self.status = self.new("TF_NewStatus")

    def call(self, name, result, *arguments):
        function = getattr(self.library, name)
        function.restype = result
        return function(*arguments)

    def new(self, name, *arguments):
        return c_void_p(self.call(name, c_void_p, *arguments))

    def check(self):
        if self.call("TF_GetCode", c_int, self.status):
            raise RuntimeError(self.call("TF_Message", c_char_p, self.status).decode())

    def play(self, path, inputs, outputs, steps):
        graph, options, tags = self.new("TF_NewGraph"), self.new("TF_NewSessionOptions"), (c_char_p * 1)(b"serve")
        session = self.new(
            "TF_LoadSessionFromSavedModel", options, None, path.encode(), tags, 1, graph, None, self.status
        )
        self.check()
        feeds, fetches, results = self.find(graph, inputs), self.find(graph, outputs), []
        for step in steps:
            if results and "next_state" in outputs:
                step = step | {"state": results[-1]["next_state"]}
            given = (c_void_p * len(feeds))(*(self.tensor(step[name]) for name in inputs))
            made = (c_void_p * len(fetches))()
            arguments = (feeds, given, len(feeds), fetches, made, len(fetches))
            self.call("TF_SessionRun", None, session, None, *arguments, None, 0, None, self.status)
            self.check()
            results.append({name: self.array(c_void_p(tensor)) for name, tensor in zip(outputs, made, strict=True)})
        self.call("TF_DeleteSession", None, session, self.status)
        return results

    def find(self, graph, names):
        parts = [name.split(":") for name in names.values()]
        found = [Output(self.new("TF_GraphOperationByName", graph, op.encode()), int(index)) for op, index in parts]
        return (Output * len(found))(*found)

    def tensor(self, array):
        shape = (c_int64 * array.ndim)(*array.shape)
        tensor = self.new("TF_AllocateTensor", CODES[array.dtype.name], shape, array.ndim, c_size_t(array.nbytes))
        ctypes.memmove(self.new("TF_TensorData", tensor), array.tobytes(), array.nbytes)
        return tensor

    def array(self, tensor):
        shape = [self.call("TF_Dim", c_int64, tensor, axis) for axis in range(self.call("TF_NumDims", c_int, tensor))]
        data = ctypes.string_at(self.new("TF_TensorData", tensor), self.call("TF_TensorByteSize", c_size_t, tensor))
        return np.frombuffer(data, DTYPES[self.call("TF_TensorType", c_int, tensor)]).reshape(shape)


if __name__ == "__main__":
    file, runtime, results = Path(sys.argv[1]), Runtime(), []
    for job in pickle.loads(file.read_bytes()):
        try:
            results.append(runtime.play(*job))
        except RuntimeError as error:
            results.append(str(error))
    assert "tensorflow" not in sys.modules
    file.write_bytes(pickle.dumps(results))
