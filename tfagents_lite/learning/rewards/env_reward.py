"""The env's own reward as a stream: centred, bounded and scaled, so that its units and outliers do not matter."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.learning.rewards.bounds import RewardBounds
from tfagents_lite.learning.rewards.streams import RewardStream
from tfagents_lite.losses.returns import running_returns
from tfagents_lite.models import outliers
from tfagents_lite.models.normalization import RunningMoments

_SAMPLE_SIZE = 1024


class ReturnScale(keras.Layer):
    """Running statistics of each env's discounted sum of rewards, to divide the rewards by."""

    def __init__(self) -> None:
        super().__init__(name="return_scale")
        self.moments = RunningMoments(name="moments")
        self.built = True

    def start(self, num_envs: int) -> None:
        self._sums = tf.Variable(tf.zeros([num_envs]), trainable=False)

    def update(self, rewards: tf.Tensor, ended: tf.Tensor, gamma: Any) -> None:
        sums, carried = running_returns(rewards, ended, gamma, self._sums.read_value())
        self._sums.assign(carried)
        self.moments.update(tf.reshape(sums, [-1]))

    def restart(self, values: tf.Tensor | None) -> None:
        """Forgets all but `values`."""
        self.moments.count.assign(0.0)
        if values is not None:
            self.moments.update(values)
        else:
            self._sums.assign(tf.zeros_like(self._sums))

    def mean_square(self) -> tf.Tensor:
        moments = self.moments
        return tf.where(moments.count > 0, moments.variance + tf.square(moments.mean), 0.0)

    def root_mean_square(self) -> tf.Tensor:
        """Unlike the std, it does not vanish when all returns are equal, so rewards need no clipping."""
        size = tf.cast(tf.sqrt(self.mean_square()), tf.float32)
        return tf.where(size > 0, size, 1.0)

    def std(self) -> tf.Tensor:
        """The standard deviation, or the root mean square while all sums have been equal."""
        spread = tf.cast(tf.sqrt(self.moments.variance), tf.float32)
        return tf.where(spread > 1e-6 * self.root_mean_square(), spread, self.root_mean_square())


class ScaledReward(RewardStream):
    """A trajectory's reward: optionally clipped to [-1, 1], then optionally scaled.

    It is scaled by the size of its discounted sum, or with `by_step` by its own. The second suits learning from
    replay, where values near 1 would leave the differences between actions below the noise of an update.
    """

    def __init__(
        self, gamma: float, clip: bool, normalize: bool, by_step: bool = False, name: str = "extrinsic"
    ) -> None:
        super().__init__(gamma=gamma, name=name)
        self.clip, self._by_step = clip, by_step
        self.return_scale = ReturnScale() if normalize else None

    def start(self, num_envs: int) -> None:
        if self.return_scale:
            self.return_scale.start(num_envs)

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        self._count(self._clipped(trajectory.reward), trajectory.ended)
        return self.score(trajectory)

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        return self._clipped(trajectory.reward) / self.scale()

    def has_scale(self) -> Any:
        """False until a reward other than 0 has been seen."""
        return self.return_scale.mean_square() > 0 if self.return_scale else False

    def scale(self) -> tf.Tensor:
        return self.return_scale.root_mean_square() if self.return_scale else tf.constant(1.0)

    def _count(self, rewards: tf.Tensor, ended: Any) -> None:
        if self.return_scale and self._by_step:
            self.return_scale.moments.update(tf.reshape(rewards, [-1]))
        elif self.return_scale:
            self.return_scale.update(rewards, ended, self.context.now(self.gamma, "gamma"))

    def _clipped(self, rewards: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(rewards, -1.0, 1.0) if self.clip else rewards


class EnvReward(ScaledReward):
    """The env's reward. Once it has seen some, it takes out a large constant and bounds the outliers.

    The constant is taken out of the values, by shaping with a constant potential (Ng, Harada and Russell 1999):
    `reward - offset * (1 - gamma * (1 - terminated))`. Every value then falls by `offset` and the best policy stays
    the same, since an ending gives up all that the constant would have paid.

    Args:
        time_limit: if the critic sees the time, so that the limit is an ending. The offset then runs out with it.
        centres: whether to take out a constant. Bounds need `normalize` too.
    """

    def __init__(
        self, gamma: float, clip: bool, normalize: bool, by_step: bool, time_limit: int | None, centres: bool
    ) -> None:
        super().__init__(gamma, clip, normalize, by_step)
        self._time_limit, self._is_plain = time_limit, clip or not centres

    def setup(self, env_spaces: EnvSpaces) -> None:
        fixed = {"trainable": False, "autocast": False}
        self.offset = self.add_weight((), "zeros", "float64", name="constant", **fixed)
        self.ending_share = self.add_weight((), "zeros", "float32", name="ending_share", **fixed)
        """Of a usual step, when the constant was found: 0 if it goes on, and 1 if it is an ending."""
        self.awaits_review = self.add_weight((), "ones", "float32", name="awaits_review", **fixed)
        self.bounds = RewardBounds(self.context)
        self._sample = outliers.Reservoir(_SAMPLE_SIZE, (2,), tf.float64)
        self._expected = np.zeros((2, 0))

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        if self._is_plain:
            self.bounds.notice_size(trajectory.reward)
            return super().rewards(trajectory)
        pairs = tf.stack([tf.cast(trajectory.reward, tf.float64), self._offset_shares(trajectory)], axis=-1)
        self._sample.add(tf.reshape(pairs, [-1, 2]))
        rewards = self.centred(trajectory)
        self.bounds.notice_gains(rewards, tf.reduce_sum(tf.cast(trajectory.ended, tf.float32)))
        self._count(self.bounds.usual(rewards), trajectory.ended)
        return self.bounds.learnt(rewards) / self.scale()

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        if self._is_plain:
            return super().score(trajectory)
        return self.bounds.learnt(self.centred(trajectory)) / self.scale()

    def notice(self, rewards: tf.Tensor) -> None:
        """Counts rewards `[N]` that the env might have given in steps that go on."""
        rewards = self._clipped(rewards) - tf.cast(self.offset * (1 - self.gamma), tf.float32)
        self.bounds.notice_gains(rewards, tf.constant(0.0))
        self._count(self.bounds.usual(rewards), None)

    def expect(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Takes those of a log that is learnt from beside the env. They count in full, though the env may pay less."""
        self._expected = np.stack([rewards, terminated])
        self._allow_expected(count=not self.context.env_steps.numpy())

    def centred(self, trajectory: Trajectory) -> tf.Tensor:
        shares = self._offset_shares(trajectory)
        return tf.cast(tf.cast(trajectory.reward, tf.float64) - self.offset * shares, tf.float32)

    def largest_value(self, gamma: Any) -> tf.Tensor:
        """What the largest reward so far, as it is learnt, would add up to if it came at every step."""
        largest = tf.constant(1.0) if self.clip else self.bounds.largest.value
        largest = tf.maximum(self.bounds.learnt(largest), -self.bounds.learnt(-largest)) / self.scale()
        return largest / tf.maximum(1 - gamma, 1e-4)

    def value_offset(self) -> float:
        """What every value at the start of an episode has lost."""
        return float(self.offset) * (1 - self.gamma**self._time_limit if self._time_limit else 1)

    def review(self) -> bool:
        """Call it eagerly, now and then. Returns whether the units of the values have started anew."""
        if self._is_plain or not self.awaits_review.numpy() or not self._sample.seen:
            return False
        raw, shares = self._sample.rows().T
        self._find_constant(raw, shares)
        rewards = raw - self.offset.numpy() * shares
        rewards[np.abs(rewards) < 1e-12 * np.abs(raw)] = 0
        is_placed = bool(self.return_scale) and self.bounds.place(rewards)
        self._allow_expected(count=False)
        # While all rewards are equal, or nearly all are 0, they do not show what is usual.
        self.awaits_review.assign(float(raw.min() == raw.max() or np.count_nonzero(rewards) < 3))
        if not (self.offset.numpy() or (is_placed and float(self.bounds.largest) > float(self.bounds.ceiling))):
            return False
        self.bounds.largest.assign(np.abs(rewards).max())
        if self.return_scale:
            self.return_scale.restart(self.bounds.usual(np.float32(rewards)) if self._by_step else None)
        self._allow_expected(count=True)
        return True

    def adapt(self, rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """In place of `review`, for all the steps of a log. Returns their rewards as they are learnt, but unscaled."""
        if self._is_plain:
            return np.clip(rewards, -1, 1) if self.clip else rewards
        gamma = float(np.float32(self.gamma))
        rewards, shares = rewards.astype(np.float32).astype(float), 1 - gamma + gamma * terminated
        self._find_constant(rewards, shares)
        self.awaits_review.assign(0.0)
        rewards = rewards - self.offset.numpy() * shares
        if self.return_scale:
            self.bounds.place_for_log(rewards)
        return np.asarray(self.bounds.usual(np.float32(rewards)), float)

    def follow_gamma(self, earlier: float) -> None:
        before, now = (1 - float(np.float32(x)) * (1 - float(self.ending_share)) for x in (earlier, self.gamma))
        self.offset.assign(self.offset.numpy() * before / now if now else 0.0)

    def _allow_expected(self, count: bool) -> None:
        """Widens the bounds around them, and with `count` adds them to the scale."""
        rewards, terminated = self._expected
        if len(rewards):
            self.bounds.widen(rewards - self.offset.numpy() * (1 - self.gamma + self.gamma * terminated))
            if count:
                self.notice(tf.constant(rewards, tf.float32))

    def _find_constant(self, rewards: np.ndarray, shares: np.ndarray) -> None:
        if rewards.min() < rewards.max():
            self.offset.assign(constant_in(rewards, shares))
            self.ending_share.assign(1 - (1 - np.median(shares)) / np.float32(self.gamma) if self.gamma else 0.0)

    def _offset_shares(self, trajectory: Trajectory) -> tf.Tensor:
        """How much of the offset each step gives up, as float64."""
        gamma = tf.cast(self.context.now(self.gamma, "gamma"), tf.float32)
        gamma, later = tf.cast(gamma, tf.float64), tf.cast(trajectory.terminated, tf.float64)
        if self._time_limit:
            later *= 1 - gamma ** tf.cast(tf.nn.relu(self._time_limit - trajectory.successor.elapsed), tf.float64)
        return 1 - gamma + gamma * later


def constant_in(rewards: np.ndarray, shares: np.ndarray) -> float:
    """The offset that centres a sample of rewards, or 0 if they are not mostly a constant."""
    kept = outliers.inliers(rewards)
    rewards, shares = rewards[kept], shares[kept]
    if not shares.all():  # With no discount, the constant of an endless task has no finite value.
        return 0.0
    offset = np.quantile(rewards / shares, 0.5, method="lower")
    return float(offset) if 3 * np.ptp(rewards - offset * shares) < np.median(np.abs(rewards)) else 0.0
