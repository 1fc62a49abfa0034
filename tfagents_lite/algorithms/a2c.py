"""Synchronous advantage actor-critic (Mnih et al. 2016)."""

import dataclasses
from typing import Any

import keras

from tfagents_lite import checks
from tfagents_lite.algorithms.actor_critic import ActorCriticAgent
from tfagents_lite.algorithms.policy_gradient import ActorCriticLearner, ActorCriticSettings
from tfagents_lite.losses.policy import policy_gradient_loss
from tfagents_lite.runners.returns import Batch
from tfagents_lite.settings import setting
from tfagents_lite.spaces import EnvSpaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class A2CSettings(ActorCriticSettings):
    returns: str = setting("gae", checks.one_of("gae", "n_step", "td", "q", "monte_carlo"))


class A2CLearner(ActorCriticLearner):
    rollout_size = 128

    @property
    def whole_episodes(self) -> bool:  # type: ignore[override]
        return self.settings.returns == "monte_carlo"

    def trace_decay(self) -> float:
        decays = {"gae": self.settings.gae_lambda, "n_step": 1.0, "monte_carlo": 1.0, "td": 0.0, "q": 0.0}
        return decays[self.settings.returns]

    def policy_weights(self, batch: Batch) -> Any:
        if self.settings.returns == "q":  # No baseline.
            return sum(stream.weight * batch.target[..., head] for head, stream in enumerate(self.streams))
        return batch.advantage

    def improve(self, batch: Batch) -> None:
        self.gradient_step(batch, lambda log_probs, flat: policy_gradient_loss(log_probs, self.policy_weights(flat)))


@keras.saving.register_keras_serializable("tfagents_lite")
class A2C(ActorCriticAgent):
    """One policy-gradient step on each short rollout.

    `returns` chooses what weights the gradient: "gae", "n_step", "td" (the one-step advantage), "q" (the
    one-step return, with no baseline) or "monte_carlo" (whole episodes, less the baseline).
    """

    _settings_type = A2CSettings
    _learner_type = A2CLearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        return ({"learning_rate": 7e-4} if env_spaces.has_screen else {}) | super()._defaults(env_spaces)
