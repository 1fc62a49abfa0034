"""TensorFlow Serving's gRPC API."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.types_pb2 import DataType
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from tfagents_lite.serving import protocol
from tfagents_lite.serving.metrics import Metrics
from tfagents_lite.serving.protocol import MAX_BODY_BYTES, MAX_LABEL_BYTES, Arrays, RequestError, Spec, TooLarge
from tfagents_lite.serving.repository import Repository

_THREADS = 256
"""A call holds one while its message arrives, so there are many. They are made as they are needed."""
_RUNS_AT_ONCE = 4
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


def server(repository: Repository, metrics: Metrics) -> grpc.Server:
    # By default gRPC shares a port that is in use, and two servers would each get some of the requests.
    options = [("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)]
    result, service = grpc.server(ThreadPoolExecutor(_THREADS), options=options), _Service(repository, metrics)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, result)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(service, result)
    return result


def _rpc(answer: Callable[[Any, Any], Any]) -> Callable[[Any, Any, grpc.ServicerContext], Any]:
    def method(self: Any, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return answer(self, request)
        except RequestError as error:
            context.abort(grpc.StatusCode[error.grpc_status], str(error))

    return method


def _model(model_spec: Any) -> tuple[str, int | None]:
    if not model_spec.name:
        raise RequestError("Missing ModelSpec: the request must name a model.")
    if model_spec.version_label:
        raise RequestError("This server has no version labels: give a version number, or none.")
    return model_spec.name, model_spec.version.value if model_spec.HasField("version") else None


class _Service(prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer):
    def __init__(self, repository: Repository, metrics: Metrics) -> None:
        self._repository, self._metrics, self._runs = repository, metrics, threading.Semaphore(_RUNS_AT_ONCE)

    @_rpc
    def Predict(self, request: Any) -> PredictResponse:
        with self._metrics.predicting("GRPC") as prediction, self._runs:
            prediction.version, servable = self._repository.find(*_model(request.model_spec))
            signature_name = request.model_spec.signature_name or protocol.GREEDY
            method = servable.method(signature_name)
            _check_filter(request.output_filter, method.outputs)
            outputs = method(_read_tensors(request.inputs, method.inputs))
            response = PredictResponse()
            response.model_spec.name, response.model_spec.signature_name = self._repository.name, signature_name
            response.model_spec.version.value = prediction.version
            for name in request.output_filter or outputs:
                _write_tensor(response.outputs[name], outputs[name])
            return response

    @_rpc
    def GetModelMetadata(self, request: Any) -> GetModelMetadataResponse:
        version, servable = self._repository.find(*_model(request.model_spec))
        if set(request.metadata_field) != {"signature_def"}:
            raise RequestError('metadata_field must be "signature_def", the only field there is.')
        response = GetModelMetadataResponse(model_spec={"name": self._repository.name, "version": {"value": version}})
        response.metadata["signature_def"].Pack(SignatureDefMap(signature_def=servable.signature_defs))
        return response

    @_rpc
    def GetModelStatus(self, request: Any) -> Any:
        return self._repository.status(*_model(request.model_spec))


def _check_filter(wanted: Sequence[str], outputs: list[str]) -> None:
    for place, name in enumerate(wanted):
        if name not in outputs:
            raise RequestError(f"{name[:80]!r} is not an output. The outputs are {outputs}.")
        if name in wanted[:place]:
            raise RequestError(f"output_filter has a duplicate, {name!r}, which TensorFlow Serving refuses.")


def _write_tensor(proto: TensorProto, array: np.ndarray) -> None:
    """Uses the typed fields, as Serving does and `tf.make_tensor_proto` does not: clients read `float_val`."""
    proto.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    values = array.view(np.uint16) if array.dtype == np.float16 else array
    getattr(proto, _FIELDS.get(array.dtype.type, "int_val")).extend(values.ravel().tolist())


def _read_tensors(protos: Mapping[str, TensorProto], specs: Mapping[str, Spec]) -> Arrays:
    """Checks shapes first: a proto may hold one value and ask for it to be repeated to any size."""
    protocol.check_names(protos, specs)
    shapes = {}
    for name, spec in specs.items():
        proto = protos[name]
        if proto.dtype != tf.as_dtype(spec.dtype).as_datatype_enum:
            given = DataType.Name(proto.dtype) if proto.dtype in DataType.values() else proto.dtype
            raise RequestError(f"The input {name!r} must be {spec}, but has the wrong type, {given}.")
        shape = [dim.size for dim in proto.tensor_shape.dim[: len(spec.shape) + 8]]
        row = (max(shape[1], 0), *spec.shape[1:]) if spec.is_list and len(shape) > 1 else spec.shape
        if not shape or tuple(shape[1:]) != row:
            raise RequestError(f"The input {name!r} must be {spec}, but has shape {shape}.")
        if max(map(len, proto.string_val), default=0) > MAX_LABEL_BYTES:
            raise TooLarge(f"The input {name!r} holds a label of more than {MAX_LABEL_BYTES:,} bytes.")
        if spec.is_list:
            protocol.check_padded(name, shape, spec.dtype)
        shapes[name] = shape
    protocol.check_batch({name: shape[0] for name, shape in shapes.items()})
    if sum(math.prod(shapes[name]) * spec.dtype.itemsize for name, spec in specs.items()) > MAX_BODY_BYTES:
        raise TooLarge(f"The inputs take more than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    arrays = {}
    for name in specs:
        try:
            arrays[name] = tf.make_ndarray(protos[name])
        except (ValueError, OverflowError) as error:
            raise RequestError(f"The values of the input {name!r} do not fit its shape and dtype: {error}") from None
    return arrays
