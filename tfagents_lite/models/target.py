"""Target networks."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


class TargetNetwork(keras.Layer):
    """Lagging copies of some weights. Inside `with target.applied():` their layers compute with the copies.

    The layers themselves are not cloned, so any encoder works, with or without a config.
    """

    def __init__(self, variables: Sequence[keras.Variable], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        fixed = {"initializer": "zeros", "trainable": False, "autocast": False}
        pairs = [(x, self.add_weight(shape=x.shape, dtype=x.dtype, **fixed)) for x in variables]
        self._pairs = lambda: pairs  # Out of Keras's sight, which would save the originals here too.
        self.built = True
        self.update()

    def applied(self) -> keras.StatelessScope:
        return keras.StatelessScope([(original, copy.value) for original, copy in self._pairs()])

    def update(self, rate: Any = None) -> None:
        """Moves the copies the share `rate` of the way to the originals, or all the way."""
        for original, copy in self._pairs():
            copy.assign(original if rate is None else copy + tf.cast(rate, copy.dtype) * (original - copy))
