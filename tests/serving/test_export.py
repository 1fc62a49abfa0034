"""What a SavedModel version holds, how it is put in place, and what export refuses."""

import json
import os
from pathlib import Path

import catalog
import cpp_loader
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.serving.protocol import named_leaves
from tfagents_lite.serving.servable import Servable


def fitted(observation_space=None, action_space=None, **arguments):
    spaces = observation_space or Box(-1, 1, (3,)), action_space or Discrete(4)
    return catalog.fitted("PPO", lambda: probes.AnySpaces(*spaces), steps=8, rollout_steps=4, **arguments)


@pytest.fixture(scope="module")
def agent():
    return fitted(normalize_observations=True)


@pytest.fixture(scope="module")
def version(agent, tmp_path_factory):
    return Path(agent.export(tmp_path_factory.mktemp("model")))


def test_the_next_number_follows_the_highest(agent, version, tmp_path):
    assert version.name == "1"
    for name in ("9", "10", "notes", "²"):
        (tmp_path / name).mkdir()
    (tmp_path / "11").write_text("a file, which is no version")
    assert agent.export(tmp_path) == str(tmp_path / "12")
    assert sorted(os.listdir(tmp_path)) == [".versions", "10", "11", "12", "9", "notes", "²"]
    assert (tmp_path / "12").stat().st_mode == (tmp_path / "9").stat().st_mode, "a server may run as another user"


def test_a_version_appears_only_when_whole_and_never_replaces_another(agent, tmp_path, monkeypatch):
    rename = Path.rename

    def lose_the_race_once(draft, target):
        assert (draft / "assets.extra/policy.json").exists()
        if target.name == "1":
            assert not any(name.isdigit() for name in os.listdir(tmp_path))
            (target / "theirs").mkdir(parents=True)
        return rename(draft, target)

    monkeypatch.setattr(Path, "rename", lose_the_race_once)
    assert agent.export(tmp_path) == str(tmp_path / "2")
    assert os.listdir(tmp_path / "1") == ["theirs"]


def test_warm_up_requests_parse_with_the_official_protos_and_run(version):
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    requests = [PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert [request.model_spec.signature_name for request in requests] == ["serving_default", "sample"]
    for request in requests:
        inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
        assert Servable(version).method(request.model_spec.signature_name)(inputs)["action"].shape == (1,)


def test_the_description_gives_the_spaces(version):
    description = json.loads((version / "assets.extra/policy.json").read_text())
    assert description["action_space"] == {"type": "Discrete", "shape": [], "dtype": "int64", "n": 4, "start": 0}
    assert description["inputs"] == {"observation": {"dtype": "float32", "shape": [-1, 3], "path": []}}
    assert list(description["outputs"]) == ["action", "value", "probabilities"]


def test_it_holds_the_policy_alone(tmp_path):
    agent = fitted(intrinsic=rl.RND(warmup_steps=0), auxiliary=[rl.RewardPrediction()], normalize_observations=False)
    stored = tf.train.list_variables(agent.export(tmp_path) + "/variables/variables")
    trunk, actor, critic, value_scale_and_offset = 3 * 8 + 8, 8 * 4 + 4, 8 * 2 + 2, 2
    numbers = sum(np.prod(shape) for name, shape in stored if "OBJECT_GRAPH" not in name)
    assert numbers == trunk + actor + critic + value_scale_and_offset


def test_sample_follows_the_probabilities_and_does_not_replay_after_a_restart(agent, tmp_path):
    tf.random.set_seed(1)
    try:
        path = agent.export(tmp_path)
    finally:
        tf.random.set_seed(None)
    inputs = {"observation": np.zeros((20_000, 3), np.float32)}
    first, second = (Servable(path).method("sample")(inputs) for _ in range(2))
    assert (first["action"] != second["action"]).mean() > 0.5
    np.testing.assert_allclose(np.bincount(first["action"]) / 20_000, first["probabilities"][0], atol=0.025)


def test_export_leaves_the_agents_random_numbers_alone(tmp_path):
    exported, twin = (built_with(keras.layers.Identity()) for _ in range(2))
    exported.export(tmp_path)
    rows = np.zeros((64, 3), np.float32)
    np.testing.assert_array_equal(*(agent.predict(rows, deterministic=False) for agent in (exported, twin)))


class Through(keras.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, features):
        return tf.ensure_shape(self.function(features), features.shape)


compiled = tf.function(tf.tanh, jit_compile=True)


def built_with(layer):
    agent = rl.PPO(seed=0, hidden_units=(), encoder=keras.Sequential([layer]))
    agent.build_from_config(EnvSpaces(Box(-1, 1, (3,)), Discrete(2)).to_json())
    return agent


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.numpy_function(np.tanh, [x], tf.float32), r"the layer 'odd_1' \(Through\) calls Python"),
        (lambda x: tf.py_function(tf.tanh, [x], tf.float32), "the layer 'odd_1'.* calls Python"),
        (compiled, "the layer 'odd_1'.* needs XLA"),
        (tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: compiled(x), lambda: x)), "the layer 'odd_1'.* needs XLA"),
        (lambda x: x + tf.random.normal(tf.shape(x)), "differs from the live policy"),
    ],
)
def test_a_policy_that_cannot_be_served_is_refused_and_leaves_nothing(function, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        built_with(Through(function, name="odd_1")).export(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    layer = keras.layers.Dense(2, name="spoiled")
    agent = built_with(layer)
    layer.bias.assign([0, np.nan])
    with pytest.raises(ValueError, match=r"spoiled/bias.* is not finite"):
        agent.export(tmp_path)


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_failed_conversion_names_the_layer_and_keeps_the_old_file(format, tmp_path, capfd):
    (path := tmp_path / {"litert": "policy.tflite", "onnx": "policy.onnx"}[format]).write_text("old")
    with pytest.raises(ValueError, match=r"^[^\n]*the layer 'odd' \(Through\) needs the op Digamma[^\n]{,80}$"):
        built_with(Through(lambda x: tf.math.digamma(x + 2), name="odd")).export(path, format=format)
    assert not capfd.readouterr().err
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "old")


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_file_of_another_kind_is_not_replaced(agent, format, tmp_path):
    (path := tmp_path / "data.csv").write_text("a,b")
    with pytest.raises(ValueError, match=r"data\.csv exists.*would destroy"):
        agent.export(path, format=format)
    assert path.read_text() == "a,b"


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_recurrent_layers_and_rarer_activations_convert(format, tmp_path):
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    layers = keras.layers
    activations = [layers.Dense(4, name) for name in ("gelu", "celu", "mish")]
    recurrent = [layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.LSTM(4)]
    agent = rl.PPO(seed=0, hidden_units=(), encoder=keras.Sequential([*recurrent, *activations]))
    agent.build_from_config(EnvSpaces(Box(-1, 1, (3, 2)), Discrete(2)).to_json())
    path, rows = agent.export(tmp_path, format=format), np.linspace(-1, 1, 30, dtype=np.float32).reshape(5, 3, 2)
    if format == "onnx":
        (values,) = onnxruntime.InferenceSession(path).run(["value"], {"observation": rows})
    else:
        values = Interpreter(model_path=path).get_signature_runner()(observation=rows)["value"]
    np.testing.assert_allclose(values, agent.estimates(rows)["value"], atol=1e-5)
    assert np.ptp(values) > 1e-3 and not recurrent[-1].unroll


def test_export_works_under_op_determinism(agent, tmp_path):
    from tensorflow.python.framework import config

    config.enable_op_determinism()
    try:
        path = agent.export(tmp_path)
    finally:
        config.disable_op_determinism()
    assert len(set(Servable(path).method("sample")({"observation": np.zeros((200, 3), np.float32)})["action"])) > 1


def test_a_server_takes_the_users_device_settings_and_an_exports_check_takes_no_gpu(version, monkeypatch):
    def users():
        options = {"allow_growth": True, "visible_device_list": "1"}
        return tf.compat.v1.ConfigProto(device_count={"CPU": 2, "GPU": 1}, gpu_options=options)

    configs, session = [], tf.compat.v1.Session
    monkeypatch.setattr("tfagents_lite.system.private.session_config", users)
    monkeypatch.setattr(tf.compat.v1, "Session", lambda graph, config: configs.append(config) or session(graph=graph))
    Servable(version), Servable(version, cpu_only=True)
    served, checked = configs
    assert (served.gpu_options, served.device_count) == (users().gpu_options, users().device_count)
    assert dict(checked.device_count) == {"CPU": 2, "GPU": 0} and not checked.HasField("gpu_options")


def test_litert_keeps_a_float64_action_inside_its_bounds(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    space = Box(0.7, 1.1, (2,), np.float64)  # As float32, both bounds would move outwards.
    agent = rl.PPO(hidden_units=())
    agent.build_from_config(EnvSpaces(Box(-1, 1, (3,)), space).to_json())
    agent.policy.actor.layers[-1].bias.assign([-9, 9])
    run = Interpreter(model_path=agent.export(tmp_path, format="litert")).get_signature_runner()
    (action,) = run(observation=np.zeros((1, 3), np.float32))["action"]
    assert space.contains(action)
    np.testing.assert_allclose(action, [0.7, 1.1], rtol=1e-6)


def test_bad_arguments(agent, version):
    with pytest.raises(ValueError, match="format must be one of"):
        agent.export(version.parent, format="tflite")
    with pytest.raises(ValueError, match="itself a SavedModel"):
        agent.export(version)
    with pytest.raises(NotADirectoryError, match="is a file"):
        agent.export(version / "saved_model.pb")
    with pytest.raises(ValueError, match="local path"):
        agent.export("ram://models")


@pytest.mark.skipif(not cpp_loader.LIBRARY.exists(), reason="needs TensorFlow's C++ library")
def test_the_cpp_runtime_refuses_bad_inputs_and_has_xla_off(tmp_path):
    space = Dict({"cell": Discrete(3, start=2), "place": Box(0, 1, (2,)), "action_mask": Box(0, 1, (4,), np.int8)})
    agent = rl.PPO(hidden_units=(), action_mask=True, normalize_observations=True)
    agent.build_from_config(EnvSpaces(space, Discrete(4)).to_json())
    path = agent.export(tmp_path / "model")
    good = {"cell": np.int64([4]), "place": np.float32([[0, 1]]), "action_mask": np.int8([[0, 0, 1, 0]])}
    bad = {
        "observation_place holds a value that is not finite": {"place": np.float32([[0, np.inf]])},
        "observation_cell holds a value that is not in Discrete(3, start=2)": {"cell": np.int64([5])},
        "action_mask allows no action": {"action_mask": np.int8([[0, 0, 0, 0]])},
        "observation_place must have shape [batch, 2]": {"place": np.float32([[0]])},
    }
    steps = [{f"observation_{key}": value for key, value in (good | x).items()} for x in ({}, *bad.values())]
    needs_xla = tf.function(lambda x: {"y": compiled(x)}).get_concrete_function(tf.TensorSpec([None], name="x"))
    tf.saved_model.save(tf.Module(), tmp_path / "xla", needs_xla)

    jobs = [(path, "serving_default", [step]) for step in steps]
    jobs.append((tmp_path / "xla", "serving_default", [{"x": np.float32([1])}]))
    answered, *refused, xla = cpp_loader.run(jobs, tmp_path)
    assert answered[0]["action"] == [2]
    for message, result in zip(bad, refused, strict=True):
        assert message in result
    assert "XLA compilation disabled" in xla


def test_names_of_awkward_keys():
    nest = {"A b": 0, "a_b": 0, "a": {"b": 0}, "a_b_2": 0, "é": (0, 0), "mask": 0}
    assert {name: path for name, (path, _) in named_leaves("action", nest, taken=["action_mask"]).items()} == {
        "action_a_b": ("a", "b"),
        "action_a_b_2": ("a_b_2",),
        "action_a_b_3": ("a_b",),
        "action_a_b_4": ("A b",),
        "action_mask_2": ("mask",),
        "action___0": ("é", 0),
        "action___1": ("é", 1),
    }


@given(st.recursive(st.just(0), lambda x: st.dictionaries(st.text("aA_2 /", max_size=3), x) | st.tuples(x, x)))
def test_every_leaf_gets_its_own_identifier(nest):
    names = named_leaves("observation", nest)
    assert len(names) == len(tf.nest.flatten(nest))
    assert all(name.isidentifier() and name.islower() for name in names)
