"""Which actions were ever legal in training. The outputs for the others are as random as they began."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces


class EverLegal:
    """It is no weight, so going back to earlier weights leaves it alone.

    It does nothing without masks, or with candidates, where one network scores every place.
    """

    def __init__(self, env_spaces: EnvSpaces, masked: bool) -> None:
        self._action, self._is_quiet, self._has_warned = env_spaces.action, False, False
        self.size = spaces.mask_size(env_spaces.action) if masked and not env_spaces.picks else 0
        self.seen: Any = tf.Variable(tf.zeros([self.size], tf.bool), trainable=False) if self.size else None

    def add(self, masks: Any) -> None:
        """Takes flat masks with any leading axes, eagerly or in a graph."""
        if self.size:
            legal = tf.reduce_any(tf.reshape(masks, [-1, self.size]), axis=0)
            self.seen.assign(self.seen | legal, read_value=False)

    def untrained(self) -> np.ndarray | None:
        """A mask of the actions that were never legal. It is None if there are none, or before any training."""
        if not self.size:
            return None
        seen = self.seen.numpy()
        return ~seen if seen.any() and not seen.all() else None

    def check(self, masks: Any, untrained: np.ndarray | None = None) -> None:
        """Warns, once, if masks `[N, size]` offer an action that is `untrained`, by default as things now stand."""
        if self._is_quiet or self._has_warned:
            return
        untrained = self.untrained() if untrained is None else untrained
        if untrained is None or not (offered := np.flatnonzero(masks.any(axis=0) & untrained)).size:
            return
        self._has_warned = True
        others = f" (and {len(offered) - 1:,} more)" if len(offered) > 1 else ""
        warnings.warn(
            f"The mask offers {self._name(offered[0])}{others}, which was never legal in this agent's training, so it "
            "has learnt nothing about it. If an action is a place in a list, make the agent with candidates=..., which "
            "scores a list of any length. Otherwise train it where that action is legal.",
            stacklevel=4,
        )

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """For the length of a `fit`, which may yet come to the actions that its validation is offered."""
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def _name(self, entry: int) -> str:
        """Of an entry of a flat mask, as in `action 12` or `action['move'][1] = 3`."""
        parts = [
            (leaf.name("action") + "".join(f"[{axis}]" for axis in index), start)
            for leaf in spaces.leaves(self._action)
            if spaces.mask_size(leaf.space)
            for index, start in zip(np.ndindex(leaf.space.shape), spaces.categories(leaf.space)[1], strict=True)
        ]
        spans = spaces.mask_parts(self._action)
        index = next(index for index, span in enumerate(spans) if entry < span.stop)
        name, value = parts[index][0], parts[index][1] + entry - spans[index].start
        return f"action {value}" if name == "action" else f"{name} = {value}"
