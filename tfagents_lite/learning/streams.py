"""Reward streams: each has its own discount, weight and value head, and never touches the policy."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.context import Context
from tfagents_lite.learning.minimizer import state_of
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

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        """What replayed steps would earn now. It changes nothing: by default it is `rewards`, with that undone."""
        variables = state_of(self)
        before = [variable.read_value() for variable in variables]
        rewards = self.rewards(trajectory)
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)
        return rewards

    def check_replayable(self) -> None:
        """Raises if `score` would be wrong."""
        kind = type(self)
        if kind.start is not RewardStream.start and kind.score is RewardStream.score:
            raise ValueError(
                f"{kind.__name__} keeps something for each env, which replayed steps do not line up with: "
                "write its score(trajectory) too, or use an agent with no replay, such as PPO."
            )


class Streams(keras.Layer):
    """An agent's reward streams side by side, with the main one first."""

    def __init__(self, streams: list[RewardStream], env_spaces: EnvSpaces, context: Context, gamma: float) -> None:
        super().__init__(name="streams")
        self.all, self.count, self.context, self._gamma = streams, len(streams), context, gamma
        for stream in streams:
            stream.attach(env_spaces, context)
        self.episodic = np.array([stream.episodic for stream in streams])
        self.given_weights = tuple(stream.weight for stream in streams)
        self.warmup_steps = max(stream.warmup_steps for stream in streams)
        self.built = True

    def start(self, num_envs: int) -> None:
        for stream in self.all:
            stream.start(num_envs)

    def check_replayable(self) -> None:
        for stream in self.all:
            stream.check_replayable()

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        """`[T, B, streams]` for a fresh rollout, which the streams learn from."""
        rewards = self._each("rewards", trajectory)
        if self.count > 1:
            self.context.log(intrinsic_reward=tf.reduce_mean(rewards[..., 1]))
        return rewards

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        """`[T, B, streams]` for replayed steps."""
        return self._each("score", trajectory)

    def notice(self, rewards: tf.Tensor) -> None:
        """Counts rewards `[N]` that the env might have given, toward their scale."""
        if scale := self.all[0].return_scale:
            scale.moments.update(tf.clip_by_value(rewards, -1.0, 1.0) if self.all[0].clip else rewards)

    def gammas(self) -> tf.Tensor:
        given = [self._gamma if stream.gamma is None else stream.gamma for stream in self.all]
        return tf.stack([self.context.now(gamma, f"gamma_{index}") for index, gamma in enumerate(given)])

    def mix(self, values: tf.Tensor) -> tf.Tensor:
        """The sum over the last axis, which counts the streams, by their weights."""
        main, *others = tf.unstack(values, self.count, axis=-1)
        pairs = zip(self.all[1:], others, strict=True)
        return sum((self.context.now(stream.weight, "stream_weight") * x for stream, x in pairs), main)

    def scale(self) -> tf.Tensor:
        """What the main stream's rewards have been divided by."""
        return self.all[0].scale()

    def _each(self, method: str, trajectory: Trajectory) -> tf.Tensor:
        columns, shape = [], trajectory.reward.shape
        for stream in self.all:
            rewards = tf.cast(getattr(stream, method)(trajectory), tf.float32)
            if not rewards.shape.is_compatible_with(shape):
                raise ValueError(
                    f"{type(stream).__name__}.{method} must return one reward for each step and env, of shape "
                    f"{shape}, not {rewards.shape}."
                )
            columns.append(tf.ensure_shape(rewards, shape))
        return tf.stack(columns, axis=-1)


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


class EnvReward(RewardStream):
    """The env's own reward: optionally clipped to [-1, 1], then optionally scaled.

    It is scaled by the size of its discounted sum, or with `by_step` by its own. The second suits learning from
    replay, where values near 1 would leave the differences between actions below the noise of an update.
    """

    def __init__(self, gamma: float, clip: bool, normalize: bool, by_step: bool = False) -> None:
        super().__init__(gamma=gamma, name="extrinsic")
        self.clip, self._by_step = clip, by_step
        self.return_scale = ReturnScale() if normalize else None

    def start(self, num_envs: int) -> None:
        if self.return_scale:
            self.return_scale.start(num_envs)

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        rewards = self._clipped(trajectory)
        if self.return_scale and self._by_step:
            self.return_scale.moments.update(tf.reshape(rewards, [-1]))
        elif self.return_scale:
            self.return_scale.update(rewards, trajectory.ended, self.context.now(self.gamma, "gamma"))
        return rewards / self.scale()

    def has_scale(self) -> Any:
        """False until a reward other than 0 has been seen."""
        return self.return_scale.mean_square() > 0 if self.return_scale else False

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        return self._clipped(trajectory) / self.scale()

    def scale(self) -> tf.Tensor:
        return self.return_scale.root_mean_square() if self.return_scale else tf.constant(1.0)

    def _clipped(self, trajectory: Trajectory) -> tf.Tensor:
        return tf.clip_by_value(trajectory.reward, -1.0, 1.0) if self.clip else trajectory.reward
