"""What an agent declares that it can take. Refusals and the shared tests both read this."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Box, Discrete

import tfagents_lite
from tfagents_lite import checks
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces

_NEEDS = {"any": "", "discrete": "one Discrete action", "box": "Box actions"}
_NEEDS["discrete or box"] = "one Discrete action or Box actions"


@dataclasses.dataclass(frozen=True)
class Supports:
    """Every agent takes every observation space, and every option that it does not refuse here.

    Args:
        actions: "any", "discrete" (one Discrete space), "box" (Box spaces, which may be nested) or "discrete or box".
        refuses: for each argument that must stay off, the reason.
        learns_from: "env"; "env or log", if it is safe where no action can be tried out; or "log, then env".
        candidates: whether its networks can score the items of a list.
        one_step: whether it seeks each step's own reward alone. It then needs no next observation, and takes slates.
    """

    actions: str = "any"
    refuses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    learns_from: str = "env"
    candidates: bool = False
    one_step: bool = False

    def __post_init__(self) -> None:
        checks.one_of(*_NEEDS)("actions", self.actions)
        checks.one_of("env", "env or log", "log, then env")("learns_from", self.learns_from)

    @property
    def clones(self) -> bool:
        """Whether it copies a log's actions, and so starts from one and needs no rewards there."""
        return self.learns_from == "log, then env"

    def takes(self, action_space: Any) -> bool:
        is_box = all(isinstance(leaf.space, Box) for leaf in spaces.leaves(action_space))
        kind = "box" if is_box else "discrete" if isinstance(action_space, Discrete) else "any"
        return self.actions == "any" or kind in self.actions

    def check_actions(self, agent: str, env_spaces: EnvSpaces, on_log: bool) -> None:
        action_space = env_spaces.action
        if env_spaces.picks and self.one_step:
            return
        if env_spaces.picks and not self.takes(action_space):
            use = "IQL or BC" if on_log else "PPO or A2C"
            raise ValueError(f"{agent} has one value for each item, and a slate is more than its items: use {use}.")
        if not self.takes(action_space):
            able = [x for x in tfagents_lite._ALGORITHMS if getattr(tfagents_lite, x).supports.takes(action_space)]
            able = ["IQL", "BC"] if on_log else able
            raise ValueError(f"{agent} needs {_NEEDS[self.actions]}, not {action_space}: use {', '.join(able[:3])}.")

    def check_log(self, agent: str, settings: Any, has_rewards: bool, has_catalogue: bool = False) -> None:
        if self.learns_from == "env":
            raise ValueError(
                f"{agent} is unsafe on a log: it would rate actions that the log never shows, and nothing would "
                "correct it. Use rl.IQL, or rl.BC to copy the logged actions."
            )
        if has_catalogue and not self.candidates:
            raise ValueError(f"{agent} cannot take a catalogue, since it does not score items: use rl.IQL or rl.CQL.")
        for option in ("intrinsic", "auxiliary", "hindsight", "constraints"):
            if settings.as_dict().get(option):
                raise ValueError(f"{option} belongs to learning in an env: leave it out to learn from a log.")
        if not has_rewards and not self.clones:
            raise ValueError(f"{agent} needs rewards, and this log has none: name them with reward=..., or use rl.BC.")

    def check_options(self, agent: str, settings: Any) -> None:
        if settings.candidates is not None and not self.candidates:
            raise ValueError(
                f"{agent} cannot take candidates, since it does not score the items of a list: use PPO, DQN or IQL. "
                "For a list that the action does not pick from, pass sets=[...]."
            )
        for option, reason in self.refuses.items():
            if settings.as_dict()[option]:
                raise ValueError(f"{agent} cannot take {option}, since {reason}.")
