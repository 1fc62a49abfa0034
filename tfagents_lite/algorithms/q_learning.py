"""What the Q-learning agents share: the network and its target, exploration, and the loss."""

from contextlib import nullcontext
from typing import Any, ClassVar

import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import MANY_ACTIONS, Profiles, Task
from tfagents_lite.agents.supports import Supports
from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import fold_batch
from tfagents_lite.learning.exploration import EpsilonGreedy, Exploration, ParameterNoise
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.settings import StoreSettings, setting
from tfagents_lite.losses.q_learning import (
    double_q_values,
    huber_weights,
    noise_weights,
    roughness_loss,
    squared_loss,
    values_of,
)
from tfagents_lite.models.policy import Policy
from tfagents_lite.models.q_networks import QNetwork
from tfagents_lite.models.target_network import TargetNetwork
from tfagents_lite.schedules import OverBudget

_MOST_HUBER_STEPS = 50_000
_BRIEF_EXPLORATION = EpsilonGreedy(OverBudget(1.0, 0.01, share=0.1))


class QSettings(StoreSettings):
    activation: str = "relu"
    max_grad_norm: float | None = 10.0
    target_update_every: int | None = setting(500, checks.optional(checks.integer(0)))
    target_update_rate: float = setting(1.0, checks.share)
    double: bool = setting(True, checks.flag)
    dueling: bool = setting(True, checks.flag)
    layer_norm: bool = setting(True, checks.flag)
    noisy: bool = setting(False, checks.flag)
    exploration: Any = setting(
        EpsilonGreedy(), checks.instance(Exploration, "rl.EpsilonGreedy(...) or rl.ParameterNoise(...)")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noisy and isinstance(self.exploration, ParameterNoise):
            raise ValueError("noisy=True and ParameterNoise both perturb the weights: use one of them.")


class QLearner(Learner):
    """Regresses the value of each taken action, for each reward stream, on its target."""

    policy: QNetwork

    def setup(self) -> None:
        self.policy = policy = self.make_network()
        self.settings.exploration.setup(policy)
        self.target = TargetNetwork(policy.target_layers()) if self.settings.target_update_every else None
        self.target_periods = self.add_weight((), "zeros", "int64", trainable=False, name="target_periods")

    def make_network(self) -> QNetwork:
        return QNetwork(self.torso, self.settings, self.streams.given_weights)

    def collector(self, num_envs: int) -> Policy:
        return self.settings.exploration.collector(self.policy, num_envs)

    def online_refusals(self) -> dict[str, Any]:
        has_noise = isinstance(self.settings.exploration, ParameterNoise)
        reason = has_noise and "it needs a fixed number of envs: use noisy=True"
        return super().online_refusals() | {"ParameterNoise": reason}

    def prepare(self, batch: Batch) -> Batch:
        return batch.with_extras(**self.targets(batch, self.target_outputs(batch)))

    def targets(self, batch: Batch, target_outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"target": batch.targets(self.bootstrap(batch, target_outputs))}

    def target_outputs(self, batch: Batch) -> tf.Tensor:
        """The target network's outputs for each step's successor."""
        with self.target.applied() if self.target else nullcontext():
            return self.outputs(self.torso.encode_successors(batch))

    def outputs(self, features: tf.Tensor) -> tf.Tensor:
        """With `noisy`, under noise that is drawn anew for each call."""
        policy = self.policy
        noise = policy.sigmas and self.context.uniform([1, policy.layer_noise_size])
        return policy.outputs(features, policy.noisy_head(noise) if policy.sigmas else ())

    def bootstrap(self, batch: Batch, target_outputs: tf.Tensor) -> tf.Tensor:
        """`[N, streams, quantiles]`: the target network's view of each successor's best legal action."""
        policy, double = self.policy, self.settings.double and self.target
        selector = self.outputs(self.torso.encode_successors(batch)) if double else target_outputs
        mask = policy.legal(fold_batch(batch.successor))
        return double_q_values(policy.scores(selector), policy.quantiles(target_outputs), mask)

    def loss(self, batch: Batch) -> tf.Tensor:
        outputs = self.outputs(self.torso.encode(batch, training=True))
        return batch.mean(self.step_losses(outputs, batch.folded()))

    def step_losses(self, outputs: tf.Tensor, steps: Batch) -> tf.Tensor:
        """`[N]`, from the network's outputs for folded steps."""
        taken, targets = values_of(self.policy.quantiles(outputs), steps.action), steps.extras["target"]
        values, means = self.policy.mean(taken), self.policy.mean(targets)
        self.note(td_error=self.streams.mix(tf.abs(means - values)))
        self.log(q_value=tf.reduce_mean(values[:, 0]) * self.policy.value_scale, epsilon=self.policy.epsilon.value)
        weights = self.step_weights(values, means, steps.valid)
        losses = tf.reduce_sum(weights * self.regression_losses(taken, targets), axis=1)
        count = len(self.streams.constraints)
        if count and self.policy.actions > MANY_ACTIONS and not self.policy.has_candidates:
            # A rare cost at a high price leaves noise in each action's value, which the greedy choice would chase.
            errors = tf.where(steps.valid[:, None], means - values, 0.0)
            losses += roughness_loss(self.policy.q_values(outputs)[..., -count:], errors[:, -count:])
        return losses

    def step_weights(self, values: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor) -> Any:
        """At first they discount rare, large errors. An agent that fears a crash from the start never tries to land."""
        is_early = self.context.env_steps < tf.minimum(self.context.budget // 2, _MOST_HUBER_STEPS)
        return tf.where(is_early, huber_weights(values, targets), noise_weights(values, targets, valid))

    def regression_losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """`[N, streams]`, from two `[N, streams, quantiles]`."""
        return squared_loss(taken[..., 0], targets[..., 0])

    def update(self, batch: Batch) -> None:
        super().update(batch)
        self.settings.exploration.adapt(self, batch)

    def between_rollouts(self) -> None:
        self.policy.epsilon.assign(self.context.now(self.settings.exploration.epsilon, "epsilon"))
        if not (target := self.target):
            return
        # One update for every `target_update_every` env steps, even where a rollout spans several.
        periods, rate = self.context.env_steps // self.settings.target_update_every, self.settings.target_update_rate
        passed = tf.cast(periods - self.target_periods.value, tf.float32)
        copies = self.settings.given.target_update_rate == 1
        self.target_periods.assign(periods)
        graph.when(passed > 0, lambda: target.update(None if copies else 1 - (1 - rate) ** passed))


def _norm_for_parameter_noise(task: Task) -> dict[str, Any]:
    # The norm makes one scale of noise suit all layers.
    return {"layer_norm": isinstance(task.settings.exploration, ParameterNoise)}


class QAgent(Agent):
    """The defaults that all Q-learning agents share."""

    supports = Supports(actions="discrete", candidates=True)
    # At a constant rate the greedy policy keeps losing what it has learnt.
    annealing = OverBudget(1.0, 0.05, share=0.8)
    profiles: ClassVar[Profiles] = {
        "no hidden layer": _norm_for_parameter_noise,
        "screen": {"exploration": _BRIEF_EXPLORATION},
        "candidates": {"hidden_units": (64,)},  # The head runs on every item, after the lists' own network.
        "noisy": {"exploration": _BRIEF_EXPLORATION},
        "atari": {"learning_rate_factor": 1.0, "target_update_every": 8000, "warmup_steps": 20_000},
    }
