"""Deep Q-learning from replay (Mnih et al. 2015)."""

import dataclasses
from typing import Any, ClassVar

import keras

from tfagents_lite.agents.agent import Agent
from tfagents_lite.algorithms.q_learning import QLearner, QSettings
from tfagents_lite.learning.exploration import EpsilonGreedy, ParameterNoise
from tfagents_lite.learning.off_policy import OffPolicySettings
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import redefault
from tfagents_lite.spaces import EnvSpaces


class QAgent(Agent):
    """The defaults that all Q-learning agents share."""

    _annealing: ClassVar[Linear]
    """The default `learning_rate_factor`. At a constant rate the greedy policy keeps losing what it has learnt."""

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        defaults, given = super()._defaults(env_spaces), self._life.arguments
        if not env_spaces.has_screen and "learning_rate" not in given:
            defaults["learning_rate_factor"] = self._annealing
        # Parameter noise needs the norm, which makes one scale of noise suit all layers.
        if not given.get("hidden_units", not env_spaces.has_screen):
            defaults["layer_norm"] = isinstance(self.settings.exploration, ParameterNoise)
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
    replay_capacity: int = redefault(OffPolicySettings, "replay_capacity", 200_000)
    train_every: int = redefault(OffPolicySettings, "train_every", 8)


@keras.saving.register_keras_serializable("tfagents_lite")
class DQN(QAgent):
    """Q-learning on n-step transitions from replay, with a Huber loss. It takes one Discrete action."""

    _settings_type = DQNSettings
    _learner_type = QLearner
    _annealing = Linear(1.0, 0.05, 120_000)

    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        atari = {"learning_rate": 1e-4, "batch_size": 32, "n_step": 3, "train_every": 4, "replay_capacity": 100_000}
        return super()._defaults(env_spaces) | (atari if env_spaces.has_screen else {})
