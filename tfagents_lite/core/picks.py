"""Actions that pick from a list: which places are legal, and the distribution of one pick or of a slate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.core.distributions import ILLEGAL, allows_each_part, logits_of
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.items import Segments, items_of
from tfagents_lite.core.propensities import with_floor
from tfagents_lite.core.trajectory import PolicyInput, shape_of


class WithItems(NamedTuple):
    """The features of N steps that have M candidates in all."""

    vector: tf.Tensor
    """`[N, size]`, as any agent has them."""
    items: tf.Tensor
    """`[M, item_size]`: each candidate, in the light of the others and of the rest of the observation."""
    segments: Segments
    legal: tf.Tensor
    """As `legal_places` gives it."""

    def at(self, places: tf.Tensor) -> tf.Tensor:
        """`[N, k, item_size]`, for `[N, k]` places."""
        return self.segments.at(self.items, places)


def vector_of(features: Any) -> tf.Tensor:
    return features.vector if isinstance(features, WithItems) else features


def legal_places(env_spaces: EnvSpaces, inputs: PolicyInput) -> tf.Tensor:
    """bool `[N, picks, width]`. The width is that of the batch's longest list, and at least 1."""
    lengths, picks = items_of(env_spaces.lists[-1], inputs.observation).lengths, env_spaces.picks
    width = tf.maximum(tf.reduce_max(lengths), 1)
    legal = tf.tile((tf.range(width) < lengths[:, None])[:, None], [1, picks, 1])
    if not tf.is_tensor(inputs.action_mask):
        return legal
    count, size = shape_of(inputs.action_mask)
    return legal & tf.reshape(inputs.action_mask, [count, picks, size // picks])[:, :, :width]


def legal_after(legal: tf.Tensor, earlier: Sequence[tf.Tensor]) -> tf.Tensor:
    """`[N, width]`: of `legal_places`, those that are left for the next pick after the `earlier` ones."""
    left = legal[:, len(earlier)]
    for pick in earlier:
        left &= tf.equal(tf.one_hot(pick, tf.shape(legal)[2]), 0)
    return left


def leaves_a_choice(env_spaces: EnvSpaces, mask: tf.Tensor) -> tf.Tensor:
    """Whether each flat mask allows an action."""
    if not (picks := env_spaces.picks):
        return allows_each_part(env_spaces.action, mask)
    count, size = shape_of(mask)[:-1], shape_of(mask)[-1]
    return fills_slate(tf.reshape(mask, [*count, picks, size // picks]))


def fills_slate(legal: tf.Tensor) -> tf.Tensor:
    """`masks.fills_slate` in a graph."""
    counts, order = tf.cast(legal, tf.float32), tf.range(legal.shape[-2])
    is_rival = (tf.matmul(counts, counts, transpose_b=True) > 0) & (order < order[:, None])
    return tf.reduce_all(tf.reduce_sum(counts, -1) > tf.reduce_sum(tf.cast(is_rival, tf.float32), -1), axis=-1)


def draw(probabilities: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """One place from each row of `[N, width]`, for uniform noise `[N]`. Rounding never gives one with no chance."""
    sums = tf.cumsum(probabilities, axis=1)
    has_reached = tf.cast(sums >= uniform[:, None] * sums[:, -1:], tf.int32)
    return tf.argmax(tf.where(probabilities > 0, 1 + has_reached, 0), axis=1, output_type=tf.int32)


class Picks:
    """Different items, picked in turn. It has the methods of an `ActionDistribution` that the learners use.

    Args:
        logits_after: from the places `[N]` of the picks so far to the next one's logits `[N, width]`.
        legal: as `legal_places` gives it.
    """

    def __init__(
        self, env_spaces: EnvSpaces, logits_after: Callable[[Sequence[tf.Tensor]], tf.Tensor], legal: tf.Tensor
    ) -> None:
        self._env_spaces, self._count, self._shape = env_spaces, env_spaces.picks, env_spaces.action.shape
        self._logits_after, self._legal = logits_after, legal
        self._first = self._log_probabilities(())

    def choose(self, noise: tf.Tensor | None) -> tf.Tensor:
        """A sample made from uniform noise `[N, picks]`, or if there is none the likeliest item at each turn."""
        picks: list[tf.Tensor] = []
        for turn in range(self._count):
            log_probabilities = self._turn(picks)
            if noise is None:
                picks.append(tf.argmax(log_probabilities, axis=1, output_type=tf.int32))
            else:
                picks.append(draw(tf.exp(log_probabilities), noise[:, turn]))
        return tf.stack(picks, axis=1) if self._shape else picks[0]

    def log_prob(self, sample: tf.Tensor) -> tf.Tensor:
        picks = self._unstack(sample)
        return tf.add_n([tf.reduce_sum(self._turn(picks[:i]) * self._one_hot(x), axis=1) for i, x in enumerate(picks)])

    log_propensity = log_prob

    def with_floor(self, floor: float) -> "Picks":
        """With at least this probability for each item that is legal at a turn."""

        def logits_after(earlier: Sequence[tf.Tensor]) -> tf.Tensor:
            return logits_of(with_floor(tf.exp(self._turn(earlier)), legal_after(self._legal, earlier), floor))

        return Picks(self._env_spaces, logits_after, self._legal)

    def entropy(self) -> tf.Tensor:
        """Of a slate: the sum over its turns, each after the likeliest picks. All orders would be too many."""
        picks, total = [], 0.0  # type: ignore[var-annotated]
        for _ in range(self._count):
            log_probabilities = self._turn(picks)
            total -= tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, axis=1)
            picks.append(tf.argmax(log_probabilities, axis=1, output_type=tf.int32))
        return total

    def probabilities(self) -> tf.Tensor:
        """`[N, width]`, of the first pick."""
        return tf.exp(self._first)

    def _turn(self, earlier: Sequence[tf.Tensor]) -> tf.Tensor:
        return self._log_probabilities(earlier) if earlier else self._first

    def _log_probabilities(self, earlier: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.nn.log_softmax(tf.where(legal_after(self._legal, earlier), self._logits_after(earlier), ILLEGAL))

    def _unstack(self, sample: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(sample, self._count, axis=1) if self._shape else [sample]

    def _one_hot(self, places: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(places, tf.shape(self._legal)[2])
