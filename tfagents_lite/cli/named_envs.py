"""The env that a word on the command line names."""

import importlib
import importlib.metadata
import inspect
import os
import sys
import warnings
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tfagents_lite import checks
from tfagents_lite.cli.log_files import is_log
from tfagents_lite.system.startup import import_tensorflow

_OPENED_BY_ID = ("gymnasium.", "ale_py.", "tfagents_lite.")
"""The library may have a faster way to run these packages' envs, and none of them has text to leave out."""


def find_env(name: str) -> Any:
    """An id or a factory, as `fit` takes them. The user's modules are looked for in the current folder first."""
    if is_log(name):
        raise ValueError(f"{name} is a log, and this needs an env: add ENV to the command.")
    import_tensorflow()
    from tfagents_lite.envs.ids import game_or_same

    module_name, colon, attribute = name.partition(":")
    if not colon:
        game_or_same(name)  # Refuses an unknown id.
        return name
    made = getattr(_import(module_name), attribute, None)
    if callable(made):
        try:
            inspect.signature(made).bind()
        except TypeError as error:
            raise TypeError(f"{name} must make an env with no arguments, but is {error}.") from None
        return made
    with suppress(ValueError):  # A plugin may be yet to register it.
        if not isinstance(game_or_same(name), str):
            return name
    env = RegisteredEnv(name)
    return name if str(env.find_spec().entry_point).startswith(_OPENED_BY_ID) else env


def find_function(name: str) -> Any:
    module_name, _, attribute = name.partition(":")
    if not callable(found := getattr(_import(module_name), attribute, None)):
        raise ValueError(f"{module_name} has no function named {attribute!r}.")
    return found


class RegisteredEnv:
    """Makes the env of `module:id` in any process, without the text in its observations, as in MiniGrid's."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, **options: Any) -> gym.Env:
        env = gym.make(self.find_spec(), disable_env_checker=True, **options)
        space = getattr(env, "observation_space", None)
        parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
        texts = [key for key, part in parts.items() if part.dtype is not None and part.dtype.kind == "U"]
        if not 0 < len(texts) < len(parts):
            return env
        left_out = " and ".join(f"observation[{key!r}]" for key in texts)
        warnings.warn(f"The agent does not see {left_out} of {self.__name__}, as it cannot read text.", stacklevel=1)
        return gym.wrappers.FilterObservation(env, [key for key in parts if key not in texts])

    def find_spec(self) -> EnvSpec:
        from tfagents_lite.envs.ids import find_spec

        module_name, _, env_id = self.__name__.partition(":")
        _import(module_name)
        with suppress(ValueError):
            return find_spec(self.__name__)
        _run_plugins(module_name)
        with suppress(ValueError):
            return find_spec(self.__name__)
        raise ValueError(f"{module_name} has no class, function or registered env named {env_id!r}.")


def _run_plugins(module_name: str) -> None:
    """Packages such as MinAtar register their ids through an entry point, which Gymnasium 1 no longer runs."""
    for plugin in importlib.metadata.entry_points(group="gymnasium.envs"):
        if plugin.module.partition(".")[0] == module_name.partition(".")[0] and callable(register := plugin.load()):
            register()


def _import(name: str) -> Any:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise ValueError(f"{name!r} is not a module's name: for envs/maze.py, write envs.maze:Maze.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module is there, and one of its own imports is not.
            raise
        if error.name == "pettingzoo":
            checks.require("pettingzoo", "games")
        raise ValueError(f"There is no module {name!r} in the current folder or among the installed ones.") from None
