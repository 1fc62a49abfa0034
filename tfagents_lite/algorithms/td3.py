"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018). It uses only public names."""

from typing import Any, ClassVar

import gymnasium as gym
import keras
import tensorflow as tf

import tfagents_lite as rl


class TD3Settings(rl.ReplaySettings):
    """Noise is in units where the action's bounds are -1 and 1."""

    learning_rate: Any = 1e-3
    max_grad_norm: float | None = None
    hidden_units: tuple[int, ...] = (256, 256)
    activation: str = "relu"
    batch_size: int = 256
    train_every: int = 1
    correlated_noise: bool = True
    target_update_rate: float = rl.setting(0.01, rl.checks.share)
    policy_delay: int = rl.setting(2, rl.checks.integer())
    exploration_noise: float = rl.setting(0.1, rl.checks.number(0))
    target_noise: float = rl.setting(0.2, rl.checks.number(0))
    target_noise_clip: float = rl.setting(0.5, rl.checks.number(0))
    cloning_weight: float = rl.setting(3.0, rl.checks.number(0))
    action_modes: int = rl.setting(0, rl.checks.integer(0, 100))


class TD3Policy(rl.Policy):
    def __init__(self, torso: Any, settings: Any, streams: int) -> None:
        super().__init__(torso)
        units, activation, width = settings.hidden_units, settings.activation, self.codec.width
        self.squash, self.exploration_noise = rl.models.Squash(self.env_spaces.action), settings.exploration_noise
        self.actor = rl.models.mlp(torso.size, units, activation, width, gain=0.01, name="actor")
        self.critics = rl.models.Critics(torso.size + width, units, activation, streams)
        if settings.action_modes:
            self.modes = rl.models.ActionModes(self, settings)

    def act(self, features: tf.Tensor, offset: Any = 0.0) -> tf.Tensor:
        """The flat greedy action plus an offset, clipped to the bounds."""
        return self.codec.features(self.codec.from_flat(self.squash.forward(self.actor(features)) + offset))

    def choose(self, features: tf.Tensor, inputs: Any, noise: tf.Tensor | None) -> Any:
        greedy = self.act(features)
        action = greedy if noise is None else self.act(features, self.exploration_noise * rl.models.normal(noise))
        return self.codec.from_flat(action), {"value": self.critics.least(features, greedy)[:, 0] * self.value_scale}

    def sampling_distribution(self, features: tf.Tensor, inputs: Any) -> Any:
        log_std = tf.math.log(tf.fill([self.codec.width], float(self.exploration_noise)))
        return rl.models.ActionDistribution(self.codec, self.act(features), log_std)

    def action_values(self, features: tf.Tensor, inputs: Any, action: Any) -> tf.Tensor:
        return self.critics.least(features, self.codec.features(action))

    def value_outputs(self) -> Any:
        return self.critics.last_layers()


class TD3Learner(rl.Learner):
    settings_type = TD3Settings
    learns_as_taken = True

    def setup(self) -> None:
        self.policy = TD3Policy(self.torso, self.settings, self.streams.count)
        self.target = rl.models.TargetNetwork([self.torso, self.policy.actor, self.policy.critics])

    def optimized(self) -> dict[str, Any]:
        modes = [self.policy.modes] if self.policy.modes else []
        return {"main": [self.torso, self.policy.critics], "policy": [self.policy.actor, *modes]}

    def prepare(self, batch: rl.Batch) -> rl.Batch:
        policy, limit = self.policy, self.settings.target_noise_clip
        noise = rl.models.normal(self.context.uniform([batch.weight.shape.num_elements(), policy.codec.width]))
        smoothing = tf.clip_by_value(self.settings.target_noise * noise, -limit, limit)
        with self.target.applied():
            features = self.torso.encode_successors(batch)
            action = policy.act(features, smoothing)
            next_values = policy.critics.least(features, self.as_taken(action, batch.successor))
        return batch.with_extras(target=batch.targets(next_values))

    def loss(self, batch: rl.Batch) -> tf.Tensor:
        steps, features = batch.folded(), self.torso.encode(batch, training=True)
        twins = tf.stack(self.policy.critics.values(features, self.policy.codec.features(steps.action)))
        errors = steps.extras["target"] - twins
        self.note(td_error=tf.reduce_mean(tf.abs(errors), axis=[0, 2]))
        self.log(q_value=tf.reduce_mean(twins[..., 0]) * self.policy.value_scale)
        return batch.mean(tf.reduce_sum(tf.square(errors), axis=[0, 2]))

    def update(self, batch: rl.Batch) -> None:
        super().update(batch)
        self.every(self.settings.policy_delay, lambda: self.update_policy(batch))

    def learn_from_log(self, batch: rl.Batch) -> None:
        super().update(batch := self.prepare(batch))
        self.every(self.settings.policy_delay, lambda: self.update_policy(batch, self.cloning_loss))

    def update_policy(self, batch: rl.Batch, loss: Any = None) -> None:
        features = self.torso.encode(batch)
        self.minimize(lambda: (loss or self.policy_loss)(batch, features, self.policy.act(features)), "policy")
        self.target.update(self.settings.target_update_rate)

    def policy_loss(self, batch: rl.Batch, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        idle = self.policy.modes.idle() if self.policy.modes else 0.0
        values = self.policy.critics.values(features, self.as_taken(action, batch.inputs))[0]
        return idle - batch.mean(self.streams.mix(values))

    def cloning_loss(self, batch: rl.Batch, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """TD3+BC (Fujimoto and Gu 2021), with each term's slope scaled to 1, so that neither has units."""
        policy = self.policy
        with tf.GradientTape() as tape:
            tape.watch(action)
            value = -self.policy_loss(batch, features, action)
        slope = tf.stop_gradient(tape.gradient(value, action)) * action.shape[0]
        squared = tf.reduce_sum(tf.square(slope), axis=1)
        # No state is pulled harder than the usual one: the steepest are those where a wrong slope costs most.
        steepness = tf.sqrt(tf.maximum(squared, batch.mean(squared))) + 1e-20
        modes_loss, same_mode = policy.modes.fit_by_critic(policy, features, batch) if policy.modes else (0.0, 1.0)
        squares = tf.reduce_mean(tf.square(action - policy.codec.features(batch.folded().action)), axis=1)
        distance = batch.mean(same_mode * squares) / (tf.reduce_mean(same_mode) + 1e-6)
        self.log(distance_from_log=tf.sqrt(distance))
        cloning = self.settings.cloning_weight * action.shape[1] * tf.sqrt(distance + 1e-12)
        # Deep in the flat part of the squashing, the actor could never come back from a bound.
        overshoot = tf.nn.relu(tf.abs(policy.actor(features) - action) - 1.5)
        gain = batch.mean(tf.reduce_sum(action * slope, axis=1) / steepness)
        return cloning + tf.reduce_mean(tf.square(overshoot)) - gain + modes_loss


def _by_budget_and_action(task: Any) -> dict[str, Any]:
    # Above 1 the actor stays within the log's noise. The slope for several numbers is less sure than for one.
    cloning_weight = 1.15 if gym.spaces.flatdim(task.spaces.action) == 1 else 3.0
    return {"warmup_steps": min(max(task.budget // 12, 1000), 5000), "cloning_weight": cloning_weight}


@keras.saving.register_keras_serializable("tfagents_lite")
class TD3(rl.Agent):
    """A deterministic actor that climbs a critic, from replay. For Box actions.

    The critics' target is the lesser of two target critics at a noisy action. The actor and the target
    networks move at every `policy_delay`-th update. On a log, `cloning_weight` holds the actor near the logged actions.
    """

    learner = TD3Learner
    supports = rl.Supports(actions="box", learns_from="env or log")
    profiles: ClassVar[Any] = {
        "any": _by_budget_and_action,
        "screen": {"hidden_units": (256, 256)},
        "compact": {"replay_capacity": 1_000_000},
        "small": {"hidden_units": (64, 64), "target_update_rate": 0.02},
        "short guided": {"gradient_steps": 4, "warmup_steps": 500, "gamma": 0.97},
    }

    def default_num_envs(self, env_spaces: Any) -> int:
        return 1
