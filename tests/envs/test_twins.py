import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.utils.env_checker import check_env

from tfagents_lite.envs import CartPole, GymnasiumView
from tfagents_lite.envs.builtin.classic_control import TWINS

STATE_BOUNDS = {
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "Acrobot-v1": ([-3.1, -3.1, -6, -12], [3.1, 3.1, 6, 12]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-10, -8], [10, 8]),
}


def transitions(env_id, count=1500):
    """Steps of Gymnasium's env: along its own episodes, and every third from anywhere in its state space."""
    env, generator = gym.make(env_id).unwrapped, np.random.default_rng(0)
    env.reset(seed=0), env.action_space.seed(0)
    for index in range(count):
        if index % 3 == 0 and index > count // 2:
            env.reset()
            env.state = generator.uniform(*STATE_BOUNDS[env_id])
        state, action = np.array(env.state, np.float32), env.action_space.sample()
        observation, reward, terminated, _, _ = env.step(action)
        yield state, action, observation, reward, terminated
        if terminated:
            env.reset()


@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_steps_as_gymnasium_does(env_id):
    twin = TWINS[env_id]()
    states, actions, observations, rewards, terminated = map(np.array, zip(*transitions(env_id), strict=True))
    state, twin_rewards, twin_terminated = twin.step(tf.constant(states), tf.constant(actions), None)
    np.testing.assert_allclose(twin.observe(state), observations, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(twin_rewards, rewards, atol=1e-4)
    np.testing.assert_array_equal(twin_terminated, terminated)
    assert terminated.any() or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_starts_where_gymnasium_does(env_id):
    env = gym.make(env_id).unwrapped
    theirs = np.array([env.reset(seed=seed) and env.state for seed in range(2000)])
    ours = TWINS[env_id]().reset(2000, tf.constant([0, 1])).numpy()
    for statistic in (np.min, np.max, np.std):
        np.testing.assert_allclose(statistic(ours, 0), statistic(theirs, 0), rtol=0.05)


def test_an_in_graph_env_is_also_a_gymnasium_env():
    check_env(GymnasiumView(CartPole()), skip_render_check=True)
