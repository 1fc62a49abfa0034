"""The first bad value of an in-graph env."""

from typing import Any

import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite import spaces
from tfagents_lite.distributions import leaves_a_choice
from tfagents_lite.reading.source import NO_ACTION, NOT_A_MASK, NOT_FINITE, bad_value
from tfagents_lite.trajectory import Trajectory, shape_of


class FaultFinder:
    """Finds what must not be learnt from in an in-graph rollout, where nothing can raise."""

    def __init__(self, env_spaces: spaces.EnvSpaces) -> None:
        self._leaves = spaces.leaves(env_spaces.observation)
        self._action_space = env_spaces.action
        self._problems: list[tuple[str, str]] = []
        self.fault = tf.Variable([-1, 0, 0], dtype=tf.int64, trainable=False)  # problem, env, step

    def inspect(self, trajectory: Trajectory, misfits: Any, steps_before: tf.Tensor) -> None:
        """`misfits` is the `Outcome`'s."""
        steps, envs = shape_of(trajectory.reward)

        def anywhere(flags: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(tf.reshape(flags, [steps, envs, -1]), axis=-1)

        bad = {}
        for index, leaf in enumerate(self._leaves):
            key = leaf.name("observation")
            before, after = leaf.pick(trajectory.observation), leaf.pick(trajectory.next_observation)
            if index in misfits:
                bad[key, f"has a value that {leaf.space} cannot hold"] = misfits[index]
            if leaf.space.dtype.kind == "f":
                bad[key, NOT_FINITE] = anywhere(~tf.math.is_finite(before)) | anywhere(~tf.math.is_finite(after))
            elif not isinstance(leaf.space, Box):
                used_after = anywhere(_outside(leaf.space, after)) & ~trajectory.terminated
                bad[key, f"is outside {leaf.space}"] = anywhere(_outside(leaf.space, before)) | used_after
            if tf.is_tensor(trajectory.inputs.action_mask) and leaf.path[:1] == (spaces.MASK_KEY,):
                bad[key, NOT_A_MASK] = anywhere(tf.cast(tf.cast(before, tf.bool), before.dtype) != before)
        bad["reward", NOT_FINITE] = ~tf.math.is_finite(trajectory.reward)
        if tf.is_tensor(mask := trajectory.inputs.action_mask):
            bad["action_mask", NO_ACTION] = ~leaves_a_choice(self._action_space, mask)
        self._problems = list(bad)
        flat = tf.reshape(tf.stack(list(bad.values()), axis=-1), [-1])
        first = tf.argmax(tf.cast(flat, tf.int32))
        found = [first % len(bad), first // len(bad) % envs, steps_before + first // (len(bad) * envs) + 1]
        self.fault.assign(tf.where(tf.reduce_any(flat), tf.stack(found), -1))

    @property
    def clean(self) -> tf.Tensor:
        return self.fault[0] < 0

    def raise_fault(self) -> None:
        index, env, step = self.fault.numpy().tolist()
        if index >= 0:
            self.fault.assign([-1, 0, 0])
            key, problem = self._problems[index]
            raise bad_value(key, env, step, problem)


def _outside(space: Any, value: tf.Tensor) -> tf.Tensor:
    (low, high), value = spaces.value_range(space), tf.cast(value, tf.int64)
    return (value < low) | (value > high)
