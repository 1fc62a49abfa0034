"""The replay of the off-policy agents: a ring, with a frame pool for each screen and optional priorities."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.replay.frames import FrameLayout, FramePool
from tfagents_lite.replay.priorities import Priorities
from tfagents_lite.replay.ring import Ring, check_fits
from tfagents_lite.trajectory import Nest, PolicyInput, Trajectory


class Draw(NamedTuple):
    """Which steps were drawn, `[N]`."""

    number: tf.Tensor
    weight: tf.Tensor
    """The importance weight of its loss: 1 without priorities."""


class Transitions(NamedTuple):
    """`[N, ...]` transitions of up to n steps. The target of each is `reward + discount * value(successor)`."""

    inputs: PolicyInput
    action: Nest
    state: Nest
    """The policy's state just after it chose `action`."""
    reward: tf.Tensor
    """The discounted sum over the steps."""
    discount: tf.Tensor
    """Gamma to the number of steps, or 0 if the episode terminated."""
    successor: PolicyInput
    """What the last step led to."""


class Replay:
    """Takes no memory until `open` or `restore`, so an agent that only acts pays nothing for it.

    Args:
        specs: one step of one env, from `ring.step_specs`.
        priority_exponent: None samples uniformly.
    """

    ring: Ring

    def __init__(
        self, specs: Trajectory, space: gym.Space, capacity: int, priority_exponent: float | None = None
    ) -> None:
        self.capacity, self._space, self._exponent = capacity, space, priority_exponent
        self._layouts = {x.path: FrameLayout(x.space) for x in spaces.leaves(space) if spaces.is_screen(x.space)}
        ids = {path: tf.TensorSpec([layout.depth], tf.int64) for path, layout in self._layouts.items()}
        self._specs = specs._replace(inputs=self._swap(specs.inputs, ids), successor=self._swap(specs.successor, ids))
        self._parts: dict[str, Any] = {}
        self._pools: dict[Any, FramePool] = {}
        self._priorities: Priorities | None = None

    @property
    def bytes_needed(self) -> int:
        per_step = Ring.step_bytes(self._specs) + (0 if self._exponent is None else 5)  # A leaf, and its share of sums.
        return self.capacity * per_step + sum(layout.pool_bytes(self.capacity) for layout in self._layouts.values())

    def check_fits(self) -> None:
        if not self._parts:
            check_fits(self.bytes_needed, self.capacity)

    def open(self, num_envs: int, steps: int) -> None:
        """Gets ready, eagerly, for rollouts of `[steps, num_envs]` that do not follow on from the stored ones."""
        self._allocate()
        self.ring.cut()
        for pool in self._pools.values():
            pool.open(num_envs, steps)

    def tend(self) -> None:
        for pool in self._pools.values():
            pool.tend()

    def add(self, trajectory: Trajectory) -> None:
        before, after = {}, {}
        for leaf in spaces.leaves(self._space):
            if leaf.path in self._pools:
                screens = leaf.pick(trajectory.observation), leaf.pick(trajectory.next_observation)
                before[leaf.path], after[leaf.path] = self._pools[leaf.path].store(*screens)
        inputs, successor = self._swap(trajectory.inputs, before), self._swap(trajectory.successor, after)
        numbers = self.ring.add(trajectory._replace(inputs=inputs, successor=successor))
        for path, pool in self._pools.items():
            pool.claim(numbers, before[path])
        if self._priorities:
            self._priorities.add(numbers % self.capacity)

    def draw(self, count: int, seed: tf.Tensor, length: int = 1, correction: Any = 1.0) -> Draw:
        """Starts for windows of `length` rows. `correction` is the exponent of the importance weights."""
        if not self._priorities:
            return Draw(self.ring.draw(count, seed, length), tf.ones([count]))
        slots, priorities = self._priorities.draw(count, seed)
        newest = self.ring.written - 1
        # The maximum matters only while a frame pool that is too small has dropped steps early.
        numbers = tf.maximum(newest - (newest - slots) % self.capacity, self.ring.oldest)
        return Draw(numbers, (tf.reduce_min(priorities) / priorities) ** correction)

    def prioritize(self, numbers: tf.Tensor, errors: tf.Tensor) -> None:
        if self._priorities:
            self._priorities.update(numbers % self.capacity, errors)

    def transitions(self, numbers: tf.Tensor, n_step: int, gamma: float) -> Transitions:
        """Each stops early at the end of its episode, at a cut, or at the write head."""
        first = last = self.ring.read(numbers)
        reward, discount = first.reward, tf.constant(gamma)
        if n_step > 1:
            rows, row_numbers = self.ring.window(numbers, n_step)
            # A row counts unless one before it ended. A product with a triangle of ones is the cheapest running sum.
            earlier = np.tri(n_step, k=-1, dtype=np.float32)[..., None]
            counts = tf.reduce_sum(earlier * tf.cast(rows.ended, tf.float32), axis=1) < 1
            powers = (gamma ** np.arange(n_step + 1)).astype(np.float32)[:, None]
            reward = tf.reduce_sum(tf.where(counts, powers[:-1] * rows.reward, 0.0), axis=0)
            discount = tf.reduce_min(tf.where(counts, powers[1:], 1.0), axis=0)
            last = self.ring.read(tf.reduce_max(tf.where(counts, row_numbers, numbers), axis=0))
        discount = tf.where(last.terminated, 0.0, discount)
        inputs, successor = self._with_screens(first.inputs), self._with_screens(last.successor)
        return Transitions(inputs, first.action, first.successor.state, reward, discount, successor)

    def sequences(self, numbers: tf.Tensor, length: int) -> tuple[Trajectory, tf.Tensor]:
        """Windows `[length, N, ...]`, and which of their rows are real: not repeats at the write head."""
        rows, row_numbers = self.ring.window(numbers, length)
        real = row_numbers > tf.concat([row_numbers[:1] - 1, row_numbers[:-1]], axis=0)
        return rows._replace(inputs=self._with_screens(rows.inputs), successor=self._with_screens(rows.successor)), real

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"{name}.{key}": x for name, part in self._parts.items() for key, x in part.arrays().items()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._allocate()
        for name, part in self._parts.items():
            part.restore({key.split(".")[1]: x for key, x in arrays.items() if key.split(".")[0] == name})

    def _allocate(self) -> None:
        if self._parts:
            return
        self.check_fits()
        self.ring = Ring(self._specs, self.capacity)
        self._pools = {path: FramePool(layout, self.ring) for path, layout in self._layouts.items()}
        self._parts = {"ring": self.ring, **{f"screen{index}": x for index, x in enumerate(self._pools.values())}}
        if self._exponent is not None:
            self._parts["priorities"] = self._priorities = Priorities(self.capacity, self._exponent)

    def _with_screens(self, inputs: PolicyInput) -> PolicyInput:
        screens = [leaf for leaf in spaces.leaves(self._space) if leaf.path in self._pools]
        return self._swap(inputs, {x.path: self._pools[x.path].load(x.pick(inputs.observation)) for x in screens})

    def _swap(self, inputs: PolicyInput, leaves: dict[Any, Any]) -> PolicyInput:
        """`inputs` with other values at some paths of its observation."""
        observation = spaces.map_leaves(lambda x: leaves.get(x.path, x.pick(inputs.observation)), self._space)
        return inputs._replace(observation=observation)
