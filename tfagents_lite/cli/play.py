"""The `play` command: an env that renders each step, and the window, GIF or video that takes the frames."""

import argparse
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from tfagents_lite import checks
from tfagents_lite.cli.named_envs import RegisteredEnv, find_env
from tfagents_lite.cli.run_folder import RunFolder, load_agent
from tfagents_lite.system.atomic import replacing

Show = Callable[[np.ndarray, float], None]
"""Takes a frame, and the number of frames a second."""

ENDLESS_STEPS = 2_000
"""How much is shown of an episode whose env has no time limit."""
MAX_GIF_PIXELS = 10**9
"""A GIF is put together in memory, at a byte for each pixel. A video is streamed."""


def play(options: argparse.Namespace) -> None:
    """Watch a saved agent in a window, or record it as a GIF or a video."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if options.out:  # Or pygame looks for a display, and complains where there is none.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    name = options.env or RunFolder.around(options.run).env_name()
    out, writers = options.out, {".gif": _gif, ".mp4": _video}
    if out and out.suffix.lower() not in writers:
        raise ValueError(f"--out must end in .gif or .mp4, not {out.name!r}.")
    with writers[out.suffix.lower()](out) if out else _window(name) as show:
        env, agent = find_env(name), load_agent(options.run)
        from tfagents_lite.envs.host.steppers import time_limit

        with closing(rendering(env, name, show)) as shown:
            max_steps = options.max_steps or time_limit(shown) or ENDLESS_STEPS
            how = {"seed": options.seed, "deterministic": not options.sample, "max_steps": max_steps}
            result = agent.evaluate(shown, options.episodes, **how)
    for number, (score, length) in enumerate(zip(result.returns, result.lengths, strict=True), start=1):
        print(f"Episode {number}: return {score:.2f} in {length:,} steps")
    if options.out:
        print(options.out)


def rendering(env: Any, name: str, show: Show) -> Any:
    """Opens what `find_env` gave, as an env that shows a frame after each reset and step. So `evaluate` can play."""
    from tfagents_lite.envs.ids import atari_env, find_spec, is_stock_game

    if isinstance(env, str):
        spec = find_spec(env)
        if is_stock_game(spec):
            colour = atari_env(spec, 1, grayscale=False, img_height=210, img_width=160, stack_num=1)
            return _RenderingAtari(atari_env(spec, 1), colour, show)
        if str(spec.entry_point).startswith(("gymnasium.envs.classic", "gymnasium.envs.box2d", "gymnasium.envs.toy")):
            checks.require("pygame", "play")
        made = gym.make(spec, disable_env_checker=True, **_render_option(spec.entry_point))
    elif isinstance(env, RegisteredEnv):
        made = env(**_render_option(env.find_spec().entry_point))
    else:
        made = env(**_render_option(env))
    if not isinstance(made, gym.Env) or made.render_mode != "rgb_array":
        getattr(made, "close", lambda: None)()
        raise ValueError(f'{name} cannot be shown: it must be a gymnasium.Env that takes render_mode="rgb_array".')
    return _Rendering(made, show)


def _render_option(make: Any) -> dict[str, Any]:
    make = load_env_creator(make) if isinstance(make, str) else make
    try:
        inspect.signature(make).bind_partial(render_mode="rgb_array")
    except TypeError:
        return {}
    return {"render_mode": "rgb_array"}


class _Rendering(gym.Wrapper):
    def __init__(self, env: gym.Env, show: Show) -> None:
        super().__init__(env)
        self._show = show

    def reset(self, **options: Any) -> Any:
        return self._render(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._render(self.env.step(action))

    def _render(self, result: Any) -> Any:
        frame = np.asarray(self.env.render())
        if frame.dtype.kind == "f" and np.all((frame >= 0) & (frame <= 1)):  # As MinAtar draws.
            frame = (255 * frame).round().astype(np.uint8)
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise ValueError(f"render must return a uint8 array [height, width, 3], not {frame.dtype} {frame.shape}.")
        self._show(frame, self.metadata.get("render_fps") or 30)
        return result


class _RenderingAtari(gym.vector.VectorWrapper):
    """The vector env that agents train on cannot render, so a full-size colour copy plays the same game."""

    def __init__(self, env: gym.vector.VectorEnv, colour: gym.vector.VectorEnv, show: Show) -> None:
        super().__init__(env)
        self._colour, self._show = colour, show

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


@contextmanager
def _gif(out: Path) -> Iterator[Show]:
    from PIL import Image

    images: list[Image.Image] = []
    durations: list[int] = []

    def show(frame: np.ndarray, rate: float) -> None:
        if len(images) * frame.shape[0] * frame.shape[1] > MAX_GIF_PIXELS:
            raise ValueError(f"{len(images):,} frames are too many for a GIF: write an .mp4, or lower --max-steps.")
        images.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        durations.append(max(20, round(100 / rate) * 10))  # Browsers slow down anything under 20 ms.

    with replacing(out) as draft:
        yield show
        images[0].save(draft, save_all=True, append_images=images[1:], duration=durations, loop=0)


@contextmanager
def _video(out: Path) -> Iterator[Show]:
    imageio = checks.require("imageio.v2", "play")
    checks.require("imageio_ffmpeg", "play")
    with replacing(out) as draft, ExitStack() as finishing:

        @functools.cache
        def writer(rate: float) -> Any:
            return finishing.enter_context(imageio.get_writer(draft, fps=rate, macro_block_size=2))

        yield lambda frame, rate: writer(rate).append_data(frame)


@contextmanager
def _window(title: str) -> Iterator[Show]:
    pygame = checks.require("pygame", "play")
    no_display = ValueError("There is no display to open a window on: add --out play.gif to write a file.")
    try:
        pygame.display.init()
    except pygame.error:
        raise no_display from None
    clock = pygame.time.Clock()

    def show(frame: np.ndarray, rate: float) -> None:
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(1, 640 // max(frame.shape)))
        window = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        window.blit(picture, (0, 0))
        pygame.display.flip()
        clock.tick(rate)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt

    try:
        # Without a display SDL draws into memory, and says nothing.
        if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
            raise no_display
        pygame.display.set_caption(title)
        yield show
    finally:
        pygame.display.quit()
