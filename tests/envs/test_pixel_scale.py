"""A screen is scaled by its bounds, so frames in other units must not pass for its own."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.analysis import env_check

SHAPE = (36, 36, 3)
REFUSAL = "far outside the bounds of 0 to 1"


class Frames(gym.Env):
    action_space = Discrete(2)

    def __init__(self, brightest, bound=1):
        self.brightest, self.observation_space = brightest, Box(0, bound, SHAPE)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.frame(), {}

    def step(self, action):
        return self.frame(), float(action), True, False, {}

    def frame(self):
        return self.brightest * self.np_random.random(SHAPE, np.float32)


class GraphFrames(rl.envs.GraphEnv):
    observation_space, action_space, max_episode_steps = Box(0, 1, SHAPE), Discrete(2), 4

    def reset(self, count, seed):
        return tf.zeros([count, *SHAPE])

    def step(self, state, action, seed):
        return state + 255, tf.cast(action, tf.float32), action < 0

    def observe(self, state):
        return state


@pytest.fixture(scope="module")
def agent():
    return fitted("PPO", lambda: Frames(1))


@pytest.mark.parametrize("env", [lambda: Frames(255), GraphFrames], ids=["host", "in-graph"])
def test_an_env_is_refused(env):
    with pytest.raises(ValueError, match=REFUSAL):
        fitted("PPO", env)


def test_a_log_is_refused():
    frames, spaces = np.full((2, *SHAPE), 255.0), {"observation_space": Box(0, 1, SHAPE), "action_space": Discrete(2)}
    with pytest.raises(ValueError, match=REFUSAL):
        rl.Log.from_arrays(frames, [0, 1], **spaces)


def test_predict_and_the_export_refuse_bytes_and_take_standardised_frames(agent, tmp_path):
    served = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"]
    standardised = np.random.default_rng(0).normal(size=(4, *SHAPE)).astype(np.float32)
    np.testing.assert_array_equal(served(observation=standardised)["action"], agent.predict(standardised))
    for pixel, message in [(200, REFUSAL), (np.nan, "not finite")]:
        frames = np.full((1, *SHAPE), pixel, np.float32)
        with pytest.raises(ValueError, match=message):
            agent.predict(frames)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            served(observation=frames)
    with pytest.raises(ValueError, match=REFUSAL):
        agent.predict(np.full(SHAPE, 200, np.uint8))


@pytest.mark.parametrize(("brightest", "is_dim"), [(1, True), (40, False)])
def test_check_env_finds_frames_at_too_small_a_scale(brightest, is_dim, monkeypatch):
    monkeypatch.setattr(env_check, "STEPS", 20)
    assert ("looks black" in str(rl.check_env(Frames(brightest, bound=255)))) == is_dim
