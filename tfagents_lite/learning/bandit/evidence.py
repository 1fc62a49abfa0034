"""All that a bandit knows of its rewards, apart from the rows themselves. It is saved with the weights."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.learning.bandit import prior, ridge
from tfagents_lite.models.bandit import BanditPolicy

GLITCH = 10.0
"""How many times farther out than nearly all others a reward must be, to be cut."""
WINDOW = 2048
"""How many of the latest errors are searched for a change."""
UNDATED = -np.finfo(np.float64).max


class Evidence(keras.Layer):
    """Takes each reward into the sums, and into the policy's posterior, at a cost of the features squared.

    Attributes:
        total: the `ridge` sums of every reward so far.
        folded: the part of `total` whose rows are no longer stored.
        rewards: how many there have been. `folded_until`, `trained_until` and the like are values of this count.
        period: the first and the last moment of the most recent log that had an order; or else when it went live.
        surprises: of the latest rewards, in a ring: the arm, the error, how much the choice mattered, and the gap:
            how many decisions after the previous reward's its own was made.
    """

    def __init__(self, policy: BanditPolicy) -> None:
        super().__init__(name="evidence")

        def add(name: str, shape: tuple[int, ...] = (), dtype: str = "float64") -> Any:
            return self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False, name=name)

        blocks = policy.blocks()
        shape = (policy.arms, sum(blocks) + 1, sum(blocks) + 1)
        self.total, self.folded, self.surprises = (
            add("total", shape),
            add("folded", shape),
            add("surprises", (WINDOW, 4)),
        )
        self.rewards, self.folded_until, self.trained_until, self.refitted_at, self.watched_from = (
            add(name, dtype="int64")
            for name in ("rewards", "folded_until", "trained_until", "refitted_at", "watched_from")
        )
        self.next_refit, self.next_check = add("next_refit", dtype="int64"), add("next_check", dtype="int64")
        self.strengths, self.bounds = add("strengths", (len(blocks),)), add("bounds", (2,), "float32")
        # The network has to prove itself, unless the posterior has no other features.
        self.strengths.assign([1.0] * (len(blocks) - 1) + [prior.OFF if blocks.context or blocks.item else 1.0])
        self.bounds.assign([-np.finfo(np.float32).max, np.finfo(np.float32).max])
        self.period = add("period", (2,))
        self.period.assign([UNDATED] * 2)
        self.built = True

    def add(self, policy: BanditPolicy, rows: tf.Tensor, arms: tf.Tensor, rewards: tf.Tensor, notes: tf.Tensor) -> Any:
        """Takes features `[N, size]`, and as `notes` each row's stake and gap. Returns the mean squared error."""
        rewards, arms = self.bounded(rewards), tf.cast(arms, tf.int64)
        errors = rewards - policy.centre - tf.reduce_sum(rows * tf.gather(policy.mean.value, arms), axis=1)

        def add_one(index: tf.Tensor) -> None:
            row, arm, reward = rows[index, :, None], arms[index], rewards[index]
            both = tf.cast(tf.concat([row, reward[None, None]], axis=0), tf.float64)
            self.total.value.scatter_add(tf.IndexedSlices(both * tf.transpose(both), arm))
            # Potter's square-root form of the Kalman update, which float32 cannot make indefinite.
            root, mean = policy.root.value.sparse_read(arm), policy.mean.value.sparse_read(arm)
            whitened = root @ row
            variance, direction = 1 + tf.reduce_sum(whitened**2), tf.matmul(whitened, root, transpose_a=True)
            error = reward - policy.centre - tf.reduce_sum(mean * row[:, 0])
            policy.mean.value.scatter_add(tf.IndexedSlices(direction[0] * (error / variance), arm))
            policy.root.value.scatter_sub(
                tf.IndexedSlices(whitened * (direction / (variance + tf.sqrt(variance))), arm)
            )
            surprise = tf.concat([[tf.cast(arm, tf.float32), error * tf.math.rsqrt(variance)], notes[index]], axis=0)
            place = (self.rewards.value.assign_add(1) - 1) % WINDOW
            self.surprises.value.scatter_update(tf.IndexedSlices(tf.cast(surprise, tf.float64), place))

        graph.repeat(tf.shape(rows)[0], add_one)
        policy.scale.assign(self.spread())
        return tf.reduce_mean(errors**2)

    def bounded(self, rewards: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(rewards, self.bounds.value[0], self.bounds.value[1])

    def largest_error(self) -> float:
        """About how far a reward can be from the usual one. It is huge until enough of them have varied."""
        return float(np.ptp(self.bounds.numpy().astype(float))) / 2 / GLITCH

    def spread(self) -> tf.Tensor:
        """The rewards' standard deviation. It has a floor, so that rounding does not count while all are equal."""
        total = self.total.value.read_value()
        count = tf.maximum(tf.reduce_sum(total[:, 0, 0]), 1e-300)
        mean, square = tf.reduce_sum(total[:, 0, -1]) / count, tf.reduce_sum(total[:, -1, -1]) / count
        return tf.cast(tf.sqrt(tf.maximum(square - mean**2, 1e-14 * square + 1e-60)), tf.float32)

    def latest_surprises(self) -> np.ndarray:
        """`[N, 4]`, with the latest first."""
        now = int(self.rewards.numpy())
        return self.surprises.numpy()[(now - 1 - np.arange(min(now - int(self.watched_from.numpy()), WINDOW))) % WINDOW]

    def settle(self, policy: BanditPolicy, total: np.ndarray, exploration: float) -> None:
        """Solves for the posterior exactly, and sets how widely the policy explores."""
        centre, count = float(np.float32(ridge.mean_reward(total))), ridge.count(total)
        sums = ridge.centred(total, centre)
        penalties = prior.penalties(sums, policy.blocks(), self.strengths.numpy())
        mean, root = ridge.solve(sums, penalties)
        self.total.assign(total)
        policy.mean.assign(mean)
        policy.root.assign(root)
        policy.centre.assign(centre)
        policy.scale.assign(self.spread())
        # With few features, an unlucky arm comes back only through a wide bonus. With many, the contexts bring it back.
        freedom = max(len(penalties) - np.einsum("kij,kij,j->", root, root, penalties) / len(sums), 1.0)
        policy.optimism.assign(exploration * np.sqrt(0.5 + 0.5 * np.log1p(count) / freedom))
        # Random choices are for what the model misses, so they become rarer the more it explains.
        squares = sums[:, -1, -1].sum()
        unexplained = 1 - np.sum(mean * sums[:, :-1, -1]) / squares if squares > 0 else 1.0
        policy.sharpness.assign(np.sqrt(count + 1) / max(unexplained * exploration, 1e-9))
