"""Reward streams: each has its own discount, weight and value head, and never touches the policy."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.context import Context
from tfagents_lite.losses.returns import running_returns
from tfagents_lite.models.normalization import RunningMoments
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Trajectory


class RewardStream(keras.Layer):
    """A source of rewards. Subclass it, write `rewards`, and pass it to an agent as `intrinsic=`.

    Args:
        weight: of this stream's advantages, where the env's have 1.
        gamma: its discount. None takes the agent's.
        episodic: whether its returns stop at the end of an episode.
    """

    warmup_steps = 0
    """The policy does not learn during the agent's first so many env steps."""

    def __init__(self, weight: float = 1.0, gamma: float | None = None, episodic: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = checks.number(0)("weight", weight)
        self.gamma = checks.optional(checks.number(0, 1))("gamma", gamma)
        self.episodic = checks.flag("episodic", episodic)

    def attach(self, env_spaces: EnvSpaces, context: Context) -> None:
        self.context = context
        self.setup(env_spaces)
        self.built = True

    def setup(self, env_spaces: EnvSpaces) -> None:
        """Creates the stream's weights, once. `self.context` gives seeds, logs and the step count."""

    def start(self, num_envs: int) -> None:
        """Creates what the stream keeps for each env."""

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        """float32 `[T, B]`, in TensorFlow ops. It is called once for each rollout, and may update weights."""
        raise NotImplementedError


def checked_rewards(stream: RewardStream, trajectory: Trajectory) -> tf.Tensor:
    rewards = tf.cast(stream.rewards(trajectory), tf.float32)
    if not rewards.shape.is_compatible_with(trajectory.reward.shape):
        raise ValueError(
            f"{type(stream).__name__}.rewards must return one reward for each step and env, of shape "
            f"{trajectory.reward.shape}, not {rewards.shape}."
        )
    return tf.ensure_shape(rewards, trajectory.reward.shape)


class ReturnScale(keras.Layer):
    """Running statistics of each env's discounted sum of rewards, to divide the rewards by."""

    def __init__(self, gamma: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gamma = gamma
        self.moments = RunningMoments()
        self.built = True

    def start(self, num_envs: int) -> None:
        self._sums = tf.Variable(tf.zeros([num_envs]), trainable=False)

    def update(self, rewards: tf.Tensor, ended: tf.Tensor) -> None:
        sums, carried = running_returns(rewards, ended, self.gamma, self._sums.read_value())
        self._sums.assign(carried)
        self.moments.update(tf.reshape(sums, [-1]))

    def root_mean_square(self) -> tf.Tensor:
        """Unlike the std, it does not vanish when all returns are equal, so rewards need no clipping."""
        size = tf.cast(tf.sqrt(self.moments.variance + tf.square(self.moments.mean)), tf.float32)
        return tf.where(size > 0, size, 1.0)

    def std(self) -> tf.Tensor:
        """The standard deviation, or the root mean square while all sums have been equal."""
        spread = tf.cast(tf.sqrt(self.moments.variance), tf.float32)
        return tf.where(spread > 1e-6 * self.root_mean_square(), spread, self.root_mean_square())


class EnvReward(RewardStream):
    """The env's own reward: optionally clipped to [-1, 1], then optionally scaled."""

    def __init__(self, gamma: float, clip: bool, normalize: bool) -> None:
        super().__init__(gamma=gamma, name="extrinsic")
        self.clip = clip
        self.return_scale = ReturnScale(gamma) if normalize else None

    def start(self, num_envs: int) -> None:
        if self.return_scale:
            self.return_scale.start(num_envs)

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        rewards = tf.clip_by_value(trajectory.reward, -1.0, 1.0) if self.clip else trajectory.reward
        if self.return_scale:
            self.return_scale.update(rewards, trajectory.ended)
        return rewards / self.scale()

    def scale(self) -> tf.Tensor:
        return self.return_scale.root_mean_square() if self.return_scale else tf.constant(1.0)
