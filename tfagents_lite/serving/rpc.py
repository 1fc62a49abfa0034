"""TensorFlow Serving's gRPC API."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from tfagents_lite.serving import tensor_protos
from tfagents_lite.serving.metrics import Metrics
from tfagents_lite.serving.names import GREEDY
from tfagents_lite.serving.protocol import MAX_BODY_BYTES, RequestError
from tfagents_lite.serving.repository import Repository
from tfagents_lite.serving.servable import Servable

_THREADS = 256
"""A call holds one while its message arrives, so there are many. They are made as they are needed."""
_RUNS_AT_ONCE = 4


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
            return self._predict(request, prediction.version, servable)

    def _predict(self, request: Any, version: int, servable: Servable) -> PredictResponse:
        signature_name = request.model_spec.signature_name or GREEDY
        method, wanted = servable.method(signature_name), set()
        for name in request.output_filter:
            if name not in method.outputs:
                raise RequestError(f"{name[:80]!r} is not an output. The outputs are {method.outputs}.")
            if name in wanted:
                raise RequestError(f"output_filter has a duplicate, {name!r}, which TensorFlow Serving refuses.")
            wanted.add(name)
        outputs = method(tensor_protos.read(request.inputs, method.inputs))
        response = PredictResponse()
        response.model_spec.name, response.model_spec.signature_name = self._repository.name, signature_name
        response.model_spec.version.value = version
        for name in wanted or outputs:
            tensor_protos.fill(response.outputs[name], outputs[name])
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
