"""What A2C and PPO share: the networks, the reward streams, the auxiliary tasks and the gradient step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.learning.auxiliary import AuxiliaryTask, AuxiliaryTasks
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.streams import EnvReward, RewardStream, checked_rewards
from tfagents_lite.losses.value import explained_variance, value_loss
from tfagents_lite.models.actor_critic import ActorCritic
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.runners.returns import Batch, make_batch, real_endings
from tfagents_lite.schedules import Schedule, scheduled
from tfagents_lite.settings import Settings, setting
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Rollout, fold_batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(Settings):
    rollout_steps: int | None = setting(None, checks.optional(checks.integer()))
    gae_lambda: float = setting(0.95, checks.number(0, 1))
    entropy_weight: float | Schedule = setting(0.0, scheduled(checks.number(0)))
    value_weight: float = setting(0.5, checks.number(0))
    normalize_rewards: bool = setting(True, checks.flag)
    append_time: bool = setting(False, checks.flag)
    memory: str | None = setting(None, checks.one_of(None, "lstm"))
    memory_units: int = setting(64, checks.integer())
    previous_action_reward: bool = setting(False, checks.flag)
    intrinsic: Any = setting(None, checks.optional(checks.instance(RewardStream, "a stream such as rl.RND()")))
    auxiliary: tuple[Any, ...] = setting(
        (), checks.sequence(checks.instance(AuxiliaryTask, "a task such as rl.RewardPrediction()"))
    )
    auxiliary_replay: int = setting(8192, checks.integer())

    def __post_init__(self) -> None:
        if self.previous_action_reward and not self.memory:
            raise ValueError('previous_action_reward=True feeds the LSTM, so it needs memory="lstm".')


def unattached(part: Any) -> Any:
    """The part itself, or a fresh copy if another agent already uses it."""
    return type(part).from_config(part.get_config()) if hasattr(part, "context") else part


class ActorCriticLearner(Learner):
    """A subclass writes `improve`, in terms of `gradient_step`."""

    policy: ActorCritic
    rollout_size: int
    """The env steps in a rollout, over all envs, unless `rollout_steps` says otherwise."""

    def __init__(self, settings: ActorCriticSettings, env_spaces: EnvSpaces, context: Context) -> None:
        super().__init__(settings, context)
        if settings.append_time and not env_spaces.time_limit:
            raise ValueError("append_time=True needs an env with a time limit: use gymnasium.wrappers.TimeLimit.")
        self.streams = [self.main_stream(), *([unattached(settings.intrinsic)] if settings.intrinsic else [])]
        for stream in self.streams:
            stream.attach(env_spaces, context)
        # Memory and auxiliary tasks need shared features that can learn; otherwise vectors go straight in.
        shared_units = settings.hidden_units[:1] if settings.memory or settings.auxiliary else ()
        encoder = settings.encoder or DefaultEncoder(env_spaces.observation, shared_units, settings.activation)
        self.policy = ActorCritic(
            env_spaces,
            Trunk(env_spaces.observation, encoder, settings.normalize_observations),
            hidden_units=settings.hidden_units[0 if settings.encoder else len(shared_units) :],
            activation=settings.activation,
            masked=settings.action_mask,
            value_heads=len(self.streams),
            memory_units=settings.memory_units if settings.memory else 0,
            previous_action_reward=settings.previous_action_reward,
            append_time=settings.append_time,
            name="policy",
        )
        tasks = map(unattached, settings.auxiliary)  # Lazily, so that a task that is listed twice is copied.
        self.tasks = AuxiliaryTasks(tasks, self.policy, context, settings.gamma, settings.auxiliary_replay)
        self.optimizer = self.make_optimizer(self._trained(), lambda: keras.optimizers.Adam(epsilon=1e-5))

    def main_stream(self) -> RewardStream:
        return EnvReward(self.settings.gamma, self.settings.clip_rewards, self.settings.normalize_rewards)

    def trace_decay(self) -> float:
        return self.settings.gae_lambda

    def improve(self, batch: Batch) -> None:
        raise NotImplementedError

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        return self.settings.rollout_steps or max(self.rollout_size // num_envs, 8)

    def start(self, num_envs: int, steps: int) -> ActorCritic:
        columns = 1 if self.whole_episodes else num_envs
        for stream in self.streams:
            stream.start(columns)
        self.tasks.start(columns, steps)
        return self.policy

    def resume(self) -> None:
        self.tasks.resume()

    def replay_arrays(self) -> dict[str, np.ndarray]:
        return self.tasks.replay.arrays() if self.tasks.replay else {}

    def restore_replay(self, arrays: dict[str, np.ndarray]) -> None:
        if self.tasks.replay:
            self.tasks.replay.restore(arrays)

    def learn(self, rollout: Rollout) -> None:
        trajectory = rollout.trajectory
        rewards = [checked_rewards(stream, trajectory) for stream in self.streams]
        for bonus in rewards[1:]:
            self.context.log(intrinsic_reward=tf.reduce_mean(bonus))
        if isinstance(self.streams[0], EnvReward):
            self.policy.value_scale.assign(self.streams[0].scale())
        # Tasks see the reward that the first critic learns, before a scale that will have moved on.
        unscaled = rewards[0] * self.policy.value_scale
        self.tasks.observe(trajectory._replace(reward=unscaled, terminated=real_endings(self.policy, trajectory)))
        batch = make_batch(self.policy, rollout, self.streams, rewards, self.settings.gamma, self.trace_decay())
        self.context.log(explained_variance=explained_variance(batch.value[..., 0], batch.target[..., 0]))
        if warmup_steps := max(stream.warmup_steps for stream in self.streams):
            graph.when(self.context.env_steps > warmup_steps, lambda: self.improve(batch))
        else:
            self.improve(batch)
        # Last, so that the update sees observations as the rollout did.
        self.policy.trunk.preprocessor.update(fold_batch(trajectory.observation))

    def gradient_step(self, batch: Batch, policy_loss: Callable[[tf.Tensor, Batch], tf.Tensor]) -> None:
        """One step on sequences `[T, B, ...]`. `policy_loss` takes the new log-probabilities and the batch,
        both folded."""
        policy, settings, flat = self.policy, self.settings, fold_batch(batch)

        def total_loss() -> tf.Tensor:
            features = policy.unroll(batch.inputs)
            distribution, values = policy.distribution(features, flat.inputs), policy.values(features, flat.inputs)
            actor_loss = policy_loss(distribution.log_prob(flat.action), flat)
            entropy = tf.reduce_mean(distribution.entropy())
            critic_losses = [value_loss(values[:, head], flat.target[:, head]) for head in range(len(self.streams))]
            names = ["value_loss", "intrinsic_value_loss"]
            self.context.log(policy_loss=actor_loss, entropy=entropy, **dict(zip(names, critic_losses, strict=False)))
            loss = actor_loss + settings.value_weight * tf.add_n(critic_losses) + self.tasks.loss(policy)
            return loss - self.context.now(settings.entropy_weight) * entropy if settings.entropy_weight else loss

        self.context.log(loss=self.minimize(total_loss, self._trained(), self.optimizer))

    def _trained(self) -> list[Any]:
        return [*self.policy.trainable_weights, *self.tasks.trainable_weights]
