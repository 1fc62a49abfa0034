"""Gymnasium ids: their specs, their in-graph twins, and ALE's games as ale-py's native vector env."""

import functools
import importlib.util
from contextlib import suppress
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.envs.builtin.classic_control import TWINS
from tfagents_lite.envs.graph_env import GraphEnv
from tfagents_lite.system import private, registration

ATARI_SPACES = EnvSpaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(18), is_atari=True)
BYTES_PER_GAME = 1_000_000
_PASSED_ON = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
_STOCK: dict[str, tuple[Any, ...]] = {
    "mode": (None,),
    "difficulty": (None,),
    "continuous": (False,),
    "continuous_action_threshold": (0.5,),
    "sound_obs": (False,),
    "obs_type": ("rgb", "grayscale"),
    "render_mode": (None, "rgb_array"),
}
"""The other arguments of ALE's single env, and the values with which the vector env plays the same game."""
_MOST_FRAMES = 108_000


def find_spec(env_id: str) -> EnvSpec:
    gym.register_envs(ale_py)
    if env_id.startswith("Vizdoom") and importlib.util.find_spec("vizdoom"):
        gym.register_envs(importlib.import_module("vizdoom.gymnasium_wrapper"))
    try:
        return private.find_spec(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = "" if ":" in env_id else f" If your own module registers it, write module:{env_id}."
        if env_id.startswith("Vizdoom") and not importlib.util.find_spec("vizdoom"):
            hint = " ViZDoom's envs need `pip install vizdoom`."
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


def is_stock_game(spec: EnvSpec) -> bool:
    """Whether an id is an Atari game with nothing that `atari_env` would leave out."""
    if not str(spec.entry_point).startswith("ale_py.") or spec.additional_wrappers:
        return False
    skips: list[Any] = [4]
    if spec.namespace is None:  # The ids before v5 leave skipping to the preprocessing, or draw it at random.
        skips.append(1 if spec.name.endswith("NoFrameskip") else (2, 5))
    stock = _STOCK | {"frameskip": tuple(skips)}
    if not all(name in _PASSED_ON or value in stock.get(name, ()) for name, value in spec.kwargs.items()):
        return False
    frames = spec.kwargs.get("max_num_frames_per_episode") or _MOST_FRAMES
    frames_per_step = np.min(spec.kwargs.get("frameskip", 4))
    return spec.max_episode_steps is None or spec.max_episode_steps * frames_per_step >= frames


def atari_env(spec: EnvSpec, num_envs: int, **overrides: Any) -> VectorEnv:
    """Four stacked 84x84 grey frames, every fourth frame, whole games, and the id's own sticky actions."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # The single env's actions are sticky by default, and the vector env's are not.
    options: dict[str, Any] = {"repeat_action_probability": 0.25}
    options |= {name: spec.kwargs[name] for name in _PASSED_ON if spec.kwargs.get(name) is not None}
    # Rewards stay raw for the logs; `clip_rewards` clips them in the learner.
    options |= {"autoreset_mode": AutoresetMode.SAME_STEP, "reward_clipping": False}
    return _AtariGames(num_envs=num_envs, **options | overrides)


class _AtariGames(AtariVectorEnv):
    def __init__(self, **options: Any) -> None:
        self.metadata = dict(self.metadata)  # ale-py would write its mode into the dict that all vector envs share.
        super().__init__(**options)
