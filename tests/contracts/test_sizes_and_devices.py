"""Sizes that cannot fit are refused by name, and an agent stays on the device that it was built on."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import probes
import pytest
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("PPO", {"rollout_steps": 10**10}),
        ("PPO", {"hidden_units": (10**6, 10**6)}),
        ("PPO", {"update_epochs": 10**11}),
        ("PPO", {"memory_units": 10**6, "memory": "gru"}),
        ("A2C", {"auxiliary_replay": 10**12, "auxiliary": [rl.ValueReplay()]}),
        ("A2C", {"auxiliary": [rl.ValueReplay(batch_size=10**11)]}),
        ("DQN", {"batch_size": 10**11}),
    ],
)
def test_a_size_that_cannot_fit_is_named_before_the_first_step(name, arguments):
    env = probes.Constant()
    with pytest.raises(ValueError, match=next(iter(arguments))) as raised:
        getattr(rl, name)(**arguments).fit(env, 10)
    assert re.search("can be at most|GB is free", str(raised.value)) and env.steps == 0


@pytest.mark.parametrize(("name", "argument"), [("PPO", "rollout_steps"), ("DQN", "batch_size")])
def test_the_observations_of_a_rollout_or_a_batch_must_fit(name, argument, monkeypatch):
    monkeypatch.setattr("tfagents_lite.system.limits.free_memory", lambda: 10**9)
    env = probes.AnySpaces(Box(0, 255, (84, 84, 4), np.uint8), Discrete(2))
    with pytest.raises(ValueError, match=f"^{argument}.* needs at least 5.6 GB"):
        getattr(rl, name)(**{argument: 100_000}).fit(env, 10)


def test_a_replay_is_checked_against_what_a_container_leaves(monkeypatch):
    monkeypatch.setattr("tfagents_lite.system.limits._rooms_in_cgroups", lambda: [1_000_000])
    with pytest.raises(ValueError, match="replay_capacity"):
        rl.DQN(replay_capacity=100_000).fit(probes.Constant(), 10)


@pytest.mark.exhaustive
def test_placement_with_a_second_cpu_device_in_place_of_a_card():
    """In a process of its own, since devices are fixed once TensorFlow has started."""
    script = Path(__file__).parents[2] / "benchmarks" / "reliability" / "check_device.py"
    result = subprocess.run([sys.executable, script, "--second-cpu"], capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "All checks passed" in result.stdout, result.stderr[-3000:]
