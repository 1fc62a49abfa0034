"""Raw episode statistics."""

import math
from collections import defaultdict, deque

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.host.info_metrics import GREEDY, UNASKED, VERSUS_RANDOM

WINDOW = 100
"""The logs show the mean over this many latest episodes."""


class EpisodeWindow:
    """The raw returns and the lengths of the latest episodes."""

    def __init__(self) -> None:
        # The spare last row takes the writes of steps that end no episode.
        self.episodes = tf.Variable(tf.zeros([WINDOW + 1, 2], tf.float64), trainable=False)
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._infos: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._versus_random = 0
        self.greedy: list[dict[str, float]] = []
        """With constraints: the figures of the greedy episodes that no multiplier has been steered by yet."""
        self.latest_greedy: deque[dict[str, float]] = deque(maxlen=WINDOW)

    def keep_infos(self, names: list[str]) -> None:
        """Forgets those that an earlier `fit` asked for, and this one does not."""
        for name in self._infos.keys() - {*names, *UNASKED.values()}:
            del self._infos[name]

    def record_infos(self, episodes: list[dict[str, float]]) -> None:
        for figures in episodes:
            if figures.pop(GREEDY, False):
                self.greedy.append(figures)
                self.latest_greedy.append(figures)
            self._versus_random += not math.isnan(figures.get(VERSUS_RANDOM, math.nan))
            for name, value in figures.items():
                self._infos[name].extend([] if math.isnan(value) else [value])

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

    def extend(self, episodes: np.ndarray) -> None:
        """The same outside a graph, for returns and lengths `[N, 2]`."""
        if len(episodes):
            count, window = int(self.count.numpy()), self.episodes.numpy()
            window[np.arange(count, count + len(episodes))[-WINDOW:] % WINDOW] = episodes[-WINDOW:]
            self.episodes.assign(window, read_value=False)
            self.count.assign(count + len(episodes), read_value=False)

    def scored(self) -> tuple[int, list[float]]:
        """How many episodes `episode_return` has counted, and the latest of their returns, in order."""
        if VERSUS_RANDOM in self._infos:
            return self._versus_random, list(self._infos[VERSUS_RANDOM])
        count = int(self.count.numpy())
        return count, self.episodes.numpy()[np.arange(max(0, count - WINDOW), count) % WINDOW, 0].tolist()

    def since(self, counted: int) -> tuple[int, list[float]]:
        """As `scored`, but only the returns after the first `counted`."""
        count, latest = self.scored()
        return count, latest[max(0, len(latest) - (count - counted)) :]

    def figures(self, key: str) -> list[float]:
        """Those of the latest episodes for a key of the info, in order."""
        return list(self._infos[key])

    def logs(self) -> dict[str, float]:
        """The means are NaN until an episode has ended."""
        count = int(self.count.numpy())
        means = self.episodes.numpy()[: min(count, WINDOW)].mean(axis=0) if count else (math.nan, math.nan)
        logs = {"episode_return": float(means[0]), "episode_length": float(means[1]), "episodes": count}
        logs |= {name: sum(values) / len(values) if values else math.nan for name, values in self._infos.items()}
        if VERSUS_RANDOM in logs:  # The return against itself stays level however well an agent plays.
            logs |= {"self_play_return": logs["episode_return"], "episode_return": logs.pop(VERSUS_RANDOM)}
        return logs
