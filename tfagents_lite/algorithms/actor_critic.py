"""The defaults that A2C and PPO share."""

from typing import Any

from tfagents_lite.agents.agent import Agent
from tfagents_lite.spaces import EnvSpaces


class ActorCriticAgent(Agent):
    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        defaults = super()._defaults(env_spaces)
        if env_spaces.has_screen:
            screen = {"entropy_weight": 0.01, "normalize_rewards": False, "memory_units": 256, "auxiliary_replay": 4096}
            return defaults | screen
        if self.settings.intrinsic:
            # Scaling would blow up the small costs that come before the first real reward.
            defaults |= {"normalize_rewards": False, "entropy_weight": 0.001}
        return defaults

    def _default_num_envs(self, env_spaces: EnvSpaces) -> int:
        # An LSTM trains faster on many short sequences than on a few long ones, and a bonus explores wider.
        wide = (self.settings.memory or self.settings.intrinsic) and not env_spaces.has_screen
        return 32 if wide else super()._default_num_envs(env_spaces)
