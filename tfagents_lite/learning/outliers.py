"""Notices when a few huge values have made the normaliser squeeze all the others of a feature together."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.models.normalization import MomentsPart, RunningMoments
from tfagents_lite.models.preprocessing import Preprocessor
from tfagents_lite.trajectory import Nest, select

_SAMPLE = 32
_GOLDEN = (5**0.5 - 1) / 2
_NARROW = 0.01
"""In standard deviations. A network can hardly tell values apart that are all this close."""


class OutlierWatch:
    """Keeps an even sample of all the observations so far. Images are left out."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._watched = [(leaf, x) for leaf, x in preprocessor.tracked() if not spaces.image_axes(leaf.space)]
        self._seen = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        dtypes = {x.whole if isinstance(x, MomentsPart) else x: _wide(leaf.space.dtype) for leaf, x in self._watched}
        self._samples = {
            moments: tf.Variable(tf.zeros([_SAMPLE, *moments.mean.shape], dtype), trainable=False)
            for moments, dtype in dtypes.items()
        }

    def observe(self, observation: Nest) -> None:
        """Reservoir sampling of a batch `[N, ...]`. Multiples of the golden ratio do for random numbers."""
        if not self._watched:
            return
        size = tf.cast(tf.shape(tf.nest.flatten(observation)[0])[0], tf.float64)
        seen = self._seen.assign_add(size)
        places = (seen * _GOLDEN + np.arange(_SAMPLE) * _GOLDEN**0.5) % 1 * seen
        rows = tf.cast(tf.minimum(places, size - 1), tf.int32)
        for moments, values in self._preprocessor.batches(observation):
            if (sample := self._samples.get(moments)) is not None:
                drawn = tf.cast(tf.gather(values, rows), sample.dtype)
                sample.assign(select(places < size, drawn, sample.read_value()), read_value=False)

    def problems(self) -> Iterator[str]:
        found = {moments: self._blinded(moments) for moments in self._samples}
        for leaf, moments in self._watched:
            blinded = moments.of(found[moments.whole]) if isinstance(moments, MomentsPart) else found[moments]
            if blinded.any():
                element = np.argwhere(blinded)[0].tolist() or ""
                yield (
                    f"Outliers have blinded {leaf.name('observation')}{element}: most of its values lie within "
                    f"{_NARROW:.0%} of its standard deviation, so the policy cannot tell them apart. Clip the outliers "
                    "in the env, or take a logarithm, and train a new agent."
                )

    def _blinded(self, moments: RunningMoments) -> np.ndarray:
        ordered = np.sort(self._samples[moments].numpy(), axis=0)
        spread = ordered[-1 - _SAMPLE // 8] - ordered[_SAMPLE // 8]
        # A flag that is rarely set has no spread, and needs none. An agent that was loaded has seen more.
        is_typical = self._seen.numpy() >= min(0.1 * moments.count.numpy(), 1000)
        return (spread > 0) & (spread < _NARROW * moments.std()) & is_typical


def _wide(dtype: np.dtype) -> tf.DType:
    return tf.float64 if dtype.kind == "f" else tf.int64
