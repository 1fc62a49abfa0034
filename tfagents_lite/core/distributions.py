"""Action spaces as TensorFlow Probability distributions.

A *sample* is an action as the policy sees it: a nest like the action space, holding int32 indices from 0,
float bits, and Box values for which -1 and 1 are the bounds. `ActionCodec.to_env` makes it an env action.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, MultiBinary

from tfagents_lite.core import spaces
from tfagents_lite.core.propensities import box_frame, log_box_propensity, with_floor
from tfagents_lite.core.trajectory import Nest, shape_of
from tfagents_lite.system.private import tfb, tfd

ILLEGAL = -1e9
"""The logit of a masked action. It is finite so that entropy and its gradient are."""
_EDGE = 1 - 1e-5
"""A squashed sample beyond this counts as its bound. Further out, float32 could not tell how much lands there."""
_UNLIKELY = 100.0
"""Taken from a logit, it rules out that choice, but leaves it more likely than an illegal one."""


def gumbel(uniform: tf.Tensor) -> tf.Tensor:
    """Uniform noise as Gumbel noise: the argmax of logits plus this is a categorical sample."""
    return -tf.math.log(-tf.math.log(tf.clip_by_value(uniform, 1e-20, 1 - 1e-7)))


def normal(uniform: tf.Tensor) -> tf.Tensor:
    """Uniform noise as standard normal noise."""
    return tf.math.ndtri(tf.clip_by_value(uniform, 1e-7, 1 - 1e-7))


def logits_of(probabilities: tf.Tensor) -> tf.Tensor:
    """Finite, even where the probability is 0."""
    return tf.math.log(tf.maximum(probabilities, 1e-30))


def _split(tensor: tf.Tensor, sizes: Sequence[int]) -> list[tf.Tensor]:
    return [tensor] if len(sizes) == 1 else tf.split(tensor, list(sizes), axis=-1)


def join(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates along the last axis."""
    return tensors[0] if len(tensors) == 1 else tf.concat(list(tensors), axis=-1)


class _Choices:
    """Neighbouring categorical components with as many `values` each, which share their ops.

    Like the other parts, it works on flat `[..., size]` samples.
    """

    dtype, masked, continuous = tf.int32, True, False

    def __init__(self, size: int, values: int) -> None:
        self.size, self.values, self.width = size, values, size * values

    def table(self, logits: tf.Tensor) -> tf.Tensor:
        """`[..., width]` as `[..., size, values]`."""
        return tf.reshape(logits, [*shape_of(logits)[:-1], self.size, self.values])

    def distribution(self, logits: tf.Tensor, log_std: tf.Tensor) -> Any:
        return tfd.Independent(tfd.Categorical(logits=self.table(logits)), 1)

    def choose(self, logits: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor | None) -> tf.Tensor:
        scores = logits if noise is None else logits + gumbel(noise)
        return tf.argmax(self.table(scores), axis=-1, output_type=tf.int32)

    def probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return self._flat(tf.nn.softmax(self.table(logits)))

    def with_floor(self, logits: tf.Tensor, floor: float) -> tf.Tensor:
        table = self.table(logits)
        return self._flat(logits_of(with_floor(tf.nn.softmax(table), table > ILLEGAL / 2, floor)))

    def without_outliers(self, logits: tf.Tensor, gap: float) -> tf.Tensor:
        """What to add to other logits, to rule out the values that are `gap` below the likeliest in these."""
        table = self.table(logits)
        return self._flat(tf.where(table < tf.reduce_max(table, axis=-1, keepdims=True) - gap, -_UNLIKELY, 0.0))

    def features(self, sample: tf.Tensor) -> tf.Tensor:
        return self._flat(tf.one_hot(sample, self.values))

    def _flat(self, table: tf.Tensor) -> tf.Tensor:
        return tf.reshape(table, [*shape_of(table)[:-2], self.width])


class _Bits:
    dtype, masked, continuous = tf.float32, False, False

    def __init__(self, size: int) -> None:
        self.size = self.width = size

    def distribution(self, logits: tf.Tensor, log_std: tf.Tensor) -> Any:
        return tfd.Independent(tfd.Bernoulli(logits=logits, dtype=tf.float32), 1)

    def choose(self, logits: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(logits > 0 if noise is None else noise < tf.sigmoid(logits), tf.float32)

    def probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def with_floor(self, logits: tf.Tensor, floor: float) -> tf.Tensor:
        reach = max(math.log((1 - floor) / floor), 0.0)
        return tf.clip_by_value(logits, -reach, reach)

    def without_outliers(self, logits: tf.Tensor, gap: float) -> tf.Tensor:
        return tf.where(tf.abs(logits) > gap, _UNLIKELY * tf.sign(logits), 0.0)

    def features(self, sample: tf.Tensor) -> tf.Tensor:
        return sample


class _Gaussian:
    dtype, masked, continuous = tf.float32, False, True

    def __init__(self, space: Box) -> None:
        self.size = self.width = math.prod(space.shape)
        low, high = (side.ravel() for side in spaces.bounds(space))
        self._low = np.where(np.isfinite(low), -1, -np.inf).astype(np.float32)
        self._high = np.where(np.isfinite(high), 1, np.inf).astype(np.float32)

    def distribution(self, mean: tf.Tensor, log_std: tf.Tensor) -> Any:
        return tfd.Independent(tfd.Normal(mean, tf.exp(log_std)), 1)

    def choose(self, mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor | None) -> tf.Tensor:
        return mean if noise is None else mean + tf.exp(log_std) * normal(noise)

    def features(self, sample: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(sample, self._low), self._high)


def _choices(sizes: np.ndarray) -> list[_Choices]:
    """One part for each run of components with equally many values."""
    return [_Choices(len(list(run)), int(size)) for size, run in itertools.groupby(sizes)]


def one_hot(sizes: np.ndarray, indices: tf.Tensor) -> tf.Tensor:
    """`[..., len(sizes)]` as `[..., sum(sizes)]`."""
    parts = _choices(sizes)
    return join([part.features(x) for part, x in zip(parts, _split(indices, [x.size for x in parts]), strict=True)])


def allows_each_part(action_space: gym.Space, mask: tf.Tensor) -> tf.Tensor:
    """Whether each flat mask allows a value of every component."""
    parts = [part for part in ActionCodec(action_space).parts if part.masked]
    pairs = zip(parts, _split(mask, [part.width for part in parts]), strict=True)
    return tf.reduce_all(join([tf.reduce_any(part.table(x), axis=-1) for part, x in pairs]), axis=-1)


def _parts_of(space: Any) -> list[Any]:
    if isinstance(space, Box):
        return [_Gaussian(space)]
    if isinstance(space, MultiBinary):
        return [_Bits(math.prod(space.shape))]
    return _choices(spaces.categories(space)[0])


class ActionCodec:
    """Converts between samples and the env's actions, and sizes the policy's output layer."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self._leaves = [(leaf, _parts_of(leaf.space)) for leaf in spaces.leaves(space)]
        self.parts = [part for _, parts in self._leaves for part in parts]
        self.width: int = sum(part.width for part in self.parts)
        """The number of logits and means, of noise values, and of features."""
        self.continuous_size: int = sum(part.size for part in self.parts if part.continuous)

    def sample_specs(self, batch: int | None = None) -> Nest:
        specs = [tf.TensorSpec([batch, *leaf.space.shape], parts[0].dtype) for leaf, parts in self._leaves]
        return spaces.pack(self.space, specs)

    def to_env(self, sample: Nest) -> Nest:
        """An action that the space contains, in the space's dtype."""

        def convert(leaf: spaces.Leaf) -> tf.Tensor:
            value, space = leaf.pick(sample), leaf.space
            if isinstance(space, MultiBinary):
                return tf.cast(value, space.dtype)
            if not isinstance(space, Box):
                return tf.cast(tf.cast(value, tf.int64) + np.asarray(space.start, np.int64), space.dtype)
            real = np.float32 if space.dtype.kind == "f" and space.dtype.itemsize <= 4 else np.float64
            centre, half_width = (np.asarray(side, real) for side in box_frame(space))
            value = centre + half_width * tf.cast(value, real)
            value = value if space.dtype.kind == "f" else tf.round(value)
            low, high = (np.asarray(side, real) for side in spaces.bounds(space))
            return tf.cast(tf.minimum(tf.maximum(value, low), high), space.dtype)

        return spaces.map_leaves(convert, self.space)

    def from_env(self, action: Nest) -> Nest:
        """The sample that `to_env` takes to this action."""

        def convert(leaf: spaces.Leaf) -> tf.Tensor:
            value, space = leaf.pick(action), leaf.space
            if isinstance(space, MultiBinary):
                return tf.cast(value, tf.float32)
            if not isinstance(space, Box):
                return tf.cast(tf.cast(value, tf.int64) - np.asarray(space.start, np.int64), tf.int32)
            centre, half_width = box_frame(space)
            return tf.cast((tf.cast(value, tf.float64) - centre) / np.where(half_width, half_width, 1), tf.float32)

        return spaces.map_leaves(convert, self.space)

    def features(self, sample: Nest) -> tf.Tensor:
        """float32 `[..., width]`, for a network's input: one-hot choices, bits and clipped Box values."""
        return join([part.features(x) for part, x in zip(self.parts, self.split(sample), strict=True)])

    def split(self, sample: Nest) -> list[tf.Tensor]:
        """A sample as one flat tensor per part."""
        pieces = []
        for leaf, parts in self._leaves:
            value, sizes = leaf.pick(sample), [part.size for part in parts]
            batch = shape_of(value)[: len(value.shape) - len(leaf.space.shape)]
            pieces += _split(tf.reshape(value, [*batch, sum(sizes)]), sizes)
        return pieces

    def from_flat(self, flat: tf.Tensor) -> Nest:
        """The sample of Box actions that stand side by side in `[..., width]`, as `features` puts them."""
        return self.merge(_split(flat, [part.size for part in self.parts]))

    def merge(self, pieces: Sequence[tf.Tensor]) -> Nest:
        """The inverse of `split`."""
        remaining, values = iter(pieces), []
        for leaf, parts in self._leaves:
            flat = join([next(remaining) for _ in parts])
            values.append(tf.reshape(flat, [*shape_of(flat)[:-1], *leaf.space.shape]))
        return spaces.pack(self.space, values)


class ActionDistribution:
    """Independent Categorical, Bernoulli and Normal parts, one for each part of the action space.

    Args:
        outputs: `[..., codec.width]` logits and means.
        log_std: `[..., codec.continuous_size]` or just that last axis; `()` if there are no Box parts.
        mask: bool `[..., mask_size]`, or `()`.
    """

    def __init__(self, codec: ActionCodec, outputs: tf.Tensor, log_std: Nest = (), mask: Nest = ()) -> None:
        self.codec, self.outputs, self.log_std, self.mask = codec, outputs, log_std, mask
        self._widths = [part.width for part in codec.parts]
        masks = iter(_split(mask, [p.width for p in codec.parts if p.masked]) if tf.is_tensor(mask) else [])
        sizes = [part.size for part in codec.parts if part.continuous]
        log_stds = iter(_split(log_std, sizes) if sizes else [])
        self.parts = []
        for part, output in zip(codec.parts, _split(outputs, self._widths), strict=True):
            if part.masked and tf.is_tensor(mask):
                output = tf.where(next(masks), output, ILLEGAL)
            self.parts.append((part, output, next(log_stds) if part.continuous else None))

    def choose(self, noise: tf.Tensor | None) -> Nest:
        """A sample made from uniform noise `[..., codec.width]`, or the mode if there is none."""
        noises = [None] * len(self.parts) if noise is None else _split(noise, self._widths)
        pairs = zip(self.parts, noises, strict=True)
        return self.codec.merge([part.choose(output, log_std, x) for (part, output, log_std), x in pairs])

    def log_prob(self, sample: Nest) -> tf.Tensor:
        pairs = zip(self._distributions(), self.codec.split(sample), strict=True)
        return tf.add_n([distribution.log_prob(piece) for distribution, piece in pairs])

    def log_propensity(self, sample: Nest, drift: Nest = (), squash: Any = None) -> tf.Tensor:
        """As `log_prob`, but of the action that the env gets, with its Box values scaled, clipped and rounded.

        Args:
            drift: `[..., codec.continuous_size, 2]`: the mean and log-std of noise that is not standard normal.
            squash: what took the Normal's draw to the sample, if anything.
        """
        pieces = list(zip(self.parts, self._distributions(), self.codec.split(sample), strict=True))
        logs = [distribution.log_prob(x) for (part, *_), distribution, x in pieces if not part.continuous]
        if self.codec.continuous_size:
            values = join([x for (part, *_), _, x in pieces if part.continuous])
            mean, log_std = join([output for part, output, _ in self.parts if part.continuous]), self.log_std
            if tf.is_tensor(drift):
                mean, log_std = mean + tf.exp(log_std) * drift[..., 0], log_std + drift[..., 1]
            logs.append(log_box_propensity(self.codec.space, values, mean, log_std, squash))
        return tf.add_n(logs)

    def with_floor(self, floor: float) -> "ActionDistribution":
        """With at least this probability for each legal value of each choice and bit. It takes no Box parts."""
        logits = join([part.with_floor(output, floor) for part, output, _ in self.parts])
        return ActionDistribution(self.codec, logits, (), self.mask)

    def entropy(self) -> tf.Tensor:
        return tf.add_n([distribution.entropy() for distribution in self._distributions()])

    def kl_divergence(self, other: "ActionDistribution") -> tf.Tensor:
        pairs = zip(self._distributions(), other._distributions(), strict=True)
        return tf.add_n([ours.kl_divergence(theirs) for ours, theirs in pairs])

    def probabilities(self) -> tf.Tensor | None:
        """Of every choice and bit, side by side. None if all parts are continuous."""
        values = [part.probabilities(output) for part, output, _ in self.parts if not part.continuous]
        return join(values) if values else None

    def components(self, *samples: Nest) -> Iterator[tuple[Any, ...]]:
        """Each of `parts` and its piece of each sample, with every categorical component as a part of its own."""
        for (part, output, log_std), *pieces in zip(self.parts, *map(self.codec.split, samples), strict=True):
            if not part.masked:
                yield part, output, log_std, *pieces
                continue
            for logits, *indices in zip(*(tf.split(x, part.size, -1) for x in (output, *pieces)), strict=True):
                yield _Choices(1, part.values), logits, log_std, *indices

    def _distributions(self) -> list[Any]:
        return [part.distribution(output, log_std) for part, output, log_std in self.parts]


class Squashed(NamedTuple):
    """The propensities of samples whose Box values are drawn from `raw`, and then go through `squash`."""

    raw: ActionDistribution
    squash: Any

    def log_propensity(self, sample: Nest, drift: Nest = ()) -> tf.Tensor:
        return self.raw.log_propensity(sample, drift, self.squash)


class Squash:
    """Takes the real line onto the range of each dimension of a sample: by tanh between two bounds, by softplus
    away from one, and unchanged where there is none."""

    def __init__(self, action_space: Any) -> None:
        sides = [np.reshape(spaces.bounds(leaf.space), (2, -1)) for leaf in spaces.leaves(action_space)]
        self._has_low, self._has_high = has_low, has_high = np.isfinite(np.concatenate(sides, axis=1))
        above = tfb.Chain([tfb.Shift(-1.0), tfb.Softplus()])
        kinds = [
            (has_low & has_high, tfb.Tanh()),
            (has_low & ~has_high, above),
            (~has_low & has_high, tfb.Chain([tfb.Scale(-1.0), above, tfb.Scale(-1.0)])),
            (~has_low & ~has_high, tfb.Identity()),
        ]
        self._kinds = [(where, bijector) for where, bijector in kinds if where.any()]

    def forward(self, raw: tf.Tensor) -> tf.Tensor:
        return self._by_dimension([bijector.forward(raw) for _, bijector in self._kinds])

    def snapped(self, sample: tf.Tensor) -> tf.Tensor:
        """With each value that is all but at a bound exactly on it, so that the bound has a known probability."""
        is_beyond = ((sample < -_EDGE) & self._has_low) | ((sample > _EDGE) & self._has_high)
        return tf.where(is_beyond, tf.sign(sample), sample)

    def inverse(self, sample: tf.Tensor) -> tf.Tensor:
        """Of float64 samples. A bound gives the raw value from which on they are `snapped` to it."""
        has_low, has_high = self._has_low, self._has_high
        sample = tf.clip_by_value(sample, np.where(has_low, -_EDGE, -np.inf), np.where(has_high, _EDGE, np.inf))
        side = np.where(has_low, 1.0, -1.0)
        distance = 1 + side * sample
        one_sided = side * (distance + tf.math.log(-tf.math.expm1(-distance)))  # The inverse of softplus.
        return tf.where(has_low & has_high, tf.atanh(sample), tf.where(has_low | has_high, one_sided, sample))

    def log_slopes(self, raw: tf.Tensor) -> tf.Tensor:
        """From the value before squashing, so that it stays finite where tanh has rounded to 1."""
        return self._by_dimension([bijector.forward_log_det_jacobian(raw, 0) for _, bijector in self._kinds])

    def _by_dimension(self, values: list[tf.Tensor]) -> tf.Tensor:
        chosen = values[0]
        for (where, _), value in zip(self._kinds[1:], values[1:], strict=True):
            chosen = tf.where(where, value, chosen)
        return chosen
