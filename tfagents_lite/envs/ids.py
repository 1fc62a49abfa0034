"""What a Gymnasium id stands for now, and whether an in-graph env can stand in for it."""

import functools
import importlib.util
from contextlib import suppress
from typing import Any

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tfagents_lite import registration
from tfagents_lite.compiling import private
from tfagents_lite.envs.classic_control import TWINS
from tfagents_lite.envs.graph_env import GraphEnv


def find_spec(env_id: str) -> EnvSpec:
    gym.register_envs(ale_py)
    try:
        return private.find_spec(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = "" if ":" in env_id else f" If your own module registers it, write module:{env_id}."
        raise ValueError(f"Gymnasium has no env {env_id!r}: {error}{hint}") from None


def game_or_same(env: Any) -> Any:
    """For the id of a PettingZoo game, a function that makes it. Gymnasium's ids come first."""
    if not isinstance(env, str):
        return env
    try:
        find_spec(env)
    except ValueError:
        if maker := _game_maker(env):
            return maker
        raise
    return env


def _game_maker(env_id: str) -> Any:
    if not all(map(importlib.util.find_spec, ("pettingzoo", "pettingzoo.env_registry"))):
        return None
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for kind in ("parallel", "aec"):
        with suppress(PettingZooRegistryError):
            # `find_spec` has imported the module of a `module:id`.
            return functools.partial(pettingzoo.make, kind, pettingzoo.spec(kind, env_id.rpartition(":")[2]))
    return None


def twin_of(spec: EnvSpec) -> GraphEnv | None:
    """The in-graph env that behaves as `gym.make(spec)` does, if there is one."""
    if spec.additional_wrappers:
        return None
    if spec.entry_point == registration.ENTRY_POINT and spec.max_episode_steps is None:
        return registration.make(**spec.kwargs).env
    kind = TWINS.get(spec.id)
    if kind is None or spec.kwargs:
        return None
    stock = spec.entry_point == kind.entry_point and spec.max_episode_steps == kind.max_episode_steps
    return kind() if stock else None
