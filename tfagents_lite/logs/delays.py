"""How long after an action its reward comes, where the state does not show what is on its way."""

import numpy as np
import scipy.linalg
import scipy.stats
import tensorflow as tf

from tfagents_lite.logs.transitions import Transitions

_MOST_ROWS, _MOST_NUMBERS, _FEATURES = 20_000, 200, 64
_LEAST_SHARE = 0.003
"""An action's effect counts if it explains this share of the reward's variance."""


def hidden_delay(steps: Transitions, longest: int) -> int:
    """The most steps later that a choice bears on the reward in a way that the next state does not explain, or 0.

    Values that are bootstrapped sooner than that would see what the action costs, and not what it earns.
    """
    random, count = np.random.default_rng(0), len(steps.rewards)
    rows = random.permutation(np.flatnonzero(steps.goes_on))[:_MOST_ROWS]
    leaves = [leaf.reshape(count, -1) for leaf in tf.nest.flatten(steps.observations)]
    if len(rows) < 5 * _FEATURES or sum(leaf.shape[1] for leaf in leaves) > _MOST_NUMBERS:
        return 0
    states = _standard_ranks(np.hstack([leaf[at] for leaf in leaves for at in (rows, rows + 1)]))
    # Random ReLU features stand for whatever the state and the next state could explain.
    projected = states @ random.normal(size=(states.shape[1], _FEATURES)) / states.shape[1] ** 0.5
    known = np.hstack([np.ones((len(rows), 1)), states, np.maximum(projected + random.normal(size=_FEATURES), 0)])
    parts = [part for leaf in tf.nest.flatten(steps.actions) for part in leaf.reshape(count, -1)[rows].T]
    choices = np.hstack([part[:, None] == _commonest(part) for part in parts])

    later = rows[:, None] + np.arange(1, longest + 1)
    unbroken, later = np.cumsum(np.append(0, ~steps.goes_on)), np.minimum(later, count)
    rewards = np.append(scipy.stats.rankdata(steps.rewards) - (count + 1) / 2, 0)[later]
    rewards *= unbroken[later] == unbroken[rows, None]

    basis = scipy.linalg.orth(known)
    unexplained = scipy.linalg.orth(choices - basis @ (basis.T @ choices), 1e-6)
    shares = np.square(unexplained.T @ rewards).sum(axis=0) / (np.square(rewards).sum(axis=0) + 1e-12)
    by_chance = scipy.stats.chi2.isf(1e-5, max(unexplained.shape[1], 1)) / len(rows)
    return int(np.flatnonzero(shares > max(_LEAST_SHARE, by_chance)).max(initial=-1)) + 1


def _commonest(choices: np.ndarray) -> np.ndarray:
    values, counts = np.unique(choices, return_counts=True)
    return values[np.argsort(-counts)[:20]]


def _standard_ranks(columns: np.ndarray) -> np.ndarray:
    """Ranks, so that neither units nor outliers matter."""
    ranks = scipy.stats.rankdata(columns, axis=0)
    return (ranks - ranks.mean(axis=0)) / (ranks.std(axis=0) + 1e-12)
