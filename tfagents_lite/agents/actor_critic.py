"""The defaults that A2C and PPO share."""

from typing import Any

from tfagents_lite.agents.agent import Agent
from tfagents_lite.spaces import EnvSpaces


class ActorCriticAgent(Agent):
    def _defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        defaults = super()._defaults(env_spaces)
        if env_spaces.has_screen:
            defaults |= {"entropy_weight": 0.01, "normalize_rewards": False, "memory_units": 256}
        return defaults
