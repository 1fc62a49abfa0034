"""The returns of a live system's episodes, whose steps are answered in any order."""

from collections import OrderedDict

import numpy as np

_MOST_EPISODES = 100_000


class Returns:
    def __init__(self) -> None:
        self._open: OrderedDict[int, list[float]] = OrderedDict()
        """For each episode: its sum of rewards, its answered steps, and its length once that is known."""

    def add(self, records: np.ndarray) -> np.ndarray:
        """`[N, 2]`: the return and the length of each episode of which these were the last missing steps."""
        finished = []
        fields = ["episode", "step", "reward", "terminated", "truncated"]
        for episode, step, reward, terminated, truncated in records[fields].tolist():
            tally = self._open.setdefault(episode, [0.0, 0, np.inf])
            tally[:] = tally[0] + reward, tally[1] + 1, step + 1 if terminated or truncated else tally[2]
            if tally[1] >= tally[2]:
                finished.append(self._open.pop(episode)[:2])
        while len(self._open) > _MOST_EPISODES:
            self._open.popitem(last=False)
        return np.array(finished).reshape(-1, 2)
