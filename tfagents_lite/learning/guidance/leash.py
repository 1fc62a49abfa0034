"""How much freedom the agent has: more while its returns keep up with its guide's, and less when they fall."""

import math
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.learning.rewards.streams import Streams
from tfagents_lite.models.guide import Guide

if TYPE_CHECKING:
    from tfagents_lite.runners.episodes import EpisodeWindow

FIRST_FREEDOM, FIRST_SHARE_OF_CHOICES, LEAST_FREEDOM = 0.1, 0.04, 0.01
"""A choice of its own may be anything, where a number stays near the guide's."""
TOLERANCE = 0.03
"""The share of the guide's return that learning may cost, or else what is unknown about that return."""
LEAST_SCORES, LEAST_STEPS = 4, 256
"""The guide acts alone for at least so many episodes and steps."""
DOUBTED_FROM = 0.4
"""Numbers nearer to the guide's teach little, so they get more room unless their loss stands out from the noise."""
STEPS_APART = 64
"""Between two changes of the freedom."""
LONGEST_EPISODE, STRETCH = 1000, 100
"""Where the guide's episodes are longer than the first, stretches as long as the second stand in for them."""
FAR_BEHIND = 0.75
"""A guide is left far behind once returns exceed its own by this share of them."""
_BRAKE, _LEAST_STEP, _MOST_CUT, _FAR_AHEAD, _RISE_WHEN_AHEAD = 0.45, 0.004, 0.5, 6, 1.5


def review_after(env_steps: int) -> int:
    """Reviews come at fixed steps, so that a seed gives the same run however it is cut into calls."""
    return (env_steps // (STEPS_APART // 2) + 1) * (STEPS_APART // 2)


def next_freedom(freedom: float, scores: np.ndarray, mean: float, std: float, count: float, blends: bool) -> float:
    """After some `scores`, where `count` of the guide's own had this mean and standard deviation.

    It creeps up while they are within what is allowed, and moves by a factor once they are clearly above or below.
    """
    allowed, noise = max(TOLERANCE * abs(mean), 1.5 * std / math.sqrt(count)), std / math.sqrt(len(scores))
    gap = scores.mean() - mean
    scale = max(allowed, noise)
    allowed += blends * noise * max(1 - freedom / DOUBTED_FROM, 0)
    surplus = (gap + allowed) / scale if scale else 1.0 if gap == 0 else math.copysign(math.inf, gap)
    if surplus > _FAR_AHEAD or (surplus > 2 and gap > abs(mean) / 2):
        return min(1.0, freedom * _RISE_WHEN_AHEAD)
    if surplus < -2:
        return freedom * max(_MOST_CUT, math.exp(0.2 * surplus))
    # Beyond a half the guide can no longer undo a mistake, so the rest takes longer to earn.
    step = min(freedom / 4, max((_BRAKE - freedom) / 6, _LEAST_STEP * math.sqrt(len(scores))))
    return min(1.0, freedom + step * min(surplus, 1.5))


def likely_std(std: float, count: float, returns: list[float]) -> float:
    """A few of the guide's episodes may be alike by chance. The changes between the latest `returns` show that, but
    may be the agent's fault, so they count only up to about the 95% confidence bound of the guide's `std`."""
    if len(returns) < 2:
        return std
    return float(np.clip(np.median(np.abs(np.diff(returns[-12:]))), std, std * (1 + 6 / (count - 1))))


class Leash(keras.Layer):
    """At first the guide acts alone, which shows what it earns. It does so again if the freedom falls to nothing,
    since the env may have changed."""

    def __init__(self, guide: Guide, context: Context, episodes: "EpisodeWindow", constraints: int) -> None:
        super().__init__(name="leash")
        self.context, self._episodes, self._freedom = context, episodes, lambda: guide.freedom
        self._blends = guide.blends

        def weight(name: str, *shape: int, start: str = "zeros") -> Any:
            return self.add_weight(shape, start, "float64", trainable=False, autocast=False, name=name)

        self.taught, self.agreement = weight("taught"), weight("agreement", start="ones")
        """For a `Teacher`: how many of the rule's answers the clone has learnt, and what share it last foresaw."""
        size = 2 + constraints
        self.of_episodes, self.of_stretches = weight("of_episodes", size, size), weight("of_stretches", size, size)
        """The guide's record: the sum of each row's products with itself. A row is 1, a return, and its costs."""
        self.stretch = weight("stretch", 3)
        """The sum of rewards, the steps, and the steps of each env, since the last score."""
        self.longest, self.by_stretches = weight("longest"), weight("by_stretches")
        self.counted, self.judged_at = weight("counted"), weight("judged_at")
        """The episodes and the env steps when the freedom was last set."""
        self.left_at = weight("left_at")
        """The env step at which the guide was left far behind, or 0."""
        self.built = True
        self.restart()

    @property
    def freedom(self) -> float:
        return float(self._freedom().numpy())

    def restart(self) -> None:
        for variable in (self.of_episodes, self.of_stretches, self.stretch, self.longest, self.left_at):
            variable.assign(np.zeros(variable.shape))
        self._mark(0.0)

    def notice(self, steps: Trajectory) -> None:
        """Traced, for each rollout."""
        rewards = tf.cast(steps.reward, tf.float64)
        sizes = tf.cast([tf.size(rewards), tf.shape(rewards)[0]], tf.float64)
        self.stretch.assign_add(tf.concat([tf.reduce_sum(rewards)[None], sizes], axis=0))
        self.longest.assign(tf.maximum(self.longest.value, tf.cast(tf.reduce_max(steps.successor.elapsed), tf.float64)))

    def review(self, streams: Streams) -> None:
        """Call it eagerly at each pause."""
        steps = int(self.context.env_steps.numpy()) - int(self.judged_at.numpy())
        if not (freedom := self.freedom):
            self._watch(steps, streams)
        elif steps >= STEPS_APART and len(rows := self._rows(bool(self.by_stretches.numpy()), streams)):
            # To keep a limit that the guide breaks may cost return, so each cost counts at its price.
            worth = np.array([1.0, *(-x for x in streams.prices())])
            record = (self.of_stretches if self.by_stretches.numpy() else self.of_episodes).numpy()
            mean, std, count = _summary(record, worth)
            if self._blends and not self.by_stretches.numpy():
                std = likely_std(std, count, self._episodes.scored()[1])
            wanted = next_freedom(freedom, rows @ worth, mean, std, count, self._blends)
            if wanted == 1 and not self.left_at.numpy() and np.mean(rows @ worth) - mean > FAR_BEHIND * abs(mean):
                self.left_at.assign(self.context.env_steps.numpy())
            if wanted < LEAST_FREEDOM:
                self.restart()
            else:
                self._mark(wanted)

    def memory(self) -> tuple[int, int] | None:
        """For a while after the guide was left far behind: the steps that statistics and the replay are to rest on.

        A bad guide's states and costs would set every scale for good, and hide the differences that matter now. They
        are forgotten slowly enough for the policy to follow.
        """
        left_at, now = int(self.left_at.numpy()), int(self.context.env_steps.numpy())
        return (left_at // 4, max(left_at // 4, now - left_at)) if now < 3 * left_at else None

    def _watch(self, steps: int, streams: Streams) -> None:
        for record, by_stretches in ((self.of_episodes, False), (self.of_stretches, True)):
            if len(rows := np.insert(self._rows(by_stretches, streams), 0, 1.0, axis=1)):
                record.assign_add(rows.T @ rows)
        by_stretches = self.longest.numpy() > LONGEST_EPISODE and self.of_episodes.numpy()[0, 0] < LEAST_SCORES
        sums = (self.of_stretches if by_stretches else self.of_episodes).numpy()
        if sums[0, 0] < LEAST_SCORES or steps < LEAST_STEPS:
            return
        mean, std, count = _summary(sums, np.eye(len(sums) - 1)[0])
        if std / math.sqrt(count) <= TOLERANCE * abs(mean) or steps >= int(self.context.budget.numpy()) // 16:
            self.by_stretches.assign(float(by_stretches))
            self._mark(FIRST_FREEDOM if self._blends else FIRST_SHARE_OF_CHOICES)

    def _rows(self, by_stretches: bool, streams: Streams) -> np.ndarray:
        """`[N, 1 + constraints]`: the returns that are new since the last call, and their costs."""
        none = np.zeros((0, 1 + len(streams.constraints)))
        if by_stretches:
            total, steps, length = self.stretch.numpy()
            if length < STRETCH:
                return none
            self.stretch.assign(np.zeros(3))
            return np.eye(1, none.shape[1]) * total / steps
        count, returns = self._episodes.scored()
        if new := count - int(self.counted.numpy()):
            self.counted.assign(count)
        columns = [returns]
        for stream in streams.constraints:
            steps = self._episodes.logs()["episode_length"] if stream.limit.per_episode == "mean" else 1
            columns.append([steps * stream.limit.excess(x) for x in self._episodes.figures(stream.key)])
        new = min(new, *map(len, columns))
        return np.column_stack([x[-new:] for x in columns]) if new > 0 else none

    def _mark(self, freedom: float) -> None:
        self._freedom().assign(freedom)
        self.judged_at.assign(self.context.env_steps.numpy())
        self.counted.assign(self._episodes.scored()[0])


def _summary(record: np.ndarray, worth: np.ndarray) -> tuple[float, float, float]:
    """The mean, the standard deviation and the count of a record's scores, which are its rows times `worth`."""
    count, total, squares = record[0, 0], record[0, 1:] @ worth, worth @ record[1:, 1:] @ worth
    return total / count, math.sqrt(max(squares - total**2 / count, 0) / (count - 1)), count
