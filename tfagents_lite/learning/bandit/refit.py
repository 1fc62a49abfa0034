"""A bandit's slow step: it trains the network, and rebuilds the posterior from the stored rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.compiling.executor import compile_loop
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import unfold_batch
from tfagents_lite.learning.bandit import drift, prior, ridge
from tfagents_lite.learning.bandit.evidence import GLITCH
from tfagents_lite.learning.bandit.rows import Rows
from tfagents_lite.learning.minimizer import state_of
from tfagents_lite.models.normalization import review_normalizers

LEAST_TO_TRAIN, LEAST_TO_JUDGE = 16, 64
"""Rows. With fewer than the second, the prior stays as it began."""
_GROWTH = 0.1
_CHUNK, _MOST_HELD_OUT = 2048, 20_000


class Refitter:
    """The features change only here, so the sums always fit them."""

    def __init__(self, learner: Any, rows: Rows) -> None:
        self._learner, self._policy, self._evidence, self._rows = learner, learner.policy, learner.evidence, rows
        self._settings = learner.settings.given
        self._traced_for: list[bool] | None = None
        self._last_identity: tuple[int, float] | None = None

    @property
    def stored(self) -> int:
        """How many rows the sums can be rebuilt from."""
        return self._since(self._evidence.folded_until)

    @property
    def untrained(self) -> int:
        return min(self._since(self._evidence.trained_until), self.stored)

    def resume(self) -> None:
        """Traces now, and not while a live loop is acting."""
        self._fold_missing_rows()
        if (trainable := [x.trainable for x in self._learner.weights]) == self._traced_for:
            return
        self._traced_for, self._state = trainable, state_of(self._learner)
        ages = tf.TensorSpec([None], tf.int64)
        self._read = compile_loop(self._features_and_rewards, [ages], self._learner)
        self._show = compile_loop(self._update_statistics, [ages], self._learner)
        batches = tf.TensorSpec([None, self._settings.batch_size], tf.int64)
        self._train = compile_loop(self._gradient_steps, [batches], self._learner) if self._has_network() else None

    def refit(self, gradient_steps: int) -> None:
        evidence, policy, stored = self._evidence, self._policy, self.stored
        with self.undone_on_failure():
            folded = evidence.folded.numpy() * self._weights(self._since(evidence.refitted_at))
            # Rows that are gone can follow new features only roughly, so a few new rows must not change those.
            enough = min(ridge.count(folded) / 4, self._settings.replay_capacity / 2)
            is_trained = False
            if stored and (not ridge.count(folded) or stored >= max(enough, 4 * sum(policy.blocks()))):
                is_trained = bool(self._train and gradient_steps)
                folded = self._change_features(folded, gradient_steps)
            # Makes room for the rows until the next refit, and lets go of those that hardly count.
            kept = min(stored, 3 * self._settings.replay_capacity // 4, int(7 / (self._settings.forgetting or 1e-18)))
            folded = folded + self._sums(np.arange(kept, stored))
            is_held_out = self._is_held_out(np.arange(kept))
            taught = folded + self._sums(np.flatnonzero(~is_held_out))
            total = taught + self._sums(np.flatnonzero(is_held_out))
            if ridge.count(total) >= LEAST_TO_JUDGE:
                self._choose_prior(total, taught, np.flatnonzero(is_held_out) if is_trained else np.zeros(0, int))
            evidence.folded.assign(folded)
            evidence.folded_until.assign(evidence.rewards - kept)
            evidence.refitted_at.assign(evidence.rewards)
            evidence.next_refit.assign(evidence.rewards + max(1, int(_GROWTH * ridge.count(total))))
            self.settle(total)

    def settle(self, total: np.ndarray) -> None:
        self._evidence.settle(self._policy, total, self._settings.exploration_scale)
        self._last_identity = self._identity()

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Ctrl-C too, since new features with the old posterior would choose at random."""
        values = [variable.read_value() for variable in self._state]
        try:
            yield
        except BaseException:
            for variable, value in zip(self._state, values, strict=True):
                variable.assign(value)
            raise

    def forget_before(self, age: int, noise: float, most: float = 0.5) -> bool:
        """Discounts all but the latest `age` rows, if a share of at most `most` predicts these far better."""
        latest = self._sums(np.arange(age), fade=False)
        others = self._evidence.total.numpy() - latest
        if (share := self._share_to_keep(others, latest, noise)) <= most:
            self._start_anew(share * others, latest, age)
        return share <= most

    def discount_latest(self, age: int, noise: float, most: float) -> None:
        """The reverse, for rows that were stored last but are older than the others."""
        latest = self._sums(np.arange(age), fade=False)
        others = self._evidence.total.numpy() - latest
        if (share := self._share_to_keep(latest, others, noise)) <= most:
            self._start_anew(others + share * latest, 0.0, 0)

    def count_in(self, added: int) -> None:
        """For rows of a log, which have been stored with no update of the posterior."""
        self._evidence.rewards.assign_add(added)
        self._evidence.watched_from.assign(self._evidence.rewards)
        self._evidence.total.assign_add(self._sums(np.arange(added), fade=False))

    def _share_to_keep(self, before: np.ndarray, after: np.ndarray, noise: float) -> float:
        centre, blocks = ridge.mean_reward(before + after), self._policy.blocks()
        penalties = prior.penalties(before + after, blocks, self._evidence.strengths.numpy())
        return drift.share_to_keep(ridge.centred(before, centre), ridge.centred(after, centre), penalties, noise)

    def _start_anew(self, folded: np.ndarray, of_stored: Any, stored: int) -> None:
        evidence = self._evidence
        evidence.folded.assign(folded)
        evidence.total.assign(folded + of_stored)
        evidence.folded_until.assign(evidence.rewards - stored)
        evidence.watched_from.assign(evidence.rewards)

    def _fold_missing_rows(self) -> None:
        """An agent keeps the sums of rows that it lacks: it was saved without them, or was given other weights."""
        if int(self._rows.buffer.ring.size) < self.stored or self._last_identity not in (None, self._identity()):
            self._evidence.folded.assign(self._evidence.total.numpy())
            self._evidence.folded_until.assign(self._evidence.rewards)

    def _identity(self) -> tuple[int, float]:
        """New rewards leave it as it is, but other weights do not."""
        return int(self._evidence.rewards.numpy()) - int(self._rows.buffer.ring.written), float(self._policy.centre)

    def _change_features(self, folded: np.ndarray, gradient_steps: int) -> np.ndarray:
        """Returns `folded` in the new features."""
        policy, ages = self._policy, np.arange(self.stored)
        random = np.random.default_rng(self._learner.context.seed().numpy().astype(np.uint32))
        sample = random.permutation(ages)[: max(_CHUNK, 8 * sum(policy.blocks()))]
        before = self._features(sample) if ridge.count(folded) else None
        # In a random order, since values far from the earlier ones count for less.
        for piece in _pieces(random.permutation(self.untrained)):
            self._show(tf.constant(piece, tf.int64))
        if len(ages) >= 4 * LEAST_TO_JUDGE:
            review_normalizers(policy.trunk)
        self._widen_bounds(ages)
        if gradient_steps and self._train:
            taught = ages[~self._is_held_out(ages)] if len(ages) >= LEAST_TO_TRAIN else ages
            chances = self._weights(taught) / self._weights(taught).sum()
            for steps in _pieces(np.arange(gradient_steps)):
                self._train(tf.constant(random.choice(taught, (len(steps), self._settings.batch_size), p=chances)))
        if self._learner.context.diverged.numpy():
            self._learner.context.diverged.assign(False)
            raise FloatingPointError("The network's loss stopped being finite: try a lower learning_rate.")
        if size := policy.blocks().hidden:
            policy.hidden_mean.assign_add(self._features(sample)[:, -size:].mean(axis=0))
        self._evidence.trained_until.assign(self._evidence.rewards)
        return folded if before is None else ridge.carried_over(folded, before, self._features(sample))

    def _choose_prior(self, total: np.ndarray, taught: np.ndarray, held_out: np.ndarray) -> None:
        blocks, centre = self._policy.blocks(), ridge.mean_reward(total)
        strengths = prior.likeliest(ridge.centred(total, centre), blocks, self._evidence.strengths.numpy())
        if blocks.hidden and (blocks.context or blocks.item) and len(held_out) >= LEAST_TO_JUDGE / 8:
            rows, arms = map(np.concatenate, zip(*self._chunks(held_out[:_MOST_HELD_OUT]), strict=True))
            rows[:, -1] -= centre
            strengths[-1] = prior.network_strength(ridge.centred(taught, centre), blocks, strengths, rows, arms)
        self._evidence.strengths.assign(strengths)

    def _widen_bounds(self, ages: np.ndarray) -> None:
        """One or two rewards that stand tenfold apart from all others count as glitches. A third makes them real."""
        rewards = np.concatenate([self._rows.read(tf.constant(x)).reward.numpy() for x in _pieces(ages)]).astype(float)
        usual = np.median(rewards)
        if len(sizes := np.sort(np.abs(rewards[rewards != usual] - usual))) < 30:
            return
        low, high = usual - GLITCH * sizes[-3], usual + GLITCH * sizes[-3]
        if (earlier := self._evidence.bounds.numpy())[1] < np.finfo(np.float32).max:
            low, high = min(low, earlier[0]), max(high, earlier[1])
        self._evidence.bounds.assign(np.clip([low, high], -3e38, 3e38))

    def _sums(self, ages: np.ndarray, fade: bool = True) -> np.ndarray:
        sums = np.zeros(self._evidence.total.shape)
        for piece, (rows, arms) in zip(_pieces(ages), self._chunks(ages), strict=True):
            sums += ridge.sums_of(rows, arms, self._weights(piece) if fade else np.ones(len(piece)), len(sums))
        return sums

    def _features(self, ages: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[:, :-1] for rows, _ in self._chunks(ages)])

    def _chunks(self, ages: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for piece in _pieces(ages):
            rows, arms = self._read(tf.constant(piece, tf.int64))
            yield rows.numpy().astype(np.float64), arms.numpy()

    def _weights(self, ages: Any) -> Any:
        return (1.0 - (self._settings.forgetting or 0.0)) ** ages

    def _is_held_out(self, ages: np.ndarray) -> np.ndarray:
        """A fifth of the rows, by steps of the golden ratio, so that no cycle in the data lines up with them."""
        return (int(self._evidence.rewards.numpy()) - ages) * 0.6180339887498949 % 1 < 0.2

    def _since(self, mark: Any) -> int:
        return int(self._evidence.rewards.numpy() - mark.numpy())

    def _has_network(self) -> bool:
        return bool(self._policy.blocks().hidden or self._policy.torso.trainable_weights)

    # Traced

    def _features_and_rewards(self, ages: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        policy, steps = self._policy, self._rows.read(ages)
        features = policy.torso.step(steps.inputs)[0]
        rows, arms = policy.of_action(features, policy.posterior_features(policy.inputs_of(features)), steps.action)
        return tf.concat([rows, self._evidence.bounded(steps.reward)[:, None]], axis=1), arms

    def _update_statistics(self, ages: tf.Tensor) -> tf.Tensor:
        self._policy.trunk.update_statistics(self._rows.read(ages).observation)
        return tf.size(ages)

    def _gradient_steps(self, batches: tf.Tensor) -> tf.Tensor:
        def step(index: tf.Tensor) -> None:
            self._learner.train(Batch.of(unfold_batch(self._rows.read(batches[index]), 1, batches.shape[1])))

        graph.repeat(tf.shape(batches)[0], step)
        return tf.size(batches)


def _pieces(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK)]
