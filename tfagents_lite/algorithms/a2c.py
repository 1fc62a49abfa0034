"""Synchronous advantage actor-critic (Mnih et al. 2016)."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.algorithms.actor_critic import ActorCriticAgent, ActorCriticLearner, ActorCriticSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.policy import policy_gradient_loss


class A2CSettings(ActorCriticSettings):
    rollout_size: int = 128
    returns: str = setting("gae", checks.one_of("gae", "n_step", "td", "q", "monte_carlo"))


class A2CLearner(ActorCriticLearner):
    settings_type = A2CSettings

    def setup(self) -> None:
        super().setup()
        self.whole_episodes = self.settings.returns == "monte_carlo"

    def trace_decay(self) -> Any:
        decays = {"gae": self.settings.gae_lambda, "n_step": 1.0, "monte_carlo": 1.0, "td": 0.0, "q": 0.0}
        return decays[self.settings.returns]

    def policy_weights(self, batch: Batch) -> tf.Tensor:
        if self.settings.returns == "q":  # No baseline.
            return self.streams.mix(batch.extras["target"])
        return batch.extras["advantage"] * batch.extras.get("importance", 1.0)

    def policy_loss(self, distribution: ActionDistribution, steps: Batch) -> tf.Tensor:
        return policy_gradient_loss(distribution.log_prob(steps.action), self.policy_weights(steps))


@keras.saving.register_keras_serializable("tfagents_lite")
class A2C(ActorCriticAgent):
    """One policy-gradient step on each short rollout.

    `returns` chooses what weights the gradient: "gae", "n_step", "td" (the one-step advantage), "q" (the
    one-step return, with no baseline) or "monte_carlo" (whole episodes, less the baseline).
    """

    learner = A2CLearner
    profiles: ClassVar[Profiles] = {"screen": {"learning_rate": 7e-4}, "compact cnn": {"cnn": "compact"}}
