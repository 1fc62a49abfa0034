import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted
from gymnasium.spaces import Box, Discrete, Tuple
from probes import Constant, time_limited

import tfagents_lite as rl
from tfagents_lite.core import distributions
from tfagents_lite.losses.policy import direct_shifts, es_shifts, std_factors

NOISE = tf.constant([[3.0, 4.0], [3.0, 4.0], [0.1, -0.2], [0.0, 0.0], [1.0, 1.0]])
ADVANTAGES = tf.constant([7.0, -0.01, -2.0, 1.0, 0.0])
TORQUE = Box(-1, 1, (1,))


class Aim(rl.envs.GraphEnv):
    """One step, which costs the squared distance of the action from half the observation."""

    observation_space = action_space = TORQUE

    def reset(self, count, seed):
        return tf.random.stateless_uniform([count, 1], seed, -1, 1)

    def step(self, state, action, seed):
        return state, -tf.square(action - state / 2)[:, 0], tf.ones_like(state[:, 0], tf.bool)

    def observe(self, state):
        return state


def test_direct_targets_use_the_sign_and_stay_within_the_kl():
    expected = [[0.6, 0.8], [-0.6, -0.8], [-0.1, 0.2], [0, 0], [0, 0]]
    np.testing.assert_allclose(direct_shifts(NOISE, ADVANTAGES, 0.5), expected, rtol=1e-6)


def test_es_targets_follow_good_actions_only():
    np.testing.assert_array_equal(es_shifts(NOISE, ADVANTAGES, 0.5), [[1.5, 2], *[[0, 0]] * 4])


def test_the_std_follows_the_spread_of_good_actions():
    expected = np.sqrt([(9 + 1 + 1 + 0 + 1) / 5, (16 + 1 + 1 + 0 + 1) / 5])
    np.testing.assert_allclose(std_factors(NOISE, ADVANTAGES), expected, rtol=1e-6)


def test_advantages_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="same shape"):
        std_factors(NOISE, ADVANTAGES[:, None])


@pytest.mark.exhaustive
@pytest.mark.parametrize("targets", ["direct", "es"])
def test_the_cost_keeps_falling_as_the_std_shrinks(targets):
    agent = rl.TDL(seed=0, targets=targets, hidden_units=(16,), rollout_steps=32, batch_size=64, update_epochs=4)
    logs = agent.fit(Aim(), 16_384, epochs=4, verbose=0).history
    assert (np.diff(logs["std"]) < 0).all() and (np.diff(logs["episode_return"]) > 0).all()
    assert logs["episode_return"][-1] > -0.003  # The first policy pays about 0.3.
    states = np.float32([[-0.8], [0.0], [0.6]])
    np.testing.assert_allclose(agent.predict(states), states / 2, atol=0.05)


def test_the_update_sees_the_noise_that_the_rollout_drew(monkeypatch):
    """Observations near 1000 would show a normaliser that moved in between."""
    drawn, seen = [], []
    normal = distributions.normal
    monkeypatch.setattr(distributions, "normal", lambda x: drawn.append(normal(x)) or drawn[-1])
    monkeypatch.setattr("tfagents_lite.algorithms.tdl.std_factors", lambda x, y: seen.append(x) or std_factors(x, y))

    def make_env():
        env, shifts = time_limited(action_space=TORQUE), np.random.default_rng(0)
        space = Box(0, 2000, (1,))
        return gym.wrappers.TransformObservation(env, lambda x: x + 1000 + shifts.random(dtype=np.float32), space)

    fitted("TDL", make_env, steps=60, num_envs=1, learning_rate=0.05)
    assert [len(noise) for noise in seen] == [20] * 3  # 16 steps, and then the rest of the episode.
    np.testing.assert_allclose(np.concatenate(seen), np.concatenate(drawn), atol=1e-4)


def test_the_critic_is_told_the_time_left_by_default():
    agent = rl.TDL(seed=0, gamma=1.0, hidden_units=(8,), rollout_steps=40, learning_rate=0.01, batch_size=32)
    logs = agent.fit(lambda: time_limited(20, action_space=TORQUE), 2400, num_envs=2, epochs=3, verbose=0).history
    assert logs["explained_variance"][-1] > 0.99  # A critic without the time would explain nothing.
    assert agent.estimates([0.0])["value"] == pytest.approx(20, abs=1)


def test_an_endless_env_gives_rollouts_of_a_fixed_length():
    agent = fitted("TDL", lambda: Constant(TORQUE))
    assert agent.env_steps == 64 and not agent.settings.append_time


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match=r"needs Box actions.*PPO"):
        fitted("TDL", lambda: Constant(Tuple([TORQUE, Discrete(2)])))
    with pytest.raises(ValueError, match=r"cannot take entropy_weight.*use PPO"):
        rl.TDL(entropy_weight=0.1)
