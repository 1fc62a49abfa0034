"""What an agent declares that it can take. Refusals and the shared tests both read this."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Box, Discrete

import tfagents_lite
from tfagents_lite import checks, spaces

_NEEDS = {"any": "", "discrete": "one Discrete action", "box": "Box actions"}


@dataclasses.dataclass(frozen=True)
class Supports:
    """Every agent takes every observation space, and every option that it does not refuse here.

    Args:
        actions: "any", "discrete" (one Discrete space) or "box" (Box spaces, which may be nested).
        refuses: for each argument that must stay off, the reason.
    """

    actions: str = "any"
    refuses: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.one_of(*_NEEDS)("actions", self.actions)

    def takes(self, action_space: Any) -> bool:
        if self.actions == "box":
            return all(isinstance(leaf.space, Box) for leaf in spaces.leaves(action_space))
        return self.actions == "any" or isinstance(action_space, Discrete)

    def check_actions(self, agent: str, action_space: Any) -> None:
        if not self.takes(action_space):
            able = [x for x in tfagents_lite._ALGORITHMS if getattr(tfagents_lite, x).supports.takes(action_space)]
            raise ValueError(f"{agent} needs {_NEEDS[self.actions]}, not {action_space}: use {', '.join(able[:3])}.")

    def check_options(self, agent: str, settings: Any) -> None:
        for option, reason in self.refuses.items():
            if getattr(settings, option):
                raise ValueError(f"{agent} cannot take {option}, since {reason}.")
