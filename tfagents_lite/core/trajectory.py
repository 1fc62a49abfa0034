"""The records that runners hand to learners. Tensors are time-major, `[T, B, ...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

Nest = Any
"""A tensor, or dicts and tuples of tensors. `()` is the empty nest and stands for "not used"."""


class PolicyInput(NamedTuple):
    """Everything that a policy may look at in one step."""

    observation: Nest
    """As the env gave it: its structure, shapes and dtypes."""
    action_mask: Nest
    """bool `[..., mask_size]`, or `()`."""
    state: Nest
    """float32 `[..., state_size]`, zeros at an episode's start, or `()`."""
    reward: tf.Tensor
    """The reward of the step before; 0 at an episode's start."""
    elapsed: tf.Tensor
    """int32: steps since the episode began."""
    restarts: Nest = ()
    """bool, in a sequence: whether the row before ended or was cut, so that a memory starts again from `state`."""
    advice: Nest = ()
    """While it acts: the answer of the rule that the agent starts from, as the env would take it."""


class Trajectory(NamedTuple):
    """T real transitions from each of B envs. There are no filler rows."""

    inputs: PolicyInput
    action: Nest
    """The policy's own sample: indices from 0, and Box values before they are mapped to the bounds."""
    reward: tf.Tensor
    """The env's raw reward."""
    terminated: tf.Tensor
    """The episode really ended: nothing follows, so nothing is bootstrapped."""
    truncated: tf.Tensor
    """The episode was cut short, by a time limit for instance: bootstrap from `successor`."""
    successor: PolicyInput
    """What the step led to, before any reset."""
    extras: Nest = ()
    """By name, any further tensors for each step, such as the numbers from the info that a reward stream asks for."""

    @property
    def observation(self) -> Nest:
        return self.inputs.observation

    @property
    def next_observation(self) -> Nest:
        return self.successor.observation

    @property
    def ended(self) -> tf.Tensor:
        return self.terminated | self.truncated

    def with_restarts(self) -> Trajectory:
        """Marks them, for a memory that is to be unrolled. A column may hold pieces of many episodes."""
        if not tf.is_tensor(self.inputs.state) or tf.is_tensor(self.inputs.restarts):
            return self
        never = tf.zeros_like(self.terminated)
        inputs = self.inputs._replace(restarts=tf.concat([never[:1], self.ended[:-1]], axis=0))
        return self._replace(inputs=inputs, successor=self.successor._replace(restarts=never))


class Rollout(NamedTuple):
    trajectory: Trajectory
    following: PolicyInput
    """`[B, ...]`: what the policy sees after the last row, past any reset."""
    log_propensity: Nest = ()
    """`[T, B]`: the log-probability of each action, if the policy that chose it may be older than the learner's."""


def shape_of(tensor: tf.Tensor) -> list[Any]:
    """Python ints for the sizes that are known when tracing, tensors for the rest."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def fold_batch(nest: Nest) -> Nest:
    """`[T, B, ...]` to `[T * B, ...]`, on every tensor."""

    def fold(tensor: tf.Tensor) -> tf.Tensor:
        steps, envs, *rest = shape_of(tensor)
        return tf.reshape(tensor, [steps * envs, *rest])

    return tf.nest.map_structure(fold, nest)


def unfold_batch(nest: Nest, steps: Any, envs: Any = -1) -> Nest:
    """`[T * B, ...]` to `[T, B, ...]`, on every tensor."""
    return tf.nest.map_structure(lambda x: tf.reshape(x, [steps, envs, *shape_of(x)[1:]]), nest)


def take(nest: Nest, indices: Any, axis: int = 0) -> Nest:
    """`tf.gather` on every tensor."""
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, indices, axis=axis), nest)


def concatenate(parts: Sequence[Nest], axis: int = 0) -> Nest:
    """`np.concatenate` on nests of arrays."""
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays, axis), *parts)


def select(condition: tf.Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """`tf.where` on every tensor, with `condition` along the leading axes."""

    def where(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        spare_axes = len(second.shape) - len(condition.shape)
        wide = tf.reshape(condition, shape_of(condition) + [1] * spare_axes) if spare_axes else condition
        return tf.where(wide, first, second)

    return tf.nest.map_structure(where, chosen, otherwise)


def zero_where(condition: tf.Tensor, nest: Nest) -> Nest:
    return select(condition, tf.nest.map_structure(lambda x: tf.zeros([], x.dtype), nest), nest)


def zeros(specs: Nest) -> Nest:
    return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)
