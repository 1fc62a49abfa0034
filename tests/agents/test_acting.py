import gc
import subprocess
import sys
import weakref

import gymnasium as gym
import numpy as np
import pytest
from catalog import fitted
from gymnasium.spaces import Box, Discrete
from probes import AnySpaces, Counter

import tfagents_lite as rl


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_predict_gives_what_the_env_takes(env_id):
    env = gym.make(env_id)
    agent = fitted("A2C", lambda: gym.make(env_id), steps=32)
    observation, _ = env.reset(seed=0)
    action = agent.predict(observation)
    assert env.action_space.contains(action) and action.dtype == env.action_space.dtype
    batch = gym.vector.utils.batch_space(env.observation_space, 5).sample()
    assert agent.predict(batch, deterministic=False).shape == (5, *env.action_space.shape)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((10, 10, 4), bool), ((84, 84), np.uint8), ((84, 84, 4), np.float32), ((4, 84, 84), np.uint8)],
)
def test_images_get_a_cnn(shape, dtype):
    space = Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)
    agent = fitted("A2C", lambda: AnySpaces(space, Discrete(2)), steps=8, rollout_steps=4)
    channels = next(weight.shape[2] for weight in agent.weights if len(weight.shape) == 4)
    assert channels == (1 if len(shape) == 2 else 4) and agent.predict(space.sample()) in (0, 1)


def test_batch_sizes_do_not_retrace():
    agent, calls = fitted("A2C", Counter, run_eagerly=False, hidden_units=()), []
    step = agent.policy.step
    agent.policy.step = lambda *arguments: calls.append(1) or step(*arguments)
    assert [len(agent.predict(np.zeros((size, 2)))) for size in range(1, 30)] == list(range(1, 30))
    assert len(calls) == 1


def test_a_dropped_agent_is_freed():
    agent = fitted("A2C", Counter, run_eagerly=False, hidden_units=())
    agent.predict([0, 0])
    references = [weakref.ref(agent), weakref.ref(agent.policy)]
    del agent
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_summary_shows_the_policy(capsys):
    fitted("A2C", Counter).summary()
    assert "critic" in capsys.readouterr().out


def test_a_fresh_process_acts_the_same_from_the_file_and_from_the_export(tmp_path):
    agent = fitted("PPO", lambda: AnySpaces(Box(1000, 1001, (2,)), Box(100, 200, (1,))), learning_rate=0.05)
    agent.save(tmp_path / "agent.keras")
    agent.export(tmp_path / "model")
    program = """
import tensorflow as tf
observation = tf.constant([[1000.25, 1000.75]])
print(tf.saved_model.load("model/1").signatures["serving_default"](observation=observation)["action"].numpy().item())
import tfagents_lite as rl
print(rl.load("agent.keras").predict(observation).item())
"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    expected = agent.predict([1000.25, 1000.75]).item()
    assert [float(line) for line in printed.stdout.split()] == pytest.approx([expected] * 2, abs=1e-3)
    assert abs(expected - 150) > 0.1


def test_an_unfitted_agent_can_be_saved(tmp_path):
    rl.PPO(gamma=0.5).save(tmp_path / "agent.keras")
    assert rl.load(tmp_path / "agent.keras").settings.gamma == 0.5
