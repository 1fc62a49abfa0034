"""The short replay that an agent's auxiliary tasks share."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.ring import Ring, check_fits, put, step_specs
from tfagents_lite.trajectory import Trajectory


class RecentSteps:
    """A ring from which sequences that end in a reward can be drawn more often."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        check_fits(capacity * Ring.step_bytes(step_specs(policy)), capacity, "auxiliary_replay")
        self.ring = Ring(step_specs(policy), capacity)
        # Apart from the ring, so that a skewed draw need not read every observation.
        self._rewarded = tf.Variable(tf.zeros([capacity]), trainable=False)

    def add(self, trajectory: Trajectory) -> None:
        numbers = self.ring.add(trajectory)
        rewarded = tf.cast(tf.not_equal(tf.reshape(trajectory.reward, [-1]), 0), tf.float32)
        put(self._rewarded, numbers % self.ring.capacity, rewarded[-self.ring.capacity :])

    def resume(self, num_envs: int) -> None:
        """The envs are new, so no sequence may run from the stored steps into theirs."""
        self.ring.cut()
        if int(self.ring.stride) != num_envs:
            self.ring.oldest.assign(self.ring.written)

    def sample(self, count: int, length: int, seed: tf.Tensor, rewarded_share: float | None = None) -> Trajectory:
        """`[length, count, ...]`. Where one kind of last step is missing, a skewed draw takes the other."""
        ring = self.ring
        if rewarded_share is None:
            return ring.sample(count, length, seed)
        span, newest = (length - 1) * ring.stride, ring.written - 1
        numbers = newest - (newest - tf.range(ring.capacity, dtype=tf.int64)) % ring.capacity
        can_end = tf.cast(numbers - span >= ring.oldest, tf.float32)
        # Counts, which float32 holds exactly: the k-th step of a kind is where its count first reaches k.
        counts = tf.cumsum(tf.stack([1 - self._rewarded, self._rewarded.read_value()]) * can_end, axis=1)
        totals, (coins, places) = counts[:, -1:], tf.unstack(tf.random.stateless_uniform([2, count], seed))
        slots = tf.searchsorted(counts, tf.minimum(tf.floor(places * totals) + 1, totals))
        takes_rewarded = ((coins < rewarded_share) & (totals[1] > 0)) | tf.equal(totals[0], 0)
        starts = tf.gather(numbers, tf.where(takes_rewarded, slots[1], slots[0])) - span
        return ring.window(tf.maximum(starts, ring.oldest), length)[0]  # There may be no whole sequence yet.

    def arrays(self) -> dict[str, Any]:
        return self.ring.arrays() | {"rewarded": self._rewarded.numpy()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self.ring.restore(arrays)
        self._rewarded.assign(np.array(arrays["rewarded"]))
