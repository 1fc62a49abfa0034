"""Changing an argument of an agent that exists, and what its file holds of the user's data."""

import copy
from pathlib import Path

import catalog
import keras
import numpy as np
import pytest
from cues import Cue

import tfagents_lite as rl


def saved(folder, name, make_env=Cue, replay=False, **arguments):
    agent = catalog.fitted(name, make_env, 32, **arguments)
    agent.save(folder / "agent.keras", replay=replay)
    return agent, folder / "agent.keras"


def test_setting_an_argument_points_to_load():
    with pytest.raises(AttributeError, match=r"rl.load\(path, learning_rate=0\)"):
        rl.PPO().learning_rate = 0


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_a_new_learning_rate_is_the_one_in_use(name, tmp_path):
    def make_env():
        return Cue(actions=0 if name == "SAC" else 2)

    agent, path = saved(tmp_path, name, make_env, replay=True)
    loaded = rl.load(path, learning_rate=0, batch_size=8)
    loaded.fit(make_env, 32, num_envs=2, verbose=0)
    assert loaded.settings.learning_rate_factor == 1 and loaded.optimizer.iterations > agent.optimizer.iterations
    for ours, theirs in zip(agent.policy.trainable_weights[:2], loaded.policy.trainable_weights, strict=False):
        np.testing.assert_array_equal(ours, theirs)


def test_arguments_that_only_start_something_start_it_again(tmp_path):
    agent, path = saved(tmp_path, "PPO", lambda: Cue(actions=0))
    loaded = rl.load(path, optimizer=keras.optimizers.SGD(0.25), initial_std=0.5, seed=7)
    assert isinstance(loaded.optimizer, keras.optimizers.SGD) and float(loaded.optimizer.learning_rate) == 0.25
    assert np.exp(loaded.policy.log_std.numpy()) == pytest.approx(0.5) and loaded.env_steps == agent.env_steps
    assert loaded.estimates([1.0])["value"] == agent.estimates([1.0])["value"]


def test_a_new_seed_gives_another_run(tmp_path):
    _, path = saved(tmp_path, "PPO")

    def loss_with(**arguments):
        return rl.load(path, **arguments).fit(Cue, 32, num_envs=2, verbose=0).history["loss"]

    assert loss_with(seed=7) == loss_with(seed=7) != loss_with()


def test_a_constant_in_the_rewards_follows_a_new_discount(tmp_path):
    agent = catalog.small("PPO", None, gamma=0.9, rollout_steps=256, batch_size=512, run_eagerly=True)
    agent.fit(lambda: Cue(pay=lambda hit, *_: 1000 + hit), 512, num_envs=2, verbose=0)
    agent.save(tmp_path / "agent.keras")
    assert rl.load(tmp_path / "agent.keras", gamma=0.5).estimates([1.0])["value"] == pytest.approx(2000, rel=0.01)


def test_what_cannot_change_is_refused_by_name(tmp_path):
    _, path = saved(tmp_path, "DQN", replay=True)
    for name, value in [("hidden_units", (9,)), ("memory", "lstm"), ("dueling", False), ("replay_capacity", 64)]:
        with pytest.raises(ValueError, match=f"^{name} cannot be changed"):
            rl.load(path, gamma=0.5, **{name: value})
    with pytest.raises(TypeError, match=r"^DQN has no argument 'gama'"):
        rl.load(path, gama=0.5)
    with pytest.raises(ValueError, match="gamma must"):
        rl.load(path, gamma=2)


def test_an_agent_of_format_1_takes_changes_too():
    loaded = rl.load(Path(__file__).parents[1] / "fixtures/format-1/dqn.keras", learning_rate=0.125)
    assert float(loaded.optimizer.learning_rate) == 0.125 and loaded.env_steps > 0


def test_gails_rows_are_saved_only_when_asked_for(tmp_path):
    rows = np.float32([[0.125], [0.71875], [0.4375], [0.90625]])
    log = rl.Log.from_arrays(rows, [0, 1, 0, 1], episodes=[0, 0, 0, 1])
    for replay in (False, True):
        agent, path = saved(tmp_path, "GAIL", replay=replay, demonstrations=log)
        assert (rows.tobytes() in path.read_bytes()) == replay
    np.testing.assert_array_equal(rl.load(path).demonstrations.observations, rows)
    np.testing.assert_array_equal(copy.deepcopy(agent).demonstrations.observations, rows)


def test_a_log_starts_the_replay_after_a_load_too(tmp_path):
    log, path = rl.Log.record(lambda _: 0, Cue, episodes=5, seed=0), tmp_path / "agent.keras"
    agent = catalog.small("CQL", Cue, run_eagerly=True)
    agent.fit(log, 4, verbose=0)
    agent.save(path)
    with pytest.raises(ValueError, match="log=log"):
        rl.load(path).fit(Cue, 16)
    with_log, without = rl.load(path, log=log), rl.load(path, log=False)
    for each in (agent, with_log, without):
        each.fit(Cue, 16, num_envs=2, verbose=0)
    for ours, theirs in zip(agent.get_weights(), with_log.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert without.optimizer.iterations < agent.optimizer.iterations
