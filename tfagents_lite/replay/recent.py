"""The auxiliary tasks' short replay."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.ring import Ring, step_specs
from tfagents_lite.replay.tables import check_fits, put

_USUAL_SHARE = 0.75
_VOTERS = 31
_ROUNDING = 1e-5
"""Equal rewards have been divided by a scale that moves, and multiplied by it again."""
_READ_AT_ONCE = 256


class RecentSteps:
    """The latest steps, from which sequences that end in an unusual reward can be drawn more often."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        check_fits(capacity * Ring.step_bytes(step_specs(policy)), capacity, "auxiliary_replay")
        self.ring = Ring(step_specs(policy), capacity)
        # A copy apart from the ring, so that a skewed draw need not read every observation.
        self._rewards = tf.Variable(tf.zeros([capacity]), trainable=False)

    def add(self, trajectory: Trajectory) -> None:
        numbers, capacity = self.ring.add(trajectory), self.ring.capacity
        put(self._rewards, numbers % capacity, tf.reshape(trajectory.reward, [-1])[-capacity:])

    def resume(self, num_envs: int) -> None:
        """The envs are new, so no sequence may run from the stored steps into theirs."""
        self.ring.cut()
        if int(self.ring.stride) != num_envs:
            self.ring.oldest.assign(self.ring.written)

    def beyond_usual(self, rewards: tf.Tensor) -> tf.Tensor:
        """Rewards less the one that three quarters of the stored steps earn, if there is such a one.

        Where each step has a small cost, a reward's own sign would nearly always be the same.
        """
        ring, stored = self.ring, self._rewards.read_value()
        voters = ring.oldest + tf.range(_VOTERS, dtype=tf.int64) * ring.size // _VOTERS
        median = tf.math.top_k(tf.gather(stored, voters % ring.capacity), _VOTERS // 2 + 1).values[-1]
        is_held = ring.numbers_in(tf.range(ring.capacity, dtype=tf.int64)) >= ring.oldest
        count = tf.reduce_sum(tf.cast(is_held & tf.equal(_less(stored, median), 0), tf.float32))
        return _less(rewards, tf.where(count >= _USUAL_SHARE * tf.cast(ring.size, tf.float32), median, 0.0))

    def sample(self, count: int, length: int, seed: tf.Tensor, rewarded_share: float | None = None) -> Trajectory:
        """`[length, count, ...]`. Where one kind of last step is missing, a skewed draw takes the other."""
        ring = self.ring
        if rewarded_share is None:
            return ring.sample(count, length, seed)
        span, numbers = (length - 1) * ring.stride, ring.numbers_in(tf.range(ring.capacity, dtype=tf.int64))
        can_end = tf.cast(numbers - span >= ring.oldest, tf.float32)
        rewarded = tf.abs(tf.sign(self.beyond_usual(self._rewards.read_value())))
        # Counts, which float32 holds exactly: the k-th step of a kind is where its count first reaches k.
        counts = tf.cumsum(tf.stack([1 - rewarded, rewarded]) * can_end, axis=1)
        totals, (coins, places) = counts[:, -1:], tf.unstack(tf.random.stateless_uniform([2, count], seed))
        slots = tf.searchsorted(counts, tf.minimum(tf.floor(places * totals) + 1, totals))
        takes_rewarded = ((coins < rewarded_share) & (totals[1] > 0)) | tf.equal(totals[0], 0)
        starts = tf.gather(numbers, tf.where(takes_rewarded, slots[1], slots[0])) - span
        return ring.window(tf.maximum(starts, ring.oldest), length)[0]  # There may be no whole sequence yet.

    def check_lists(self, steps_to_come: int) -> None:
        self.ring.check_lists(steps_to_come, "auxiliary_replay")

    def arrays(self) -> dict[str, Any]:
        return self.ring.arrays()

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self.ring.restore(arrays)
        used = min(int(self.ring.written), self.ring.capacity)
        for first in range(0, used, _READ_AT_ONCE):
            slots = tf.range(first, min(used, first + _READ_AT_ONCE), dtype=tf.int64)
            put(self._rewards, slots, self.ring.read_with_strides(slots, with_lists=False)[0].reward)


def _less(rewards: tf.Tensor, usual: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(rewards - usual) > _ROUNDING * tf.abs(usual), rewards - usual, 0.0)
