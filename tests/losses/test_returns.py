import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.losses import clipped_surrogate_loss, lambda_returns, policy_gradient_loss, value_loss
from tfagents_lite.losses.returns import n_step_sums, running_returns
from tfagents_lite.models.normalization import RunningMoments

seeds, sizes, shares = st.integers(0, 10**6), st.integers(1, 7), st.floats(0, 1, width=32, allow_subnormal=False)


def random_rollout(seed, steps, envs):
    generator = np.random.default_rng(seed)
    rewards, values, next_values = generator.normal(size=(3, steps, envs)).astype(np.float32)
    terminated, truncated = generator.random((2, steps, envs)) < 0.2
    return rewards, values, next_values, terminated, terminated | truncated


@given(seeds, sizes, sizes, sizes, shares)
def test_n_step_sums_stop_at_n_at_endings_and_at_the_last_row(seed, steps, envs, n_step, gamma):
    rewards, bonuses, _, _, ended = random_rollout(seed, steps, envs)
    both, gammas = np.stack([rewards, bonuses], axis=-1), np.float32([gamma, 0.5])
    sums, counts = n_step_sums(tf.constant(both), ended, gammas, n_step, steps)
    for first, env in np.ndindex(steps, envs):
        total, taken = 0, 0
        while taken < min(n_step, steps - first) and not (taken and ended[first + taken - 1, env]):
            total, taken = total + gammas**taken * both[first + taken, env], taken + 1
        assert counts[first, env] == taken and sums[first, env].numpy() == pytest.approx(total, abs=1e-5)


@given(seeds, sizes, sizes, shares, shares)
def test_lambda_returns_less_values_are_gae(seed, steps, envs, gamma, lambda_):
    rewards, values, next_values, terminated, ended = random_rollout(seed, steps, envs)
    next_values[:-1] = np.where(ended[:-1], next_values[:-1], values[1:])
    expected, advantage = np.zeros_like(rewards), np.zeros(envs)
    for t in reversed(range(steps)):
        error = rewards[t] + gamma * ~terminated[t] * next_values[t] - values[t]
        expected[t] = advantage = error + gamma * lambda_ * ~ended[t] * advantage
    returns = lambda_returns(rewards, next_values, terminated, ended, gamma, lambda_)
    np.testing.assert_allclose(returns - values, expected, atol=1e-4)


def test_a_time_limit_bootstraps_and_an_ending_does_not():
    returns = lambda_returns([[1.0, 1.0]], [[10.0, 10.0]], [[False, True]], [[True, True]], 0.5, 1.0)
    assert returns.numpy().tolist() == [[6.0, 1.0]]


def test_further_axes_are_carried_through():
    rewards, first, second, terminated, ended = random_rollout(0, 5, 3)
    both = lambda_returns(rewards, np.stack([first, second], -1), terminated, ended, 0.9, 0.8)
    np.testing.assert_allclose(both[..., 1], lambda_returns(rewards, second, terminated, ended, 0.9, 0.8), atol=1e-6)


def test_no_gradient_flows_through_the_bootstrap():
    next_values, never = tf.Variable([[1.0], [2.0]]), [[False], [False]]
    with tf.GradientTape() as tape:
        returns = lambda_returns([[0.0], [0.0]], next_values, never, never, 0.9, 0.5)
    assert tape.gradient(returns, next_values) is None


@pytest.mark.parametrize("loss", [value_loss, policy_gradient_loss, lambda a, b: clipped_surrogate_loss(a, b, 0.2)])
def test_losses_refuse_to_broadcast(loss):
    with pytest.raises(ValueError, match="same shape"):
        loss(tf.zeros([3]), tf.zeros([3, 1]))


def test_the_surrogate_clips_only_where_that_is_pessimistic():
    log_ratios, advantages = tf.math.log([2.0, 2.0, 0.5, 0.5]), tf.constant([1.0, -1.0, 1.0, -1.0])
    assert float(clipped_surrogate_loss(log_ratios, advantages, 0.2)) == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)


@given(seeds, sizes, sizes)
def test_running_returns_go_along_time(seed, steps, envs):
    rewards, carried, _, _, ended = random_rollout(seed, steps, envs)
    sums, carried_on = running_returns(tf.constant(rewards), tf.constant(ended), 0.9, tf.constant(carried[0]))
    total = carried[0]
    for t in range(steps):
        total = 0.9 * total + rewards[t]
        np.testing.assert_allclose(sums[t], total, atol=1e-5)
        total = total * ~ended[t]
    np.testing.assert_allclose(carried_on, total, atol=1e-5)


@given(seeds, st.lists(sizes, min_size=1, max_size=4))
def test_running_moments_equal_those_of_all_batches(seed, batch_sizes):
    batches = [np.random.default_rng(seed + size).normal(1000, 2, (size, 3)) for size in batch_sizes]
    moments = RunningMoments((3,))
    for batch in batches:
        moments.update(batch)
    np.testing.assert_allclose(moments.mean.numpy(), np.concatenate(batches).mean(0))
    np.testing.assert_allclose(moments.variance.numpy(), np.concatenate(batches).var(0), atol=1e-9)


def test_unfold_undoes_fold():
    nest = {"a": tf.reshape(tf.range(24), [2, 3, 4]), "b": (tf.ones([2, 3]), ())}
    folded = rl.fold_batch(nest)
    assert folded["a"].shape == (6, 4) and folded["a"][1, 0] == 4
    tf.nest.map_structure(np.testing.assert_array_equal, rl.unfold_batch(folded, 2), nest)


def test_a_linear_schedule_stops_at_its_end():
    schedule = rl.schedules.Linear(1.0, 0.2, 100)
    assert [float(schedule(steps)) for steps in (0, 50, 100, 1000)] == pytest.approx([1, 0.6, 0.2, 0.2])
