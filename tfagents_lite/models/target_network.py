"""Target networks."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.models.normalization import RunningMoments
from tfagents_lite.system import private


class TargetNetwork(keras.Layer):
    """Delayed copies of some layers' weights. Inside `with target.applied():` the layers compute with the copies.

    The layers themselves are not cloned, so any encoder works, with or without a config. Batch statistics are
    copied with the weights. The observation normaliser belongs to the data, and is copied only `with_normalizer`.
    """

    def __init__(self, layers: Sequence[keras.Layer], name: str = "target", with_normalizer: bool = False) -> None:
        super().__init__(name=name)
        parts = [part for layer in layers for part in private.layers_in(layer) if not with_normalizer]
        shared = {id(x) for part in parts if isinstance(part, RunningMoments) for x in part.weights}
        originals = {id(x): x for layer in layers for x in layer.weights if id(x) not in shared}.values()
        fixed = {"initializer": "zeros", "trainable": False, "autocast": False}
        pairs = [
            (x, self.add_weight(x.shape, dtype=x.dtype, name=f"copy_{i}", **fixed)) for i, x in enumerate(originals)
        ]
        self.pairs = lambda: pairs  # A function, so that Keras does not take the originals for this layer's weights.
        self.built = True
        self.update()

    def applied(self) -> keras.StatelessScope:
        return keras.StatelessScope([(original, copy.value) for original, copy in self.pairs()])

    def update(self, rate: Any = None) -> None:
        """Moves the copies the share `rate` of the way to the originals, or all the way."""
        for original, copy in self.pairs():
            whole = rate is None or not keras.backend.is_float_dtype(copy.dtype)
            copy.assign(original if whole else copy + tf.cast(rate, copy.dtype) * (original - copy))
