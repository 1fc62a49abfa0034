"""Envs that show a frame after every reset and step, so that `evaluate` can do the playing."""

import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfagents_lite import checks
from tfagents_lite.cli.named_envs import RegisteredEnv
from tfagents_lite.cli.screens import Show
from tfagents_lite.envs import opening
from tfagents_lite.envs.atari import atari_env, is_stock_game


def filmed(env: Any, name: str, show: Show) -> Any:
    """Opens an id or a factory, as `find_env` gives them."""
    if isinstance(env, str):
        spec = opening.find_spec(env)
        if is_stock_game(spec):
            return _FilmedAtari(spec, show)
        if str(spec.entry_point).startswith(("gymnasium.envs.classic", "gymnasium.envs.box2d", "gymnasium.envs.toy")):
            checks.require("pygame", "play")
        made = gym.make(spec, disable_env_checker=True, **_render_option(_creator(spec)))
    elif isinstance(env, RegisteredEnv):
        made = env(**_render_option(_creator(env.find_spec())))
    else:
        made = env(**_render_option(env))
    if not isinstance(made, gym.Env) or made.render_mode != "rgb_array":
        getattr(made, "close", lambda: None)()
        raise ValueError(f'{name} cannot be shown: it must be a gymnasium.Env that takes render_mode="rgb_array".')
    return _Filmed(made, show)


def _creator(spec: EnvSpec) -> Any:
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _render_option(make: Any) -> dict[str, Any]:
    try:
        inspect.signature(make).bind_partial(render_mode="rgb_array")
    except TypeError:
        return {}
    return {"render_mode": "rgb_array"}


class _Filmed(gym.Wrapper):
    def __init__(self, env: gym.Env, show: Show) -> None:
        super().__init__(env)
        self._show = show

    def reset(self, **options: Any) -> Any:
        return self._film(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._film(self.env.step(action))

    def _film(self, result: Any) -> Any:
        frame = np.asarray(self.env.render())
        if frame.dtype.kind == "f" and np.all((frame >= 0) & (frame <= 1)):  # As MinAtar draws.
            frame = (255 * frame).round().astype(np.uint8)
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise ValueError(f"render must return a uint8 array [height, width, 3], not {frame.dtype} {frame.shape}.")
        self._show(frame, self.metadata.get("render_fps") or 30)
        return result


class _FilmedAtari(gym.vector.VectorWrapper):
    """The vector env that agents train on cannot render, so a full-size colour copy plays the same game."""

    def __init__(self, spec: EnvSpec, show: Show) -> None:
        super().__init__(atari_env(spec, 1))
        self._colour = atari_env(spec, 1, grayscale=False, img_height=210, img_width=160, stack_num=1)
        self._show = show

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seed = int(np.random.default_rng().integers(2**30)) if seed is None else seed
        self._show(self._colour.reset(seed=seed)[0][0, 0], 15)
        return self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        frames, _, terminated, truncated, info = self._colour.step(actions)
        self._show((info["final_obs"] if terminated[0] or truncated[0] else frames)[0, 0], 15)
        return self.env.step(actions)

    def close(self, **options: Any) -> None:
        self._colour.close()
        super().close(**options)
