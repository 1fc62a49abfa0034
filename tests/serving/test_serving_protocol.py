"""TensorFlow Serving's protocol, from a plain HTTP client and the official gRPC stubs.

Every test runs against the embedded server, and against `tensorflow_model_server` if that is on the PATH.
The wording of errors is the embedded server's own, except where the model itself refuses.
"""

import contextlib
import json
import shutil
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import catalog
import grpc
import gymnasium as gym
import numpy as np
import probes
import pytest
import requests
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, Tuple, flatten
from gymnasium.vector.utils import iterate
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from tfagents_lite.serving import Client, Server

ROWS = [[0.5, -1, 0.25], [-0.75, 0.125, 1]]
NESTED = Dict({"Cell": Discrete(5, start=2), "rest": Tuple([Box(0, 255, (2,), np.uint8), Box(0, 1, (), np.float64)])})
MIXED = Dict({"mask": Discrete(3, start=-1), "Push it": Tuple([Box(100, 200, (2,)), Box(0, 1, ())])})


class NestedMasked(probes.AnySpaces):
    def __init__(self):
        super().__init__(NESTED, MIXED, length=6, reward=lambda action: float(action["mask"]) + 2)

    def action_masks(self):
        return np.int8([self.elapsed % 2, 1 - self.elapsed % 2, 1])


MODELS = {
    "plain": (lambda: probes.AnySpaces(Box(-1, 1, (3,)), Discrete(4, start=1)), {}),
    "rich": (NestedMasked, {"memory": "lstm", "previous_action_reward": True, "action_mask": True}),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    result = {}
    for name, (make_env, arguments) in MODELS.items():
        agent = catalog.fitted("PPO", make_env, steps=4, rollout_steps=2, **arguments)
        agent.policy.actor.layers[-1].kernel.assign(100 * agent.policy.actor.layers[-1].kernel)
        result[name] = agent, Path(agent.export(tmp_path_factory.mktemp(name))).parent
    return result


@contextlib.contextmanager
def model_server(directory, name):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        rest, rpc = first.getsockname()[1], second.getsockname()[1]
    flags = {"model_name": name, "model_base_path": directory, "rest_api_port": rest, "port": rpc}
    with subprocess.Popen(["tensorflow_model_server", *(f"--{k}={v}" for k, v in flags.items())]) as process:
        try:
            for _ in range(300):
                time.sleep(0.1)
                with contextlib.suppress(requests.ConnectionError):
                    if "AVAILABLE" in requests.get(f"http://127.0.0.1:{rest}/v1/models/{name}").text:
                        break
            yield SimpleNamespace(url=f"http://127.0.0.1:{rest}", grpc_url=f"grpc://127.0.0.1:{rpc}")
        finally:
            process.terminate()


@pytest.fixture(scope="module", params=["embedded", "tensorflow_model_server"])
def servers(request):
    embedded = request.param == "embedded"
    if not embedded and not shutil.which(request.param):
        pytest.skip("tensorflow_model_server is not on the PATH.")
    result = {}
    with contextlib.ExitStack() as stack:
        http = stack.enter_context(requests.Session())
        http.trust_env = False
        for name, (agent, directory) in request.getfixturevalue("exported").items():
            started = Server(directory, name, port=0, grpc_port=0) if embedded else model_server(directory, name)
            server = stack.enter_context(started)
            channel = grpc.insecure_channel(server.grpc_url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)])
            stub = prediction_service_pb2_grpc.PredictionServiceStub(stack.enter_context(channel))
            model = f"{server.url}/v1/models/{name}"
            result[name] = SimpleNamespace(
                agent=agent,
                directory=directory,
                server=server,
                embedded=embedded,
                http=http,
                model=model,
                channel=channel,
                stub=stub,
            )
        yield result


@pytest.fixture
def plain(servers):
    return servers["plain"]


def assert_refused(served, response, status, wording):
    assert response.status_code == status
    assert list(response.json()) == ["error"]
    assert wording in response.json()["error"] or not served.embedded
    assert served.http.get(served.model).ok


@pytest.mark.parametrize("version", ["", "/versions/1"])
def test_status_and_metadata(plain, version):
    status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert plain.http.get(plain.model + version).json() == {"model_version_status": [status]}
    metadata = plain.http.get(f"{plain.model}{version}/metadata").json()
    assert metadata["model_spec"] == {"name": "plain", "signature_name": "", "version": "1"}
    signature = metadata["metadata"]["signature_def"]["signature_def"]["sample"]
    assert signature["inputs"]["observation"]["dtype"] == "DT_FLOAT"
    assert [dim["size"] for dim in signature["inputs"]["observation"]["tensor_shape"]["dim"]] == ["-1", "3"]


@pytest.mark.parametrize("instances", [ROWS, [{"observation": row} for row in ROWS]])
def test_rows(plain, instances):
    rows = plain.http.post(f"{plain.model}:predict", json={"instances": instances}).json()["predictions"]
    assert [row["action"] for row in rows] == list(plain.agent.predict(ROWS))
    np.testing.assert_allclose([row["value"] for row in rows], plain.agent.estimates(ROWS)["value"], atol=1e-5)


@pytest.mark.parametrize("inputs", [ROWS, {"observation": ROWS}, {"observation": ROWS, "ignored": 1}])
def test_columns(plain, inputs):
    outputs = plain.http.post(f"{plain.model}/versions/1:predict", json={"inputs": inputs}).json()["outputs"]
    assert outputs["action"] == list(plain.agent.predict(ROWS))
    np.testing.assert_allclose(outputs["probabilities"], plain.agent.estimates(ROWS)["probabilities"], atol=1e-5)


def test_signature_name(plain):
    def actions(name):
        body = {"signature_name": name, "inputs": ROWS[:1] * 2000}
        return set(plain.http.post(f"{plain.model}:predict", json=body).json()["outputs"]["action"])

    assert len(actions("serving_default")) == 1
    assert actions("sample") == {1, 2, 3, 4}


def example_request(served):
    return json.loads((served.directory / "1/assets.extra/policy.json").read_text())["example_request"]


@pytest.mark.parametrize("name", MODELS)
def test_the_example_request_works(servers, name):
    served = servers[name]
    assert len(served.http.post(f"{served.model}:predict", json=example_request(served)).json()["predictions"]) == 1


@pytest.mark.parametrize(
    ("body", "wording"),
    [
        (b"", "not valid JSON"),
        (b'{"instances": [[1, 2', "not valid JSON"),
        (b'{"instances": "\xff"}', "not valid JSON"),
        (b"[[1, 2, 3]]", '"instances" or "inputs"'),
        (b'{"instances": [[1, 2, 3]], "inputs": [[1, 2, 3]]}', '"instances" or "inputs"'),
        (b'{"instances": 3}', "must be a list"),
        (b'{"instances": []}', "batch size is 0"),
        (b'{"inputs": 3}', "batch axis first"),
        (b'{"instances": [{"obs": [1, 2, 3]}]}', "'observation' (float32 of shape [batch, 3]) is missing"),
        (b'{"instances": [{"observation": [1, 2, 3], "state": 1}]}', "'state' is not an input"),
        (b'{"instances": [1, 2, 3]}', "axis 1 is missing"),
        (b'{"instances": [[1]]}', "axis 1 has size 1"),
        (b'{"instances": [[1, 2, 3], [1, 2]]}', "axis 1 has size 2"),
        (b'{"instances": [[[1], [2], [3]]]}', "too many axes"),
        (b'{"instances": [[1, "2", 3]]}', "holds a string"),
        (b'{"instances": [[1, true, 3]]}', "holds a bool"),
        (b'{"instances": [[1, null, 3]]}', "holds null"),
        (b'{"instances": [[1, NaN, 3]]}', "observation holds a value that is not finite"),
        (b'{"instances": [[1, -Infinity, 3]]}', "not finite"),
        (b'{"instances": [[1, 1e39, 3]]}', "not finite"),
        (b'{"instances": [[1, 2, 3]], "signature_name": "best"}', "'best' not found"),
        (b'{"instances": [[1, 2, 3]], "signature_name": []}', "must be a string"),
    ],
)
def test_bad_bodies(plain, body, wording):
    assert_refused(plain, plain.http.post(f"{plain.model}:predict", data=body), 400, wording)


@pytest.mark.parametrize(
    ("change", "wording"),
    [
        ({"observation_cell": [2.0]}, "holds a float"),
        ({"observation_cell": [1]}, "not in Discrete(5, start=2)"),
        ({"observation_cell": [10**30]}, "out of range for int64"),
        ({"action_mask": [[1, 0, 1]]}, "holds an integer"),
        ({"action_mask": [[False] * 3]}, "allows no action"),
        ({"reward": [0, 0]}, "different batch sizes"),
        ({"reward": [float("nan")]}, "reward holds a value that is not finite"),
    ],
)
def test_bad_values(servers, change, wording):
    rich = servers["rich"]
    inputs = {name: [value] for name, value in example_request(rich)["instances"][0].items()} | change
    assert_refused(rich, rich.http.post(f"{rich.model}:predict", data=json.dumps({"inputs": inputs})), 400, wording)


@pytest.mark.parametrize("suffix", ["", "/metadata", ":predict"])
@pytest.mark.parametrize(("unknown", "wording"), [("er", "'plainer'"), ("/versions/7", "7")])
def test_unknown_model_or_version(plain, unknown, wording, suffix):
    body = {"instances": ROWS} if suffix == ":predict" else None
    response = plain.http.request("POST" if body else "GET", plain.model + unknown + suffix, json=body)
    assert_refused(plain, response, 404, wording)


def test_wrong_method(plain):
    assert_refused(plain, plain.http.get(f"{plain.model}:predict"), 400, "Malformed request")


def predict_request(tensor=None, key="observation", **model_spec):
    tensor = tf.make_tensor_proto(ROWS, tf.float32) if tensor is None else tensor
    return PredictRequest(model_spec={"name": "plain"} | model_spec, inputs={key: tensor})


def test_grpc_predict(plain):
    response = plain.stub.Predict(predict_request(version={"value": 1}))
    assert (response.model_spec.version.value, response.model_spec.signature_name) == (1, "serving_default")
    assert list(response.outputs["action"].int64_val) == list(plain.agent.predict(ROWS))
    probabilities = tf.make_ndarray(response.outputs["probabilities"])
    np.testing.assert_allclose(probabilities, plain.agent.estimates(ROWS)["probabilities"], atol=1e-5)

    request = predict_request(signature_name="sample")
    request.output_filter.append("action")
    assert list(plain.stub.Predict(request).outputs) == ["action"]


def test_grpc_metadata_and_status(plain):
    request = metadata_pb2.GetModelMetadataRequest(model_spec={"name": "plain"}, metadata_field=["signature_def"])
    signatures = metadata_pb2.SignatureDefMap()
    assert plain.stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def["serving_default"].outputs) == {"action", "value", "probabilities"}

    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "plain"})
    (status,) = model_service_pb2_grpc.ModelServiceStub(plain.channel).GetModelStatus(request).model_version_status
    assert (status.version, status.state) == (1, status.AVAILABLE)


def asking_twice():
    request = predict_request()
    request.output_filter.extend(["action", "action"])
    return request


def cut_short():
    tensor = tf.make_tensor_proto(np.float32(ROWS))
    tensor.tensor_content = tensor.tensor_content[:-4]
    return tensor


@pytest.mark.parametrize(
    ("message", "code", "wording"),
    [
        (predict_request(name="other"), "NOT_FOUND", "'other'"),
        (predict_request(version={"value": 7}), "NOT_FOUND", "not 7"),
        (predict_request(name=""), "INVALID_ARGUMENT", "must name a model"),
        (predict_request(signature_name="best"), "FAILED_PRECONDITION", "'best'"),
        (asking_twice(), "INVALID_ARGUMENT", "duplicate"),
        (predict_request(key="obs"), "INVALID_ARGUMENT", "'observation'"),
        (predict_request(tf.make_tensor_proto(ROWS, tf.float64)), "INVALID_ARGUMENT", "DT_DOUBLE"),
        (predict_request(tf.make_tensor_proto([[1.0]])), "INVALID_ARGUMENT", "has shape [1, 1]"),
        (predict_request(tf.make_tensor_proto([[1, np.nan, 3]])), "INVALID_ARGUMENT", "not finite"),
        (predict_request(cut_short()), "INVALID_ARGUMENT", "do not fit its shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grpc_errors(plain, message, code, wording):
    with pytest.raises(grpc.RpcError) as caught:
        plain.stub.Predict(message)
    assert caught.value.code().name == code
    assert wording in caught.value.details() or not plain.embedded
    assert plain.stub.Predict(predict_request()).outputs


both_transports = pytest.mark.parametrize("url", ["url", "grpc_url"])


@both_transports
def test_two_interleaved_clients_each_play_as_an_actor(servers, url):
    rich = servers["rich"]

    def play(seed):
        env, actor = NestedMasked(), rich.agent.actor()
        with Client(getattr(rich.server, url), "rich", action_space=MIXED) as client:
            for episode in range(2):
                (observation, _), reward, over = env.reset(seed=seed + episode), 9.0, False
                actor.reset(), client.reset()
                while not over:
                    with pytest.raises(ValueError, match="allows no action"):
                        client(observation, reward, [0, 0, 0])
                    ours, theirs = (play(observation, reward, env.action_masks()) for play in (actor, client))
                    tf.nest.assert_same_structure(ours, theirs)
                    for mine, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
                        assert type(mine) is type(other)
                        np.testing.assert_allclose(other, mine, rtol=1e-5, atol=1e-5, strict=True)
                    observation, reward, over, _, _ = env.step(theirs)
                    yield

    assert len(list(zip(play(0), play(10), strict=True))) == 12


@both_transports
@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_a_client_plays_a_vector_env_as_one_actor_for_each_row_would(servers, url):
    rich = servers["rich"]
    envs, actors = gym.vector.SyncVectorEnv([NestedMasked] * 3), [rich.agent.actor() for _ in range(3)]
    (observations, _), rewards = envs.reset(seed=0), np.full(3, 9.0)
    with Client(getattr(rich.server, url), "rich", action_space=MIXED) as client:
        for step in range(4):
            masks = envs.call("action_masks")
            actions = client(observations, rewards, masks)
            rows = zip(iterate(envs.observation_space, observations), iterate(envs.action_space, actions), strict=True)
            for row, (observation, action) in enumerate(rows):
                expected = actors[row](observation, rewards[row], masks[row])
                np.testing.assert_allclose(flatten(MIXED, action), flatten(MIXED, expected), rtol=1e-5, atol=1e-5)
            observations, rewards, *_ = envs.step(actions)
            client.reset(np.arange(3) == step % 3)
            actors[step % 3].reset()
        with pytest.raises(ValueError, match="holds 3 episodes, not 1"):
            client(NESTED.sample(), action_mask=[1, 1, 1])
        with pytest.raises(ValueError, match="one bool for each row"):
            client.reset([0, 2])


@both_transports
def test_client_of_a_plain_model(plain, url):
    address = getattr(plain.server, url)
    with Client(address, "plain", version=1) as client:
        assert [repr(client(row)) for row in ROWS] == [repr(plain.agent.predict(row)) for row in ROWS]
        np.testing.assert_array_equal(client(ROWS), plain.agent.predict(ROWS), strict=True)
        assert (client(ROWS[:1]).shape, client.last_version) == ((1,), 1)
        for arguments, wording in [
            (([ROWS],), "has shape"),
            (([0, np.nan, 0],), "not finite"),
            ((ROWS[0], 0, [1]), "mask"),
        ]:
            with pytest.raises(ValueError, match=wording):
                client(*arguments)
    with Client(address, "plain", deterministic=False) as client:
        assert len({client([0, 0, 0]) for _ in range(60)}) > 1
    with pytest.raises(ValueError, match="not found"):
        Client(address, "other")


def test_client_errors(servers):
    with pytest.raises(ValueError, match="url must be like"):
        Client("localhost:8501", "rich")
    with pytest.raises(ValueError, match="pass action_space="):
        Client(servers["rich"].server.url, "rich")
    with Client(servers["rich"].server.url, "rich", action_space=MIXED) as client:
        with pytest.raises(ValueError, match="needs action_mask"):
            client(NESTED.sample())
        with pytest.raises(ValueError, match="observation_cell holds a value that is not int64"):
            client(NESTED.sample() | {"Cell": 2.5}, action_mask=[1, 1, 1])
