"""What the compact CNN does to a screen before it convolves: it shrinks it, and takes its background off."""

import math
from typing import Any

import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.models.normalization import RunningMoments

LEAST_SIDE = 60
"""A screen shrinks by the largest whole factor that leaves its shorter side so many pixels."""
_LEAST_STD = 0.02
"""Of the range of a pixel. A screen that has hardly changed so far would otherwise be blown up."""
_CLIP = 10.0
_SAMPLED_ROWS = 64


def shrink_factor(space: Any, cnn: str) -> int:
    return max(1, spaces.image_side(space) // LEAST_SIDE) if cnn == "compact" else 1


def shrunk_shape(space: Any, cnn: str) -> tuple[int, int, int]:
    """Height, width and channels. Stacked frames are among the channels."""
    (height, width), factor = (space.shape[axis] for axis in spaces.image_axes(space) or ()), shrink_factor(space, cnn)
    return height // factor, width // factor, math.prod(space.shape) // (height * width)


def shrink(screens: tf.Tensor, axes: tuple[int, int], factor: int) -> tf.Tensor:
    """The mean of each square of pixels, in a batch of floats. `axes` are those of one screen's height and width.

    Rows and columns that fill no square are dropped.
    """
    if factor == 1:
        return screens
    shape = list(screens.shape[1:])
    for axis in axes:
        # Three axes, since LiteRT cannot slice many more.
        lines = tf.reshape(screens, [-1, shape[axis], math.prod(shape[axis + 1 :])])
        shape[axis] //= factor
        screens = sum(lines[:, offset : shape[axis] * factor : factor] for offset in range(factor))
    return tf.reshape(screens, [-1, *shape]) * (1 / factor**2)


class Background(RunningMoments):
    """Each pixel's running mean. Without it a ball is a faint change in a bright picture, and takes long to notice."""

    def update(self, batch: tf.Tensor) -> None:
        if self.trainable:
            super().update(batch)

    def remove(self, screens: tf.Tensor) -> tf.Tensor:
        """All pixels share one scale. With their own, those that seldom change would be the loudest."""
        variance = tf.reduce_mean(tf.cast(self.variance.value, tf.float32))
        centred = screens - tf.cast(self.mean.value, tf.float32)
        return tf.clip_by_value(centred * tf.math.rsqrt(variance + _LEAST_STD**2), -_CLIP, _CLIP)


def sampled(screens: tf.Tensor) -> tf.Tensor:
    """Enough of a batch for a `Background`. The rows are spread evenly, and so over the steps of all envs."""
    count = screens.shape[0]
    if count is None or count <= _SAMPLED_ROWS:
        return screens
    return tf.gather(screens, tf.range(0, count, count // _SAMPLED_ROWS | 1))  # A strided slice is far slower.
