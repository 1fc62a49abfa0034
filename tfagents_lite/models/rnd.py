"""The networks of random network distillation (Burda et al. 2019)."""

from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.distributions import join
from tfagents_lite.models.encoders import channels_last
from tfagents_lite.models.layers import HIDDEN_GAIN, convolutions, dense_stack, flatten
from tfagents_lite.models.normalization import Normalizer, WideNormalizer
from tfagents_lite.models.preprocessing import as_floats
from tfagents_lite.trajectory import Nest, take, zeros


def newest_frame(space: Any, images: tf.Tensor) -> tf.Tensor:
    """A batch of images as floats `[N, height, width, channels]`, without the older frames of a stack.

    Gymnasium and ale-py stack along the first axis. Whatever else could be channels is kept.
    """
    grey_stack = spaces.is_screen(space) and spaces.image_axes(space) == (1, 2) and space.shape[0] == 4
    if len(space.shape) == 4:
        return as_floats(space, images[:, -1])
    if grey_stack and space.dtype == np.uint8:
        return as_floats(space, images[:, -1, :, :, None])
    return channels_last(space, as_floats(space, images))


class Embedding(keras.Layer):
    """Convolutions for each screen, beside the other leaves, then dense layers. The last one is linear."""

    def __init__(self, leaves: list[spaces.Leaf], units: list[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        screens = [leaf.space for leaf in leaves if spaces.is_screen(leaf.space)]
        self.cnns = [keras.Sequential(convolutions(x, "leaky_relu"), name=f"image_{i}") for i, x in enumerate(screens)]
        self.head = keras.Sequential(dense_stack(units[:-1], "leaky_relu", units[-1], HIDDEN_GAIN), name="head")
        self.built = True

    def embed(self, whitened: list[tf.Tensor]) -> tf.Tensor:
        cnns = iter(self.cnns)
        parts = [flatten(tf.cast(next(cnns)(x), tf.float32)) if len(x.shape) == 4 else x for x in whitened]
        return self.head(join(parts))


# Keras saves the parts of a user's subclass of RND under the names of their classes, so these two must keep theirs.
class RunningMoments(Normalizer): ...


class WideMoments(WideNormalizer): ...


def _normalizer_of(batch: np.ndarray, name: str) -> Normalizer:
    kind = RunningMoments if np.can_cast(batch.dtype, np.float32) else WideMoments
    return kind(batch.shape[1:], batch.dtype, name=name)


class Distillation(keras.Layer):
    """A frozen random target, a predictor of it, and the whitening of what both see."""

    def __init__(self, space: gym.Space, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        leaves = spaces.leaves(space)
        self.space = space
        example = self.select(zeros(spaces.tensor_specs(space, 1)))
        self.moments = [_normalizer_of(leaf.numpy(), f"leaf_{index}") for index, leaf in enumerate(example)]
        has_screen = any(spaces.is_screen(leaf.space) for leaf in leaves)
        self.target = Embedding(leaves, [512] if has_screen else [64, 64, 64], name="target")
        self.predictor = Embedding(leaves, [512, 512, 512] if has_screen else [64, 64, 64], name="predictor")
        self.errors(self.whiten(example), self.target.embed(self.whiten(example)))
        self.target.trainable = False
        self.built = True

    def select(self, observation: Nest) -> list[tf.Tensor]:
        """What the networks look at in a batch `[N, ...]`: each screen's newest frame, and other leaves flat."""

        def selected(space: Any, values: tf.Tensor) -> tf.Tensor:
            if spaces.is_screen(space):
                return newest_frame(space, values)
            # Numbers keep their dtype until they are whitened.
            is_numbers = isinstance(space, gym.spaces.Box) and not spaces.image_axes(space)
            return flatten(tf.convert_to_tensor(values) if is_numbers else as_floats(space, values))

        return [selected(leaf.space, leaf.pick(observation)) for leaf in spaces.leaves(self.space)]

    def update_moments(self, selected: list[tf.Tensor]) -> None:
        for moments, leaf in zip(self.moments, selected, strict=True):
            moments.update(leaf)

    def whiten(self, selected: list[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(self.moments, selected, strict=True)
        return [tf.clip_by_value(moments.standardize(x), -5.0, 5.0) for moments, x in pairs]

    def errors(self, whitened: list[tf.Tensor], targets: tf.Tensor, rows: tf.Tensor | None = None) -> tf.Tensor:
        """The predictor's mean squared error on each observation, or on the given rows."""
        whitened, targets = (whitened, targets) if rows is None else take((whitened, targets), rows)
        return tf.reduce_mean(tf.square(self.predictor.embed(whitened) - targets), axis=-1)
