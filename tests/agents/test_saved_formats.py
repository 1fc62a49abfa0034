"""What earlier releases saved must open whole. The fixtures are never written again: a new format gets new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from catalog import simple_actions
from probes import Counter

import tfagents_lite as rl
from tfagents_lite.cli import main
from tfagents_lite.saving.archive import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_current_format_has_fixtures():
    assert list((FIXTURES / f"format-{FORMAT_VERSION}").glob("pinned/*.keras"))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.keras")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_saved_agent_acts_as_it_did_and_trains_on(path):
    agent, expected = rl.load(path), json.loads(path.with_suffix(".json").read_text())
    assert (agent.env_steps, agent.optimizer.iterations.numpy()) == (expected["env_steps"], expected["updates"])
    newer = ["least_std", "unit"] + (["value_scale"] if "replay_capacity" in agent.settings.names() else [])
    total = sum(np.abs(x, dtype=float).sum() for x in agent.weights if x.name not in newer)
    assert total == pytest.approx(expected["weight_sum"])
    actor = agent.actor()
    np.testing.assert_allclose([actor(x, 1.0) for x in expected["observations"]], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(agent.estimates(expected["observations"])["value"], expected["values"], atol=1e-4)
    if expected["from_log"]:
        agent.fit(steps=8, num_envs=2, verbose=0)
    else:
        agent.fit(lambda: Counter(action_space=simple_actions(type(agent).__name__)), 8, num_envs=2, verbose=0)
    assert agent.optimizer.iterations.numpy() > expected["updates"]


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*/run")), ids=lambda path: path.parent.name)
def test_a_run_folder_resumes(folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    rows = (run / "log.csv").read_text().splitlines()
    assert not main(["train", "a2c", "FrozenLake-v1", "--out", str(run), "--steps", "128", "--resume"])
    assert (run / "log.csv").read_text().splitlines()[: len(rows)] == rows
    assert rl.load(run / "agent.keras").env_steps == 128
