"""Raw episode statistics."""

import math

import tensorflow as tf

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
