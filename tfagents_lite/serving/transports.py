"""How a client reaches a server. Both transports give the same arrays and the same errors.

Each call takes the version to ask, or None for the newest. It also returns the version that answered, if the server
says. Both may name an `other` signature than the client's own.
"""

import http.client
import json
from typing import Any
from urllib.parse import SplitResult, quote

import numpy as np

from tfagents_lite import checks
from tfagents_lite.serving.protocol import DESCRIBE, VERSION_HEADER, Arrays, NotFound, Spec, from_base64

Specs = dict[str, Spec]
Signature = tuple[Specs, Specs]
"""A model's inputs and outputs."""

_DTYPES = {"DT_HALF": "float16", "DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_STRING": "object"}


def _specs(signatures: dict[str, Any], signature_name: str) -> Signature:
    """Reads the JSON form of the metadata."""
    if signature_name not in signatures:
        raise ValueError(f"The model has no signature {signature_name!r}: it was not written by agent.export.")

    def spec(info: dict[str, Any]) -> Spec:
        dtype = np.dtype(_DTYPES.get(info["dtype"], info["dtype"].removeprefix("DT_").lower()))
        return Spec(dtype, tuple(int(dim["size"]) for dim in info["tensor_shape"]["dim"][1:]))

    inputs, outputs = (signatures[signature_name][side] for side in ("inputs", "outputs"))
    return {name: spec(x) for name, x in inputs.items()}, {name: spec(x) for name, x in outputs.items()}


def describe(transport: Any, version: int | None) -> tuple[dict[str, Any], int | None]:
    wanted = {"spaces": Spec(np.dtype(object), ())}
    answer, answered = transport.predict(version, {"rows": np.zeros(1, np.int32)}, wanted, DESCRIBE)
    return json.loads(answer["spaces"][0]), answered


class Rest:
    def __init__(self, url: SplitResult, name: str, signature_name: str, timeout: float) -> None:
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._url, self._connection = url.geturl(), kind(url.netloc, timeout=timeout)
        self._path = f"{url.path.rstrip('/')}/v1/models/{quote(name, safe='')}"
        self._signature_name = signature_name

    def specs(self, version: int | None, other: str = "") -> tuple[Signature, int | None]:
        reply, _ = self._request("GET", version, "/metadata", None)
        answered = reply.get("model_spec", {}).get("version")
        specs = _specs(reply["metadata"]["signature_def"]["signature_def"], other or self._signature_name)
        return specs, int(answered) if answered else version

    def predict(self, version: int | None, inputs: Arrays, wanted: Specs, other: str = "") -> tuple[Arrays, int | None]:
        columns = {name: array.tolist() for name, array in inputs.items()}
        request = {"signature_name": other or self._signature_name, "inputs": columns}
        reply, answered = self._request("POST", version, ":predict", json.dumps(request).encode())
        outputs = reply["outputs"]
        outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(wanted, outputs)  # A single one has no name.
        return {name: np.array(outputs[name], spec.dtype) for name, spec in wanted.items()}, answered

    def close(self) -> None:
        self._connection.close()

    def _request(self, method: str, version: int | None, suffix: str, body: bytes | None) -> tuple[Any, int | None]:
        path = self._path + ("" if version is None else f"/versions/{version}") + suffix
        reused = self._connection.sock is not None
        try:
            self._connection.request(method, path, body, {"Content-Type": "application/json"})
            response = self._connection.getresponse()
            reply = response.read()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if reused and isinstance(error, ConnectionError):  # The server had closed an idle connection.
                return self._request(method, version, suffix, body)
            raise ConnectionError(f"No answer from {self._url}: {error}") from None
        if response.status == 200:
            answered = response.headers.get(VERSION_HEADER, "")
            return json.loads(reply, object_hook=from_base64), int(answered) if answered.isdecimal() else version
        is_json = response.headers.get_content_type() == "application/json"
        message = json.loads(reply).get("error") if is_json else response.reason
        kind = NotFound if response.status == 404 else ValueError if response.status < 500 else ConnectionError
        raise kind(f"{self._url} ({response.status}): {message}")


def _version_of(reply: Any, asked: int | None) -> int | None:
    return reply.model_spec.version.value if reply.model_spec.HasField("version") else asked


class Grpc:
    def __init__(self, url: SplitResult, name: str, signature_name: str, timeout: float) -> None:
        self._grpc = checks.require("grpc", "serve")
        stubs = checks.require("tensorflow_serving.apis.prediction_service_pb2_grpc", "serve")
        # Like the REST transport, it goes straight to the server, whatever proxy the environment names.
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self._channel = self._grpc.insecure_channel(url.netloc, options)
        self._url, self._stub, self._timeout = url.geturl(), stubs.PredictionServiceStub(self._channel), timeout
        self._name, self._signature_name = name, signature_name

    def specs(self, version: int | None, other: str = "") -> tuple[Signature, int | None]:
        from google.protobuf.json_format import MessageToDict
        from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap

        request = GetModelMetadataRequest(model_spec=self._model_spec(version), metadata_field=["signature_def"])
        reply = self._call(self._stub.GetModelMetadata, request)
        packed = reply.metadata["signature_def"]
        signatures = MessageToDict(SignatureDefMap.FromString(packed.value), preserving_proto_field_name=True)
        return _specs(signatures["signature_def"], other or self._signature_name), _version_of(reply, version)

    def predict(self, version: int | None, inputs: Arrays, wanted: Specs, other: str = "") -> tuple[Arrays, int | None]:
        import tensorflow as tf
        from tensorflow_serving.apis.predict_pb2 import PredictRequest

        protos = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
        request = PredictRequest(model_spec=self._model_spec(version, other), inputs=protos, output_filter=wanted)
        reply = self._call(self._stub.Predict, request)
        outputs = {name: tf.make_ndarray(reply.outputs[name]) for name in wanted}
        for array in outputs.values():
            if array.dtype == object:
                array[:] = [label.decode() for label in array]
        return outputs, _version_of(reply, version)

    def close(self) -> None:
        self._channel.close()

    def _model_spec(self, version: int | None, other: str = "") -> dict[str, Any]:
        pinned = {} if version is None else {"version": {"value": version}}
        return {"name": self._name, "signature_name": other or self._signature_name, **pinned}

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=self._timeout)
        except self._grpc.RpcError as error:
            code = error.code().name
            refused = code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED")
            kind = NotFound if code == "NOT_FOUND" else ValueError if refused else ConnectionError
            raise kind(f"{self._url} ({code}): {error.details()}") from None
