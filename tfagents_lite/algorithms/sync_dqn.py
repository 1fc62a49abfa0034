"""Synchronous n-step Double Q-learning (Mnih et al. 2016), and PQN (Gallici et al. 2025)."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.algorithms.dqn import QAgent
from tfagents_lite.algorithms.q_learning import QLearner, QSettings
from tfagents_lite.compiling import graph
from tfagents_lite.learning.exploration import EpsilonGreedy
from tfagents_lite.learning.minibatches import for_each_minibatch
from tfagents_lite.losses.q_learning import values_of
from tfagents_lite.losses.returns import lambda_returns
from tfagents_lite.losses.shapes import check_same_shape
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import redefault, setting
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Nest, Trajectory, fold_batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncDQNSettings(QSettings):
    rollout_steps: int = setting(32, checks.integer())
    td_lambda: float = setting(0.95, checks.number(0, 1))
    update_epochs: int = setting(1, checks.integer())
    batch_size: int = setting(256, checks.integer())
    replay_capacity: int = setting(0, checks.integer(0))
    warmup_steps: int = setting(1000, checks.integer(0))
    target_update_every: int | None = redefault(QSettings, "target_update_every", 2000)
    exploration: Any = redefault(QSettings, "exploration", EpsilonGreedy(Linear(1.0, 0.2, 100_000)))

    def __post_init__(self) -> None:
        if self.prioritized and not self.replay_capacity:
            raise ValueError("prioritized=True ranks stored sequences, so it needs a replay_capacity above 0.")


class SyncDQNLearner(QLearner):
    def start(self, num_envs: int, steps: int) -> Any:
        if 0 < self.settings.replay_capacity < (size := num_envs * steps):
            raise ValueError(
                f"replay_capacity={self.settings.replay_capacity} cannot hold one rollout of {num_envs} envs: "
                f"make it at least {size}, or 0 to learn from the newest rollout."
            )
        return super().start(num_envs, steps)

    def improve(self, newest: Trajectory) -> None:
        if self.replay:
            graph.when(self.replay.ring.written >= self.settings.warmup_steps, lambda: self._replay_like(newest))
        else:
            self._fit(newest, self.returns(newest), tf.ones_like(newest.reward))
        self.refresh_target()

    def returns(self, rows: Trajectory) -> tf.Tensor:
        """The lambda returns `[T, B]`. They are not corrected for exploratory or outdated actions."""
        successors, settings = fold_batch(rows.successor), self.settings
        values = tf.reshape(self.bootstrap(successors, self.lagged_outputs(successors)), rows.reward.shape)
        return lambda_returns(rows.reward, values, rows.terminated, rows.ended, settings.gamma, settings.td_lambda)

    def losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        check_same_shape(taken=taken, targets=targets)
        return tf.square(targets - taken)[:, 0]

    def _replay_like(self, newest: Trajectory) -> None:
        """Learns from as many stored sequences as there are envs, each as long as a rollout."""
        assert self.replay
        length, count = newest.reward.shape
        drawn = self.draw(count, length)
        rows, real = self.replay.sequences(drawn.number, length)
        returns, real = self.returns(rows), tf.cast(real, tf.float32)
        if self.settings.prioritized:
            flat = fold_batch(rows)
            values = values_of(self.policy.q_values(self.policy.outputs(flat.inputs)), flat.action)
            errors = real * tf.abs(returns - tf.reshape(values, returns.shape))
            self.replay.prioritize(drawn.number, tf.reduce_sum(errors, axis=0) / tf.reduce_sum(real, axis=0))
        self._fit(rows, returns, real * drawn.weight)

    def _fit(self, rows: Trajectory, returns: tf.Tensor, weights: tf.Tensor) -> None:
        def update(minibatch: Nest) -> bool:
            inputs, action, targets, weights = fold_batch(minibatch)
            self.gradient_step(inputs, action, targets, weights, lambda _, taken: self.losses(taken, targets))
            return True

        batch, settings = (rows.inputs, rows.action, returns[..., None], weights), self.settings
        for_each_minibatch(batch, update, self.context, epochs=settings.update_epochs, batch_size=settings.batch_size)


@keras.saving.register_keras_serializable("tfagents_lite")
class SyncDQN(QAgent):
    """Double Q-learning on the lambda returns of a batch of short rollouts. `td_lambda=1` gives n-step returns.

    It learns from the newest rollout, or with a `replay_capacity` above 0 from stored sequences. With
    `target_update_every=None` and `layer_norm` it is PQN.
    """

    _settings_type = SyncDQNSettings
    _learner_type = SyncDQNLearner
    _annealing = Linear(1.0, 0.02, 800_000)

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        defaults = super()._defaults(env_spaces)
        if env_spaces.has_screen:
            return defaults | {"learning_rate": 2.5e-4, "td_lambda": 0.65}
        if not self.settings.replay_capacity:
            # Without replay, only random moves keep showing the network the mistakes that it has learnt to avoid.
            defaults["exploration"] = EpsilonGreedy(Linear(1.0, 0.4, 100_000))
        return defaults

    def _default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 32
