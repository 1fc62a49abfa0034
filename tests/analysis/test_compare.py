"""Candidates over seeds."""

import os
import subprocess
import sys
import threading

import gymnasium as gym
import keras
import numpy as np
import pytest
import simulators
from cli_runs import cli
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Discrete
from probes import AnySpaces

import tfagents_lite as rl


def pays_for_ones():
    return AnySpaces(Discrete(2), Discrete(2), reward=float)


def quick(kind=rl.PPO):
    return kind(run_eagerly=True, hidden_units=(4,), rollout_size=64, update_epochs=2, learning_rate=0.05)


def test_seeds_run_apart_and_one_that_raises_or_crashes_loses_no_other(tmp_path):
    class Fragile(rl.PPO):
        def fit(self, *arguments, **options):
            if self.settings.seed == 2:
                os._exit(1)
            return super().fit(*arguments, **options) if self.settings.seed else 1 / 0

    agent, rules = quick(Fragile), {"random": "random", "ones": lambda _: 1}
    with pytest.warns(UserWarning, match="ppo, seed [02]: It failed"):
        result = rl.compare({"ppo": agent, **rules}, pays_for_ones, 192, seeds=3, verbose=False)
    np.testing.assert_array_equal(result.returns["ppo"], [np.nan, 4, np.nan])
    assert result.returns["ones"].tolist() == [4] * 3 and result.chance("ppo", "random") == 1 and not agent.built
    assert "ZeroDivisionError" in str(result) and set(result.failures) == {("ppo", 0), ("ppo", 2)}
    frame = result.to_frame()
    assert frame.seeds.tolist() == [1, 3, 3] and (frame.low <= frame.iqm).all() and (frame.iqm <= frame.high).all()
    result.plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").stat().st_size > 5000


def test_an_env_that_cannot_be_pickled_runs_here_and_each_seed_is_another_run():
    lock = threading.Lock()
    result = rl.compare({"ppo": quick()}, lambda: lock and pays_for_ones(), 128, seeds=[3, 4], verbose=False)
    assert not np.array_equal(*result.curves["ppo"]) and result.returns["ppo"].tolist() == [4, 4]


def test_other_processes_have_the_scripts_globals_ids_and_dtype_policy(monkeypatch):
    class Mixed(rl.A2C):
        def fit(self, *arguments, **options):
            assert self.dtype_policy.name == keras.config.dtype_policy().name == "mixed_bfloat16"
            return super().fit(*arguments, **options)

    monkeypatch.setattr(simulators, "PRICE", 10.0)
    monkeypatch.setitem(gym.registry, "Mine-v0", EnvSpec("Mine-v0", simulators.Shop, max_episode_steps=3))
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        candidates = {"agent": Mixed(run_eagerly=True, hidden_units=(), rollout_steps=4), "rule": lambda _: 0}
        result = rl.compare(candidates, "Mine-v0", 64, seeds=1, episodes=2, info_metrics=["pid"], verbose=False)
    finally:
        keras.config.set_dtype_policy("float32")
    assert result.returns["agent"] == result.returns["rule"] == [30] == result.curves["agent"][0][-1, 1:]
    assert result.info["agent"]["pid"] != result.info["rule"]["pid"] == [os.getpid()]


class Unnamed(simulators.Shop):
    def pay(self, action):
        return vars(simulators)["UN" + "NAMED"]


def test_an_env_that_plays_differently_in_another_process_runs_here(monkeypatch, capsys):
    monkeypatch.setattr(simulators, "UNNAMED", 10.0)
    result = rl.compare({"agent": quick()}, lambda: gym.wrappers.TimeLimit(Unnamed(), 3), 64, seeds=1, episodes=2)
    assert result.returns["agent"] == [30] and "plays differently" in capsys.readouterr().out


def test_the_statistics_by_hand():
    returns = {"a": np.array([-100.0, 1, 2, 6, 7]), "b": np.array([2.0, 2, np.nan, 2, 2])}
    result = rl.Comparison(returns, {"a": {}, "b": {}}, {}, {})
    centre, low, high = result.interval("a")
    assert centre == 3 and low < 0 and 6 <= high <= 7 and result.interval("b") == (2, 2, 2)
    assert result.chance("a", "b") == 0.5


@pytest.mark.parametrize("candidate", [rl.PPO, "ppo", 3])
def test_a_candidate_that_is_neither_is_named(candidate):
    with pytest.raises(TypeError, match="Candidate 'mine'"):
        rl.compare({"mine": candidate}, pays_for_ones)


def lean(observation):
    return int(observation[2] + observation[3] > 0)


def test_the_commands(capsys, tmp_path):
    assert cli("compare", "random", "test_compare:lean", "CartPole-v1", "--seeds", 2, "--episodes", 2) == 0
    assert "beats random" in capsys.readouterr().out
    assert cli("compare", "dqn(n_steps=3)", "CartPole-v1") == 1 and "n_step" in capsys.readouterr().err
    assert cli("check", "CartPole-v1") == 0 and "No problems found" in capsys.readouterr().out


def test_a_new_process_has_no_tensorflow_until_it_can_import_it_quietly():
    code = "import sys, tfagents_lite.analysis.process_pool; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
