"""TensorFlow Serving's gRPC API."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from tfagents_lite.serving import tensor_protos
from tfagents_lite.serving.names import GREEDY
from tfagents_lite.serving.protocol import MAX_BODY_BYTES, RequestError
from tfagents_lite.serving.repository import Repository


def server(repository: Repository) -> grpc.Server:
    # By default gRPC shares a port that is in use, and two servers would each get some of the requests.
    options = [("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)]
    result, service = grpc.server(ThreadPoolExecutor(4), options=options), _Service(repository)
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
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    @_rpc
    def Predict(self, request: Any) -> PredictResponse:
        version, servable = self._repository.find(*_model(request.model_spec))
        signature_name = request.model_spec.signature_name or GREEDY
        method = servable.method(signature_name)
        for name in request.output_filter:
            if name not in method.outputs:
                raise RequestError(f"{name[:80]!r} is not an output. The outputs are {method.outputs}.")
        outputs = method(tensor_protos.read(request.inputs, method.inputs))
        response = PredictResponse()
        response.model_spec.name, response.model_spec.signature_name = self._repository.name, signature_name
        response.model_spec.version.value = version
        for name in set(request.output_filter) or outputs:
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
