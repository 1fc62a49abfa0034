"""The first bad value of an in-graph env."""

import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.envs.batch import bad_value
from tfagents_lite.trajectory import Trajectory, shape_of


class FaultFinder:
    """Finds what must not be learnt from in an in-graph rollout, where nothing can raise."""

    def __init__(self, env_spaces: spaces.EnvSpaces) -> None:
        self._leaves = [x for x in spaces.leaves(env_spaces.observation) if x.space.dtype.kind == "f"]
        self._keys = [*(leaf.name("observation") for leaf in self._leaves), "reward", "action_mask"]
        self._mask_parts = spaces.mask_parts(env_spaces.action)
        self.fault = tf.Variable([-1, 0, 0], dtype=tf.int64, trainable=False)  # key, env, step

    def inspect(self, trajectory: Trajectory, steps_before: tf.Tensor) -> None:
        steps, envs = shape_of(trajectory.reward)

        def not_finite(tensor: tf.Tensor) -> tf.Tensor:
            return ~tf.reduce_all(tf.reshape(tf.math.is_finite(tensor), [steps, envs, -1]), axis=-1)

        pairs = [(x.pick(trajectory.observation), x.pick(trajectory.next_observation)) for x in self._leaves]
        bad = [not_finite(before) | not_finite(after) for before, after in pairs] + [not_finite(trajectory.reward)]
        if tf.is_tensor(mask := trajectory.inputs.action_mask):
            bad.append(~tf.reduce_all([tf.reduce_any(mask[..., part], axis=-1) for part in self._mask_parts], axis=0))
        flat = tf.reshape(tf.stack(bad, axis=-1), [-1])
        first = tf.argmax(tf.cast(flat, tf.int32))
        found = [first % len(bad), first // len(bad) % envs, steps_before + first // (len(bad) * envs) + 1]
        self.fault.assign(tf.where(tf.reduce_any(flat), tf.stack(found), -1))

    @property
    def clean(self) -> tf.Tensor:
        return self.fault[0] < 0

    def raise_fault(self) -> None:
        key, env, step = self.fault.numpy().tolist()
        if key >= 0:
            self.fault.assign([-1, 0, 0])
            raise bad_value(self._keys[key], env, step)
