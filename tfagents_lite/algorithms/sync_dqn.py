"""Synchronous n-step Double Q-learning (Mnih et al. 2016), and PQN (Gallici et al. 2025)."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.algorithms.q_learning import QAgent, QLearner, QSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import unfold_batch
from tfagents_lite.learning.exploration import EpsilonGreedy
from tfagents_lite.learning.minibatches import for_each_minibatch
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.returns import lambda_returns
from tfagents_lite.losses.value import check_same_shape
from tfagents_lite.schedules import OverBudget


class SyncDQNSettings(QSettings):
    rollout_steps: int = setting(32, checks.integer())
    td_lambda: float = setting(0.95, checks.number(0, 1))
    update_epochs: int = setting(1, checks.integer())
    batch_size: int = 256
    replay_capacity: int = setting(0, checks.integer(0))
    target_update_every: int | None = 2000
    exploration: Any = EpsilonGreedy(OverBudget(1.0, 0.2, share=0.1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prioritized and not self.replay_capacity:
            raise ValueError("prioritized=True ranks stored sequences, so it needs a replay_capacity above 0.")


class SyncDQNLearner(QLearner):
    settings_type = SyncDQNSettings

    def prepare(self, batch: Batch) -> Batch:
        """The lambda returns. They are not corrected for exploratory or outdated actions."""
        if "following" in batch.extras and not self.streams.episodic.all():
            batch = batch.past_endings(batch.extras["following"])
        rows, gammas = batch.trajectory, self.streams.gammas()
        values = unfold_batch(self.bootstrap(batch, self.target_outputs(batch)), *batch.weight.shape)
        returns = [
            lambda_returns(
                batch.extras["rewards"][..., head],
                values[:, :, head],
                rows.terminated & episodic,
                rows.ended,
                gammas[head],
                self.settings.td_lambda,
            )
            for head, episodic in enumerate(self.streams.episodic)
        ]
        return batch._replace(extras={"target": tf.stack(returns, axis=2)})

    def step_weights(self, values: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor) -> Any:
        return 1.0  # It keeps the plain squared error of PQN.

    def regression_losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        check_same_shape(taken=taken, targets=targets)
        return tf.square(targets - taken)[..., 0]

    def update(self, batch: Batch) -> None:
        settings, steps = self.settings, batch.folded()
        values = self.policy.action_values(self.torso.encode(batch), steps.inputs, steps.action)
        sizes = {"epochs": settings.update_epochs, "batch_size": settings.batch_size}
        for_each_minibatch(batch, super().update, self.context, **sizes, sequences=bool(settings.memory))
        # Priorities belong to the whole sequences, as they were before the first minibatch.
        self.note(td_error=self.streams.mix(tf.abs(steps.extras["target"][..., 0] - values)))


@keras.saving.register_keras_serializable("tfagents_lite")
class SyncDQN(QAgent):
    """Double Q-learning on the lambda returns of a batch of short rollouts. `td_lambda=1` gives n-step returns.

    It learns from the newest rollout, or with a `replay_capacity` above 0 from stored sequences. With
    `target_update_every=None` and `layer_norm` it is PQN.
    """

    learner = SyncDQNLearner
    annealing = OverBudget(1.0, 0.02, share=0.8)
    profiles: ClassVar[Profiles] = {
        "screen": {"learning_rate": 2.5e-4, "td_lambda": 0.65},
        # Without replay, only random moves keep showing the network the mistakes that it has learnt to avoid.
        "no replay": {"exploration": EpsilonGreedy(OverBudget(1.0, 0.4, share=0.1))},
    }

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 32
