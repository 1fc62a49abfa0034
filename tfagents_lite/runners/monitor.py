"""Raw episode statistics, and the first bad value of an in-graph env."""

import math

import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.envs.batch import bad_value
from tfagents_lite.envs.reading import mask_groups
from tfagents_lite.trajectory import Trajectory, shape_of

WINDOW = 100
"""The logs show the mean over this many latest episodes."""


class EpisodeWindow:
    """The raw returns and the lengths of the latest episodes."""

    def __init__(self) -> None:
        # The spare last row takes the writes of steps that end no episode.
        self.episodes = tf.Variable(tf.zeros([WINDOW + 1, 2], tf.float64), trainable=False)
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def record(self, ended: tf.Tensor, returns: tf.Tensor, lengths: tf.Tensor) -> None:
        """Takes three tensors of one shape, in time order."""
        ended = tf.reshape(ended, [-1])
        order = tf.cumsum(tf.cast(ended, tf.int64))
        total = tf.reduce_sum(tf.cast(ended, tf.int64))
        latest = ended & (order > total - WINDOW)
        slots = tf.where(latest, (self.count + order - 1) % WINDOW, WINDOW)
        rows = tf.stack([tf.reshape(tf.cast(x, tf.float64), [-1]) for x in (returns, lengths)], axis=1)
        self.episodes.assign(tf.tensor_scatter_nd_update(self.episodes, slots[:, None], rows))
        self.count.assign_add(total)

    def logs(self) -> dict[str, float]:
        """The means are NaN until an episode has ended."""
        count = int(self.count.numpy())
        means = self.episodes.numpy()[: min(count, WINDOW)].mean(axis=0) if count else (math.nan, math.nan)
        return {"episode_return": float(means[0]), "episode_length": float(means[1]), "episodes": count}


class FaultFinder:
    """Finds what must not be learnt from in an in-graph rollout, where nothing can raise."""

    def __init__(self, env_spaces: spaces.EnvSpaces) -> None:
        self._leaves = [x for x in spaces.leaves(env_spaces.observation) if x.space.dtype.kind == "f"]
        self._keys = [*(leaf.name("observation") for leaf in self._leaves), "reward", "action_mask"]
        self._groups = mask_groups(env_spaces.action).tolist()
        self.fault = tf.Variable([-1, 0, 0], dtype=tf.int64, trainable=False)  # key, env, step

    def inspect(self, trajectory: Trajectory, steps_before: tf.Tensor) -> None:
        steps, envs = shape_of(trajectory.reward)

        def not_finite(tensor: tf.Tensor) -> tf.Tensor:
            return ~tf.reduce_all(tf.reshape(tf.math.is_finite(tensor), [steps, envs, -1]), axis=-1)

        pairs = [(x.pick(trajectory.observation), x.pick(trajectory.next_observation)) for x in self._leaves]
        bad = [not_finite(before) | not_finite(after) for before, after in pairs] + [not_finite(trajectory.reward)]
        if tf.is_tensor(mask := trajectory.inputs.action_mask):
            parts = [mask[..., a:b] for a, b in zip(self._groups, [*self._groups[1:], None], strict=True)]
            bad.append(~tf.reduce_all([tf.reduce_any(part, axis=-1) for part in parts], axis=0))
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
