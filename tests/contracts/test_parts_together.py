"""Memory, a bonus, tasks and masks at once."""

import runpy
from pathlib import Path

import catalog
import internals
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete

import tfagents_lite as rl

LOGS = ["intrinsic_reward", "predictor_loss", "value_loss", "intrinsic_value_loss"]
LOGS += ["pixel_control_loss", "reward_prediction_loss", "value_replay_loss"]


def everything(**arguments):
    tasks = [rl.PixelControl(), rl.RewardPrediction(), rl.ValueReplay()]
    memory = {"memory": "lstm", "memory_units": 4, "previous_action_reward": True, "rollout_steps": 4}
    return {"intrinsic": rl.RND(warmup_steps=0), "auxiliary": tasks, "auxiliary_replay": 32} | memory | arguments


def masked():
    return probes.Masked("observation", length=3)


def assert_all_parts_ran(agent):
    assert all(0 < agent.history.history[name][-1] < np.inf for name in LOGS)


@pytest.fixture(scope="module")
def agent():
    return catalog.fitted("PPO", masked, 16, **everything(action_mask=True))


def test_each_part_is_logged_apart_from_the_raw_return(agent):
    assert_all_parts_ran(agent)
    logs = agent.history.history
    assert logs["episodes"] == [4] and (4 * logs["episode_return"][0]).is_integer(), "the env pays 0 or 1"
    assert logs["kl"][0] == pytest.approx(0, abs=1e-6), "with one update for each rollout, the ratio is always 1"


def test_a_loaded_agent_has_every_weight_and_trains_on_with_other_envs(agent, tmp_path, monkeypatch):
    monkeypatch.setattr("tfagents_lite.replay.ring.PIECE_BYTES", 100)  # The replay is saved in many pieces.
    agent.save(tmp_path / "agent.keras", replay=True)
    loaded = rl.load(tmp_path / "agent.keras")

    def state(agent):
        optimizers = [*agent.optimizer.variables, *agent.settings.intrinsic.optimizer.variables]
        return [*agent.get_weights(), *(x.numpy() for x in optimizers), *internals.replay_arrays(agent)]

    for ours, theirs in zip(state(agent), state(loaded), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    loaded.fit(masked, 12, num_envs=3, verbose=0)
    assert_all_parts_ran(loaded)


def test_the_export_acts_as_the_actor_does(agent, tmp_path):
    serve = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"]
    specs, actor, env = serve.structured_input_signature[1], agent.actor(), masked()
    observation, reward, state = env.reset(seed=0)[0], 0.0, np.zeros(specs["state"].shape[1])
    for _ in range(3):
        given = {f"observation_{key}": value for key, value in observation.items()}
        given |= {"state": state, "reward": reward, "action_mask": observation["action_mask"]}
        served = serve(**{name: tf.cast(np.array(given[name])[None], spec.dtype) for name, spec in specs.items()})
        action, state = actor(observation, reward), served["next_state"][0]
        assert served["action"][0] == action
        np.testing.assert_allclose(state, internals.memory_of(actor), atol=1e-6)
        observation, reward, *_ = env.step(action)


@pytest.mark.exhaustive
def test_they_compile_into_one_program_with_an_in_graph_env():
    env = rl.envs.MemoryChain(2)
    assert_all_parts_ran(catalog.fitted("A2C", lambda: env, 16, **everything(run_eagerly=False)))


@pytest.mark.exhaustive
def test_they_take_whole_episodes_of_a_length_that_varies():
    arguments = everything(returns="monte_carlo", run_eagerly=False, auxiliary_replay=8)
    assert_all_parts_ran(catalog.fitted("A2C", probes.Counter, 24, **arguments))


def test_they_take_a_screen_beside_other_leaves():
    space = Dict(screen=Box(0, 255, (4, 36, 40), np.uint8), room=Discrete(3), health=Box(0, 1, ()))
    assert_all_parts_ran(catalog.fitted("A2C", lambda: probes.AnySpaces(space, Discrete(3)), 8, **everything()))


def test_a_users_own_parts_train_and_load(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_bonus_and_task.py"))
    parts = {"intrinsic": example["CountBonus"](weight=0.3), "auxiliary": [example["InverseDynamics"](weight=0.1)]}
    agent = catalog.fitted("A2C", lambda: rl.envs.DeepSea(4), 8, rollout_steps=4, **parts)
    assert agent.history.history["inverse_dynamics_loss"][0] > 0
    agent.save(tmp_path / "agent.keras")
    settings = rl.load(tmp_path / "agent.keras").settings
    assert (settings.intrinsic.weight, settings.auxiliary[0].weight) == (0.3, 0.1)
    assert settings.intrinsic.visits.numpy().sum() == 6  # The last observation of an episode is empty.
