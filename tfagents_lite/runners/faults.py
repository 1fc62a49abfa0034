"""Applies the rules of `reading` to an in-graph env's rollout."""

from typing import Any

import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.distributions import leaves_a_choice
from tfagents_lite.envs.graph_env import GRAPH_OPS
from tfagents_lite.masks import NO_ACTION, NOT_A_MASK
from tfagents_lite.reading.numbers import NOT_FINITE, Rule, not_bits
from tfagents_lite.reading.protocol import Source
from tfagents_lite.trajectory import Trajectory, shape_of


class FaultFinder:
    """Nothing can raise inside XLA, so it keeps the first bad value in a variable, for `raise_fault`."""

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

        bad, mask = {}, trajectory.inputs.action_mask
        for index, leaf in enumerate(self._leaves):
            key, rule = leaf.name("observation"), Rule(leaf.space, GRAPH_OPS)
            before, after = leaf.pick(trajectory.observation), leaf.pick(trajectory.next_observation)
            if index in misfits:
                bad[key, rule.why_lost()] = misfits[index]
            if rule.allows:
                bad_after = anywhere(~rule.allows(after))
                if not after.dtype.is_floating:  # Nothing is predicted from a terminal observation, but NaN spreads.
                    bad_after &= ~trajectory.terminated
                bad[key, rule.why_invalid()] = anywhere(~rule.allows(before)) | bad_after
            if tf.is_tensor(mask) and leaf.path[:1] == (spaces.MASK_KEY,) and before.dtype != tf.bool:
                bad[key, NOT_A_MASK] = anywhere(not_bits(before))
        bad["reward", NOT_FINITE] = ~tf.math.is_finite(trajectory.reward)
        if tf.is_tensor(mask):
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
            raise Source(step).error(key, env, problem)
