import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.utils.env_checker import check_env

from tfagents_lite.envs import Bandit, DeepSea, GymnasiumView, MemoryChain, PixelGrid

SEED = tf.constant([1, 2])


def play(env, plans):
    """Plays one episode for each row of actions. Returns observations, rewards and endings, time first."""
    plans = np.array(plans, np.int64)
    state, rows = env.reset(len(plans), SEED), []
    for actions in plans.T:
        observation = env.observe(state)
        state, reward, terminated = env.step(state, tf.constant(actions), SEED)
        rows.append((observation, reward, terminated))
    return [np.array(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("env", [DeepSea(4), MemoryChain(), Bandit(), PixelGrid(5, 2)], ids=lambda x: type(x).__name__)
def test_gymnasium_accepts_the_env(env):
    check_env(GymnasiumView(env), skip_render_check=True)


def test_one_plan_in_two_to_the_size_finds_the_treasure():
    env, plans = DeepSea(6), list(itertools.product([0, 1], repeat=6))
    observations, rewards, terminated = play(env, plans)
    returns = rewards.sum(0)
    assert np.sort(returns)[-2:] == pytest.approx([0, 0.99])
    assert plans[returns.argmax()] == tuple(np.diag(env.right_actions))
    assert len(set(plans[returns.argmax()])) == 2, "a constant action must not solve it"
    assert terminated[-1].all() and not terminated[:-1].any()
    assert (observations.argmax(-1) // 6 == np.arange(6)[:, None]).all()


def test_the_cue_shows_once_and_decides_the_last_reward():
    observations, rewards, terminated = play(MemoryChain(5), np.ones((200, 6)))
    cues = observations[0, :, 0]
    assert set(cues) == {-1, 1} and (observations[1:] == observations[1:, :1]).all()
    assert (rewards[-1] == cues).all() and not rewards[:-1].any()
    assert terminated[-1].all() and not terminated[:-1].any()


def test_the_paying_arm_is_hidden_and_stays_for_the_episode():
    observations, rewards, terminated = play(Bandit(), np.zeros((400, 10)))
    assert not observations.any() and (rewards == rewards[0]).all()
    assert rewards.mean() == pytest.approx(0.5, abs=0.08)
    assert terminated[-1].all() and not terminated[:-1].any()


def test_the_grid_starts_its_three_things_apart_and_anywhere():
    states = PixelGrid(2, 3).reset(1000, SEED).numpy()
    assert set(map(tuple, states)) == set(itertools.permutations(range(4), 3))


def test_the_grid_moves_pays_and_draws():
    env = PixelGrid(3, 2)
    state, reward, terminated = env.step(tf.constant([[1, 2, 4]] * 4), tf.range(4, dtype=tf.int64), SEED)
    assert state.numpy()[:, 0].tolist() == [1, 4, 0, 2]
    assert reward.numpy().tolist() == [0, -1, 0, 1] and terminated.numpy().tolist() == [False, True, False, True]
    expected = np.zeros((6, 6, 3), np.uint8)
    expected[:2, 2:4, 0] = expected[:2, 4:, 1] = expected[2:4, 2:4, 2] = 255
    np.testing.assert_array_equal(env.observe(state)[0], expected)


@pytest.mark.parametrize(
    "make", [lambda: DeepSea(1), lambda: MemoryChain(0), lambda: Bandit(arms=1), lambda: PixelGrid(2, 2)]
)
def test_a_size_that_makes_no_task_is_refused(make):
    with pytest.raises(ValueError, match=r"size|length|arms"):
        make()
