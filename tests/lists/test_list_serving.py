"""Policies with lists in the SavedModel, the embedded server and the client, at other lengths than in training."""

import contextlib
import functools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import catalog
import cpp_loader
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import requests
from ai_edge_litert.interpreter import Interpreter
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence, Tuple
from list_envs import Neighbour, Shelf

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.serving import Client, Server, compatibility, verification
from tfagents_lite.serving.list_signature import ListSignature
from tfagents_lite.serving.padding import Layout
from tfagents_lite.serving.protocol import GREEDY, SAMPLE, RequestError
from tfagents_lite.serving.servable import Servable, description_of


class Depot(gym.Env):
    """An ordered list of nests, a set of tuples and a graph with bare edges, and an action that picks from none."""

    observation_space = Dict(
        events=Sequence(Dict(kind=Discrete(3, start=1), length=Box(0, 1, (1,), np.float64))),
        roads=Graph(Box(0, 1, (2,)), None),
        vans=Sequence(Tuple([Box(0, 1, (2,)), Discrete(2)]), stack=True),
    )
    action_space = Discrete(4)

    def __init__(self, count=3):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random, count = self.np_random, self.count
        self.seen = {
            "events": tuple({"kind": random.integers(1, 4), "length": random.random(1)} for _ in range(count)),
            "roads": GraphInstance(
                random.random((count, 2), np.float32), None, random.integers(max(count, 1), size=(count // 2 * 3, 2))
            ),
            "vans": (random.random((count // 2, 2), np.float32), random.integers(2, size=count // 2)),
        }
        return self.seen, {"action_mask": np.arange(4) != random.integers(4)}

    def step(self, action):
        return self.seen, float(action), True, False, {"action_mask": np.ones(4, bool)}


MODELS = {
    "slate": ("PPO", functools.partial(Shelf, picks=3, form="rows", mask="observation"), 8, {"candidates": "items"}),
    "shelf": ("QRDQN", functools.partial(Shelf, mask="info"), 40, {"candidates": "items", "dueling": True}),
    "graph": ("DQN", Neighbour, 6, {"candidates": True, "memory": "gru", "memory_units": 4}),
    "depot": ("PPO", Depot, 3, {"sets": ["vans"]}),
}
COUNTS = {"slate": (3, 30, 11), "shelf": (2, 9, 5), "graph": (4, 30, 11), "depot": (0, 30, 1)}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Fits, exports and serves a model when a test first asks for it."""

    @functools.cache
    def serve(name):
        kind, make_env, count, arguments = MODELS[name]
        arguments = arguments | {"item_units": (8,), "action_mask": name != "graph"}
        agent = catalog.fitted(kind, lambda: make_env(count), steps=32, **arguments)
        path = Path(agent.export(tmp_path_factory.mktemp(name)))
        server = servers.enter_context(Server(path.parent, "model", port=0, grpc_port=0))
        return SimpleNamespace(agent=agent, path=path, server=server, run=Servable(path).method)

    with contextlib.ExitStack() as servers:
        yield serve


def situations(name):
    """Observations of different lengths, each with the mask of its info."""
    resets = [MODELS[name][1](count).reset(seed=count) for count in COUNTS[name]]
    return [(observation, info.get("action_mask")) for observation, info in resets]


def batch_of(name):
    observations, masks = zip(*situations(name), strict=True)
    if name != "graph":
        observations = {key: [x[key] for x in observations] for key in observations[0]}
    return observations, None if masks[0] is None else list(masks)


def request_for(model, name):
    inference, layout = model.agent.inference("test"), Layout(model.agent.policy.env_spaces)
    read, _ = inference.read(*batch_of(name))
    inputs = layout.pad([leaf.pick(read.observation) for leaf in spaces.leaves(layout.observation)])
    if name == "graph":
        return inputs | {"state": read.state}
    return inputs | {"action_mask": layout.pad_mask(read.action_mask, inputs)}


def with_junk(model, inputs, more):
    """With `more` padding, and with values in all of it that no item may have."""
    result = dict(inputs)
    for name, tensor in description_of(model.path)["inputs"].items():
        if "length" in tensor:
            result[name] = array = np.concatenate([inputs[name], *[inputs[name][:, :1]] * more], axis=1)
            junk = np.nan if array.dtype.kind == "f" else -7
            array[np.arange(array.shape[1]) >= inputs[tensor["length"]][:, None]] = junk
    return result


def check_answers(model, name, outputs):
    for row, (observation, mask) in enumerate(situations(name)):
        expected = model.agent.estimates(observation, action_mask=mask)
        for key, values in expected.items():
            found = outputs[key][row]
            if values.ndim:
                assert (found[len(values) :] == (ILLEGAL if key == "q_values" else 0)).all()
                found = found[: len(values)]
            np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-5)
        if name == "graph":  # Its nodes that have no edges are alike, so several may be the best.
            assert expected["q_values"][outputs["action"][row]] == pytest.approx(expected["q_values"].max(), abs=1e-5)
        else:
            np.testing.assert_array_equal(outputs["action"][row], model.agent.predict(observation, action_mask=mask))


@each_model
@pytest.mark.parametrize("more", [0, 150])
def test_the_model_answers_as_the_agent_does_whatever_the_padding_holds(served, name, more):
    model = served(name)
    inputs = with_junk(model, request_for(model, name), more)
    outputs = model.run(GREEDY)(inputs)
    check_answers(model, name, outputs)
    description = description_of(model.path)
    for key, tensor in description["outputs"].items():
        if "length" in tensor:
            assert outputs[key].shape[1] == inputs[f"length_{'nodes' if name == 'graph' else 'items'}"].max() + more


def test_servings_own_runtime_answers_and_refuses_alike(served, tmp_path):
    requests = {name: with_junk(served(name), request_for(served(name), name), 2) for name in MODELS}
    jobs = [(served(name).path, GREEDY, [inputs]) for name, inputs in requests.items()]
    flat = requests["shelf"] | {"observation_items": np.zeros(3, np.float32)}
    *results, refusal = cpp_loader.run([*jobs, (served("shelf").path, GREEDY, [flat])], tmp_path)
    for name, (outputs,) in zip(MODELS, results, strict=True):
        check_answers(served(name), name, outputs)
    assert "must have shape [batch, width" in refusal


def test_shuffling_changes_only_the_index(served):
    model = served("slate")
    inputs = {key: x[1:2] for key, x in request_for(model, "slate").items()}
    order = np.random.default_rng(0).permutation(30)
    before = model.run(GREEDY)(inputs)
    after = model.run(GREEDY)(inputs | {key: inputs[key][:, order] for key in ("observation_items", "action_mask")})
    np.testing.assert_array_equal(order[after["action"]], before["action"])
    np.testing.assert_allclose(after["probabilities"], before["probabilities"][:, order], rtol=1e-5)


@pytest.mark.parametrize("name", ["slate", "shelf"])
def test_a_sample_is_legal_and_never_padding(served, name):
    model = served(name)
    inputs = with_junk(model, request_for(model, name), 20)
    inputs = {key: np.repeat(x, 100, axis=0) for key, x in inputs.items()}
    picks = model.run(SAMPLE)(inputs)["action"].reshape(300, -1)
    assert (picks < inputs["length_items"][:, None]).all()
    assert inputs["action_mask"][np.arange(300)[:, None], picks].all()
    assert all(len(set(row)) == len(row) for row in picks)


@pytest.mark.parametrize("format", ["litert", "onnx"])
@pytest.mark.parametrize("name", [catalog.swept(name, always=("shelf", "depot")) for name in MODELS])
def test_single_files_take_any_length_too(served, name, format, tmp_path):
    model = served(name)
    path = model.agent.export(tmp_path, format)
    inputs = with_junk(model, request_for(model, name), 150)
    if format == "litert":
        outputs = Interpreter(model_path=path).get_signature_runner(GREEDY)(**inputs)
    else:
        session = onnxruntime.InferenceSession(path)
        outputs = dict(zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True))
    check_answers(model, name, outputs)


def put(key, index, value):
    def change(inputs):
        inputs[key][index] = value

    return change


def cut(key, index):
    return lambda inputs: inputs.update({key: inputs[key][index]})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("shelf", put("length_items", 0, 0), "length_items is 0, so there is no candidate"),
        ("shelf", put("length_items", 0, -1), "length_items must be from 0 to the width of observation_items"),
        ("shelf", put("length_items", 0, 1000), "length_items must be from 0 to the width"),
        ("shelf", put("length_items", 0, 41), "takes at most 40 candidates"),
        ("shelf", put("observation_items", (0, 0), np.inf), "observation_items holds a value that is not finite"),
        ("shelf", put("observation_taste", 0, np.nan), "observation_taste holds a value that is not finite"),
        ("shelf", put("action_mask", np.s_[0, :2], False), "action_mask allows no action"),
        ("shelf", cut("action_mask", np.s_[:, :-1]), r"action_mask must .* as wide as observation_items"),
        ("shelf", cut("observation_items", np.s_[:, :, :1]), r"observation_items must have shape \[batch, width, 2\]"),
        ("shelf", cut("length_items", np.s_[:1]), r"length_items must have shape \[batch\]"),
        ("slate", put("length_items", 1, 2), "too few for a slate of 3"),
        ("slate", put("action_mask", (0, 2), False), "too few items for a slate of 3"),
        ("graph", put("observation_edge_links", (0, 0, 1), 4), "observation_edge_links holds an edge to no node"),
        ("graph", put("observation_edge_links", (1, 3, 0), -1), "an edge to no node"),
        ("graph", put("observation_edges", (2, 0), 2), r"observation_edges holds a value that is not in Discrete\(2\)"),
        ("depot", put("observation_events_kind", (2, 0), 0), "observation_events_kind holds a value that is not in"),
        ("depot", put("length_roads_edges", 0, 1), "observation_roads_edge_links holds an edge to no node"),
        ("depot", put("action_mask", 1, False), "action_mask allows no action"),
    ],
)
def test_the_model_refuses_by_name(served, name, change, message):
    model = served(name)
    inputs = {key: x.copy() for key, x in request_for(model, name).items()}
    if name in ("shelf", "slate"):  # Here the mask allows all of the padding.
        inputs = with_junk(model, inputs, 40)
        inputs["observation_items"] = np.nan_to_num(inputs["observation_items"])
    change(inputs)
    with pytest.raises(RequestError, match=message):
        model.run(GREEDY)(inputs)


def test_rows_have_the_limit_of_any_list(served):
    items, mask = np.zeros((1, 100_001, 2), np.float32), np.ones((1, 100_001, 3), bool)
    inputs = {"observation_items": items, "observation_taste": items[:, 0], "action_mask": mask}
    with pytest.raises(RequestError, match="at most 100,000 candidates"):
        served("slate").run(GREEDY)(inputs | {"length_items": np.int32([100_001])})


@pytest.mark.parametrize("name", ["slate", "shelf", "depot"])
@pytest.mark.parametrize("url", ["url", "grpc_url"])
def test_the_client_takes_what_predict_takes(served, name, url):
    model = served(name)
    with Client(getattr(model.server, url), "model") as client:
        for observation, mask in [*situations(name), batch_of(name)]:
            expected = model.agent.predict(observation, action_mask=mask)
            np.testing.assert_array_equal(client(observation, action_mask=mask), expected, strict=True)


def test_each_pick_of_a_slate_may_have_its_own_mask(served):
    (observation, _), mask = situations("slate")[2], np.eye(11, dtype=bool)[[7, 2, 9]]
    with Client(served("slate").server.url, "model") as client:
        assert client(observation | {"action_mask": np.ones(11, np.int8)}, action_mask=mask).tolist() == [7, 2, 9]


@pytest.mark.parametrize("url", ["url", "grpc_url"])
def test_the_client_remembers_as_an_actor_does_while_lists_change_in_length(served, url):
    model, random = served("graph"), np.random.default_rng(0)
    actors = [model.agent.actor(), model.agent.actor()]
    with Client(getattr(model.server, url), "model") as client:
        for counts in [(3, 40), (17, 1), (1, 1), (9, 2)]:
            graphs = [
                GraphInstance(
                    random.random((n, 1)), random.integers(2, size=n - 1), random.integers(n, size=(n - 1, 2))
                )
                for n in counts
            ]
            assert client(graphs).tolist() == [actor(x) for actor, x in zip(actors, graphs, strict=True)]
            np.testing.assert_allclose(client._state, np.concatenate([x._state for x in actors]), atol=1e-5)


def test_the_client_refuses_as_predict_does_and_pads_no_batch_past_the_limit(served):
    with Client(served("shelf").server.url, "model") as client:
        with pytest.raises(ValueError, match=r"observation\['items'\] is empty"):
            client({"items": [], "taste": [0, 1]}, action_mask=[])
        with pytest.raises(ValueError, match="has 3 entries, for 2 candidates"):
            client({"items": np.ones((2, 2)), "taste": [0, 1]}, action_mask=[1, 1, 1])
    items = [np.ones((3, 2))] * 99 + [np.ones((20_000, 2))]
    with Client(served("slate").server.url, "model") as client, pytest.raises(ValueError, match="1,048,576 entries"):
        client({"items": items, "taste": np.ones((100, 2)), "action_mask": [np.ones(len(x)) for x in items]})


def test_a_client_of_lists_needs_no_tensorflow(served):
    model, observation = served("shelf"), {"items": [[0.5, 1], [1, -1], [0, 0]], "taste": [0, 1]}
    script = (
        "import sys; sys.modules.update(tensorflow=None)\n"
        "from tfagents_lite.serving import Client\n"
        f"print(Client(sys.argv[1], 'model')({observation}, action_mask=[0, 1, 1]))"
    )
    answer = subprocess.check_output([sys.executable, "-c", script, model.server.url], text=True)
    assert int(answer) == model.agent.predict(observation, action_mask=[0, 1, 1])


def post(model, body):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{model.server.url}/v1/models/model:predict", json=body, timeout=30)


@each_model
def test_the_example_request_is_answered(served, name):
    model = served(name)
    description = description_of(model.path)
    (prediction,) = post(model, description["example_request"]).json()["predictions"]
    assert prediction.keys() == description["outputs"].keys()


def test_rest_pads_instances_but_takes_no_padding_of_its_own_for_items(served):
    model = served("shelf")
    rows = [
        {"observation_items": x["items"], "observation_taste": x["taste"], "action_mask": mask}
        for x, mask in situations("shelf")
    ]
    rows = [{key: x.tolist() for key, x in row.items()} | {"length_items": len(row["action_mask"])} for row in rows]
    predictions = post(model, {"instances": rows}).json()["predictions"]
    check_answers(model, "shelf", {key: np.array([x[key] for x in predictions]) for key in predictions[0]})

    huge = {"observation_items": [[0, 0]] * 2000, "action_mask": [True] * 2000}
    assert post(model, {"instances": [rows[0]] * 1000 + [rows[0] | huge]}).status_code == 413
    rows[0]["length_items"] += 1
    assert "in row 0, which is fewer than length_items" in post(model, {"instances": rows}).json()["error"]


def test_grpc_does_not_blow_up_one_value_to_a_list_past_the_limit(served):
    from tensorflow_serving.apis.predict_pb2 import PredictRequest

    from tfagents_lite.serving.rpc import _read_tensors

    specs = {"action_mask": served("shelf").run(GREEDY).inputs["action_mask"]}
    for width, message in [(2**20, "1,048,576 entries"), (-1, r"has shape \[2, -1\]")]:
        proto = {"dtype": "DT_BOOL", "bool_val": [True], "tensor_shape": {"dim": [{"size": 2}, {"size": width}]}}
        with pytest.raises(RequestError, match=message):
            _read_tensors(PredictRequest(inputs={"action_mask": proto}).inputs, specs)


def test_the_check_of_an_export_sees_a_fault_that_only_some_lengths_show(served):
    model = served("shelf")

    def wrong_when_long(inputs):
        outputs = model.run(GREEDY)(inputs)
        return outputs | {"q_values": outputs["q_values"] + (inputs["length_items"] > 10)[:, None].astype(np.float32)}

    with pytest.raises(ValueError, match="'q_values' differs"):
        verification.check_equal(ListSignature(model.agent.policy), wrong_when_long)


def described(items=Discrete(3), action=Discrete(10), candidates="jobs", sets=("vans",)):  # noqa: B008
    observation = Dict(jobs=Sequence(items), vans=Sequence(Box(0, 1)))
    return json.loads(json.dumps(Layout(EnvSpaces(observation, action).with_roles(candidates, sets)).to_json()))


@pytest.mark.parametrize(
    ("new", "change"),
    [
        ({"items": Discrete(4), "action": Discrete(20)}, None),
        ({"items": Discrete(2)}, "'observation_jobs' was in Discrete(3) and is now in Discrete(2)"),
        ({"action": Discrete(9)}, "it took 10 candidates and now takes 9"),
        ({"action": Discrete(10, start=1)}, "'action' was in Discrete(10) and is now in Discrete(10, start=1)"),
        ({"sets": ()}, "the order of observation['vans'] now counts"),
        ({"candidates": "vans", "sets": ["jobs"]}, "now picks from observation['vans']"),
        ({"candidates": None, "sets": ["jobs", "vans"]}, "now picks from none"),
    ],
)
def test_what_breaks_the_clients_of_lists(new, change):
    changes = list(compatibility._space_changes(described(), described(**new)))
    assert [change in x for x in changes] == [True] if change else not changes


def test_the_same_policy_is_compatible_with_itself_and_another_is_not(served):
    versions = {1: served("shelf").path}
    compatibility.check(served("shelf").path, versions, refuse=True)
    with pytest.raises(ValueError, match=r"'action_mask' was bool of shape \[batch, width\] and is now"):
        compatibility.check(served("slate").path, versions, refuse=True)
