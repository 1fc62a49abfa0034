"""Arrays as the `TensorProto`s of Serving's gRPC protocol."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.types_pb2 import DataType

from tfagents_lite.serving.protocol import (
    MAX_BODY_BYTES,
    MAX_LABEL_BYTES,
    RequestError,
    Spec,
    TooLarge,
    check_batch,
    check_names,
)

_FIELDS = {
    np.float16: "half_val",
    np.float32: "float_val",
    np.float64: "double_val",
    np.int64: "int64_val",
    np.uint32: "uint32_val",
    np.uint64: "uint64_val",
    np.bool_: "bool_val",
    np.object_: "string_val",
}


def fill(proto: TensorProto, array: np.ndarray) -> None:
    """Uses the typed fields, as Serving does: clients read `float_val` directly."""
    proto.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    values = array.view(np.uint16) if array.dtype == np.float16 else array
    getattr(proto, _FIELDS.get(array.dtype.type, "int_val")).extend(values.ravel().tolist())


def read(protos: Mapping[str, TensorProto], specs: Mapping[str, Spec]) -> dict[str, np.ndarray]:
    """Checks shapes first: a proto may hold one value and ask for it to be repeated to any size."""
    check_names(protos, specs)
    sizes = {}
    for name, spec in specs.items():
        proto = protos[name]
        if proto.dtype != tf.as_dtype(spec.dtype).as_datatype_enum:
            given = DataType.Name(proto.dtype) if proto.dtype in DataType.values() else proto.dtype
            raise RequestError(f"The input {name!r} must be {spec}, but has the wrong type, {given}.")
        shape = [dim.size for dim in proto.tensor_shape.dim[: len(spec.shape) + 8]]
        if not shape or tuple(shape[1:]) != spec.shape:
            raise RequestError(f"The input {name!r} must be {spec}, but has shape {shape}.")
        if max(map(len, proto.string_val), default=0) > MAX_LABEL_BYTES:
            raise TooLarge(f"The input {name!r} holds a label of more than {MAX_LABEL_BYTES:,} bytes.")
        sizes[name] = shape[0]
    check_batch(sizes)
    if sum(sizes[name] * math.prod(spec.shape) * spec.dtype.itemsize for name, spec in specs.items()) > MAX_BODY_BYTES:
        raise TooLarge(f"The inputs take more than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    arrays = {}
    for name in specs:
        try:
            arrays[name] = tf.make_ndarray(protos[name])
        except (ValueError, OverflowError) as error:
            raise RequestError(f"The values of the input {name!r} do not fit its shape and dtype: {error}") from None
    return arrays
