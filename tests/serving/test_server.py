"""What is the embedded server's own: version changes, limits, start-up and the command."""

import base64
import gzip
import http.client
import json
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from prometheus_client.parser import text_string_to_metric_families
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.serving import Client, Server
from tfagents_lite.serving import server as server_module
from tfagents_lite.serving.protocol import MAX_BATCH, MAX_BODY_BYTES


def exported(directory, observation_space, action_space, **arguments):
    agent = rl.PPO(seed=0, hidden_units=(), **arguments)
    agent.build_from_config(EnvSpaces(observation_space, action_space).to_json())
    return Path(agent.export(directory))


@pytest.fixture(scope="module")
def always(tmp_path_factory):
    """Two versions, each with only one action: `always[1]` and `always[2]`."""
    return {n: exported(tmp_path_factory.mktemp("model"), Box(-1, 1, (2,)), Discrete(1, start=n)) for n in (1, 2)}


@pytest.fixture
def base(always, tmp_path):
    shutil.copytree(always[1], tmp_path / "model/1")
    return tmp_path / "model"


@pytest.fixture
def server(base, monkeypatch):
    monkeypatch.setattr(server_module, "_POLL_SECONDS", 0.05)
    with Server(base, port=0, grpc_port=0) as running:
        yield running


def publish(version, target, spoil=lambda folder: None):
    draft = shutil.copytree(version, target.with_name("draft"))
    spoil(draft)
    draft.rename(target)


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)


def send(server, suffix="", body=None, headers=None):
    connection = connect(server)
    try:
        connection.request("GET" if body is None else "POST", f"/v1/models/{server.name}{suffix}", body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def states(server):
    return {int(entry["version"]): entry["state"] for entry in send(server)[1]["model_version_status"]}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_new_version_drops_no_request_and_the_old_one_is_freed(server, base, always):
    old_session = weakref.ref(server._repository.find("model", None)[1].method("")._run._session)
    stop, started = threading.Event(), threading.Barrier(5, timeout=60)

    def ask(url):
        with Client(url, "model") as client:
            actions = [client([0, 0])]
            started.wait()
            while actions[-1] != 2 and not stop.wait(0.002):
                actions.append(client([0, 0]))
        return actions

    with ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(ask, url) for url in 2 * [server.url, server.grpc_url]]
        try:
            started.wait()
            publish(always[2], base / "2")
            assert all(set(future.result(120)) == {1, 2} for future in asking)
        finally:
            stop.set()
    assert states(server) == {2: "AVAILABLE", 1: "END"}
    assert send(server, "/versions/1:predict", b'{"inputs": [[0, 0]]}')[0] == 404
    wait_for(lambda: old_session() is None)


@pytest.mark.parametrize(
    "file", ["saved_model.pb", "variables/variables.data-00000-of-00001", "assets.extra/tf_serving_warmup_requests"]
)
def test_a_broken_version_is_reported_and_taken_once_it_is_mended(server, base, always, file):
    publish(always[2], base / "2", lambda folder: (folder / file).write_bytes(b"spoiled" * 20))
    wait_for(lambda: states(server) == {2: "END", 1: "AVAILABLE"})
    assert send(server, "/versions/2")[1]["model_version_status"][0]["status"]["error_message"]
    with Client(server.url, "model") as client:
        assert client([0, 0]) == 1
        shutil.copy(always[2] / file, base / "2" / file)
        wait_for(lambda: client([0, 0]) == 2)


def test_removing_a_version_rolls_back_and_removing_all_changes_nothing(server, base, always):
    with Client(server.url, "model") as client:
        publish(always[2], base / "2")
        wait_for(lambda: client([0, 0]) == 2)
        shutil.rmtree(base / "2")
        wait_for(lambda: client([0, 0]) == 1)
        shutil.rmtree(base)
        time.sleep(0.2)
        assert client([0, 0]) == 1
        publish(always[2], base / "3")
        wait_for(lambda: client([0, 0]) == 2)


@pytest.mark.parametrize("url", ["url", "grpc_url"])
def test_a_pinned_client_survives_a_rollout_and_each_learns_which_version_answered(base, always, url):
    with (
        Server(base, port=0, grpc_port=0, versions=2) as server,
        Client(getattr(server, url), "model", version=1) as pinned,
        Client(getattr(server, url), "model") as newest,
    ):
        publish(always[2], base / "2")
        wait_for(lambda: newest([0, 0]) == 2)
        assert (pinned([0, 0]), pinned.last_version, newest.last_version) == (1, 1, 2)
        publish(always[1], base / "3")
        wait_for(lambda: states(server) == {3: "AVAILABLE", 2: "AVAILABLE", 1: "END"})
        with pytest.raises(ValueError, match="at version 2 and 3, not 1"):
            pinned([0, 0])


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    """As `always`, with a memory."""
    arguments = {"memory": "gru", "memory_units": 2}
    folders = {n: tmp_path_factory.mktemp("model") for n in (1, 2)}
    return {n: exported(folder, Box(-1, 1, (2,)), Discrete(1, start=n), **arguments) for n, folder in folders.items()}


@pytest.mark.parametrize("url", ["url", "grpc_url"])
def test_each_episode_with_memory_ends_on_the_version_that_began_it(remembering, tmp_path, monkeypatch, url):
    monkeypatch.setattr(server_module, "_POLL_SECONDS", 0.05)
    # The client looks for a header that is not there, as with Serving.
    monkeypatch.setattr("tfagents_lite.serving.transports.VERSION_HEADER", "X-Other")
    publish(remembering[1], tmp_path / "1")
    with Server(tmp_path, "model", port=0, grpc_port=0) as server, Client(getattr(server, url), "model") as client:
        rows = np.zeros((3, 2))
        assert client(rows).tolist() == [1, 1, 1]
        publish(remembering[2], tmp_path / "2")
        wait_for(lambda: states(server) == {2: "AVAILABLE", 1: "AVAILABLE"})
        assert client(rows).tolist() == [1, 1, 1]
        client.reset(np.array([False, True, False]))
        assert client(rows).tolist() == client(rows).tolist() == [1, 2, 1] and client.last_version == 2
        publish(remembering[1], tmp_path / "3")
        wait_for(lambda: states(server)[1] == "END")
        with pytest.raises(ValueError, match=r"Version 1 left the server during the episodes of rows \[0, 2\]"):
            client(rows)
        client.reset(np.array([True, False, True]))
        assert client(rows).tolist() == [1, 2, 1] and client.last_version == 3


def test_a_mask_that_the_model_does_not_take_is_not_ignored(server):
    status, reply = send(server, ":predict", b'{"inputs": {"observation": [[0, 0]], "action_mask": [[false]]}}')
    assert (status, "'action_mask' is not an input" in reply["error"]) == (400, True)


def test_text_travels_as_base64_where_serving_has_it_so(tmp_path):
    table = pd.DataFrame({"region": ["nörth", "south"] * 8, "plan_bytes": ["größe", "small"] * 8})
    agent = rl.BC(seed=0, hidden_units=(), run_eagerly=True)
    agent.fit(rl.Log.from_frame(table, state=["region"], action="plan_bytes"), 1, epochs=1, verbose=0)
    agent.export(tmp_path)
    plan = agent.predict({"region": "nörth"})["plan_bytes"]
    region, encoded = ({"b64": base64.b64encode(text.encode()).decode()} for text in ("nörth", plan))
    with Server(tmp_path, "plans", port=0, grpc_port=0) as server, Client(server.url, "plans") as client:
        assert client({"region": "nörth"}) == {"plan_bytes": plan}
        for instances in ([region], [{"region": region}] * MAX_BATCH, ["nörth"]):
            reply = send(server, ":predict", json.dumps({"instances": instances}))[1]
            assert reply["predictions"][-1]["plan_bytes"] == encoded
        assert send(server, ":predict", json.dumps({"inputs": [region]}))[1]["outputs"]["plan_bytes"] == [encoded]
        status, reply = send(server, ":predict", '{"inputs": [{"b64": "?"}]}')
        assert (status, "base64" in reply["error"]) == (400, True)


def test_prometheus_reads_requests_by_outcome_and_version(server, base):
    (base / "2").mkdir()
    wait_for(lambda: 2 in states(server))
    for url in (server.url, server.url, server.grpc_url):
        with Client(url, "model") as client:
            client([0, 0])
    assert (send(server, ":predict", b"{")[0], send(server, "s:predict", b"{")[0]) == (400, 404)
    with closing(connect(server)) as connection:
        connection.request("GET", "/monitoring/prometheus/metrics")
        families = list(text_string_to_metric_families(connection.getresponse().read().decode()))

    def values(name, *labels):
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert {sample.labels["model_name"] for sample in samples} == {"model"}
        return {" ".join(sample.labels[label] for label in labels): sample.value for sample in samples}

    assert values(":tensorflow:serving:request_count", "status") == {"OK": 3, "INVALID_ARGUMENT": 1, "NOT_FOUND": 1}
    assert values(":tensorflow:serving:request_latency_count", "API", "entrypoint") == {
        "predict REST": 2,
        "Predict GRPC": 1,
    }
    assert values("tfagents_lite_requests_total", "version", "status") == {"1 OK": 3, "1 INVALID_ARGUMENT": 1}
    assert values("tfagents_lite_version_available", "version") == {"1": 1, "2": 0}


def test_stalled_uploads_hold_up_nobody_and_can_still_finish(server, monkeypatch):
    monkeypatch.setattr("tfagents_lite.serving.rest._MEMORY_BYTES", 2**16)  # So that some go to disk.
    large = json.dumps({"inputs": [[0.5, 0.5]] * 3000}).encode()
    with ExitStack() as stack:
        stalled = {stack.enter_context(closing(connect(server))): sent for sent in [1, len(large) - 1] * 32}
        for connection, sent in stalled.items():
            connection.request("POST", "/v1/models/model:predict", large[:sent], {"Content-Length": len(large)})
        for body in (b'{"inputs": [[0, 0]]}', large, iter([large])):
            assert send(server, ":predict", body)[0] == 200
        for connection, sent in stalled.items():
            connection.send(large[sent:])
            assert json.load(connection.getresponse())["outputs"]["action"] == [1] * 3000


def test_an_upload_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr("tfagents_lite.serving.rest._UPLOAD_SECONDS", 0.05)
    status, reply = send(server, ":predict", b"{", {"Content-Length": "2"})
    assert (status, "did not arrive" in reply["error"]) == (400, True)


def test_a_body_that_cannot_be_decoded_gets_400_and_no_traceback(base, caplog):
    whole = gzip.compress(b'{"inputs": [[0, 0]]}')
    with Server(base, port=0, grpc_port=0) as server:
        for body, encoding in [(b"not gzip", "gzip"), (whole[:15], "gzip"), (b"x" * 10**5, "gzip"), (b"x", "deflate")]:
            with closing(connect(server)) as connection:
                headers = {"Content-Encoding": encoding, "Content-Length": str(len(body))}
                connection.request("POST", "/v1/models/model:predict", None, headers)
                send(server, "")  # Answered meanwhile, so the body arrives after its headers have been handled.
                connection.send(body)
                assert connection.getresponse().status == 400
        assert send(server, ":predict", whole, {"Content-Encoding": "gzip"})[0] == 200
    assert [record for record in caplog.records if record.exc_info] == []


def test_it_starts_from_a_run_folder_on_the_newest_version_that_works(always, tmp_path):
    shutil.copytree(always[1], tmp_path / "run/export/9")
    (tmp_path / "run/export/10").mkdir()
    with Server(tmp_path / "run", port=0, grpc_port=0) as server:
        assert (server.name, states(server)) == ("run", {10: "END", 9: "AVAILABLE"})


def test_start_up_errors_name_the_cause_and_leave_no_thread(server, base, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken/1").mkdir(parents=True)
    rest, rpc = (int(url.rsplit(":", 1)[1]) for url in (server.url, server.grpc_url))
    for directory, options, wording in [
        (tmp_path / "missing", {}, "is not a folder"),
        (tmp_path / "empty", {}, "no version"),
        (tmp_path / "broken", {}, "Version 1 is broken"),
        (base / "1", {}, "is one version"),
        (base, {"name": "a/b"}, "goes into a URL"),
        (base, {"versions": 0}, "versions must be"),
        (base, {"port": 70_000}, "port must be"),
        (base, {"port": rest}, f"REST on 127.0.0.1:{rest}"),
        (base, {"grpc_port": rpc}, f"gRPC on 127.0.0.1:{rpc}"),
    ]:
        threads = set(threading.enumerate())
        with pytest.raises((ValueError, OSError), match=wording):
            Server(directory, **{"port": 0, "grpc_port": 0} | options)
        assert set(threading.enumerate()) <= threads


def test_a_client_outlives_a_restart(base):
    with Server(base, port=0, grpc_port=0) as server:
        client = Client(server.url, "model")
    with Server(base, port=int(server.url.rsplit(":", 1)[1]), grpc_port=0):
        assert client([0, 0]) == 1
    client.close()


def test_the_largest_batch_is_answered_and_one_more_is_not(server):
    def body(rows):
        return json.dumps({"instances": [{"observation": [0.5, 0.5]}] * rows}).encode()

    assert len(send(server, ":predict", body(MAX_BATCH))[1]["predictions"]) == MAX_BATCH
    status, reply = send(server, ":predict", body(MAX_BATCH + 1))
    assert (status, "limit of 16,384" in reply["error"]) == (400, True)


@pytest.mark.parametrize(
    ("unit", "wording"),
    [(b"[", "nested deeper"), (b'{"a":', "nested deeper"), (b"[],", "batch size limit"), (b"0.5,", "batch size limit")],
)
def test_json_past_a_limit_is_refused_without_being_parsed(server, unit, wording):
    body = b'{"inputs": [' + unit * 1_000_000 + b"0]}"
    tracemalloc.start()
    try:
        status, reply = send(server, ":predict", body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (status, wording in reply["error"]) == (400, True)
    assert peak < 3 * len(body) + 3e6


def test_a_body_past_the_limit_is_refused_however_it_is_sent(server):
    too_much = b" " * (MAX_BODY_BYTES + 1)
    for body, headers in [
        (b"{}", {"Content-Length": str(len(too_much))}),
        (iter([too_much]), {}),
        (gzip.compress(too_much, 1), {"Content-Encoding": "gzip"}),
    ]:
        status, reply = send(server, ":predict", body, headers)
        assert (status, "64 MiB" in reply["error"]) == (413, True)
    assert send(server, ":predict", gzip.compress(b'{"inputs": [[0, 0]]}'), {"Content-Encoding": "gzip"})[0] == 200


def test_a_batch_of_atari_frames_fits_and_a_tensor_cannot_be_blown_up(tmp_path):
    exported(tmp_path, Box(0, 255, (4, 84, 84), np.uint8), Discrete(4))
    frames = np.full((32, 4, 84, 84), 200, np.uint8)
    with (
        Server(tmp_path, "atari", port=0, grpc_port=0) as server,
        grpc.insecure_channel(server.grpc_url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        assert len(send(server, ":predict", json.dumps({"instances": frames.tolist()}))[1]["predictions"]) == 32
        status, reply = send(server, ":predict", json.dumps({"instances": (frames[:1] + np.int32(56)).tolist()}))
        assert (status, "out of range for uint8" in reply["error"]) == (400, True)

        def predict(rows, **values):
            shape = {"dim": [{"size": size} for size in (rows, 4, 84, 84)]}
            inputs = {"observation": {"dtype": "DT_UINT8", "tensor_shape": shape, **values}}
            return PredictionServiceStub(channel).Predict(PredictRequest(model_spec={"name": "atari"}, inputs=inputs))

        assert len(predict(160, tensor_content=frames.tobytes() * 5).outputs["action"].int64_val) == 160
        for rows, wording in [(10**9, "limit of 16,384"), (MAX_BATCH, "64 MiB"), (-1, "batch size is -1")]:
            with pytest.raises(grpc.RpcError, match=wording):
                predict(rows, int_val=[7])


def test_the_command_serves_a_client_that_has_no_tensorflow_and_stops_on_sigterm(base, always):
    publish(always[2], base / "2")
    command = [sys.executable, "-m", "tfagents_lite", "serve", base]
    options = ["--port", "0", "--grpc-port", "0", "--name", "named", "--versions", "2"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            url, name = process.stdout.readline().split()[1].split("/v1/models/")
            assert url.startswith("http://127.0.0.1:")
            script = (
                "import sys; sys.modules.update(tensorflow=None, aiohttp=None, grpc=None)\n"
                "from tfagents_lite.serving import Client\n"
                "print(Client(*sys.argv[1:], version=1)([0, 0]))"
            )
            assert subprocess.check_output([sys.executable, "-c", script, url, name], text=True) == "1\n"
        finally:
            process.terminate()
    assert process.returncode == 0


def test_without_the_extra_the_error_names_it(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ModuleNotFoundError, match=r"tfagents-lite\[serve\]"):
        Server(base, port=0, grpc_port=0)
