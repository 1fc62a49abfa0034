"""Looks for a weighted sum of the state's columns at whose low end no row matches, as under a scorecard's cut-off."""

import numpy as np
from gymnasium.spaces import Discrete
from scipy import special

from tfagents_lite import spaces
from tfagents_lite.learning.log_model import LogModel

_MOST_LABELS, _MOST_FEATURES, _MOST_ROWS, _LEAST_MATCHES = 16, 32, 16_000, 100
_STEPS, _RIDGE = 14, 0.01


def features_of(model: LogModel, rows: np.ndarray) -> np.ndarray:
    """`[rows, features]`: the state's numbers, and a bit for each label of a small category, standardised."""
    parts = []
    for leaf in spaces.leaves(model.env_spaces.observation):
        values = leaf.pick(model.steps.observations)[rows].reshape(len(rows), -1)
        if isinstance(leaf.space, Discrete) and leaf.space.n <= _MOST_LABELS:
            values = values == np.unique(values)[1:]
        parts.append(values)
    features = np.hstack(parts, dtype=np.float64)
    if features.size:  # A few outliers would set the scale.
        features = np.clip(features, *np.quantile(features, [0.001, 0.999], axis=0))
    features = features[:, np.ptp(features, axis=0) > 0]
    return (features - features.mean(axis=0)) / features.std(axis=0)


def scores(features: np.ndarray, matches: np.ndarray, folds: np.ndarray) -> np.ndarray | None:
    """Each row's score, fitted on the other folds: on its own rows, a fit cuts off a run without matches by chance."""
    if features.shape[1] < 2 or matches.sum() < _LEAST_MATCHES or matches.all() or np.ptp(folds) == 0:
        return None
    found = np.zeros(len(matches))
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)[:_MOST_ROWS]
        x, y = features[others], matches[others].astype(np.float64)
        used = np.argsort(-np.abs((y - y.mean()) @ x))[:_MOST_FEATURES]
        score = features[:, used] @ _direction(x[:, used], y)
        found[folds == fold] = score[folds == fold] / (score.std() or 1)
    return found


def _direction(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The better of two fits. One starts from the slope of `y`, and one from what that leaves in the outermost rows."""
    inputs = np.column_stack([x, np.ones(len(x))])
    regress = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T)
    slope = regress @ y
    outermost = regress @ ((y - inputs @ slope) * np.square(x).sum(axis=1))
    fits = [_fit(inputs, y, start[:-1] / ((x @ start[:-1]).std() or 1)) for start in (slope, outermost)]
    return max(fits, key=lambda fit: fit[0])[1]


def _fit(inputs: np.ndarray, y: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
    """The log-likelihood and the gate's direction, for P(y) = sigmoid(gate) * sigmoid(trend), by Fisher's scoring.

    The trend takes up how the log leans elsewhere, so that the gate can close on a small tail.
    """
    # The gate starts half shut at two deviations below the mean, and the trend level.
    weights = np.stack([np.append(2 * start, 4), np.append(0 * start, special.logit(y.mean().clip(0.001, 0.999)))])
    for _ in range(_STEPS):
        gate, trend = special.expit(weights @ inputs.T)
        trend = trend.clip(0.001, 0.999)
        chance = gate * trend
        slopes = np.hstack([inputs * (1 - gate)[:, None], inputs * (1 - trend)[:, None]])  # Of log(chance).
        gradient = (y - chance) / (1 - chance) @ slopes - _RIDGE * weights.ravel()
        slopes *= np.sqrt(chance / (1 - chance))[:, None]
        weights += np.linalg.solve(slopes.T @ slopes + np.eye(weights.size), gradient).reshape(weights.shape)
    return float(np.log(np.where(y, chance, 1 - chance) + 1e-9).sum()), weights[0, :-1]
