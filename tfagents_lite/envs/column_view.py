"""An env seen through a log's columns, so that an agent that learnt from a table can be scored and trained in it."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.columns import Columns, lay_out, places_in
from tfagents_lite.core.space_differences import difference
from tfagents_lite.envs.ids import find_spec


def in_columns(env: Any, columns: Columns | None) -> Any:
    """Takes whatever `fit` does. Vector envs, in-graph envs and envs with the log's own spaces stay as they are."""
    if columns is None:
        return env
    if isinstance(env, str):
        env = functools.partial(gym.make, find_spec(env), disable_env_checker=True)
    if isinstance(env, gym.Env):
        own = columns.env_spaces
        pairs = ("observation", own.observation, env.observation_space), ("action", own.action, env.action_space)
        return ColumnView(env, columns) if any(difference(*pair) for pair in pairs) else env
    return functools.partial(_made_in_columns, env, columns) if callable(env) else env


def _made_in_columns(make: Any, columns: Columns) -> Any:
    return in_columns(make(), columns)


def _as_the_env_takes(actions: np.ndarray, space: Any) -> np.ndarray:
    """A log may hold actions from before the env clipped them."""
    return (actions.clip(space.low, space.high) if isinstance(space, gym.spaces.Box) else actions).astype(space.dtype)


class ColumnView(gym.Wrapper):
    """The columns stand for the env's numbers: those of a Dict by name, and any others in the order they were named."""

    def __init__(self, env: gym.Env, columns: Columns) -> None:
        if columns.catalogue:
            raise ValueError(
                "This agent chooses from a catalogue, of which an env knows nothing. Judge it with rl.estimate_value, "
                "and go on with online() or another log."
            )
        super().__init__(env)
        self.observation_space, self.action_space = columns.env_spaces.observation, columns.env_spaces.action
        self._columns, self._places = columns, places_in(env.observation_space, columns.state, "observation")
        places_in(env.action_space, columns.action, "action")

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return self.row(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(self.env_action(action))
        return self.row(observation), *rest

    def env_action(self, action: Any) -> Any:
        space, columns = self.env.action_space, self._columns
        by_name = {name: values[None] for name, values in columns.unpack_actions(action).items()}
        batch = lay_out(columns.action, by_name, space, "action")
        batch = spaces.map_leaves(lambda leaf: _as_the_env_takes(leaf.pick(batch), leaf.space), space)
        return spaces.map_leaves(lambda leaf: spaces.row(leaf, batch, 0), space)

    def row(self, observation: Any) -> dict[str, Any]:
        return {
            column.name: column.from_env(value, first)
            for leaf, placed in self._places
            for (column, first), value in zip(placed, np.ravel(leaf.pick(observation)), strict=True)
        }
