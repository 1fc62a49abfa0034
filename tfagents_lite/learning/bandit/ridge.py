"""Bayesian ridge regression from sums, in float64.

`sums` is `[arms, size + 1, size + 1]`: over each arm's rows, the sum of z z^T, where z is the features and then the
reward. The first feature is always 1. `penalties` is `[size]`: the prior's precision, in units of the noise's.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg


class Posterior(NamedTuple):
    mean: np.ndarray
    """`[arms, size]`."""
    root: np.ndarray
    """`[arms, size, size]`, where `root.T @ root` is the covariance in units of the noise's variance."""


def sums_of(rows: np.ndarray, arm_of_row: np.ndarray, weights: np.ndarray, arms: int) -> np.ndarray:
    sums = np.zeros((arms, rows.shape[1], rows.shape[1]))
    for arm in np.unique(arm_of_row):
        own = rows[arm_of_row == arm] * np.sqrt(weights[arm_of_row == arm])[:, None]
        sums[arm] = own.T @ own
    return sums


def count(sums: np.ndarray) -> float:
    return float(sums[:, 0, 0].sum())


def mean_reward(sums: np.ndarray) -> float:
    return float(sums[:, 0, -1].sum() / count(sums)) if count(sums) else 0.0


def centred(sums: np.ndarray, centre: float) -> np.ndarray:
    """As if `centre` had been taken from every reward."""
    sums = sums.copy()
    sums[:, -1] -= centre * sums[:, 0]
    sums[:, :, -1] -= centre * sums[:, :, 0]
    return sums


def solve(sums: np.ndarray, penalties: np.ndarray) -> Posterior:
    factors, whitened = _factor(sums, penalties)
    root = np.stack([scipy.linalg.lapack.dtrtri(factor, lower=True)[0] for factor in factors])
    return Posterior(np.einsum("kij,ki->kj", root, whitened), root)


def log_evidence(sums: np.ndarray, penalties: np.ndarray, noise: float | None = None) -> float:
    """The log of the rewards' marginal likelihood, but for a constant. By default the likeliest `noise` variance."""
    factors, whitened = _factor(sums, penalties)
    squares = sums[:, -1, -1].sum()
    unexplained = max(squares - np.sum(whitened**2), 1e-12 * squares, 1e-300)
    misfit = unexplained / noise if noise else count(sums) * np.log(unexplained)
    complexity = 2 * np.log(np.einsum("kii->ki", factors)).sum() - len(sums) * np.log(penalties).sum()
    return float(-(misfit + complexity) / 2)


def carried_over(sums: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The sums in new features, for rows that are gone. `before` and `after` are other rows' old and new features.

    It takes the linear map between the two, which is exact where only the standardisation has moved.
    """
    size = before.shape[1]
    # The small penalty leaves a feature as it is if these rows say nothing of it.
    change = np.linalg.solve(before.T @ before + 1e-4 * len(before) * np.eye(size), before.T @ (after - before))
    mapping = scipy.linalg.block_diag(np.eye(size) + change, 1.0)
    return mapping.T @ sums @ mapping


def _factor(sums: np.ndarray, penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each arm's Cholesky factor L of the precision, and L^-1 times the sum of features times reward."""
    factors = np.linalg.cholesky(sums[:, :-1, :-1] + np.diag(penalties))
    pairs = zip(factors, sums[:, :-1, -1], strict=True)
    return factors, np.stack([scipy.linalg.solve_triangular(x, y, lower=True, check_finite=False) for x, y in pairs])
