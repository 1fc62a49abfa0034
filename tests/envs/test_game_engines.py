"""ViZDoom and EnvPool, as they come."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as rl
from tfagents_lite.cli import main
from tfagents_lite.envs.opening import open_one

pytestmark = pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed", "ignore:.*precision lowered")


def test_a_vizdoom_id_trains_on_the_command_line_and_its_export_takes_the_raw_frame(tmp_path, monkeypatch):
    pytest.importorskip("vizdoom")
    monkeypatch.chdir(tmp_path)  # Doom writes its settings there.
    arguments = ["rollout_steps=8", "batch_size=16", "update_epochs=1", "auxiliary_replay=32", "run_eagerly=True"]
    main(
        ["train", "randal", "VizdoomBasic-v1", "--steps", "32", "--num-envs", "2", "--out", "run", "--set", *arguments]
    )
    agent = rl.load("run/agent.keras")
    with gym.make("VizdoomBasic-v1") as env:
        observation, _ = env.reset(seed=0)
    served = tf.saved_model.load(agent.export(tmp_path / "model")).signatures["serving_default"]
    answer = served(**{f"observation_{name}": value[None] for name, value in observation.items()})
    assert agent.settings.cnn == "compact" and observation["screen"].shape == (240, 320, 3)
    np.testing.assert_allclose(answer["probabilities"][0], agent.estimates(observation)["probabilities"], atol=1e-5)


def test_ppo_learns_on_an_envpool_what_holds_in_gymnasiums_env():
    envs = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=8, seed=0)
    agent = rl.PPO(seed=0)
    logs = agent.fit(envs, 15_000, epochs=1, verbose=0).history
    assert logs["episode_return"] == logs["episode_length"]  # No step that was only a reset is counted.
    assert agent.evaluate("CartPole-v1", 5, seed=0).mean > 150


def test_an_envpools_game_counts_as_atari_and_one_that_answers_out_of_turn_is_refused():
    envpool = pytest.importorskip("envpool")
    env_spaces = open_one(envpool.make_gymnasium("Pong-v5"), masked=False).env_spaces
    assert env_spaces.is_atari and env_spaces.time_limit == 27_000
    with pytest.raises(ValueError, match="steps only 4 of its 8"):
        rl.PPO().fit(envpool.make_gymnasium("CartPole-v1", num_envs=8, batch_size=4))
