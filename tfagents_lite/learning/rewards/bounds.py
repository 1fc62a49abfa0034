"""Bounds on the rewards that are learnt from. They widen wherever they would change what is best."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.context import Context
from tfagents_lite.models import outliers

MARGIN, GROWTH = 3.0, 10.0
_STEPS_APART = 500
"""Large rewards that are fewer env steps apart count as one occasion, as when each copy of an env has one glitch."""
_LEEWAY, _HALF_LIFE_EPISODES = 300.0, 25.0


class RewardBounds(keras.Layer):
    """Keeps a reward that came once, or a cost that the policy avoids, from drowning all the others.

    The bounds start just outside the usual rewards, and each occasion widens one of them tenfold:

    - The floor moves when a greedy action meets it. A policy that never does is as good under the true costs.
    - The ceiling moves when any action meets it. That may be a rare prize, so for some dozens of episodes it is learnt
      from nearly whole, and the policy gets its chance to win it again.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(name="bounds")
        self.context = context
        self.floor, self.ceiling, self.leeway, self.largest = (
            self.add_weight((), "zeros", "float32", trainable=False, autocast=False, name=name)
            for name in ("floor", "ceiling", "leeway", "largest")
        )
        """Sizes, so the floor is at `-floor`. While they are 0 there are no bounds."""
        self.floor_moved_at, self.ceiling_moved_at = (
            self.add_weight((), "zeros", "int64", trainable=False, name=f"{name}_moved_at")
            for name in ("floor", "ceiling")
        )
        self.built = True

    def place(self, rewards: np.ndarray) -> bool:
        """Puts the bounds around a sample. Returns False if too few of it differ from 0 to say what is usual."""
        if len(sizes := np.abs(rewards[rewards != 0])) < 3:
            return False
        counted = outliers.without_repeats(sizes)
        usual = outliers.before_a_jump(sizes, counted[len(counted) // 4], GROWTH)
        self.assign(MARGIN * usual, MARGIN * usual)
        self.leeway.assign(_LEEWAY * self.ceiling if rewards.max() > self.ceiling else 0.0)
        return True

    def place_for_log(self, rewards: np.ndarray) -> None:
        """Nothing can be tried again in a log, so all counts in full but for one or two rewards that stand alone."""
        if len(sizes := np.sort(np.abs(rewards[rewards != 0]))) >= 30:
            self.assign(GROWTH * sizes[-3], GROWTH * sizes[-3])

    def widen(self, rewards: np.ndarray) -> None:
        if self.floor.numpy():
            self.floor.assign(max(float(self.floor), -rewards.min()))
            self.ceiling.assign(max(float(self.ceiling), rewards.max()))

    def assign(self, floor: float, ceiling: float) -> None:
        self.floor.assign(floor)
        self.ceiling.assign(ceiling)
        self.floor_moved_at.assign(self.context.env_steps)
        self.ceiling_moved_at.assign(self.context.env_steps)

    def usual(self, rewards: tf.Tensor) -> tf.Tensor:
        """The rewards as they count toward their scale."""
        return self._clip(rewards, self.ceiling.value)

    def learnt(self, rewards: tf.Tensor) -> tf.Tensor:
        return self._clip(rewards, tf.maximum(self.ceiling.value, self.leeway.value))

    def notice_size(self, rewards: tf.Tensor) -> None:
        self.largest.assign(tf.maximum(self.largest.value, tf.reduce_max(tf.abs(rewards))))

    def notice_gains(self, rewards: tf.Tensor, episodes: tf.Tensor) -> None:
        """Takes fresh rewards, and how many episodes ended among them."""
        highest, ceiling = tf.reduce_max(rewards), tf.identity(self.ceiling.value)
        self.notice_size(rewards)
        exceeds = (ceiling > 0) & (highest > ceiling)
        moves = exceeds & self._is_due(self.ceiling_moved_at)
        faded = self.leeway * 0.5 ** (episodes / _HALF_LIFE_EPISODES)
        self.leeway.assign(tf.where(moves, _LEEWAY * ceiling, faded))
        self.ceiling.assign(tf.where(moves, tf.minimum(GROWTH * ceiling, MARGIN * highest), ceiling))
        self.ceiling_moved_at.assign(tf.where(moves, self.context.env_steps, self.ceiling_moved_at.value))

    def notice_costs(self, rewards: tf.Tensor, were_greedy: Callable[[], tf.Tensor], has_learnt: tf.Tensor) -> None:
        """Takes rewards `[N]`. `were_greedy` runs the policy, so it is called only where the floor was met."""

        def lower_if_greedy() -> None:
            worst = tf.reduce_max(tf.where(were_greedy(), -rewards, 0.0))
            moves = worst > self.floor
            self.floor.assign(tf.where(moves, tf.minimum(GROWTH * self.floor, MARGIN * worst), self.floor.value))
            self.floor_moved_at.assign(tf.where(moves, self.context.env_steps, self.floor_moved_at.value))

        # The policy gets time to learn from each floor before it is judged.
        self.floor_moved_at.assign(tf.where(has_learnt, self.floor_moved_at.value, self.context.env_steps))
        is_met = (self.floor > 0) & (tf.reduce_min(rewards) < -self.floor)
        graph.when(is_met & self._is_due(self.floor_moved_at), lower_if_greedy)

    def _is_due(self, moved_at: keras.Variable) -> tf.Tensor:
        return self.context.env_steps - moved_at >= _STEPS_APART

    def _clip(self, rewards: tf.Tensor, ceiling: tf.Tensor) -> tf.Tensor:
        return tf.where(self.floor > 0, tf.minimum(tf.maximum(rewards, -self.floor), ceiling), rewards)
