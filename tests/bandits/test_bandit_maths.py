import numpy as np
import pytest
import scipy.stats

from tfagents_lite.learning.bandit import drift, prior, ridge
from tfagents_lite.models.bandit import Blocks, inverse_gap_weights


def rows_of(random, count, weights, noise=1.0):
    features = np.c_[np.ones(count), random.normal(size=(count, len(weights) - 1))]
    return np.c_[features, features @ weights + noise * random.normal(size=count)]


def sums_of(rows):
    return ridge.sums_of(rows, np.zeros(len(rows), int), np.ones(len(rows)), 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_posterior_is_each_arms_weighted_ridge_regression(seed):
    random = np.random.default_rng(seed)
    rows, arms, weights = rows_of(random, 40, random.normal(size=4)), random.integers(2, size=40), random.random(40)
    penalties = random.uniform(0.1, 3, 4)
    mean, root = ridge.solve(ridge.centred(ridge.sums_of(rows, arms, weights, 3), 0.7), penalties)
    for arm in range(3):
        precision, sums = np.diag(penalties), np.zeros(4)
        for row, weight in zip(rows[arms == arm], weights[arms == arm], strict=True):
            precision += weight * np.outer(row[:-1], row[:-1])
            sums += weight * row[:-1] * (row[-1] - 0.7)
        np.testing.assert_allclose(mean[arm], np.linalg.solve(precision, sums), atol=1e-10)
        np.testing.assert_allclose(root[arm].T @ root[arm], np.linalg.inv(precision), atol=1e-10)


def test_the_evidence_is_the_density_of_the_rewards():
    rows = rows_of(np.random.default_rng(0), 12, np.array([0.5, -1, 2]))

    def density(penalties):
        covariance = 0.8 * (np.eye(12) + rows[:, :-1] / penalties @ rows[:, :-1].T)
        return scipy.stats.multivariate_normal(cov=covariance).logpdf(rows[:, -1])

    first, second = np.array([1.0, 2, 3]), np.array([9.0, 0.1, 40])
    found = ridge.log_evidence(sums_of(rows), first, 0.8) - ridge.log_evidence(sums_of(rows), second, 0.8)
    assert found == pytest.approx(density(first) - density(second))


def test_sums_follow_a_new_standardisation_without_their_rows():
    random = np.random.default_rng(0)
    gone, others = rows_of(random, 500, np.ones(4)), rows_of(random, 50, np.ones(4))

    def moved(rows):
        return rows * [1, 2, 0.5, 3, 1] + [0, 1, -1, 0.3, 0]

    found = ridge.carried_over(sums_of(gone), others[:, :-1], moved(others)[:, :-1])
    np.testing.assert_allclose(found, sums_of(moved(gone)), atol=2)  # Of sums up to 4,500.


def test_a_block_that_says_nothing_is_shrunk_and_one_that_matters_is_not():
    rows = rows_of(np.random.default_rng(0), 2000, np.r_[0, np.zeros(6), np.ones(6)])
    _, context, item, *_ = prior.likeliest(sums_of(rows), Blocks(1, 6, 6, 0, 0), np.ones(5))
    assert context > 500 and item == 1


@pytest.mark.parametrize(("effect", "is_used"), [(0.0, False), (0.5, True)])
def test_the_networks_features_are_used_only_if_they_help_on_other_rows(effect, is_used):
    random, blocks = np.random.default_rng(0), Blocks(1, 2, 0, 0, 5)
    taught = rows_of(random, 400, np.r_[0, 1, 1, np.full(5, 0.5)])
    held_out = rows_of(random, 200, np.r_[0, 1, 1, np.full(5, effect)])
    strength = prior.network_strength(sums_of(taught), blocks, np.ones(5), held_out, np.zeros(200, int))
    assert (strength < prior.OFF) == is_used


def test_inverse_gap_weights_against_a_loop():
    random = np.random.default_rng(0)
    scores, legal = np.float32(random.integers(4, size=(50, 5)) / 3), random.random((50, 5)) < 0.7
    legal[:, 2] = True
    for row, allowed, found in zip(scores, legal, inverse_gap_weights(scores, legal, 7.0).numpy(), strict=True):
        best, wanted = row[allowed].max(), np.zeros(5)
        for arm in np.flatnonzero(allowed & (row < best)):
            wanted[arm] = 1 / (allowed.sum() * (1 + 7 * (best - row[arm])))
        wanted[allowed & (row == best)] = (1 - wanted.sum()) / np.sum(allowed & (row == best))
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_the_alarm_dates_a_change_and_rare_clicks_do_not_raise_it():
    random, arms = np.random.default_rng(0), np.zeros(2048)
    errors = random.normal(size=2048) - (np.arange(2048) < 150)
    assert drift.alarm(errors, arms, np.ones(2048), 1.0, 4.0) == pytest.approx(150, abs=15)
    clicks = [(random.random(2048) < 0.005) - 0.005 for _ in range(200)]
    assert not any(drift.alarm(x, random.integers(3, size=2048), np.ones(2048), 0.005, 1.0) for x in clicks)


@pytest.mark.parametrize("nightly", [500, 5000])
def test_zeros_that_are_reported_after_the_clicks_are_no_change_but_late_rewards_hide_none(nightly):
    random = np.random.default_rng(0)

    def alarms(clicks, arrival):
        for now in range(2048, 10_000, 50):
            latest = np.argsort(arrival, kind="stable")[now - 2048 : now + 1]
            errors, gaps = clicks[latest[1:]] - 0.3, np.diff(latest)
            yield drift.alarm(errors[::-1], latest[:0:-1] % 2, gaps[::-1], 0.21, 1.0)

    clicks, times = random.random(10_000) < 0.3, np.arange(10_000)
    assert not any(alarms(clicks, np.where(clicks, times, (times // nightly + 1) * nightly)))
    found = list(alarms(clicks & (times < 6000), times + random.integers(nightly // 10, size=10_000)))
    assert not any(found[:70]) and any(found[:95])  # The change is at the 79th.


def test_old_evidence_is_kept_unless_it_misleads():
    random, weights = np.random.default_rng(0), np.array([0.0, 1, -1])
    before = sums_of(rows_of(random, 5000, weights))

    def share(later):
        return drift.share_to_keep(before, sums_of(rows_of(random, 100, later)), np.ones(3), 1.0)

    assert all(share(weights) == 1 for _ in range(50))
    assert share(-weights) < 0.002
