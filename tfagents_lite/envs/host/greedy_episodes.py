"""Which episodes of training the greedy policy plays, for an agent with constraints."""

import numpy as np

SHARE = 0.25
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples spread evenly and have no period, so the choice cannot fall in step with an env's own scenarios."""


class GreedyEpisodes:
    """Each env's first episode explores, which shows whether episodes end, and how long they take.

    Attributes:
        acts_greedily: for each env, 1 if its next action is to be the greedy one.
    """

    def __init__(self, count: int) -> None:
        self.acts_greedily = np.zeros(count, np.float32)
        self._is_greedy, self._lengths = [False] * count, [0] * count
        self._phases = [env / count for env in range(count)]
        self._longest = 0

    def restart(self) -> None:
        self._lengths = [0] * len(self._lengths)

    def step(self, env: int) -> None:
        self._lengths[env] += 1
        if self._lengths[env] > 3 * self._longest:  # It may be going round in circles, so exploration takes over.
            self.acts_greedily[env] = 0

    def end(self, env: int) -> bool:
        """Returns whether the episode was a greedy one."""
        was_greedy = self._is_greedy[env]
        self._longest, self._lengths[env] = max(self._longest, 0 if was_greedy else self._lengths[env]), 0
        self.acts_greedily[env] = self._is_greedy[env] = self._phases[env] < SHARE
        self._phases[env] = (self._phases[env] + _GOLDEN_RATIO) % 1
        return was_greedy
