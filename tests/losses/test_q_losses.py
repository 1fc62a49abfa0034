import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfagents_lite.losses.q_learning import (
    double_q_values,
    huber_weights,
    mean_and_quantile_loss,
    noise_weights,
    project,
    quantile_loss,
    squared_loss,
)


def test_double_q_takes_the_evaluators_value_of_the_selectors_best_legal_action():
    selector, evaluator = [[1.0, 5.0, 1000.0], [3.0, 2.0, 1.0]], [[10.0, 20.0, 30.0], [40.0, 50.0, 60.0]]
    assert double_q_values(selector, evaluator).numpy().tolist() == [30, 40]
    assert double_q_values(selector, evaluator, [[1, 1, 0], [0, 1, 1]]).numpy().tolist() == [20, 50]


def test_the_loss_stays_quadratic_and_leaves_the_targets_alone():
    values, targets = tf.Variable([0.0, 0.0, 0.0]), tf.Variable([0.5, 3.0, -2.0])
    with tf.GradientTape() as tape:
        losses = squared_loss(values, targets)
    of_values, of_targets = tape.gradient(losses, [values, targets])
    assert losses.numpy().tolist() == [0.125, 4.5, 2]
    assert of_values.numpy().tolist() == [-0.5, -3, 2]
    assert of_targets is None
    assert (of_values * huber_weights(values, targets)).numpy().tolist() == pytest.approx([-0.5, -1, 1])


@given(st.integers(0, 1000), st.sampled_from([1, 5, 100]))
def test_a_steps_weight_comes_from_its_valid_neighbours_and_never_from_its_own_error(seed, count):
    random = np.random.default_rng(seed)
    values, targets = np.float32(5 * random.normal(size=(2, count, 2)))
    valid = np.append(True, random.random(count - 1) < 0.8)
    expected = np.ones((count, 2))
    for step, stream in np.ndindex(count, 2):
        if others := [x for x in range(min(count, 64)) if x != step and valid[x]]:
            distances = (values[others, stream] - values[step, stream]) / (0.3 * values[valid, stream].std() + 1e-6)
            noise = np.average(np.abs(targets - values)[others, stream], weights=(1 + distances**2) ** -2)
            expected[step, stream] = max(1, noise) ** -2
    assert noise_weights(*map(tf.constant, (values, targets, valid))).numpy() == pytest.approx(expected, rel=1e-3)


def test_the_quantile_level_belongs_to_the_prediction():
    random = np.random.default_rng(0)
    quantiles, targets = 2 * random.normal(size=(2, 3)), 2 * random.normal(size=(2, 5))
    expected = np.zeros(2)
    for row, i, k in np.ndindex(2, 3, 5):
        error = targets[row, k] - quantiles[row, i]
        huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
        expected[row] += abs((2 * i + 1) / 6 - (error < 0)) * huber / 5
    assert quantile_loss(quantiles, targets).numpy() == pytest.approx(expected)


def test_quantiles_keep_the_mean_of_an_outcome_too_rare_for_any_of_them():
    quantiles, targets = tf.Variable(tf.zeros([1, 4])), tf.constant([[1.0] * 99 + [-1000.0]])
    for _ in range(60):
        with tf.GradientTape() as tape:
            loss = mean_and_quantile_loss(quantiles, targets)
        quantiles.assign_sub(tape.gradient(loss, quantiles))
    assert quantiles.numpy().mean() == pytest.approx(-9.01, abs=1e-3)
    assert (np.diff(quantiles.numpy()) > 0).all()


@pytest.mark.parametrize(
    ("loss", "shapes"),
    [(squared_loss, [(4,), (4, 1)]), (quantile_loss, [(4, 3), (4,)]), (double_q_values, [(4, 3), (4, 1)])],
)
def test_shapes_that_would_broadcast_are_refused(loss, shapes):
    with pytest.raises(ValueError, match="same shape"):
        loss(*map(tf.zeros, shapes))


@given(st.lists(st.sampled_from([-9.0, -4.0, -1.0, 0.0, 0.3, 1.0, 2.5, 4.0, 70.0]), min_size=1, max_size=6))
def test_projection_shares_each_value_between_its_two_atoms_and_loses_no_mass(values):
    support, share = np.float32([-4, -1, 0, 1, 4]), 1 / len(values)
    projected = project(tf.constant([values]), tf.fill([1, len(values)], share), support)[0]
    expected = [share * np.interp(values, support, atom).sum() for atom in np.eye(5)]
    np.testing.assert_allclose(projected, expected, atol=1e-6)
