"""An env's two spaces, and what follows from them."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Dict

from tfagents_lite.spaces.differences import difference
from tfagents_lite.spaces.images import image_axes, is_screen
from tfagents_lite.spaces.json_form import from_json, to_json
from tfagents_lite.spaces.nesting import check_usable, leaves

MASK_KEY, ACHIEVED, DESIRED = "action_mask", "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class EnvSpaces:
    """What an agent must know of an env to build its networks."""

    observation: Any
    action: Any
    time_limit: int | None = None
    is_atari: bool = field(default=False, compare=False)
    """Whether the env is one of ALE's games. It is not saved."""
    standardized: bool = field(default=True, compare=False)
    """Whether the policy standardises small images. If not, it scales them by their bounds, as it does screens."""
    game: str | None = field(default=None, compare=False)
    """Either "turns" or "parallel" for a game of several players. Like the next, it is not saved."""
    offers_mask: bool = field(default=False, compare=False)
    """Whether a game says which actions are legal."""
    inferred: tuple[str, ...] = field(default=(), compare=False)
    """Which of "observation" and "action" are only what a log's arrays suggest. The env's own may be wider."""

    def __post_init__(self) -> None:
        check_usable(self.observation, "observation")
        check_usable(self.action, "action")

    @property
    def has_image(self) -> bool:
        return any(image_axes(leaf.space) for leaf in leaves(self.observation))

    @property
    def has_screen(self) -> bool:
        return any(is_screen(leaf.space) for leaf in leaves(self.observation))

    @property
    def is_small(self) -> bool:
        """Whether an observation and an action together are at most 8 numbers."""
        return gym.spaces.flatdim(self.observation) + gym.spaces.flatdim(self.action) <= 8

    @property
    def has_many_joints(self) -> bool:
        """Whether an action is more than 4 numbers."""
        return gym.spaces.flatdim(self.action) > 4

    @property
    def mask_in_observation(self) -> bool:
        return isinstance(self.observation, Dict) and MASK_KEY in self.observation.spaces

    @property
    def has_goals(self) -> bool:
        """Whether observations are as Gymnasium-Robotics' goal envs give them."""
        return isinstance(self.observation, Dict) and {ACHIEVED, DESIRED} <= self.observation.spaces.keys()

    def check_matches(self, other: EnvSpaces, holder: str = "The env", owner: str = "this agent was built for") -> None:
        """Refuses `other` if it has a `difference` from these spaces."""
        for role in ("observation", "action"):
            ours, theirs = getattr(self, role), getattr(other, role)
            if found := difference(role, ours, theirs, self.standardized, role in self.inferred):
                ours, theirs = (textwrap.shorten(str(space), 200) for space in (ours, theirs))
                raise ValueError(f"{holder}'s {role} space is {theirs}, but {owner} {ours}: {found}.")

    def read_as(self, built_for: EnvSpaces | None, holder: str = "The env") -> EnvSpaces:
        """This env in the spaces of the agent that is to run on it, if that has any yet."""
        if built_for is None:
            return self
        built_for.check_matches(self, holder)
        return replace(built_for, time_limit=self.time_limit, is_atari=self.is_atari, game=self.game)

    def to_json(self) -> dict[str, Any]:
        spaces = {"observation": to_json(self.observation), "action": to_json(self.action)}
        return {**spaces, "time_limit": self.time_limit} | ({"inferred": list(self.inferred)} if self.inferred else {})

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> EnvSpaces:
        observation, action = from_json(description["observation"]), from_json(description["action"])
        return cls(observation, action, description["time_limit"], inferred=tuple(description.get("inferred", ())))
