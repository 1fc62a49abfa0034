"""Random network distillation (Burda et al. 2019): a bonus for observations that are hard to predict."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.learning.env_reward import ReturnScale
from tfagents_lite.learning.first_visits import FirstVisits
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.learning.streams import RewardStream
from tfagents_lite.models.rnd import Distillation
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Trajectory, fold_batch, shape_of, unfold_batch

_BATCH_SIZE = 256


@keras.saving.register_keras_serializable("tfagents_lite")
class RND(RewardStream):
    """Pays the error of a predictor that learns to copy a fixed random network, so it pays for novelty.

    Args:
        weight: of the bonus's advantages, where the env's have 1.
        gamma: the bonus's own discount.
        episodic: whether its returns stop at an episode's end. If they do, the agent avoids risks.
        learning_rate: of the predictor. None is 5e-3, or 1e-4 for screens.
        update_share: how many samples the predictor trains on for each env step.
        warmup_steps: the agent's first env steps, which only feed the observation statistics.
        first_visits: pays only for an observation that is new in its episode. For discrete worlds, such as mazes.
    """

    def __init__(
        self,
        weight: float = 0.5,
        gamma: float = 0.99,
        episodic: bool = False,
        *,
        learning_rate: float | None = None,
        update_share: float = 1.0,
        warmup_steps: int = 1000,
        first_visits: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, checks.number(0, 1)("gamma", gamma), episodic, **kwargs)
        self.learning_rate = checks.optional(checks.positive)("learning_rate", learning_rate)
        self.update_share = checks.number(0, 100)("update_share", checks.positive("update_share", update_share))
        self.warmup_steps = checks.integer(0)("warmup_steps", warmup_steps)
        self.first_visits = checks.flag("first_visits", first_visits)

    def get_config(self) -> dict[str, Any]:
        names = ("weight", "gamma", "episodic", "learning_rate", "update_share", "warmup_steps", "first_visits")
        return {name: getattr(self, name) for name in names}

    def setup(self, env_spaces: EnvSpaces) -> None:
        self.networks = Distillation(env_spaces.observation, name="networks")
        self.return_scale = ReturnScale()
        optimizer = Adam(self.learning_rate or (1e-4 if env_spaces.has_screen else 5e-3))
        self._minimizer = Minimizer(optimizer, [self.networks.predictor], self.context, "optimizer")

    @property
    def optimizer(self) -> keras.Optimizer:
        return self._minimizer.optimizer

    def start(self, num_envs: int) -> None:
        self.return_scale.start(num_envs)
        self._visits = FirstVisits(num_envs) if self.first_visits else None

    def check_replayable(self) -> None:
        if self.first_visits:
            raise ValueError(
                "RND(first_visits=True) needs each episode from its start, which replayed steps lack: "
                "leave it off, or use an agent with no replay, such as PPO."
            )

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        networks, warm = self.networks, self.context.env_steps > self.warmup_steps
        selected = networks.select(fold_batch(trajectory.next_observation))
        # A rollout is whitened by the statistics of those before it, once there are such.
        early = ~warm | (networks.moments[0].count.value == 0)
        graph.when(early, lambda: networks.update_moments(selected))
        whitened = networks.whiten(selected)
        graph.when(~early, lambda: networks.update_moments(selected))

        targets = networks.target.embed(whitened)
        errors = unfold_batch(networks.errors(whitened, targets), *shape_of(trajectory.reward))
        bonus = tf.where(self._visits.update(trajectory), errors, 0.0) if self._visits else errors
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
            self._minimizer.step(lambda: tf.reduce_mean(self.networks.errors(whitened, targets, rows)))

        graph.repeat(tf.where(warm, tf.maximum(tf.round(samples / size), 1), 0), step)
