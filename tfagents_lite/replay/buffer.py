"""The replay of the off-policy agents: a ring, with a frame pool for each screen and optional priorities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import devices
from tfagents_lite.core import nests, spaces
from tfagents_lite.core.lists import Path
from tfagents_lite.core.trajectory import PolicyInput, Trajectory
from tfagents_lite.replay.frames import FrameLayout, FramePool
from tfagents_lite.replay.priorities import Priorities
from tfagents_lite.replay.ring import Ring
from tfagents_lite.replay.tables import check_fits


class Draw(NamedTuple):
    """Which steps were drawn, `[N]`."""

    number: tf.Tensor
    weight: tf.Tensor
    """The importance weight of its loss: 1 without priorities."""


class ReplayBuffer:
    """Takes no memory until `open` or `restore`, so an agent that only acts pays nothing for it.

    Args:
        specs: one step of one env, from `ring.step_specs`.
        priority_exponent: None samples uniformly.
        unpooled: the paths in `space` under which screens are stored whole, and not each frame once. `()` is all.
    """

    ring: Ring
    on_host = False
    """Whether it is on another device than the networks, where their XLA program cannot reach it."""
    device = devices.HOST

    def __init__(
        self,
        specs: Trajectory,
        space: gym.Space,
        capacity: int,
        priority_exponent: float | None = None,
        unpooled: Sequence[Path] = (),
    ) -> None:
        self.capacity, self._space, self._exponent = capacity, space, priority_exponent
        self._screens = [leaf for leaf in spaces.leaves(nests.without(space, unpooled)) if spaces.is_screen(leaf.space)]
        self._layouts = {leaf.path: FrameLayout(leaf.space) for leaf in self._screens}
        ids = {path: tf.TensorSpec([layout.depth], tf.int64) for path, layout in self._layouts.items()}
        self._specs = specs._replace(inputs=self._swap(specs.inputs, ids), successor=self._swap(specs.successor, ids))
        self._parts: dict[str, Any] = {}
        self._pools: dict[Any, FramePool] = {}
        self._priorities: Priorities | None = None
        self.shared_lists: list[tuple[spaces.Leaf, Callable[[tf.Tensor], tf.Tensor]]] = []
        """Lists that are stored as ids, as screens are, each with the function that loads them."""

    @property
    def bytes_needed(self) -> int:
        per_step = Ring.step_bytes(self._specs)
        if self._exponent is not None:
            per_step += 5  # A float32 priority, and about one more byte for the sums above it in the tree.
        return self.capacity * per_step + sum(layout.pool_bytes(self.capacity) for layout in self._layouts.values())

    def check_fits(self) -> None:
        """Chooses the device. A GPU keeps half of its memory for the networks, or else the replay stays on the host."""
        if self._parts:
            return
        training_device = devices.current()
        self.on_host = devices.has_accelerator() and 2 * self.bytes_needed > devices.free_bytes(training_device)
        self.device = devices.HOST if self.on_host else training_device
        with tf.device(self.device):
            check_fits(self.bytes_needed, self.capacity)

    def open(self, num_envs: int, steps: int) -> None:
        """Gets ready, eagerly, for rollouts of `[steps, num_envs]` that do not follow on from the stored ones."""
        self._allocate()
        with tf.device(self.device):
            self.ring.cut()
            for pool in self._pools.values():
                pool.open(num_envs, steps)

    def between_calls(self) -> None:
        for pool in self._pools.values():
            with tf.device(self.device):
                pool.grow_if_needed()

    def check_lists(self, steps_to_come: int) -> None:
        if self._parts:
            self.ring.check_lists(steps_to_come, "replay_capacity")

    def add(self, trajectory: Trajectory) -> None:
        before, after = {}, {}
        for leaf in self._screens:
            screens = leaf.pick(trajectory.observation), leaf.pick(trajectory.next_observation)
            before[leaf.path], after[leaf.path] = self._pools[leaf.path].store(*screens)
        inputs, successor = self._swap(trajectory.inputs, before), self._swap(trajectory.successor, after)
        numbers = self.ring.add(trajectory._replace(inputs=inputs, successor=successor))
        for path, pool in self._pools.items():
            pool.claim(numbers, before[path])
        if self._priorities:
            self._priorities.add(numbers % self.capacity)

    def keep_latest(self, count: int) -> None:
        """Drops all earlier steps. Call it eagerly."""
        with tf.device(self.device):
            oldest = tf.maximum(self.ring.oldest, self.ring.written - count)
            if self._priorities:
                self._priorities.remove(tf.range(self.ring.oldest.read_value(), oldest) % self.capacity)
            self.ring.oldest.assign(oldest)

    def draw(self, count: int, seed: tf.Tensor, length: int = 1, correction: Any = 1.0) -> Draw:
        """Starts for windows of `length` rows. `correction` is the exponent of the importance weights."""
        if not self._priorities:
            return Draw(self.ring.draw(count, seed, length), tf.ones([count]))
        slots, priorities = self._priorities.draw(count, seed)
        # The maximum matters only while a frame pool that is too small has dropped steps early.
        numbers = tf.maximum(self.ring.numbers_in(slots), self.ring.oldest)
        return Draw(numbers, (tf.reduce_min(priorities) / priorities) ** correction)

    def prioritize(self, numbers: tf.Tensor, errors: tf.Tensor) -> None:
        if self._priorities:
            self._priorities.update(numbers % self.capacity, errors)

    def windows(self, numbers: tf.Tensor, length: int) -> tuple[Trajectory, tf.Tensor]:
        """Steps `[length, N, ...]`, and which of them are real: not repeats at the write head.

        Their screens are still ids, which are cheap to move. `with_screens` loads the rows that are wanted.
        """
        rows, row_numbers = self.ring.window(numbers, length)
        return rows, row_numbers > tf.concat([row_numbers[:1] - 1, row_numbers[:-1]], axis=0)

    def with_screens(self, inputs: PolicyInput) -> PolicyInput:
        screens = {leaf.path: self._pools[leaf.path].load(leaf.pick(inputs.observation)) for leaf in self._screens}
        return self._swap(inputs, screens | {x.path: load(x.pick(inputs.observation)) for x, load in self.shared_lists})

    def arrays(self) -> dict[str, Any]:
        return {f"{name}.{key}": x for name, part in self._parts.items() for key, x in part.arrays().items()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._allocate()
        for name, part in self._parts.items():
            with tf.device(self.device):
                part.restore({key.split(".")[1]: x for key, x in arrays.items() if key.split(".")[0] == name})

    def _allocate(self) -> None:
        if self._parts:
            return
        self.check_fits()
        with tf.device(self.device):
            self.ring = Ring(self._specs, self.capacity)
            self._pools = {path: FramePool(layout, self.ring) for path, layout in self._layouts.items()}
            self._parts = {"ring": self.ring, **{f"screen{i}": x for i, x in enumerate(self._pools.values())}}
            if self._exponent is not None:
                self._parts["priorities"] = self._priorities = Priorities(self.capacity, self._exponent)

    def _swap(self, inputs: PolicyInput, leaves: dict[Any, Any]) -> PolicyInput:
        """`inputs` with other values at some paths of its observation."""
        if not leaves:
            return inputs
        observation = spaces.map_leaves(lambda x: leaves.get(x.path, x.pick(inputs.observation)), self._space)
        return inputs._replace(observation=observation)
