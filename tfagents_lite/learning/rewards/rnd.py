"""Random network distillation (Burda et al. 2019): a bonus for observations that are hard to predict."""

from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, Trajectory, fold_batch, shape_of, take, unfold_batch, zeros
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.learning.rewards.env_reward import ReturnScale
from tfagents_lite.learning.rewards.revisits import FirstVisits, Habituation
from tfagents_lite.learning.rewards.streams import RewardStream
from tfagents_lite.models.encoders import newest_frame
from tfagents_lite.models.layers import HIDDEN_GAIN, SCREEN_FEATURES, convolutions, dense_stack, flatten
from tfagents_lite.models.list_trunk import ListTrunk
from tfagents_lite.models.normalization import Normalizer, WideNormalizer
from tfagents_lite.models.preprocessing import as_floats

_BATCH_SIZE = 256


@keras.saving.register_keras_serializable("tfagents_lite")
class RND(RewardStream):
    """Pays the error of a predictor that learns to copy a fixed random network, so it pays for novelty.

    Args:
        weight: of the bonus's advantages, where the env's have 1. None is 0.5, or 0.05 with habituation.
        gamma: the bonus's own discount.
        episodic: whether its returns stop at an episode's end. If they do, the agent avoids risks.
        learning_rate: of the predictor. None is 5e-3, or 1e-4 for screens.
        update_share: how many samples the predictor trains on for each env step.
        warmup_steps: the agent's first env steps, which only feed the observation statistics.
        first_visits: pays only for an observation that is new in its episode. For discrete worlds, such as mazes.
        habituation: measures a screen's error against those of recent screens of a like colour. None is True
            for RGB screens with the compact CNN.
    """

    only_explores = True

    def __init__(
        self,
        weight: float | None = None,
        gamma: float = 0.99,
        episodic: bool = False,
        *,
        learning_rate: float | None = None,
        update_share: float = 1.0,
        warmup_steps: int = 1000,
        first_visits: bool = False,
        habituation: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(0.5 if weight is None else weight, checks.number(0, 1)("gamma", gamma), episodic, **kwargs)
        if weight is None:
            self.weight = None
        self.learning_rate = checks.optional(checks.positive)("learning_rate", learning_rate)
        self.update_share = checks.number(0, 100)("update_share", checks.positive("update_share", update_share))
        self.warmup_steps = checks.integer(0)("warmup_steps", warmup_steps)
        self.first_visits = checks.flag("first_visits", first_visits)
        self.habituation = checks.optional(checks.flag)("habituation", habituation)

    def get_config(self) -> dict[str, Any]:
        names = ("weight", "gamma", "episodic", "learning_rate", "update_share", "warmup_steps")
        return {name: getattr(self, name) for name in (*names, "first_visits", "habituation")}

    def setup(self, env_spaces: EnvSpaces) -> None:
        self.networks = Distillation(env_spaces, name="networks")
        # Grey frames, such as Atari's, have no colour to tell one room from another.
        suits = env_spaces.cnn == "compact" and 3 in self.networks.channels
        self._habituates = suits if self.habituation is None else self.habituation
        if self._habituates and not env_spaces.has_only_pictures:
            raise ValueError(
                "RND's habituation compares colours, so it needs screens from 0 to 255, 0 to 1 or -1 to 1, "
                f"not {env_spaces.observation}: pass habituation=False."
            )
        self.return_scale = ReturnScale()
        optimizer = Adam(self.learning_rate or (1e-4 if env_spaces.has_screen else 5e-3))
        self._minimizer = Minimizer(optimizer, [self.networks.predictor], self.context, "optimizer")

    @property
    def weight_in_use(self) -> Any:
        # A habituated bonus never fades, so it must be too small to outbid a rare reward.
        default = 0.05 if self._habituates else 0.5
        return default if self.weight is None else self.weight

    @property
    def optimizer(self) -> keras.Optimizer:
        return self._minimizer.optimizer

    def start(self, num_envs: int) -> None:
        self.return_scale.start(num_envs)
        self._visits = FirstVisits(num_envs) if self.first_visits else None
        self._habits = Habituation(num_envs, sum(self.networks.channels)) if self._habituates else None

    def check_replayable(self) -> None:
        if self.first_visits:
            raise ValueError(
                "RND(first_visits=True) needs each episode from its start, which replayed steps lack: "
                "leave it off, or use an agent with no replay, such as PPO."
            )
        if self._habituates:
            raise ValueError(
                "RND's habituation needs the steps before each one, which replayed steps lack: "
                "pass RND(habituation=False), or use an agent with no replay, such as PPO."
            )

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        networks, warm = self.networks, self.context.env_steps > self.warmup_steps
        observations = fold_batch(trajectory.next_observation)
        if networks.lists:
            networks.lists.update_statistics(observations)
        selected = networks.select(observations)
        # A rollout is whitened by the statistics of those before it, once there are such.
        early = ~warm | (networks.moments[0].count.value == 0)
        graph.when(early, lambda: networks.update_moments(selected))
        whitened = networks.whiten(selected)
        graph.when(~early, lambda: networks.update_moments(selected))

        targets = networks.target.embed(whitened)
        errors = unfold_batch(networks.errors(whitened, targets), *shape_of(trajectory.reward))
        bonus = errors
        if self._habits:
            colours = join([tf.reduce_mean(x, axis=[1, 2]) for x in selected if len(x.shape) == 4])
            bonus = self._habits.update(unfold_batch(colours, *shape_of(trajectory.reward)), errors)
        if self._visits:
            bonus = tf.where(self._visits.update(trajectory), bonus, 0.0)
        self.return_scale.update(bonus, trajectory.ended & self.episodic, self.context.now(self.gamma, "rnd_gamma"))
        self._train_predictor(whitened, targets, warm)
        self.context.log(predictor_loss=tf.reduce_mean(errors))
        return bonus / self.return_scale.std()

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        whitened = self.networks.whiten(self.networks.select(fold_batch(trajectory.next_observation)))
        errors = self.networks.errors(whitened, self.networks.target.embed(whitened))
        return unfold_batch(errors, *shape_of(trajectory.reward)) / self.return_scale.std()

    def _train_predictor(self, whitened: list[tf.Tensor], targets: tf.Tensor, warm: tf.Tensor) -> None:
        count = shape_of(targets)[0]
        samples = self.update_share * tf.cast(count, tf.float32)
        size = max(1, min(_BATCH_SIZE, round(self.update_share * count))) if isinstance(count, int) else _BATCH_SIZE

        def step(_: tf.Tensor) -> None:
            rows = tf.random.stateless_uniform([size], self.context.seed(), 0, count, tf.int32)
            self._minimizer.step(lambda: tf.reduce_mean(self.networks.errors(*take((whitened, targets), rows))))

        graph.repeat(tf.where(warm, tf.maximum(tf.round(samples / size), 1), 0), step)


class Embedding(keras.Layer):
    """Convolutions for each screen, beside the other leaves, then dense layers. The last one is linear."""

    def __init__(self, leaves: list[spaces.Leaf], units: list[int], cnn: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        screens = [leaf.space for leaf in leaves if spaces.is_screen(leaf.space)]
        stacks = [convolutions(screen, "leaky_relu", cnn) for screen in screens]
        self.cnns = [keras.Sequential(stack, name=f"image_{index}") for index, stack in enumerate(stacks)]
        self.head = keras.Sequential(dense_stack(units[:-1], "leaky_relu", units[-1], HIDDEN_GAIN), name="head")
        self.built = True

    def embed(self, whitened: list[tf.Tensor]) -> tf.Tensor:
        cnns = iter(self.cnns)
        parts = [flatten(tf.cast(next(cnns)(x), tf.float32)) if len(x.shape) == 4 else x for x in whitened]
        return self.head(join(parts))


# Keras saves the parts of a user's subclass of RND under the names of their classes, so these two must keep theirs.
class RunningMoments(Normalizer): ...


class WideMoments(WideNormalizer): ...


def _normalizer_of(batch: np.ndarray, name: str) -> Normalizer:
    kind = RunningMoments if np.can_cast(batch.dtype, np.float32) else WideMoments
    return kind(batch.shape[1:], batch.dtype, name=name)


class Distillation(keras.Layer):
    """A frozen random target, a predictor of it, and the whitening of what both see."""

    def __init__(self, env_spaces: EnvSpaces, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.space, self.cnn, leaves = env_spaces.rest, env_spaces.cnn, spaces.leaves(env_spaces.rest)
        # Both networks see lists through a third, which stays random.
        self.lists = ListTrunk(env_spaces, [32], normalize=True, name="lists") if env_spaces.lists else None
        example = self.select(zeros(spaces.tensor_specs(env_spaces.observation, 1)))
        self.moments = [_normalizer_of(leaf.numpy(), f"leaf_{index}") for index, leaf in enumerate(example)]
        self.channels = tuple(leaf.shape[-1] for leaf in example if len(leaf.shape) == 4)
        has_screen, width = env_spaces.has_screen, SCREEN_FEATURES[self.cnn]
        self.target = Embedding(leaves, [width] if has_screen else [64] * 3, self.cnn, name="target")
        self.predictor = Embedding(leaves, [width if has_screen else 64] * 3, self.cnn, name="predictor")
        self.errors(self.whiten(example), self.target.embed(self.whiten(example)))  # Builds both networks.
        self.target.trainable = False
        self.built = True

    def select(self, observation: Nest) -> list[tf.Tensor]:
        """What the networks look at in a batch `[N, ...]`: each screen's newest frame, and other leaves flat."""

        def selected(space: Any, values: tf.Tensor) -> tf.Tensor:
            if spaces.is_screen(space):
                return newest_frame(space, values, self.cnn)
            # Numbers keep their dtype until they are whitened.
            is_numbers = isinstance(space, gym.spaces.Box) and not spaces.image_axes(space)
            return flatten(tf.convert_to_tensor(values) if is_numbers else as_floats(space, values))

        leaves = [selected(leaf.space, leaf.pick(observation)) for leaf in spaces.leaves(self.space)]
        return [*leaves, self.lists.encode(observation)] if self.lists else leaves

    def update_moments(self, selected: list[tf.Tensor]) -> None:
        for moments, leaf in zip(self.moments, selected, strict=True):
            moments.update(leaf)

    def whiten(self, selected: list[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(self.moments, selected, strict=True)
        return [tf.clip_by_value(moments.standardize(x), -5.0, 5.0) for moments, x in pairs]

    def errors(self, whitened: list[tf.Tensor], targets: tf.Tensor) -> tf.Tensor:
        """The predictor's mean squared error on each observation."""
        return tf.reduce_mean(tf.square(self.predictor.embed(whitened) - targets), axis=-1)
