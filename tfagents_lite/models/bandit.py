"""The policy of `rl.Bandit`: a linear posterior over the inputs and a network's last layer (Riquelme et al. 2018)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.core.distributions import ILLEGAL, ActionDistribution, join, logits_of
from tfagents_lite.core.picks import Picks, draw, legal_after
from tfagents_lite.core.trajectory import PolicyInput, shape_of
from tfagents_lite.models.layers import mlp
from tfagents_lite.models.policy import Choice, Policy
from tfagents_lite.models.torso import Torso

MOST_FEATURES, MOST_ENTRIES = 1024, 2**24
"""Of the posterior: its features, and the entries of all arms' covariances together."""
_MOST_ODDS = 1e4
"""No choice is more than so many times rarer than an even share, since float32 noise could not draw it faithfully."""


class Blocks(NamedTuple):
    """How many of the posterior's features are of each kind, in their order."""

    constant: int
    context: int
    item: int
    products: int
    hidden: int

    @property
    def kinds(self) -> np.ndarray:
        """For each feature, the index of its block."""
        return np.repeat(np.arange(len(self)), self)


def inverse_gap_weights(scores: tf.Tensor, legal: tf.Tensor, sharpness: Any) -> tf.Tensor:
    """SquareCB (Foster and Rakhlin 2020), for `[N, choices]`.

    Of K legal choices, each has the probability 1 / (K (1 + sharpness * its gap to the best)). The best share the rest.
    """
    # Not ILLEGAL, which a score can fall below when the rewards have hardly varied.
    scores = tf.where(legal, scores, tf.reduce_min(scores, axis=1, keepdims=True))
    gaps, allowed = tf.reduce_max(scores, axis=1, keepdims=True) - scores, tf.cast(legal, tf.float32)
    shares = allowed / tf.reduce_sum(allowed, axis=1, keepdims=True) / (1 + tf.minimum(sharpness * gaps, _MOST_ODDS))
    best = allowed * tf.cast(gaps <= 0, tf.float32)
    return shares + best / tf.reduce_sum(best, axis=1, keepdims=True) * (1 - tf.reduce_sum(shares, 1, keepdims=True))


class BanditPolicy(Policy):
    """Each fixed arm has its own posterior. Candidates share one, and a slate's features are its items' mean.

    The expected reward is `centre + features @ mean`. The weights' covariance is `scale**2 * root.T @ root`.
    """

    def __init__(self, torso: Torso, settings: Any) -> None:
        super().__init__(torso)
        picks, units = self.env_spaces.picks, settings.hidden_units
        self.arms, self.noise_size = 1 if picks else self.codec.width, picks or 1
        self.scores_items_alone = bool(picks) and not settings.item_units
        context, item = torso.size - self.scores_items_alone, torso.trunk.item_size if picks else 0
        whole = Blocks(1, context, item, context * item * self.scores_items_alone, units[-1] if units else 0)
        self._context_size, blocks = context, _fitting(whole, self.arms)
        self.blocks = lambda: blocks  # Held in a function, since Keras would copy a tuple.
        self.network = mlp(
            context + item + blocks.products, units, settings.activation, self.arms, gain=0.01, name="network"
        )

        def add(name: str, shape: tuple[int, ...] = (), start: str = "zeros") -> Any:
            return self.add_weight(shape, start, "float32", trainable=False, autocast=False, name=name)

        size = sum(blocks)
        self.mean, self.root = add("mean", (self.arms, size)), add("root", (self.arms, size, size))
        self.hidden_mean = add("hidden_mean", (blocks.hidden,))
        self.centre, self.scale = add("centre"), add("scale", start="ones")
        self.optimism, self.sharpness = add("optimism"), add("sharpness")

    def choose(self, features: Any, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        rows, legal = self.posterior_features(self.inputs_of(features)), self.legal_picks(features, inputs)
        gains, widths = self.gains(features, rows), self._widths(features, rows)
        scores = self._scores(gains, widths)
        if noise is None:
            picks = _in_turn(legal, lambda _, left: tf.argmax(tf.where(left, gains, -np.inf), 1, tf.int32))
        else:
            picks = _in_turn(legal, lambda turn, left: draw(self._chances(scores, left), noise[:, turn]))
        values = self.centre + gains
        taken = tf.add_n([tf.one_hot(pick, tf.shape(values)[1]) for pick in picks]) / len(picks)
        estimates = {
            "value": tf.reduce_sum(values * taken, axis=1),
            "q_values": tf.where(legal[:, 0], values, ILLEGAL),
            "uncertainty": tf.where(legal[:, 0], self.scale * widths, 0.0),
            "probabilities": self._chances(scores, legal[:, 0]),
        }
        return Choice(tf.stack(picks, axis=1) if self.env_spaces.action.shape else picks[0], estimates)

    def sampling_distribution(self, features: Any, inputs: PolicyInput) -> Any:
        rows, legal = self.posterior_features(self.inputs_of(features)), self.legal_picks(features, inputs)
        scores = self._scores(self.gains(features, rows), self._widths(features, rows))

        def logits_after(earlier: Sequence[tf.Tensor]) -> tf.Tensor:
            return logits_of(self._chances(scores, legal_after(legal, earlier)))

        if self.env_spaces.picks:
            return Picks(self.env_spaces, logits_after, legal)
        return ActionDistribution(self.codec, logits_after(()), (), inputs.action_mask)

    def inputs_of(self, features: Any) -> tf.Tensor:
        """What the network takes: a row for each step, or with candidates for each item."""
        if not self.env_spaces.picks:
            return features
        if not self._context_size:
            return features.items
        context = features.segments.spread(features.vector[:, : self._context_size])
        if not (size := self.blocks().products):
            return join([context, features.items])
        return join([context, features.items, tf.reshape(context[:, :, None] * features.items[:, None], [-1, size])])

    def posterior_features(self, inputs: tf.Tensor) -> tf.Tensor:
        blocks, parts = self.blocks(), [tf.ones_like(inputs[:, :1])]
        if blocks.context or blocks.item:
            parts.append(inputs)
        if blocks.hidden:
            for layer in self.network.layers[:-1]:
                inputs = layer(inputs)
            parts.append(tf.cast(inputs, tf.float32) - self.hidden_mean)
        return join(parts)

    def of_action(self, features: Any, rows: tf.Tensor, sample: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From rows like those of `inputs_of`: one for each step's action, and the arm whose posterior it is for."""
        if not self.env_spaces.picks:
            return rows, sample
        picks = self.picks_of(sample)
        return tf.reduce_mean(features.segments.at(rows, picks), axis=1), tf.zeros_like(picks[:, 0])

    def gains(self, features: Any, rows: tf.Tensor) -> tf.Tensor:
        """`[N, choices]`: the expected rewards, less `centre`."""
        return self._by_choice(features, tf.matmul(rows, self.mean.value, transpose_b=True))

    def legal_picks(self, features: Any, inputs: PolicyInput) -> tf.Tensor:
        """bool `[N, picks, choices]`."""
        if self.env_spaces.picks:
            return features.legal
        if self.mask_size:
            return inputs.action_mask[:, None]
        return tf.fill([shape_of(features)[0], 1, self.arms], True)

    def picks_of(self, sample: tf.Tensor) -> tf.Tensor:
        return tf.reshape(sample, [-1, self.noise_size])

    def _widths(self, features: Any, rows: tf.Tensor) -> tf.Tensor:
        """The standard deviations of the gains, in units of `scale`."""
        size = rows.shape[1]
        whitened = tf.matmul(rows, tf.reshape(self.root.value, [self.arms * size, size]), transpose_b=True)
        return self._by_choice(features, tf.sqrt(tf.reduce_sum(tf.reshape(whitened**2, [-1, self.arms, size]), 2)))

    def _scores(self, gains: tf.Tensor, widths: tf.Tensor) -> tf.Tensor:
        return gains / self.scale + self.optimism * widths

    def _chances(self, scores: tf.Tensor, legal: tf.Tensor) -> tf.Tensor:
        return inverse_gap_weights(scores, legal, self.sharpness.value)

    def _by_choice(self, features: Any, values: tf.Tensor) -> tf.Tensor:
        if not self.env_spaces.picks:
            return values
        return features.segments.pad(values, tf.shape(features.legal)[2])[..., 0]


def _in_turn(legal: tf.Tensor, pick: Callable[[int, tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
    """Calls `pick(turn, the choices that are left)` for each place of a slate."""
    picks: list[tf.Tensor] = []
    for turn in range(legal.shape[1]):
        picks.append(pick(turn, legal_after(legal, picks)))
    return picks


def _fitting(whole: Blocks, arms: int) -> Blocks:
    """The posterior's cost grows with the square of its features. Those that do not fit are left to the network."""
    options = [whole]
    if whole.hidden:
        options += [whole._replace(products=0), Blocks(1, 0, 0, 0, whole.hidden)]
    for blocks in options:
        if sum(blocks) <= MOST_FEATURES and arms * sum(blocks) ** 2 <= MOST_ENTRIES:
            return blocks
    remedy = "make the last of hidden_units narrower" if whole.hidden else "give it hidden_units, such as (64,)"
    raise ValueError(
        f"A Bandit's posterior takes at most {MOST_FEATURES:,} features, and {MOST_ENTRIES:,} for arms x features "
        f"squared. This one would have {sum(options[-1]):,} features and {arms:,} arms: {remedy}. For very many arms, "
        "describe them by features, with candidates=... or a log's catalogue=..."
    )
