"""How much freedom the agent has: more while its returns keep up with its guide's, and less when they fall."""

import math
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.models.guide import Guide

if TYPE_CHECKING:
    from tfagents_lite.runners.episodes import EpisodeWindow

FIRST_FREEDOM, LEAST_FREEDOM = 0.1, 0.02
TOLERANCE = 0.03
"""The share of the guide's return that learning may cost, beyond what is unknown about that return."""
LEAST_SCORES, LEAST_STEPS = 4, 256
"""The guide acts alone for at least so many episodes and steps."""
STEPS_APART = 64
"""Between two changes of the freedom."""
LONGEST_EPISODE, STRETCH = 1000, 100
"""Where the guide's episodes are longer than the first, stretches as long as the second stand in for them."""
import os
_STEP, _MOST_CUT, _FAR_AHEAD, _RISE_WHEN_AHEAD = float(os.environ.get("STEP",.02)), 0.5, 6, 1.5


def review_after(env_steps: int) -> int:
    """Reviews come at fixed steps, so that a seed gives the same run however it is cut into calls."""
    return (env_steps // (STEPS_APART // 2) + 1) * (STEPS_APART // 2)


def next_freedom(freedom: float, scores: np.ndarray, mean: float, std: float, count: float) -> float:
    """After some `scores`, where `count` of the guide's own had this mean and standard deviation.

    It is an integral controller on the logarithm, which settles where the scores are as far below as is allowed.
    """
    allowed, noise = TOLERANCE * abs(mean) + std / math.sqrt(count), std / math.sqrt(len(scores))
    gap = scores.mean() - mean
    scale = max(allowed, noise)
    surplus = (gap + allowed) / scale if scale else 1.0 if gap == 0 else math.copysign(math.inf, gap)
    if surplus > _FAR_AHEAD:
        return min(1.0, freedom * _RISE_WHEN_AHEAD)
    if surplus < -2:
        return freedom * max(_MOST_CUT, math.exp(0.2 * surplus))
    return min(1.0, freedom + min(_STEP, freedom / 4) * min(surplus, 1.5))


class Leash(keras.Layer):
    """At first the guide acts alone, which shows what it earns. It does so again if the freedom falls to nothing,
    since the env may have changed."""

    def __init__(self, guide: Guide, context: Context, episodes: "EpisodeWindow") -> None:
        super().__init__(name="leash")
        self.context, self._episodes, self._freedom = context, episodes, lambda: guide.freedom

        def weight(name: str, *shape: int) -> Any:
            return self.add_weight(shape, "zeros", "float64", trainable=False, autocast=False, name=name)

        self.of_episodes, self.of_stretches = weight("of_episodes", 3), weight("of_stretches", 3)
        """The count, the mean and the sum of squared deviations of the guide's scores."""
        self.stretch = weight("stretch", 3)
        """The sum of rewards, the steps, and the steps of each env, since the last score."""
        self.longest, self.by_stretches = weight("longest"), weight("by_stretches")
        self.counted, self.judged_at = weight("counted"), weight("judged_at")
        """The episodes and the env steps when the freedom was last set."""
        self.built = True
        self.restart()

    @property
    def freedom(self) -> float:
        return float(self._freedom().numpy())

    def restart(self) -> None:
        for variable in (self._freedom(), *self.weights):
            variable.assign(np.zeros(variable.shape))
        self._mark(0.0)

    def notice(self, steps: Trajectory) -> None:
        """Traced, for each rollout."""
        rewards = tf.cast(steps.reward, tf.float64)
        sizes = tf.cast([tf.size(rewards), tf.shape(rewards)[0]], tf.float64)
        self.stretch.assign_add(tf.concat([tf.reduce_sum(rewards)[None], sizes], axis=0))
        self.longest.assign(tf.maximum(self.longest.value, tf.cast(tf.reduce_max(steps.successor.elapsed), tf.float64)))
        self.context.log(freedom=self._freedom().value)

    def review(self, has_learnt: bool) -> None:
        """Call it eagerly at each pause. Until the policy `has_learnt`, its freedom does not grow."""
        steps = int(self.context.env_steps.numpy()) - int(self.judged_at.numpy())
        if not (freedom := self.freedom):
            self._watch(steps)
        elif steps >= STEPS_APART and len(scores := self._scores(bool(self.by_stretches.numpy()))):
            count, mean, squares = (self.of_stretches if self.by_stretches.numpy() else self.of_episodes).numpy()
            wanted = next_freedom(freedom, scores, mean, math.sqrt(squares / (count - 1)), count)
            if wanted < LEAST_FREEDOM:
                self.restart()
            else:
                self._mark(wanted)

    def _watch(self, steps: int) -> None:
        for moments, by_stretches in ((self.of_episodes, False), (self.of_stretches, True)):
            moments.assign(_with_scores(moments.numpy(), self._scores(by_stretches)))
        by_stretches = self.longest.numpy() > LONGEST_EPISODE and self.of_episodes.numpy()[0] < LEAST_SCORES
        count, mean, squares = (self.of_stretches if by_stretches else self.of_episodes).numpy()
        if count < LEAST_SCORES or steps < LEAST_STEPS:
            return
        is_precise = squares / (count - 1) / count <= (TOLERANCE * mean) ** 2
        if is_precise or steps >= int(self.context.budget.numpy()) // 16:
            self.by_stretches.assign(float(by_stretches))
            self._mark(FIRST_FREEDOM)

    def _scores(self, by_stretches: bool) -> np.ndarray:
        """Those that are new since the last call."""
        if by_stretches:
            total, steps, length = self.stretch.numpy()
            if length < STRETCH:
                return np.zeros(0)
            self.stretch.assign(np.zeros(3))
            return np.array([total / steps])
        count, latest = self._episodes.scored()
        new = count - int(self.counted.numpy())
        if new:
            self.counted.assign(count)
        return np.array(latest[-new:] if new > 0 else [])

    def _mark(self, freedom: float) -> None:
        self._freedom().assign(freedom)
        self.judged_at.assign(self.context.env_steps.numpy())
        self.counted.assign(self._episodes.scored()[0])


def _with_scores(moments: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Welford's update."""
    count, mean, squares = moments
    for score in scores:
        count, deviation = count + 1, score - mean
        mean += deviation / count
        squares += deviation * (score - mean)
    return np.array([count, mean, squares])
