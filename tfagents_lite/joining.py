"""Many small leaves of an observation as a few wide tensors. Tracing and compiling cost by the number of tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.trajectory import Nest, shape_of

MANY_LEAVES = 5


class Joined(NamedTuple):
    tables: dict[str, Any]
    """`[..., width]` for each dtype."""


class Joiner:
    """Lays leaves side by side in their own order, as a replay does. So a replay is saved alike in either form."""

    def __init__(self, leaves: Sequence[spaces.Leaf]) -> None:
        self.leaves = list(leaves)
        self.members: dict[str, list[spaces.Leaf]] = {}
        for leaf in leaves:
            self.members.setdefault("int64" if leaf.space.dtype == np.int32 else leaf.space.dtype.name, []).append(leaf)

    def specs(self, batch: Sequence[int | None] = ()) -> Joined:
        widths = {dtype: sum(map(size_of, leaves)) for dtype, leaves in self.members.items()}
        return Joined({dtype: tf.TensorSpec([*batch, width], dtype) for dtype, width in widths.items()})

    def join(self, observation: Nest) -> Joined:
        """Takes any leading axes, and what is joined already."""
        if isinstance(observation, Joined):
            return observation

        def flat(leaf: spaces.Leaf, dtype: str) -> tf.Tensor:
            value, rank = tf.cast(leaf.pick(observation), dtype), len(leaf.space.shape)
            if rank < 2:
                return value if rank else tf.expand_dims(value, -1)
            return tf.reshape(value, [*shape_of(value)[:-rank], size_of(leaf)])

        return Joined({dtype: tf.concat([flat(x, dtype) for x in own], -1) for dtype, own in self.members.items()})

    def join_arrays(self, observation: Nest) -> Joined:
        """The same in NumPy, for a batch `[N, ...]`."""

        def table(dtype: str) -> np.ndarray:
            flat = [leaf.pick(observation).reshape(-1, size_of(leaf)) for leaf in self.members[dtype]]
            return np.concatenate(flat, axis=1, dtype=dtype)

        return Joined({dtype: table(dtype) for dtype in self.members})

    def within(self, record: Any) -> Any:
        """A rollout, a trajectory or a policy's input, with its observations joined."""
        if "observation" in record._fields:
            return record._replace(observation=self.join(record.observation))
        parts = {"trajectory", "following", "inputs", "successor"}.intersection(record._fields)
        return record._replace(**{name: self.within(getattr(record, name)) for name in sorted(parts)})


def size_of(leaf: spaces.Leaf) -> int:
    return math.prod(leaf.space.shape)
