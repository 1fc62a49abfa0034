"""What the Q-learning agents share: the network and its target, exploration, and the gradient step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.learning.exploration import EpsilonGreedy, Exploration
from tfagents_lite.learning.off_policy import OffPolicyLearner
from tfagents_lite.losses.q_learning import double_q_values, huber_loss, values_of
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.policy import Policy
from tfagents_lite.models.q_networks import QNetwork
from tfagents_lite.models.target import TargetNetwork
from tfagents_lite.replay.buffer import Transitions
from tfagents_lite.schedules import Linear, Schedule, scheduled
from tfagents_lite.settings import Settings, redefault, setting
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import PolicyInput, Trajectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class QSettings(Settings):
    activation: str = redefault(Settings, "activation", "relu")
    max_grad_norm: float | None = redefault(Settings, "max_grad_norm", 10.0)
    learning_rate_factor: float | Schedule = setting(1.0, scheduled(checks.number(0)))
    target_update_every: int | None = setting(500, checks.optional(checks.integer(0)))
    target_update_rate: float = setting(1.0, checks.share)
    double: bool = setting(True, checks.flag)
    dueling: bool = setting(True, checks.flag)
    layer_norm: bool = setting(True, checks.flag)
    prioritized: bool = setting(False, checks.flag)
    priority_exponent: float = setting(0.6, checks.number(0, 1))
    priority_correction: float | Schedule = setting(Linear(0.4, 1.0, 100_000), scheduled(checks.number(0, 1)))
    exploration: Any = setting(
        EpsilonGreedy(), checks.instance(Exploration, "rl.EpsilonGreedy(...) or rl.ParameterNoise(...)")
    )


class QLearner(OffPolicyLearner):
    """Regresses the value of each taken action on its target. Subclasses change `losses` or `improve`."""

    policy: QNetwork

    def __init__(self, settings: QSettings, env_spaces: EnvSpaces, context: Context) -> None:
        super().__init__(settings, context)
        if not isinstance(env_spaces.action, Discrete):
            able = "SAC, PPO or A2C" if isinstance(env_spaces.action, Box) else "PPO or A2C"
            raise ValueError(f"Q-learning needs one Discrete action, not {env_spaces.action}: use {able}.")
        encoder = settings.encoder or DefaultEncoder(env_spaces.observation)
        self.policy = self.make_network(
            env_spaces,
            Trunk(env_spaces.observation, encoder, settings.normalize_observations),
            hidden_units=settings.hidden_units,
            activation=settings.activation,
            masked=settings.action_mask,
            dueling=settings.dueling,
            layer_norm=settings.layer_norm,
            name="policy",
        )
        settings.exploration.setup(self.policy)
        self.target = TargetNetwork(self.policy.trainable_weights) if settings.target_update_every else None
        self.target_periods = self.add_weight(shape=(), dtype="int64", initializer="zeros", trainable=False)
        self.optimizer = self.make_optimizer(self.policy.trainable_weights, lambda: keras.optimizers.Adam(epsilon=1e-5))
        if settings.learning_rate_factor != 1 and not isinstance(self.optimizer.learning_rate, keras.Variable):
            raise ValueError("learning_rate_factor cannot scale an optimizer's own schedule: use one of them.")
        self.make_replay(settings.priority_exponent if settings.prioritized else None)

    def make_network(self, *args: Any, **kwargs: Any) -> QNetwork:
        return QNetwork(*args, **kwargs)

    def collector(self, num_envs: int) -> Policy:
        return self.settings.exploration.collector(self.policy, num_envs)

    def prepare(self) -> None:
        super().prepare()
        self.policy.epsilon.assign(self.context.now(self.settings.exploration.epsilon))

    def priority_correction(self) -> Any:
        return self.context.now(self.settings.priority_correction)

    def improve(self, newest: Trajectory) -> None:
        super().improve(newest)
        self.refresh_target()

    def update(self, batch: Transitions, weights: tf.Tensor) -> tf.Tensor:
        lagged = self.lagged_outputs(batch.successor)
        targets = batch.reward[:, None] + batch.discount[:, None] * self.bootstrap(batch.successor, lagged)
        return self.gradient_step(
            batch.inputs,
            batch.action,
            targets,
            weights,
            lambda outputs, taken: self.losses(taken, targets) + self.other_losses(outputs, batch, lagged),
        )

    def losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """`[N]`, from the `[N, quantiles]` of the taken actions and of their targets."""
        return huber_loss(taken[:, 0], targets[:, 0])

    def other_losses(self, outputs: tf.Tensor, batch: Transitions, lagged: tf.Tensor) -> Any:
        """`[N]`, for a network with extra outputs. `lagged` is the target network's, at the successors."""
        return 0.0

    def lagged_outputs(self, inputs: PolicyInput) -> tf.Tensor:
        if not self.target:
            return self.policy.outputs(inputs)
        with self.target.applied():
            return self.policy.outputs(inputs)

    def bootstrap(self, successor: PolicyInput, lagged: tf.Tensor) -> tf.Tensor:
        """`[N, quantiles]`: the target network's view of each successor's best legal action."""
        policy = self.policy
        selector = policy.outputs(successor) if self.settings.double and self.target else lagged
        return double_q_values(policy.q_values(selector), policy.quantiles(lagged), successor.action_mask)

    def gradient_step(
        self,
        inputs: PolicyInput,
        action: tf.Tensor,
        targets: tf.Tensor,
        weights: tf.Tensor,
        losses: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    ) -> tf.Tensor:
        """Minimises the weighted mean of `losses(outputs, taken quantiles)`. Returns each row's TD error."""
        policy, values = self.policy, []

        def loss() -> tf.Tensor:
            outputs = policy.outputs(inputs)
            taken = values_of(policy.quantiles(outputs), action)
            values.append(tf.reduce_mean(taken, axis=1))
            return tf.reduce_mean(weights * losses(outputs, taken))

        self.context.log(loss=self.minimize(loss, policy.trainable_weights, self.optimizer))
        self.context.log(q_value=tf.reduce_mean(values[0]), epsilon=policy.epsilon.value)
        self.settings.exploration.adapt(policy, inputs, self.context, self.optimizer.iterations.value)
        return tf.reduce_mean(targets, axis=1) - values[0]

    def rate_factor(self) -> float | Schedule:
        return self.settings.learning_rate_factor

    def refresh_target(self) -> None:
        """One update for every `target_update_every` env steps, even where a rollout spans several."""
        if not (target := self.target):
            return
        periods, rate = self.context.env_steps // self.settings.target_update_every, self.settings.target_update_rate
        passed = tf.cast(periods - self.target_periods.value, tf.float32)
        self.target_periods.assign(periods)
        graph.when(passed > 0, lambda: target.update(None if rate == 1 else 1 - (1 - rate) ** passed))
