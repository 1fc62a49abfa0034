"""From raw observations to one vector of features."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import keras
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.compiling import graph
from tfagents_lite.distributions import join
from tfagents_lite.models.normalization import Preprocessor
from tfagents_lite.trajectory import Nest, zeros


def dense(units: int, activation: Any = None, gain: float = math.sqrt(2)) -> keras.layers.Dense:
    return keras.layers.Dense(units, activation, kernel_initializer=keras.initializers.Orthogonal(gain))


def mlp(
    hidden_units: Sequence[int], activation: Any, outputs: int, gain: float = 1.0, name: str | None = None
) -> keras.Sequential:
    """Hidden layers, then a linear layer whose initial weights have the given gain."""
    return keras.Sequential(
        [*(dense(units, activation) for units in hidden_units), dense(outputs, None, gain)], name=name
    )


def convolutions(space: gym.Space, activation: Any = "relu") -> list[keras.Layer]:
    """The Nature CNN's convolutions for a screen, and a lighter stack for a smaller image."""
    side = min(space.shape[axis] for axis in spaces.image_axes(space))  # type: ignore[index, union-attr]
    if side >= spaces.SCREEN_SIDE:
        shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    else:
        shapes = [(16, 4, 2), (32, 3, 2)] if side >= 16 else [(16, 3, 1)]
    return [
        keras.layers.Conv2D(
            filters,
            size,
            stride,
            data_format="channels_last",
            activation=activation,
            kernel_initializer=keras.initializers.Orthogonal(math.sqrt(2)),
        )
        for filters, size, stride in shapes
    ]


def channels_last(space: Any, images: tf.Tensor) -> tf.Tensor:
    """A batch of images as `[N, height, width, channels]`, with stacked frames among the channels."""
    axes = spaces.image_axes(space) or ()
    others = [axis for axis in range(len(space.shape)) if axis not in axes]
    images = tf.transpose(images, [0, *(axis + 1 for axis in (*axes, *others))])
    sides, channels = [space.shape[axis] for axis in axes], math.prod(space.shape[axis] for axis in others)
    return tf.reshape(images, [-1, *sides, channels])


def flatten(batch: tf.Tensor) -> tf.Tensor:
    return batch if len(batch.shape) == 2 else tf.reshape(batch, [-1, math.prod(batch.shape[1:])])


class DefaultEncoder(keras.Layer):
    """A CNN for each image, beside all other leaves flattened and passed through `vector_units`."""

    def __init__(
        self, space: gym.Space, vector_units: Sequence[int] = (), activation: str = "relu", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.space = space
        images = [leaf.space for leaf in spaces.leaves(space) if spaces.image_axes(leaf.space)]
        self.cnns = [
            keras.Sequential(
                [*convolutions(x), keras.layers.Flatten(), dense(512 if spaces.is_screen(x) else 128, "relu")]
            )
            for x in images
        ]
        has_vectors = len(images) < len(spaces.leaves(space))
        self.hidden = [dense(units, activation) for units in vector_units if has_vectors]

    def __call__(self, observation: Nest, training: bool = False) -> tf.Tensor:
        # Not `call`: Keras would look inside nested observations for masks, and refuse some keys.
        return self.features(*self.arrange(observation))

    def arrange(self, observation: Nest) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The images, with their channels last, and the other leaves, flattened."""
        leaves = spaces.leaves(self.space)
        images = [channels_last(x.space, x.pick(observation)) for x in leaves if spaces.image_axes(x.space)]
        return images, [flatten(x.pick(observation)) for x in leaves if not spaces.image_axes(x.space)]

    def features(self, images: list[tf.Tensor], vectors: list[tf.Tensor]) -> tf.Tensor:
        self.built = True
        features = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        if vectors:
            features.append(join(vectors))
            for layer in self.hidden:
                features[-1] = layer(features[-1])
        return join(features)


class Trunk(keras.Layer):
    """Casts, normalises and encodes a batch `[N, ...]` of raw observations to `[N, size]`."""

    def __init__(self, space: gym.Space, encoder: keras.Layer, normalize: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.preprocessor = Preprocessor(space, normalize)
        self.encoder = encoder
        example = zeros(spaces.tensor_specs(space, 2))
        try:
            self.size: int = self.encode(example).shape[-1]
        except Exception as error:
            shapes = tf.nest.map_structure(lambda x: str(x.shape[1:]), self.preprocessor.convert(example))
            raise ValueError(
                f"The encoder {encoder.name!r} must take a batch of float32 observations of shape {shapes} "
                f"and return one tensor, but it raised {type(error).__name__}: {error}"
            ) from error
        self.built = True

    def encode(self, observation: Nest) -> tf.Tensor:
        encoder, convert = self.encoder, self.preprocessor.convert
        if not isinstance(encoder, DefaultEncoder):
            # Dropout and batch statistics would make the trained policy differ from the acting one.
            return flatten(tf.cast(encoder(convert(observation), training=False), tf.float32))
        # XLA casts and transposes screens six times faster. It would compile for each size of an open batch,
        # and exports, whose batch is open or 1, must hold no XLA.
        batch = tf.nest.flatten(observation)[0].shape[0] or 1
        fuses = batch > 1 and any(spaces.is_screen(leaf.space) for leaf in spaces.leaves(encoder.space))
        arranged = graph.fuse(lambda x: encoder.arrange(convert(x)), fuses)(observation)
        return tf.cast(encoder.features(*arranged), tf.float32)
