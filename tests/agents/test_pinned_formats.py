"""Every tensor of every pinned agent comes back where it was. The fixtures are never written again."""

import json
from pathlib import Path

import numpy as np
import pytest
from pinned import outputs_of, replay_in, tensors_of, train

import tfagents_lite as rl

FILES = sorted((Path(__file__).parents[1] / "fixtures").glob("*/pinned/*.keras"))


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
    agent, record = rl.load(path), json.loads(path.with_suffix(".json").read_text())
    assert agent.env_steps == record["env_steps"] and missing_tensors(agent, record) == []
    outputs = outputs_of(agent, path.stem)
    assert outputs.keys() == record["outputs"].keys()
    for name, expected in record["outputs"].items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
    agent.save(tmp_path / "again.keras", replay=True)
    assert replay_in(tmp_path / "again.keras") == record["replay"]

    updates = int(agent.optimizer.iterations)
    train(agent, path.stem, 8)  # Fewer steps than a warm-up, so a replay agent needs its stored ones.
    assert int(agent.optimizer.iterations) > updates and np.isfinite(agent.history.history["loss"]).all()
