"""What picking an item earns: a ridge regression on the state, the item, their squares and their products."""

import numpy as np
import tensorflow as tf

from tfagents_lite.analysis.subgroups import featurizer
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import ListLeaf
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs import picks
from tfagents_lite.logs.arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions

_FOLDS, _MOST_FITTED, _CHUNK = 5, 40_000, 4096
_MOST_FEATURES, _MOST_MULTIPLIED = 100, 20
"""Of the state, and of the item. A poor model costs the estimate some precision, but adds no bias."""
_PENALTIES = (1.0, 30.0, 1e3, 3e4, 1e9)
"""The last leaves only the mean, for a log in which nothing can be learnt."""


class ItemRewards:
    """Each row's rewards come from a fit to the other folds. A slate counts as the mean of its items.

    Attributes:
        errors: each logged reward, less its prediction.
    """

    def __init__(self, steps: Transitions, env_spaces: EnvSpaces, seed: int) -> None:
        self._steps, self._spaces, self._leaf = steps, env_spaces, env_spaces.lists[-1]
        order = np.random.default_rng([seed, 2**31 + 1]).permutation(len(steps.rewards))
        self._folds, fitted = np.argsort(order) % _FOLDS, order[:_MOST_FITTED]
        states, actions = pick_rows((steps.observations, steps.actions), fitted[:_CHUNK])
        places = picks.places_of(env_spaces, actions)[:, 0]
        self._of_state = featurizer(env_spaces.rest, states, len(places))
        self._of_item = featurizer(self._leaf.space.tables[0].space, items_at(self._leaf, states, places), len(places))
        self._weights = self._fit(fitted)
        self.errors = steps.rewards - self.of(steps.actions)

    def of(self, actions: Nest) -> np.ndarray:
        """For an action in each row of the log."""
        rewards = self._steps.rewards
        pieces = np.split(np.arange(len(rewards)), range(_CHUNK, len(rewards), _CHUNK))
        found = [(self._features(actions, x) @ self._weights.T)[np.arange(len(x)), self._folds[x]] for x in pieces]
        return np.concatenate(found).clip(rewards.min(), rewards.max())

    def _features(self, actions: Nest, rows: np.ndarray) -> np.ndarray:
        states, count = pick_rows(self._steps.observations, rows), len(rows)
        items = [items_at(self._leaf, states, x) for x in picks.places_of(self._spaces, actions[rows]).T]
        item = np.mean([self._of_item(x, count)[:, :_MOST_FEATURES] for x in items], axis=0)
        state = self._of_state(states, count)[:, :_MOST_FEATURES]
        products = state[:, :_MOST_MULTIPLIED, None] * item[:, None, :_MOST_MULTIPLIED]
        return np.hstack([np.ones((count, 1)), state, item, state**2, item**2, products.reshape(count, -1)])

    def _fit(self, rows: np.ndarray) -> np.ndarray:
        """`[folds, features]`, with the penalty that does best on the rows that are left out."""
        grams, sums = [], []
        for fold in range(_FOLDS):
            own = np.append(rows[self._folds[rows] == fold], rows[0])  # A tiny log may leave a fold empty.
            x, y = self._features(self._steps.actions, own)[:-1], self._steps.rewards[own][:-1]
            grams.append(x.T @ x)
            sums.append(x.T @ y)
        gram, total = np.array(grams), np.array(sums)[..., None]
        ridge = np.diag(np.append(1e-15, np.ones(gram.shape[1] - 1)))  # The constant is as good as free.
        fits = [np.linalg.solve(gram.sum(axis=0) - gram + x * ridge, total.sum(axis=0) - total) for x in _PENALTIES]
        return min(fits, key=lambda weights: np.sum(weights * (gram @ weights - 2 * total)))[..., 0]


def items_at(leaf: ListLeaf, observations: Nest, places: np.ndarray) -> Nest:
    """One item of each list, as a batch. A place past the end gives the last."""
    places = np.minimum(places, leaf.lengths(observations) - 1)
    if leaf.rows:
        return tf.nest.map_structure(lambda x: x[np.arange(len(places)), places], leaf.pick(observations))
    table = leaf.space.tables[0]
    size, pairs = table.record.itemsize, zip(leaf.pick(observations)[:, 0], places.tolist(), strict=True)
    return spaces.pack(table.space, table.columns(b"".join(data[at * size : (at + 1) * size] for data, at in pairs)))
