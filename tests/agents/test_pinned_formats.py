"""Every tensor of every pinned agent comes back where it was. The fixtures are never written again."""

import json
import zipfile
from pathlib import Path

import catalog
import internals
import keras
import numpy as np
import probes
import pytest
from pinned import checksum, outputs_of, replay_in, tensors_of, train

import tfagents_lite as rl

FILES = sorted((Path(__file__).parents[1] / "fixtures").glob("*/pinned/*.keras"))


def train_eagerly(agent, name, steps):
    internals.run_eagerly(agent)
    train(agent, name, steps)


def missing_tensors(agent, record):
    found, missing = tensors_of(agent), []
    for expected in record["tensors"]:
        if expected["name"].startswith("variable"):  # Keras numbers a weight that has no name.
            del expected["name"]
        match = next((tensor for tensor in found if expected.items() <= tensor.items()), None)
        found.remove(match) if match else missing.append(expected)
    return missing


@pytest.mark.filterwarnings("error:Skipping")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parts[-3]}/{path.stem}")
def test_a_pinned_agent_opens_whole_and_trains_on(path, tmp_path):
    with zipfile.ZipFile(path) as archive:
        needs_a_later_keras = "-own-" in path.stem and b"input_axes" in archive.read("config.json")
    if needs_a_later_keras and "input_axes" not in keras.initializers.GlorotUniform().get_config():
        with pytest.raises(ValueError, match="upgrade Keras"):
            rl.load(path)
        return
    agent, record = rl.load(path), json.loads(path.with_suffix(".json").read_text())
    assert agent.env_steps == record["env_steps"] and missing_tensors(agent, record) == []
    outputs = outputs_of(agent, path.stem)
    assert outputs.keys() == record["outputs"].keys()
    for name, expected in record["outputs"].items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
    agent.save(tmp_path / "again.keras", replay=True)
    replay = replay_in(tmp_path / "again.keras")
    if "replay.rewarded" in record["replay"]:  # Earlier files hold flags, which the restored rewards must give.
        replay["replay.rewarded"] = checksum(np.float32(agent._learner.tasks.replay._rewards.numpy() != 0))
    assert replay == record["replay"]

    updates = int(agent.optimizer.iterations)
    train_eagerly(agent, path.stem, 8)  # Fewer steps than a warm-up, so a replay agent needs its stored ones.
    assert int(agent.optimizer.iterations) > updates and np.isfinite(agent.history.history["loss"]).all()


def test_keras_own_loaders_read_format_1_too():
    folder = FILES[0].parents[2] / "format-1" / "pinned"
    agent = keras.saving.load_model(folder / "sac.keras", {"SAC": rl.SAC})
    train_eagerly(agent, "sac", 8)
    agent.load_weights(folder / "sac.weights.h5")
    assert missing_tensors(agent, json.loads((folder / "sac.json").read_text())) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("weights.policy.epsilon"), "lacks policy.epsilon"),
        (lambda x: x.update({"weights.policy.new": 1.0}), "has no policy.new"),
        (lambda x: x.update({"weights.policy.layer_0.bias": np.zeros(1)}), r"policy.layer_0.bias has shape \(1,\)"),
    ],
)
def test_loading_is_strict_and_changes_nothing_if_it_fails(change, message):
    agent, stored = catalog.fitted("DQN", probes.Constant, 2), {}
    agent.save_own_variables(stored)
    change(stored)
    agent.policy.noise_scale.assign(7.0)
    with pytest.raises(ValueError, match=message):
        agent.load_own_variables({name: np.asarray(value) for name, value in stored.items()})
    assert agent.policy.noise_scale.numpy() == 7
