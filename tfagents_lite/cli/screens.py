"""Where `play` sends its frames. Each is a context that yields `show(frame, frames_per_second)`."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.atomic import replacing

Show = Callable[[np.ndarray, float], None]

MAX_GIF_PIXELS = 10**9
"""A GIF is put together in memory, at a byte for each pixel. A video is streamed."""


def open_screen(out: Path | None, title: str) -> AbstractContextManager[Show]:
    if out is None:
        return _window(title)
    writers = {".gif": _gif, ".mp4": _video}
    if out.suffix.lower() not in writers:
        raise ValueError(f"--out must end in .gif or .mp4, not {out.name!r}.")
    return writers[out.suffix.lower()](out)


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
