"""Reward streams: each has its own discount, weight and value head, and never touches the policy."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.core.context import Context
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.learning.minimizer import state_of


class RewardStream(keras.Layer):
    """A source of rewards. Subclass it, write `rewards`, and pass it to an agent as `intrinsic=`.

    Args:
        weight: of this stream's advantages, where the env's have 1.
        gamma: its discount. None takes the agent's.
        episodic: whether its returns stop at the end of an episode.
    """

    warmup_steps = 0
    """The policy does not learn during the agent's first so many env steps."""
    only_explores = False
    """True for a bonus that only helps to find the env's reward. Otherwise it is part of what the agent seeks, and
    `fit` does not judge the policy by the env's return alone."""
    info_keys: tuple[str, ...] = ()
    """Numbers that it reads from each step's info. They come as `trajectory.extras[key]`, float32 `[T, B]`."""

    def __init__(self, weight: float = 1.0, gamma: float | None = None, episodic: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight: Any = checks.number(0)("weight", weight)
        self.gamma = checks.optional(checks.number(0, 1))("gamma", gamma)
        self.episodic = checks.flag("episodic", episodic)

    @property
    def in_env_units(self) -> bool:
        """Whether its weight is a price in the units of the env's reward, so that it is scaled as that is."""
        return bool(self.info_keys)

    @property
    def weight_in_use(self) -> Any:
        """`weight`, or what stands for it once the spaces are known."""
        return self.weight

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


def info_keys_of(streams: Iterable[RewardStream]) -> tuple[str, ...]:
    a_key = checks.instance(str, "a key of the env's info")
    return tuple(sorted({key for x in streams for key in checks.sequence(a_key)("info_keys", x.info_keys)}))


class Streams(keras.Layer):
    """An agent's reward streams side by side, with the main one first and the constraints last."""

    def __init__(
        self,
        streams: list[RewardStream],
        env_spaces: EnvSpaces,
        context: Context,
        gamma: float,
        constraints: Sequence[Any] = (),
    ) -> None:
        super().__init__(name="streams")
        names = ["extrinsic", "intrinsic", *(f"intrinsic_{index}" for index in range(1, len(streams) - 1))]
        self.names = (*names[: len(streams)], *(f"constraint_{index}" for index in range(len(constraints))))
        """In saved files and in the logs."""
        streams = [*streams, *constraints]
        self.all, self.count, self.context, self._gamma = streams, len(streams), context, gamma
        for stream in streams:
            stream.attach(env_spaces, context)
        self.episodic = np.array([stream.episodic for stream in streams])
        self.given_weights = tuple(stream.weight_in_use for stream in streams)
        """Numbers, and for each constraint the variable that holds its multiplier."""
        self.warmup_steps = max(stream.warmup_steps for stream in streams)
        self.info_keys = info_keys_of(streams)
        self.constraints = list(constraints)
        self.built = True

    def start(self, num_envs: int) -> None:
        for stream in self.all:
            stream.start(num_envs)

    def check_replayable(self) -> None:
        for stream in self.all:
            stream.check_replayable()

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        """`[T, B, streams]` for a fresh rollout, which the streams learn from."""
        rewards = self._each(trajectory, is_fresh=True)
        for index in range(1, self.count - len(self.constraints)):
            unit = self.scale() if self.all[index].in_env_units else 1.0
            self.context.log(**{f"{self.names[index]}_reward": unit * tf.reduce_mean(rewards[..., index])})
        return rewards

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        """`[T, B, streams]` for replayed steps."""
        return self._each(trajectory, is_fresh=False)

    def notice(self, rewards: tf.Tensor) -> None:
        """Counts rewards `[N]` that the env might have given, toward their scale."""
        self.all[0].notice(rewards)

    def gammas(self) -> tf.Tensor:
        given = [self._gamma if stream.gamma is None else stream.gamma for stream in self.all]
        return tf.stack([self.context.now(gamma, f"gamma_{index}") for index, gamma in enumerate(given)])

    def mix(self, values: tf.Tensor) -> tf.Tensor:
        """The sum over the last axis, which counts the streams, by their weights."""
        main, *others = tf.unstack(values, self.count, axis=-1)
        given = [stream.weight_in_use for stream in self.all[1:]]
        weights = [x.value if isinstance(x, keras.Variable) else self.context.now(x, "stream_weight") for x in given]
        return sum((weight * x for weight, x in zip(weights, others, strict=True)), main)

    def prices(self) -> list[float]:
        """Each constraint's multiplier, as the env's reward that one unit of its cost is worth. Call it eagerly."""
        return [float(x.weight.value * self.scale() / x.cost.scale()) for x in self.constraints]

    def scale(self) -> tf.Tensor:
        """What the main stream's rewards have been divided by."""
        return self.all[0].scale()

    def _each(self, trajectory: Trajectory, is_fresh: bool) -> tf.Tensor:
        columns, shape = [], trajectory.reward.shape
        for stream in self.all:
            method = stream.rewards if is_fresh else stream.score
            rewards = tf.cast(method(trajectory), tf.float32)
            if not rewards.shape.is_compatible_with(shape):
                raise ValueError(
                    f"{type(stream).__name__}.{method.__name__} must return one reward for each step and env, of shape "
                    f"{shape}, not {rewards.shape}."
                )
            if stream.in_env_units:
                rewards /= self.scale()
            columns.append(tf.ensure_shape(rewards, shape))
        return tf.stack(columns, axis=-1)
