"""From raw observations to one vector of features."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import join
from tfagents_lite.core.trajectory import Nest, zeros
from tfagents_lite.models import screens
from tfagents_lite.models.layers import SCREEN_FEATURES, convolutions, dense, flatten
from tfagents_lite.models.preprocessing import Preprocessor, as_floats
from tfagents_lite.system import private


def channels_last(space: Any, images: tf.Tensor) -> tf.Tensor:
    """A batch of images as `[N, height, width, channels]`, with stacked frames among the channels."""
    axes = spaces.image_axes(space) or ()
    others = [axis for axis in range(len(space.shape)) if axis not in axes]
    sides, channels = [images.shape[axis + 1] for axis in axes], math.prod(space.shape[axis] for axis in others)
    images = tf.transpose(images, [0, *(axis + 1 for axis in (*axes, *others))])
    return tf.reshape(images, [-1, *sides, channels])


def newest_frame(space: Any, images: tf.Tensor, cnn: str = "nature") -> tf.Tensor:
    """A batch of images as floats `[N, height, width, channels]`, without the older frames of a stack, and at the
    size at which `cnn` sees them.

    Gymnasium and ale-py stack along the first axis. Whatever else could be channels is kept.
    """
    grey_stack = spaces.is_screen(space) and spaces.image_axes(space) == (1, 2) and space.shape[0] == 4

    def newest(images: tf.Tensor) -> tf.Tensor:
        if len(space.shape) == 4:
            return as_floats(space, images[:, -1])
        if grey_stack and space.dtype == np.uint8:
            return as_floats(space, images[:, -1, :, :, None])
        return channels_last(space, as_floats(space, images))

    factor = screens.shrink_factor(space, cnn)
    return newest(images) if factor == 1 else _fused(lambda x: screens.shrink(newest(x), (0, 1), factor), images)


def _fused(function: Callable[[Nest], Nest], batch: Nest) -> Nest:
    """XLA casts, shrinks and transposes screens six times faster. It would compile for each size of an open batch,
    and exports, whose batch is open or 1, must hold no XLA."""
    return graph.fuse(function, (tf.nest.flatten(batch)[0].shape[0] or 1) > 1)(batch)


class DefaultEncoder(keras.Layer):
    """A CNN for each image, beside all other leaves flattened and passed through `vector_units`."""

    def __init__(
        self,
        space: gym.Space,
        vector_units: Sequence[int] = (),
        activation: str = "relu",
        cnn: str = "nature",
        normalize: bool = True,
    ) -> None:
        super().__init__(name="encoder")
        self.space, self._cnn = space, cnn
        images = [leaf.space for leaf in spaces.leaves(space) if spaces.image_axes(leaf.space)]
        self.cnns = [_cnn(image, cnn, f"image_{index}") for index, image in enumerate(images)]
        self.backgrounds = [
            screens.Background(screens.shrunk_shape(image, cnn), name=f"background_{index}")
            if cnn == "compact" and normalize and spaces.is_screen(image)
            else None
            for index, image in enumerate(images)
        ]
        has_vectors = len(images) < len(spaces.leaves(space))
        self.hidden = [dense(x, activation, name=f"layer_{i}") for i, x in enumerate(vector_units) if has_vectors]

    def arrange(self, observation: Nest) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The images as their CNNs take them, and the other leaves, flattened."""
        images = []
        for leaf, background in self._images():
            image = self._sized(leaf.space, leaf.pick(observation))
            images.append(background.remove(image) if background else image)
        others = [leaf for leaf in spaces.leaves(self.space) if not spaces.image_axes(leaf.space)]
        return images, [flatten(leaf.pick(observation)) for leaf in others]

    def update_backgrounds(self, raw_observation: Nest) -> None:
        def sized(space: Any, values: tf.Tensor) -> tf.Tensor:
            return _fused(lambda x: self._sized(space, as_floats(space, x)), screens.sampled(values))

        for leaf, background in self._images():
            if background:
                background.update(sized(leaf.space, leaf.pick(raw_observation)))

    def features(self, images: list[tf.Tensor], vectors: list[tf.Tensor]) -> tf.Tensor:
        self.built = True
        features = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        if vectors:
            features.append(join(vectors))
            for layer in self.hidden:
                features[-1] = layer(features[-1])
        return join([tf.cast(x, tf.float32) for x in features])

    def _images(self) -> list[tuple[spaces.Leaf, screens.Background | None]]:
        leaves = [leaf for leaf in spaces.leaves(self.space) if spaces.image_axes(leaf.space)]
        return list(zip(leaves, self.backgrounds, strict=True))

    def _sized(self, space: Any, images: tf.Tensor) -> tf.Tensor:
        if axes := spaces.image_axes(space):
            images = screens.shrink(images, axes, screens.shrink_factor(space, self._cnn))
        return channels_last(space, images)


def _cnn(space: gym.Space, cnn: str, name: str) -> keras.Sequential:
    last = dense(SCREEN_FEATURES[cnn] if spaces.is_screen(space) else 128, "relu", name="features")
    return keras.Sequential([*convolutions(space, cnn=cnn), keras.layers.Flatten(), last], name=name)


class Trunk(keras.Layer):
    """Casts, normalises and encodes a batch `[N, ...]` of raw observations to `[N, size]`."""

    def __init__(
        self,
        space: gym.Space,
        encoder: keras.Layer,
        normalize: bool,
        raw_inputs: Any = False,
        name: str = "trunk",
        given: str = "observations",
    ) -> None:
        super().__init__(name=name)
        self.normalizes = normalize
        self.preprocessor = Preprocessor(space, normalize, raw_inputs)
        self.encoder = encoder
        example = zeros(spaces.tensor_specs(space, 2))
        try:
            # Keras gives a lookup layer its vocabulary only after it has rebuilt the agent, so that cannot run yet.
            looks_up = any(hasattr(layer, "set_vocabulary") for layer in private.layers_in(encoder))
            traced = looks_up and tf.function(self.encode, autograph=False).get_concrete_function(example)
            self.size: int = (traced.structured_outputs if traced else self.encode(example)).shape[-1]
        except Exception as error:
            shapes = tf.nest.map_structure(
                lambda x: f"{x.dtype.name} {x.shape[1:]}", self.preprocessor.convert(example)
            )
            raise ValueError(
                f"The encoder {encoder.name!r} must take a batch of {given} like {shapes} "
                f"and return one tensor, but it raised {type(error).__name__}: {error}"
            ) from error
        self.built = True

    def update_statistics(self, observation: Nest) -> None:
        """Shows a batch to the normalisers."""
        self.preprocessor.update(observation)
        if isinstance(self.encoder, DefaultEncoder):
            self.encoder.update_backgrounds(observation)

    def encode(self, observation: Nest, training: bool = False) -> tf.Tensor:
        encoder, convert = self.encoder, self.preprocessor.convert
        if not isinstance(encoder, DefaultEncoder):
            return flatten(tf.cast(encoder(convert(observation), training=training), tf.float32))
        if self.preprocessor.joiner:
            return encoder.features([], [self.preprocessor.vector(observation)])
        if any(spaces.is_screen(leaf.space) for leaf in spaces.leaves(encoder.space)):
            return encoder.features(*_fused(lambda x: encoder.arrange(convert(x)), observation))
        return encoder.features(*encoder.arrange(convert(observation)))
