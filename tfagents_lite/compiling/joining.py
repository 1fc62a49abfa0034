"""Many small leaves of an observation as a few wide tensors. Tracing and compiling cost by the number of tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.compiling.packing import Packing
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import Nest

MANY_LEAVES = 5


class Joined(NamedTuple):
    tables: dict[str, Any]
    """`[..., width]` for each dtype."""


class Joiner:
    """Lays leaves side by side in their own order, as a replay does. So a replay is saved alike in either form."""

    def __init__(self, leaves: Sequence[spaces.Leaf]) -> None:
        self.leaves = list(leaves)
        specs = [tf.TensorSpec(leaf.space.shape, leaf.space.dtype) for leaf in leaves]
        self._packing = Packing(specs, {"int32": "int64"})
        self.members = {dtype: [leaves[i] for i in indices] for dtype, indices in self._packing.members.items()}

    def specs(self, batch: Sequence[int | None] = ()) -> Joined:
        return Joined(self._packing.table_specs(*batch))

    def join(self, observation: Nest) -> Joined:
        """Takes any leading axes, and what is joined already."""
        if isinstance(observation, Joined):
            return observation
        return Joined(self._packing.pack([leaf.pick(observation) for leaf in self.leaves]))

    def apart(self, observation: Joined) -> list[tf.Tensor]:
        """The leaves again."""
        return self._packing.unpack(observation.tables)

    def join_arrays(self, observation: Nest) -> Joined:
        """The same in NumPy, for a batch `[N, ...]`."""
        tables = self._packing.pack_arrays([leaf.pick(observation) for leaf in self.leaves])
        return Joined(dict(zip(sorted(self.members), tables, strict=True)))

    def within(self, record: Any) -> Any:
        """A rollout, a trajectory or a policy's input, with its observations joined."""
        if "observation" in record._fields:
            return record._replace(observation=self.join(record.observation))
        parts = {"trajectory", "following", "inputs", "successor"}.intersection(record._fields)
        return record._replace(**{name: self.within(getattr(record, name)) for name in sorted(parts)})
