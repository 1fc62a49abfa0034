"""Which leaves are images."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

SCREEN_SIDE = 36
"""The smallest side that the Nature CNN's three convolutions accept."""
_PIXEL_RANGES = [(0, 1), (-1, 1), (0, 255)]


def image_axes(space: gym.Space) -> tuple[int, int] | None:
    """The height and width axes of a Box that holds an image. Its other axes are channels or frames."""
    if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
        return None
    shape = space.shape
    if len(shape) == 2:
        return (0, 1) if min(shape) >= (5 if space.dtype == np.uint8 else 64) else None
    channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    axes = (1, 2) if len(shape) == 4 or channels_first else (0, 1)
    return axes if min(shape[axis] for axis in axes) >= 5 else None


def is_screen(space: Any) -> bool:
    """Whether a leaf is an image large enough for the Nature CNN."""
    axes = image_axes(space)
    return axes is not None and min(space.shape[axis] for axis in axes) >= SCREEN_SIDE


def has_pixels(space: Any) -> bool:
    """Whether a leaf is a screen that is scaled by its bounds. A table's bounds say little about its values."""
    return is_screen(space) and (space.dtype == np.uint8 or (space.low.min(), space.high.max()) in _PIXEL_RANGES)
