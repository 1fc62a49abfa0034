"""What A2C, PPO and TDL share: the networks, the advantages, and the loss around the policy's own."""

import math
from typing import Any, ClassVar

import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.agents.supports import Supports
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Rollout
from tfagents_lite.envs.host.info_metrics import LOST_LIFE
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.settings import Settings, setting
from tfagents_lite.losses.value import explained_variance, value_loss
from tfagents_lite.models.actor_critic import ActorCritic
from tfagents_lite.runners.returns import with_advantages
from tfagents_lite.schedules import Schedule, scheduled


class ActorCriticSettings(Settings):
    gae_lambda: float = setting(0.95, checks.number(0, 1))
    entropy_weight: float | Schedule = setting(0.0, scheduled(checks.number(0)))
    value_weight: float = setting(0.5, checks.number(0))
    append_time: bool = setting(False, checks.flag)
    episodic_life: bool = setting(False, checks.flag)
    initial_std: float = setting(1.0, checks.number(1e-4, 1e2))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.episodic_life and self.memory:
            raise ValueError("episodic_life would clear the memory in training, but not in play: use one of them.")


class ActorCriticLearner(Learner):
    """A subclass writes `policy_loss`."""

    policy: ActorCritic
    trains_std = learns_as_taken = True

    def setup(self) -> None:
        settings = self.settings
        if settings.append_time and not self.env_spaces.time_limit:
            raise ValueError("append_time=True needs an env with a time limit: use gymnasium.wrappers.TimeLimit.")
        self.policy = ActorCritic(
            self.torso, settings.activation, self.streams.count, settings.append_time, self.trains_std
        )
        if size := self.policy.codec.continuous_size:
            self.policy.log_std.assign(tf.fill([size], math.log(settings.initial_std)))

    def endings(self, rollout: Rollout) -> tf.Tensor:
        steps, endings = rollout.trajectory, rollout.trajectory.terminated
        if self.settings.append_time:  # The critic sees the limit coming, so the limit is a real ending.
            endings |= steps.successor.elapsed >= self.env_spaces.time_limit
        if LOST_LIFE in steps.extras:
            endings |= steps.extras[LOST_LIFE] > 0
        return endings

    def tolerates_lag(self) -> bool:
        return not self.whole_episodes

    def trace_decay(self) -> Any:
        return self.settings.gae_lambda

    def prepare(self, batch: Batch) -> Batch:
        batch = with_advantages(batch, self.acting_policy(), self.streams, self.trace_decay())
        if self.guide:  # While that acts alone, only the critic has anything to learn.
            batch.extras["advantage"] *= tf.sign(self.guide.freedom.value)
        self.log(explained_variance=explained_variance(batch.extras["value"][..., 0], batch.extras["target"][..., 0]))
        return batch

    def loss(self, batch: Batch) -> tf.Tensor:
        # Not `training`: Dropout and batch statistics would make the trained policy differ from the one that acted.
        features, steps, settings = self.torso.encode(batch), batch.folded(), self.settings
        distribution = self.acting_policy().distribution(features, steps.inputs)
        values, targets = self.policy.values(features, steps.inputs), steps.extras["target"]
        actor_loss, entropy = self.policy_loss(distribution, steps), tf.reduce_mean(distribution.entropy())
        critic_losses = [value_loss(values[:, head], targets[:, head]) for head in range(self.streams.count)]
        names = ["value_loss", *(f"{name}_value_loss" for name in self.streams.names[1:])]
        self.log(policy_loss=actor_loss, entropy=entropy, **dict(zip(names, critic_losses, strict=True)))
        return actor_loss + settings.value_weight * tf.add_n(critic_losses) - settings.entropy_weight * entropy

    def policy_loss(self, distribution: ActionDistribution, steps: Batch) -> tf.Tensor:
        """A scalar, from the policy as it is now and the folded steps."""
        raise NotImplementedError


class ActorCriticAgent(Agent):
    """The defaults that A2C and PPO share."""

    supports = Supports(candidates=True)
    profiles: ClassVar[Profiles] = {
        "lists": {"activation": "relu"},
        "bonus": {"entropy_weight": 0.001},
        "screen": {"entropy_weight": 0.01},
    }

    @property
    def takes_guide(self) -> bool:
        return self.seeks_env_reward and not self.learner.whole_episodes

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        if env_spaces.has_screen:
            return 16  # Convolutions take less time for each of many screens.
        # An LSTM trains faster on many short sequences than on a few long ones, and a bonus explores wider.
        wide = self.settings.memory or self.settings.has_bonus
        # Each step of a network for lists has a high fixed cost, which more envs share.
        return 32 if wide or env_spaces.lists else super().default_num_envs(env_spaces)
