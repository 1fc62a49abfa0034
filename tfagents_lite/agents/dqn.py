"""Deep Q-learning from replay (Mnih et al. 2015)."""

import dataclasses
from typing import Any

import keras

from tfagents_lite.agents.agent import Agent
from tfagents_lite.runners.exploration import EpsilonGreedy, ParameterNoise
from tfagents_lite.runners.off_policy import OffPolicySettings
from tfagents_lite.runners.q_learning import QLearner, QSettings, redefault
from tfagents_lite.schedules import Linear
from tfagents_lite.spaces import EnvSpaces


class QAgent(Agent):
    """The defaults that all Q-learning agents share."""

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        defaults = super()._defaults(env_spaces)
        if isinstance(self.settings.exploration, ParameterNoise):  # It makes one scale of noise suit all layers.
            defaults["layer_norm"] = True
        if env_spaces.has_screen:
            defaults |= {
                "exploration": EpsilonGreedy(Linear(1.0, 0.01, 1_000_000)),
                "priority_correction": Linear(0.4, 1.0, 10_000_000),
                "target_update_every": 8000,
                "warmup_steps": 20_000,
            }
        return defaults


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNSettings(QSettings, OffPolicySettings):
    n_step: int = redefault(OffPolicySettings, "n_step", 5)


@keras.saving.register_keras_serializable("tfagents_lite")
class DQN(QAgent):
    """Q-learning on n-step transitions from replay, with a Huber loss. It takes one Discrete action."""

    _settings_type = DQNSettings
    _learner_type = QLearner

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        atari = {"learning_rate": 1e-4, "batch_size": 32, "n_step": 3}
        return super()._defaults(env_spaces) | (atari if env_spaces.has_screen else {})

    def _default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 4
