"""Every agent's export acts as the agent does, in each runtime. A new agent joins through the catalog."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import catalog
import cpp_loader
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import tfagents_lite as rl

NESTED = Dict(
    {
        "Far away": Box(990, 1010, (3,), np.float64),
        "far_away": Discrete(19, start=2),
        "image": Box(0, 255, (7, 7, 3), np.uint8),
        "more": Tuple([Box(-1, 1, ()), Dict({"bits": MultiBinary(2), "dice": MultiDiscrete([2, 3], start=[1, -1])})]),
    }
)
ASYMMETRIC = Box(np.float32([100, -3, 2, -np.inf]), np.float32([200, np.inf, 2, np.inf]))
MIXED = Dict({"Move": Discrete(3, start=-1), "rest": Tuple([ASYMMETRIC, MultiBinary(3), MultiDiscrete([2, 4])])})
ODD_SPACES = {
    "screen": (Box(0, 255, (4, 84, 84), np.uint8), Discrete(4)),
    "bool image": (Box(0, 1, (10, 10, 4), bool), MultiBinary((2, 2))),
    "scalars": (Discrete(16), Box(-2, 5, ())),
    "float64 actions": (Box(-np.inf, np.inf, (3,), np.float64), Box(0.1, 0.1001, (2,), np.float64)),
    "integer actions": (Tuple([Discrete(32), Box(-5, 5, (2,), np.int16)]), Box(-3, 300, (2,), np.int32)),
}
STEPS, PLAYERS = 4, 3


def cases():
    for name in catalog.AGENTS:
        action = next(x for x in (MIXED, Discrete(3, start=-1), ASYMMETRIC) if catalog.accepts(name, x))
        yield f"{name}, nested", (name, lambda x=action: probes.AnySpaces(NESTED, x), {"normalize_observations": True})
        if catalog.accepts(name, Discrete(6)):
            memory = (
                {"memory": "lstm", "previous_action_reward": name != "GAIL"} if catalog.takes(name, "memory") else {}
            )
            yield f"{name}, masked", (name, probes.Masked, {"action_mask": True} | memory)
    yield "PPO, mask in observation", ("PPO", lambda: probes.Masked("observation"), {"action_mask": True})
    yield "DQN, parameter noise", ("DQN", probes.Masked, {"action_mask": True, "exploration": rl.ParameterNoise()})
    steering = functools.partial(probes.AnySpaces, Box(-1, 1, (2,)), ASYMMETRIC)
    yield "SAC, GRU", ("SAC", steering, {"memory": "gru", "previous_action_reward": True, "intrinsic": rl.RND()})
    yield "TD3, own cell", ("TD3", steering, {"memory": keras.layers.SimpleRNNCell(3)})
    on_a_map = functools.partial(probes.AnySpaces, Box(0, 1, (5, 5, 3)), Discrete(4))
    yield "PPO, value iteration", ("PPO", on_a_map, {"encoder": rl.models.ValueIteration(3)})
    for label, pair in ODD_SPACES.items():
        yield f"PPO, {label}", ("PPO", functools.partial(probes.AnySpaces, *pair), {})


CASES = dict(cases())
every_case = pytest.mark.parametrize("case", [catalog.swept(CASES[case][0], case) for case in CASES])


class Played(NamedTuple):
    agent: object
    path: Path
    inputs: list
    """For each step, a batch with one row for each of several episodes. Only the first step has `state`."""
    actions: list
    estimates: dict
    """Of the first step."""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    @functools.cache
    def play(case):
        name, make_env, arguments = CASES[case]
        brief = {"rollout_steps": 4} if catalog.takes(name, "rollout_steps") else {}
        agent = catalog.fitted(name, make_env, steps=8, **brief | arguments)
        generator = np.random.default_rng(0)
        for weight in agent.policy.trainable_weights:  # A barely trained policy always does the same.
            weight.assign_add(generator.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
        path = Path(agent.export(tmp_path_factory.mktemp("model")))
        description = json.loads((path / "assets.extra/policy.json").read_text())
        episodes = [episode(agent, make_env(), description, seed) for seed in range(PLAYERS)]
        inputs, actions, estimates = tf.nest.map_structure(lambda *rows: np.stack(rows), *episodes)
        return Played(agent, path, inputs, actions, estimates)

    return play


def episode(agent, env, description, seed):
    """What the actor saw and did, under the names that the export's own description gives."""

    def flat(side, nest, others):
        tensors = description[side].items()
        found = {name: functools.reduce(lambda x, key: x[key], t["path"], nest) for name, t in tensors if "path" in t}
        return {name: np.asarray((found | others)[name], t["dtype"]) for name, t in tensors if name in found | others}

    (observation, info), actor, reward, inputs, actions = env.reset(seed=seed), agent.actor(), 0.0, [], []
    estimates = agent.estimates(observation, action_mask=info.get("action_mask"))
    for step in range(STEPS):
        action = actor(observation, reward, info.get("action_mask"))
        inputs.append(flat("inputs", observation, {"reward": reward, **info}))
        actions.append(flat("outputs", action, {}))
        observation, reward, _, _, info = env.step(action)
        reward += step
    if "state" in description["inputs"]:
        inputs[0]["state"] = np.zeros(description["inputs"]["state"]["shape"][1:], np.float32)
    return inputs, actions, estimates


def carry_state(run, steps):
    results = []
    for step in steps:
        state = {"state": results[-1]["next_state"]} if results and "next_state" in results[-1] else {}
        results.append({name: np.array(value) for name, value in run(step | state).items()})
    return results


def assert_acts_the_same(played, results):
    assert not isinstance(results, str), results
    for expected, outputs in zip([played.estimates, *played.actions], [results[0], *results], strict=True):
        for name, value in expected.items():
            if value.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], value, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(outputs[name], value, err_msg=name, strict=True)


@every_case
def test_saved_model_in_python(played, case):
    function = (model := tf.saved_model.load(played(case).path)).signatures["serving_default"]
    assert set(model.signatures) == {"serving_default", "sample", "describe"}
    results = carry_state(lambda step: function(**tf.nest.map_structure(tf.constant, step)), played(case).inputs)
    assert_acts_the_same(played(case), results)


@pytest.fixture(scope="module")
def in_cpp(played, tmp_path_factory, request):
    """All selected cases, in one process."""
    if not cpp_loader.LIBRARY.exists():
        pytest.skip("This platform's TensorFlow has no libtensorflow_cc.so.2.")
    tests = [x for x in request.session.items if "in_cpp" in x.fixturenames]
    keys = [(x.callspec.params["case"], signature) for x in tests for signature in ("serving_default", "sample")]
    jobs = [(played(case).path, signature, played(case).inputs) for case, signature in keys]
    return dict(zip(keys, cpp_loader.run(jobs, tmp_path_factory.mktemp("cpp")), strict=True))


@every_case
def test_saved_model_in_the_cpp_runtime(played, in_cpp, case):
    assert_acts_the_same(played(case), in_cpp[case, "serving_default"])
    sampled = in_cpp[case, "sample"]
    assert not isinstance(sampled, str), sampled
    for inputs, outputs in zip(played(case).inputs, sampled, strict=True):
        if "action_mask" in inputs:
            assert inputs["action_mask"][np.arange(PLAYERS), outputs["action"]].all()


@every_case
def test_litert(played, case, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    path = played(case).agent.export(tmp_path / "policy.tflite", format="litert")
    run = Interpreter(model_path=path).get_signature_runner("serving_default")
    assert_acts_the_same(played(case), carry_state(lambda step: run(**step), played(case).inputs))


@every_case
def test_onnx(played, case, tmp_path):
    import onnx
    import onnxruntime

    path = played(case).agent.export(tmp_path / "policy.onnx", format="onnx")
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    results = carry_state(lambda step: dict(zip(names, session.run(names, step), strict=True)), played(case).inputs)
    assert_acts_the_same(played(case), results)
