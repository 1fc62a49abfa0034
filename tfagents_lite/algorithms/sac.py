"""Soft actor-critic, with a learnt temperature (Haarnoja et al. 2018)."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import Profiles, Task
from tfagents_lite.agents.supports import Supports
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution, Squashed
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.minimizer import Adam
from tfagents_lite.learning.settings import ReplaySettings, setting
from tfagents_lite.models import Critics, Squash, TargetNetwork, mlp, normal
from tfagents_lite.models.policy import Choice, Policy
from tfagents_lite.models.torso import Torso
from tfagents_lite.schedules import Schedule, scheduled
from tfagents_lite.system.private import tfd

LOG_STD_BOUNDS = (-10.0, 2.0)


class SACSettings(ReplaySettings):
    learning_rate: float | Schedule | None = 1e-3
    max_grad_norm: float | None = None
    hidden_units: tuple[int, ...] = (256, 256)
    activation: str = "relu"
    batch_size: int = 256
    train_every: int = 1
    correlated_noise: bool = True
    target_update_rate: float = setting(0.01, checks.share)
    entropy_weight: float | Schedule | None = setting(None, checks.optional(scheduled(checks.number(0))))
    target_entropy: float | None = setting(None, checks.optional(checks.number()))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden_units:
            raise ValueError("SAC needs hidden_units: a critic with none is linear in the action.")
        if self.entropy_weight is not None and self.target_entropy is not None:
            raise ValueError("target_entropy steers a learnt entropy_weight: pass one or the other.")


class SoftActorCritic(Policy):
    """A squashed Normal actor and two critics. Actions here are flat samples `[N, codec.width]`.

    A critic's first `soft` outputs are the soft value, which counts the env's rewards and the entropy. Then comes
    the plain value of each reward stream, the first of which `estimates` reports.
    """

    def __init__(self, torso: Torso, settings: Any, streams: int, soft: int) -> None:
        super().__init__(torso)
        self.soft, self.squash = soft, Squash(self.env_spaces.action)
        self.make_networks(settings, streams)

    def make_networks(self, settings: Any, streams: int) -> None:
        size, units, activation, width = self.torso.size, settings.hidden_units, settings.activation, self.codec.width
        self.actor: Any = mlp(size, units, activation, 2 * width, gain=0.01, name="actor")
        self.critics: Any = Critics(size + width, units, activation, self.soft + streams)

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        mean, std = self._normal(features)
        greedy = self.squash.forward(mean)
        action = greedy if noise is None else self.squash.snapped(self.squash.forward(mean + std * normal(noise)))
        value = self.critics.least(features, greedy)[:, self.soft] * self.value_scale
        return Choice(self.codec.from_flat(action), {"value": value})

    def sampling_distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Squashed:
        mean, std = self._normal(features)
        return Squashed(ActionDistribution(self.codec, mean, tf.math.log(std)), self.squash)

    def sample(self, features: tf.Tensor, noise: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Actions made from uniform noise, and their log-probabilities `[N]`. Both are differentiable."""
        (mean, std), deviation = self._normal(features, training), normal(noise)
        raw = mean + std * deviation
        log_probs = tfd.Normal(0.0, 1.0).log_prob(deviation) - tf.math.log(std) - self.squash.log_slopes(raw)
        return self.squash.forward(raw), tf.reduce_sum(log_probs, axis=1)

    def action_values(self, features: tf.Tensor, inputs: PolicyInput, action: Nest) -> tf.Tensor:
        return self.critics.least(features, self.codec.features(action))[:, self.soft :]

    def value_outputs(self) -> Any:
        return self.critics.last_layers(self.soft + 1)

    def critic_outputs(self, features: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`[critics, N, soft]` and `[critics, N, streams]`."""
        outputs = tf.stack(self.critics.values(features, action))
        return outputs[..., : self.soft], outputs[..., self.soft :]

    def _normal(self, features: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        mean, log_std = tf.split(self.actor(features, training=training), 2, axis=1)
        return mean, tf.exp(tf.clip_by_value(log_std, *LOG_STD_BOUNDS))


class SACLearner(Learner):
    """The critics, the actor and the temperature each have their own loss, and all take one step together."""

    settings_type = SACSettings
    policy_type = SoftActorCritic
    policy: SoftActorCritic
    learns_as_taken = True

    def setup(self) -> None:
        self.policy = self.policy_type(self.torso, self.settings, self.streams.count, self.soft_outputs())
        self.target = TargetNetwork([self.torso, self.policy.critics])
        learnt = self.settings.entropy_weight is None
        self.log_temperature = self.add_weight((), "zeros", "float32", trainable=learnt, name="log_temperature")

    def default_optimizer(self) -> keras.Optimizer:
        return Adam()

    def prepare(self, batch: Batch) -> Batch:
        noise = self.context.uniform([2, batch.weight.shape.num_elements(), self.policy.codec.width])
        return batch.with_extras(**self.targets(batch, noise[0]), noise=noise[1])

    def targets(self, batch: Batch, noise: tf.Tensor) -> dict[str, tf.Tensor]:
        action, log_probs = self.policy.sample(self.torso.encode_successors(batch), noise)
        action = self.as_taken(action, batch.successor)
        with self.target.applied():
            soft, plain = self.policy.critic_outputs(self.torso.encode_successors(batch), action)
        soft = self.target_value(soft) - self.temperature() * log_probs[:, None]
        # The soft value is of the first stream.
        return {"soft_target": batch.targets(soft[:, None])[:, 0], "target": batch.targets(tf.reduce_min(plain, 0))}

    def loss(self, batch: Batch) -> tf.Tensor:
        policy, steps = self.policy, batch.folded()
        features, soft_targets = self.torso.encode(batch, training=True), steps.extras["soft_target"]
        soft, plain = policy.critic_outputs(features, policy.codec.features(steps.action))
        plain_losses = tf.reduce_sum(tf.square(steps.extras["target"] - plain), axis=[0, 2])
        critic_loss = batch.mean(self.soft_losses(soft, soft_targets) + plain_losses) / (1 + self.streams.count)
        errors = tf.reduce_mean(soft_targets, axis=1) - tf.reduce_mean(soft, axis=2)
        self.note(td_error=tf.reduce_mean(tf.abs(errors), axis=0))
        self.log(value_loss=critic_loss)
        return critic_loss + self.actor_loss(batch, tf.stop_gradient(features))

    def actor_loss(self, batch: Batch, features: tf.Tensor, unit: Any = 1.0) -> tf.Tensor:
        """With the temperature's loss. It does not reach the critics' weights."""
        policy, temperature = self.policy, self.temperature()
        action, log_probs = policy.sample(features, batch.folded().extras["noise"], training=True)
        action = self.as_taken(action, batch.inputs)
        with keras.StatelessScope([(x, tf.stop_gradient(x.value)) for x in policy.critics.weights]):
            soft, plain = policy.critic_outputs(features, action)
        values = tf.concat([self.actor_objective(soft)[:, None], tf.reduce_min(plain, axis=0)[:, 1:]], axis=1)
        actor_loss = batch.mean(temperature * log_probs - self.streams.mix(values)) / unit

        entropy, wanted = -tf.stop_gradient(tf.reduce_mean(log_probs)), self.settings.target_entropy
        self.log(policy_loss=actor_loss, entropy=entropy, entropy_weight=temperature * policy.value_scale)
        surplus = entropy - (self.usual_entropy() if wanted is None else wanted)
        return actor_loss + self.log_temperature * surplus

    def usual_entropy(self) -> float:
        return -self.policy.codec.width

    def update(self, batch: Batch) -> None:
        super().update(batch)
        self.target.update(self.settings.target_update_rate)

    def rescale_values(self, factor: tf.Tensor) -> None:
        super().rescale_values(factor)
        if self.log_temperature.trainable:  # It weighs entropy against those values.
            self.log_temperature.assign_add(tf.math.log(factor))

    def temperature(self) -> Any:
        """In the units that the critics learn in. A fixed `entropy_weight` is in the env's."""
        fixed = self.settings.entropy_weight
        return (
            tf.stop_gradient(tf.exp(self.log_temperature.value)) if fixed is None else fixed / self.policy.value_scale
        )

    # What TQC does otherwise. `soft` is `[critics, N, soft_outputs]`.

    def soft_outputs(self) -> int:
        return 1

    def target_value(self, soft: tf.Tensor) -> tf.Tensor:
        """`[N, any]`: the values to bootstrap from, low enough to offset the actor's search for errors."""
        return tf.reduce_min(soft, axis=0)

    def actor_objective(self, soft: tf.Tensor) -> tf.Tensor:
        """`[N]`: what the actor maximises."""
        return tf.reduce_min(soft, axis=0)[:, 0]

    def soft_losses(self, soft: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(targets - soft), axis=[0, 2])


def _long_warm_up(task: Task) -> dict[str, Any]:
    # It must be long enough to stumble on a rare reward.
    return {"warmup_steps": min(max(task.budget // 12, 1000), 5000)}


@keras.saving.register_keras_serializable("tfagents_lite")
class SAC(Agent):
    """An actor that maximises reward plus entropy under twin critics, from replay. For Box actions.

    `entropy_weight` is the temperature. By default it is learnt, so as to hold the policy's entropy at
    `target_entropy`, which is minus the number of action dimensions unless you set it.
    """

    learner = SACLearner
    supports = Supports(actions="box")
    profiles: ClassVar[Profiles] = {
        "any": _long_warm_up,
        "screen": {"hidden_units": (256, 256)},
        "compact": {"replay_capacity": 1_000_000},
        "many joints": {
            "correlated_noise": False
        },  # Long pushes turn a body on its back, and it learns to crawl there.
        "small": {"hidden_units": (64, 64), "target_update_rate": 0.02},
        # Few steps, all near the guide, cannot teach a far horizon.
        "short guided": {"gradient_steps": 4, "warmup_steps": 500, "gamma": 0.97},
    }

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 1
