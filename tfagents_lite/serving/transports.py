"""How a client reaches a server. Both transports give the same arrays and the same errors."""

import http.client
import json
from typing import Any
from urllib.parse import SplitResult, quote

import numpy as np

from tfagents_lite import checks
from tfagents_lite.serving.protocol import Spec

Arrays = dict[str, np.ndarray]
Specs = dict[str, Spec]

_DTYPES = {"DT_HALF": "float16", "DT_FLOAT": "float32", "DT_DOUBLE": "float64"}


def _specs(signatures: dict[str, Any], signature_name: str) -> tuple[Specs, Specs]:
    """The inputs and outputs of one signature, from the JSON form of the metadata."""
    if signature_name not in signatures:
        raise ValueError(f"The model has no signature {signature_name!r}: it was not written by agent.export.")

    def spec(info: dict[str, Any]) -> Spec:
        dtype = np.dtype(_DTYPES.get(info["dtype"], info["dtype"].removeprefix("DT_").lower()))
        return Spec(dtype, tuple(int(dim["size"]) for dim in info["tensor_shape"]["dim"][1:]))

    inputs, outputs = (signatures[signature_name][side] for side in ("inputs", "outputs"))
    return {name: spec(x) for name, x in inputs.items()}, {name: spec(x) for name, x in outputs.items()}


class Rest:
    def __init__(self, url: SplitResult, name: str, version: int | None, signature_name: str, timeout: float) -> None:
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._url, self._connection = url.geturl(), kind(url.netloc, timeout=timeout)
        self._path = f"{url.path.rstrip('/')}/v1/models/{quote(name, safe='')}"
        self._path += "" if version is None else f"/versions/{version}"
        self._signature_name = signature_name

    def specs(self) -> tuple[Specs, Specs]:
        metadata = self._request("GET", "/metadata", None)["metadata"]
        return _specs(metadata["signature_def"]["signature_def"], self._signature_name)

    def predict(self, inputs: Arrays, wanted: Specs) -> Arrays:
        request = {"signature_name": self._signature_name, "inputs": {k: v.tolist() for k, v in inputs.items()}}
        outputs = self._request("POST", ":predict", json.dumps(request).encode())["outputs"]
        return {name: np.array(outputs[name], spec.dtype) for name, spec in wanted.items()}

    def close(self) -> None:
        self._connection.close()

    def _request(self, method: str, suffix: str, body: bytes | None) -> Any:
        reused = self._connection.sock is not None
        try:
            self._connection.request(method, self._path + suffix, body, {"Content-Type": "application/json"})
            response = self._connection.getresponse()
            reply = response.read()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if reused and isinstance(error, ConnectionError):  # The server had closed an idle connection.
                return self._request(method, suffix, body)
            raise ConnectionError(f"No answer from {self._url}: {error}") from None
        if response.status == 200:
            return json.loads(reply)
        is_json = response.headers.get_content_type() == "application/json"
        message = json.loads(reply).get("error") if is_json else response.reason
        raise (ValueError if response.status < 500 else ConnectionError)(f"{self._url} ({response.status}): {message}")


class Grpc:
    def __init__(self, url: SplitResult, name: str, version: int | None, signature_name: str, timeout: float) -> None:
        self._grpc = checks.require("grpc", "serve")
        stubs = checks.require("tensorflow_serving.apis.prediction_service_pb2_grpc", "serve")
        # Like the REST transport, it goes straight to the server, whatever proxy the environment names.
        self._channel = self._grpc.insecure_channel(url.netloc, [("grpc.enable_http_proxy", 0)])
        self._url, self._stub, self._timeout = url.geturl(), stubs.PredictionServiceStub(self._channel), timeout
        self._model_spec: dict[str, Any] = {"name": name, "signature_name": signature_name}
        if version is not None:
            self._model_spec["version"] = {"value": version}
        self._request: Any = None

    def specs(self) -> tuple[Specs, Specs]:
        from google.protobuf.json_format import MessageToDict
        from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap

        self._request = None
        request = GetModelMetadataRequest(model_spec=self._model_spec, metadata_field=["signature_def"])
        packed = self._call(self._stub.GetModelMetadata, request).metadata["signature_def"]
        signatures = MessageToDict(SignatureDefMap.FromString(packed.value), preserving_proto_field_name=True)
        return _specs(signatures["signature_def"], self._model_spec["signature_name"])

    def predict(self, inputs: Arrays, wanted: Specs) -> Arrays:
        import tensorflow as tf
        from tensorflow_serving.apis.predict_pb2 import PredictRequest

        if self._request is None:  # Until the signature is read again, only the values change.
            protos = {
                name: {
                    "dtype": tf.as_dtype(x.dtype).as_datatype_enum,
                    "tensor_shape": tf.TensorShape(x.shape).as_proto(),
                }
                for name, x in inputs.items()
            }
            self._request = PredictRequest(model_spec=self._model_spec, inputs=protos, output_filter=wanted)
        for name, array in inputs.items():
            self._request.inputs[name].tensor_content = array.tobytes()
        outputs = self._call(self._stub.Predict, self._request).outputs
        return {name: tf.make_ndarray(outputs[name]) for name in wanted}

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=self._timeout)
        except self._grpc.RpcError as error:
            code = error.code().name
            refused = code in ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED")
            raise (ValueError if refused else ConnectionError)(f"{self._url} ({code}): {error.details()}") from None
