"""Screens stored frame by frame, so that a frame that appears in many stacks is kept once."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import shape_of
from tfagents_lite.replay.ring import Ring
from tfagents_lite.replay.tables import Head, check_fits, counter, put, put_head

SPARE = 1.05
"""The pool has this many frames for each that it expects. The spare ones go to the starts of episodes."""


class FrameLayout:
    """Which axis of a screen may count stacked frames. A wrong guess costs memory, never correctness."""

    def __init__(self, space: Any) -> None:
        others = [axis for axis in range(len(space.shape)) if axis not in (spaces.image_axes(space) or ())]
        is_colour = others == [2] and space.shape[2] == 3
        self.axis = others[0] if others and not is_colour else 0
        self.depth: int = space.shape[self.axis] if others and not is_colour else 1
        self.shape, self.dtype = space.shape, tf.as_dtype(space.dtype)
        self.width = math.prod(space.shape) // self.depth
        self.frame_bytes: int = self.width * self.dtype.size

    def split(self, screens: tf.Tensor) -> tf.Tensor:
        """`[N, *shape]` to `[N, depth, width]`."""
        stacks = tf.reshape(screens, [-1, math.prod(self.shape[: self.axis]), self.depth, self._inner()])
        return tf.reshape(tf.transpose(stacks, [0, 2, 1, 3]), [-1, self.depth, self.width])

    def join(self, frames: tf.Tensor) -> tf.Tensor:
        """`[..., depth, width]` to `[..., *shape]`."""
        stacks = tf.reshape(frames, [-1, self.depth, math.prod(self.shape[: self.axis]), self._inner()])
        return tf.reshape(tf.transpose(stacks, [0, 2, 1, 3]), [*shape_of(frames)[:-2], *self.shape])

    def pool_bytes(self, capacity: int) -> int:
        return math.ceil(capacity * SPARE) * self.frame_bytes + capacity * tf.int64.size

    def _inner(self) -> int:
        return self.width // math.prod(self.shape[: self.axis])


class FramePool:
    """A circular store of one screen's frames. The ring holds their ids in place of the screen.

    A frame is shared only after its pixels were compared, so resets, padding and screens that are no stacks
    at all come back exactly. Those take more than one frame a step: the pool then grows between compiled calls, and
    until it has, the ring drops its oldest steps before their frames are overwritten.
    """

    def __init__(self, layout: FrameLayout, ring: Ring) -> None:
        self._layout, self._ring = layout, ring
        self._written, self._size = counter(), counter()
        self._size.assign(math.ceil(ring.capacity * SPARE))
        self._frames = tf.Variable(self._blank(), trainable=False, shape=[None, layout.width])
        self._latest = tf.Variable(tf.zeros([0, layout.depth], tf.int64), trainable=False, shape=[None, layout.depth])
        # For each slot of the ring: neither that step nor a later one uses a frame below this id.
        self._floors = tf.Variable(tf.zeros([ring.capacity], tf.int64), trainable=False)

    def open(self, num_envs: int, steps: int) -> None:
        """Gets ready for rollouts of `[steps, num_envs]` from envs that were just reset."""
        depth = self._layout.depth
        self._latest.assign(tf.fill([num_envs, depth], tf.constant(-1, tf.int64)))
        if (worst_rollout := (steps + depth) * num_envs * 2 * depth) > int(self._size):
            self._grow(worst_rollout)

    def store(self, screens: tf.Tensor, successors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes two `[T, B, *shape]`, and returns the `[T, B, depth]` ids of each."""
        latest = tf.ensure_shape(self._latest.read_value(), [screens.shape[1], self._layout.depth])
        latest, ids = graph.scan(self._store_row, latest, (screens, successors), (latest, latest))
        self._latest.assign(latest)
        return ids

    def claim(self, numbers: tf.Tensor, ids: tf.Tensor) -> None:
        """Notes the frames that the ring's newest steps use, and drops the steps whose frames they overwrote."""
        ring = self._ring
        put(self._floors, numbers % ring.capacity, tf.zeros_like(numbers) + tf.reduce_min(ids))
        lost_below = self._written - self._size
        (oldest,) = tf.while_loop(
            lambda number: self._floors.sparse_read(number % ring.capacity) < lost_below,
            lambda number: (number + 1,),
            (ring.oldest.read_value(),),
        )
        ring.oldest.assign(oldest)

    def load(self, ids: tf.Tensor) -> tf.Tensor:
        return self._layout.join(self._frames.sparse_read(ids % self._size))

    def grow_if_needed(self) -> None:
        """Once the pool is half full, grows it if a full ring will need more frames than it has."""
        used, size = len(self._ids_in_use()), int(self._size)
        if 2 * used > size and (needed := used * self._ring.capacity / int(self._ring.size)) > size:
            self._grow(math.ceil(needed * SPARE))

    def arrays(self) -> dict[str, Any]:
        written, size = int(self._written), int(self._size)
        return {
            "frames": Head(self._frames, min(written, size)),
            "floors": Head(self._floors, min(int(self._ring.written), self._ring.capacity)),
            "counters": np.array([written, size]),
        }

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        written, size = arrays["counters"].tolist()
        if size != int(self._size):
            self._resize(size)
        self._written.assign(written)
        put_head(self._frames, arrays["frames"])
        put_head(self._floors, arrays["floors"])

    def _store_row(self, latest: tf.Tensor, row: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        envs, depth = latest.shape
        screen, successor = (self._layout.split(x) for x in row)
        is_last = np.arange(depth) == depth - 1
        unchanged = tf.reduce_all(screen == self._frames.sparse_read(latest % self._size), axis=[1, 2])
        continues = (unchanged & (latest[:, 0] >= 0))[:, None]
        shifted = tf.reduce_all(screen[:, 1:] == successor[:, :-1], axis=[1, 2])[:, None]
        # A reset pads the stack with zeros or with copies of its first frame.
        repeats = tf.reduce_all(screen[:, 1:] == screen[:, :-1], axis=2)
        differs = ~tf.pad(repeats, [[0, 0], [1, 0]])
        is_new = tf.reshape(tf.concat([differs & ~continues, ~shifted | is_last], axis=1), [-1])

        ids = self._written + tf.cumsum(tf.cast(is_new, tf.int64)) - 1
        frames = tf.reshape(tf.concat([screen, successor], axis=1), [-1, self._layout.width])
        # XLA needs fixed shapes, so the frames that are not new go to a spare last row.
        put(self._frames, tf.where(is_new, ids % self._size, self._size), frames)
        self._written.assign(ids[-1] + 1)

        screen_ids, successor_ids = tf.unstack(tf.reshape(ids, [envs, 2, depth]), axis=1)
        screen_ids = tf.where(continues, latest, screen_ids)
        successor_ids = tf.where(shifted, tf.concat([screen_ids[:, 1:], successor_ids[:, -1:]], 1), successor_ids)
        return successor_ids, (screen_ids, successor_ids)

    def _ids_in_use(self) -> range:
        return range(int(self._floors.sparse_read(self._ring.oldest % self._ring.capacity)), int(self._written))

    def _grow(self, size: int) -> None:
        in_use = self._ids_in_use()
        ids = tf.range(in_use.start, in_use.stop, dtype=tf.int64)
        frames = self._frames.sparse_read(ids % self._size)
        self._resize(size)
        put(self._frames, ids % size, frames)

    def _resize(self, size: int) -> None:
        check_fits(2 * size * self._layout.frame_bytes, self._ring.capacity)  # Assigning briefly needs a copy.
        self._size.assign(size)
        self._frames.assign(self._blank(), read_value=False)

    def _blank(self) -> tf.Tensor:
        return tf.zeros([int(self._size) + 1, self._layout.width], self._layout.dtype)
