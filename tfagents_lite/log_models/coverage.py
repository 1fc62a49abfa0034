"""How far a step is from a log's data."""

import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, unfold_batch
from tfagents_lite.log_models.ensemble import MEMBERS, LogModel, Situation, for_each_member
from tfagents_lite.logs.arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.layers import flatten
from tfagents_lite.models.mixture import with_mode_axis

FAR = 1.4
"""A step with more strangeness is outside the log. From 1 to here, it is at the log's edge."""
_MOST_OUTSIDE, _MOST_AT_THE_EDGE = 0.003, 0.05
"""The shares of steps that only widen the interval."""
RARE_SHARE = 0.04
"""A choice is outside the log if it was made less than this share of the times that a uniform policy would make it."""
_SPARE_DEVIATIONS = 1.6
"""Numbers are outside it if they are this much further from a logged mode than is typical: 2.6 deviations for one."""
_MOST_OVERSHOOT, _MOST_PAST_A_RECORD = 0.05, 0.002
"""How far past the logged range a model may expect a state, as a share of that range. The first is for a true bound,
such as a stock of 0, where rows pile up. The second is for an extreme that the log only just reached."""
_TAIL, _REFERENCES, _LOOKED_AT, _CHUNK = 0.01, 2048, 20_000, 4096


class Shortfall(NamedTuple):
    """The shares of some steps that are outside the log, and that are at its edge or beyond."""

    outside: float
    at_the_edge: float

    def beyond(self, logged: "Shortfall") -> "Shortfall":
        """The logging policy has its own share of strange steps, which is no fault of the policy."""
        return Shortfall(max(self.outside - logged.outside, 0), max(self.at_the_edge - logged.at_the_edge, 0))

    @property
    def is_too_large(self) -> bool:
        return self.outside > _MOST_OUTSIDE or self.at_the_edge > _MOST_AT_THE_EDGE

    def slack(self, steps: Transitions) -> float:
        """How far a return may be off, if a step outside can pay any logged reward, and one at the edge a usual one."""
        error = self.outside * np.ptp(steps.rewards) + self.at_the_edge * steps.rewards.std()
        return float(error * len(steps.rewards) / len(steps.firsts))


class Support:
    """A step is strange if the logging policy would hardly take its action, or if no logged step is near it.

    Attributes:
        rows: the first of the model's sample, from which it is learnt.
    """

    def __init__(self, model: LogModel) -> None:
        self._model, steps = model, model.steps
        self.rows = model.sample[:_LOOKED_AT]
        pairs = self._pairs(*pick_rows((steps.observations, steps.actions), self.rows)).numpy()
        self._is_number = _numbers_in(model.env_spaces)
        # The numbers are whitened, so that a step is also far if it breaks a relation that always holds in the log.
        numbers = pairs[:, self._is_number] - pairs[:, self._is_number].mean(axis=0)
        variances, axes = np.linalg.eigh(numbers.T @ numbers / len(numbers))
        self._whitening = np.float32(axes / np.sqrt(np.maximum(variances, 0) + 0.01))
        points = self._points(pairs).numpy()
        distinct = np.sort(np.unique(points, axis=0, return_index=True)[1])
        # Some rows must be left, to show how far a logged step is from the others.
        count = len(distinct) if 2 * len(distinct) <= len(points) else max(1, len(distinct) * 3 // 4)
        chosen = distinct[: min(count, _REFERENCES)]
        self._references = tf.constant(points[chosen])
        others = np.delete(points, chosen, axis=0)[-2 * _REFERENCES :]
        usual = np.quantile(self._distances(others), 0.99) if len(others) else 0.0
        self._reach = max(1.5 * float(usual), 1.0)
        self._records = _records(self._numbers(pick_rows(steps.observations, model.sample)).numpy())

    def strangeness(self, situation: Situation, action: Nest, overshoot: tf.Tensor | float = 0.0) -> tf.Tensor:
        """`[N]`, above 1 for a step that the log does not support.

        Args:
            overshoot: how far a simulated state had to be pulled back into the logged range.
        """
        numbers = self._numbers(situation.observation)
        is_record = tf.reduce_any((numbers < self._records[0]) | (numbers > self._records[1]), axis=1)
        distances = self._distances(self._points(self._pairs(situation.observation, action)))
        by_member = unfold_batch(self._rarity(*for_each_member((situation, action))), MEMBERS)
        pulled_back = overshoot / tf.where(is_record, _MOST_PAST_A_RECORD, _MOST_OVERSHOOT)
        return tf.reduce_max([distances / self._reach, tf.reduce_mean(by_member, axis=0), pulled_back], axis=0)

    def in_logged_states(self, actions: Nest) -> np.ndarray:
        """The strangeness in `rows`, given an action for each row of the log."""
        chunks = np.split(self.rows, range(_CHUNK, len(self.rows), _CHUNK))
        return np.concatenate([self.strangeness(*pick_rows((self._model.situations, actions), x)) for x in chunks])

    @functools.cached_property
    def of_logged_steps(self) -> np.ndarray:
        return self.in_logged_states(self._model.steps.actions)

    def _numbers(self, observation: Nest) -> tf.Tensor:
        return join([flatten(tf.cast(leaf, tf.float32)) for leaf in tf.nest.flatten(observation)])

    def _rarity(self, situation: Situation, action: Nest) -> tf.Tensor:
        """Above 1 for an action that is far from every mode of the logging policy, but for those of little weight."""
        codec, behaviour = self._model.codec, self._model.behaviour(situation)
        measures, deviations = [], []
        for part, output, log_std, piece in behaviour.modes.components(with_mode_axis(codec.from_env(action))):
            if part.continuous:
                deviations.append((piece - output) / tf.exp(log_std))
            elif part.masked:
                measures.append(part.distribution(output, log_std).log_prob(piece) / math.log(RARE_SHARE / part.width))
            else:
                surprises = tf.nn.sigmoid_cross_entropy_with_logits(tf.broadcast_to(piece, tf.shape(output)), output)
                measures.append(tf.reduce_max(surprises, axis=-1) / -math.log(RARE_SHARE / 2))
        if deviations:
            measures.append(tf.norm(join(deviations), axis=-1) / (codec.continuous_size**0.5 + _SPARE_DEVIATIONS))
        # A measure of 1 stands for a tail probability of `_TAIL`. The modes' tail probabilities add up by weight.
        log_tails = math.log(_TAIL) * tf.square(tf.minimum(tf.reduce_max(measures, axis=0), 100.0))
        return tf.sqrt(tf.nn.relu(tf.reduce_logsumexp(behaviour.log_weights + log_tails, axis=1) / math.log(_TAIL)))

    def _pairs(self, observation: Nest, action: Nest) -> tf.Tensor:
        return join([self._model.observation_features(observation), self._model.action_features(action)])

    def _points(self, pairs: tf.Tensor) -> tf.Tensor:
        numbers, others = (tf.gather(pairs, np.flatnonzero(x), axis=1) for x in (self._is_number, ~self._is_number))
        return tf.concat([numbers @ self._whitening, others], axis=1)

    def _distances(self, points: tf.Tensor) -> tf.Tensor:
        """From each point to the nearest reference."""
        lengths = tf.reduce_sum(tf.square(self._references), 1)
        products = tf.matmul(points, self._references, transpose_b=True)
        return tf.sqrt(tf.nn.relu(tf.reduce_sum(tf.square(points), 1) + tf.reduce_min(lengths - 2 * products, 1)))


def _records(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, where the lowest and the highest 2% of its range begin. Infinite where many rows are there."""
    margin, few = 0.02 * np.ptp(values, axis=0), max(5, 0.002 * len(values))
    low, high = values.min(axis=0) + margin, values.max(axis=0) - margin
    low[(values < low).sum(axis=0) > few], high[(values > high).sum(axis=0) > few] = -np.inf, np.inf
    return low, high


def _numbers_in(env_spaces: EnvSpaces) -> np.ndarray:
    """Which features of a state and an action are numbers, and not one-hot or bits."""
    leaves = [leaf.space for space in (env_spaces.observation, env_spaces.action) for leaf in spaces.leaves(space)]
    return np.concatenate([np.full(spaces.mask_size(x) or math.prod(x.shape), isinstance(x, Box)) for x in leaves])
