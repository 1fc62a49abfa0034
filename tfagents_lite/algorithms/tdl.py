"""Target distribution learning (Zhang, Li and Li 2019, arXiv 1905.11041)."""

from typing import ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.agents.supports import Supports
from tfagents_lite.algorithms.actor_critic import ActorCriticLearner, ActorCriticSettings
from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution, join
from tfagents_lite.learning.minibatches import for_each_filled_minibatch
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.policy import direct_shifts, es_shifts, std_factors
from tfagents_lite.schedules import Schedule, scheduled

LEAST_STD, GREATEST_STD = 1e-4, 1e2
"""Much below the first, float32 cannot tell an action from its mean."""


class TDLSettings(ActorCriticSettings):
    rollout_size: int = 2048
    targets: str = setting("direct", checks.one_of("direct", "es"))
    max_kl: float | Schedule = setting(0.5, scheduled(checks.positive))
    es_step: float | Schedule = setting(1.0, scheduled(checks.positive))
    initial_std: float = 0.5
    update_epochs: int = setting(10, checks.integer())
    batch_size: int = setting(256, checks.integer(1, 10**7))


class TDLLearner(ActorCriticLearner):
    settings_type = TDLSettings
    trains_std = False

    def setup(self) -> None:
        super().setup()
        # Without a time limit an episode may never end.
        self.whole_episodes = self.env_spaces.time_limit is not None

    def tolerates_lag(self) -> bool:
        return False

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        steps = batch.folded()
        # The policy has not changed since it acted, so this gives back the means and the noise of the rollout.
        means, std = self._distribution(steps).outputs, tf.exp(self.policy.log_std)
        noise = (join(self.policy.codec.split(steps.action)) - means) / std
        if self.settings.targets == "es":
            shifts = es_shifts(noise, steps.extras["advantage"], self.settings.es_step)
        else:
            shifts = direct_shifts(noise, steps.extras["advantage"], self.settings.max_kl)
        return batch.with_extras(noise=noise, target_mean=means + std * shifts)

    def policy_loss(self, distribution: ActionDistribution, steps: Batch) -> tf.Tensor:
        # In units of the std, so that the gradient does not fade as the std shrinks.
        errors = (distribution.outputs - steps.extras["target_mean"]) / tf.exp(distribution.log_std)
        return tf.reduce_mean(tf.square(errors))

    def update(self, batch: Batch) -> None:
        settings, steps = self.settings, batch.folded()
        before, regress = self._distribution(steps), graph.fuse(super().update, graph.suits_xla(self))
        sizes = {"epochs": settings.update_epochs, "batch_size": settings.batch_size}
        for_each_filled_minibatch(batch, regress, self.context, **sizes, sequences=bool(settings.memory))
        std = tf.exp(before.log_std) * std_factors(steps.extras["noise"], steps.extras["advantage"])
        std = tf.clip_by_value(std, LEAST_STD, GREATEST_STD)
        if self.policy.trainable:
            self.policy.log_std.assign(tf.math.log(std))
        self.log(kl=tf.reduce_mean(before.kl_divergence(self._distribution(steps))), std=tf.reduce_mean(std))

    def _distribution(self, steps: Batch) -> ActionDistribution:
        return self.policy.distribution(self.policy.features(steps.inputs), steps.inputs)


@keras.saving.register_keras_serializable("tfagents_lite")
class TDL(Agent):
    """A Gaussian policy whose mean is regressed on fixed targets, with no likelihood ratio. For Box actions.

    `targets` is "direct" (toward good actions and away from bad ones, each within `max_kl` of the old policy)
    or "es" (`es_step` of the way to good actions). On an env with a time limit it collects whole episodes,
    and `append_time` is on by default.
    """

    learner = TDLLearner
    supports = Supports(actions="box", refuses={"entropy_weight": "its std takes no gradient: use PPO"})
    profiles: ClassVar[Profiles] = {"time limit": {"append_time": True}}
