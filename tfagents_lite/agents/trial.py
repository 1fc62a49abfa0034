"""The end of a `fit` with constraints: some of its policies play greedily, and the best within the limits stays.

A policy swings about its limits as it learns, so the episodes of training cannot vouch for any one set of weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from tfagents_lite.core.constraints import Limit, margin

_BORROWED_EPISODES = 4
"""A few episodes may all miss a rare cost, so each policy's variance leans on the others' by this weight."""


class Trial:
    """Says who plays next. The k-th episodes of all policies have the same seed.

    Attributes:
        results: for each policy `[episodes, 1 + limits]`: the return, and then each figure.
    """

    def __init__(self, limits: Sequence[Limit], policies: int) -> None:
        self._limits = limits
        self.results = [np.zeros((0, 1 + len(limits))) for _ in range(policies)]

    def add(self, policy: int, episodes: np.ndarray) -> None:
        self.results[policy] = np.concatenate([self.results[policy], episodes])

    def next_player(self, episodes_left: float) -> int:
        """All take turns for the first third of the episodes. The rest go to whoever leads."""
        counts = [len(x) for x in self.results]
        takes_turns = min(counts) == 0 or 2 * sum(counts) < episodes_left
        return int(np.argmin(counts)) if takes_turns else self.leader(episodes_left)

    def leader(self, episodes_left: float = 0) -> int:
        """The best of those that would prove to be within the limits, if they did as well in the episodes left.

        If none would, it is the one that comes closest.
        """
        played = {policy: x for policy, x in enumerate(self.results) if len(x)}
        if not played:
            return 0
        doubts = self._doubts({policy: self._excess(x) for policy, x in played.items()}, episodes_left)
        best, *others = [policy for policy in played if doubts[policy] <= min(doubts.values()) * (1 + 1e-9)]
        for policy in others:
            shared = min(len(played[policy]), len(played[best]))
            gaps = played[policy][:shared, 0] - played[best][:shared, 0]
            if gaps.mean() > gaps.std() / math.sqrt(shared):  # Within the noise, the first stays.
                best = policy
        return best

    def _doubts(self, excess: dict[int, np.ndarray], episodes_left: float) -> dict[int, float]:
        """For each policy, how far its upper bounds would pass the limits, in all."""
        room = -np.concatenate(list(excess.values())).min(axis=0)
        variances = np.array([x.var(axis=0) for x in excess.values()])
        is_near = np.array([x.mean(axis=0) <= 2 * x.std(axis=0) / math.sqrt(len(x)) for x in excess.values()])
        usual = (variances * is_near).sum(axis=0) / np.maximum(is_near.sum(axis=0), 1)

        def variance(x: np.ndarray) -> np.ndarray:
            return (len(x) * x.var(axis=0) + _BORROWED_EPISODES * usual) / (len(x) + _BORROWED_EPISODES)

        doubts, most_played = {}, max(excess.values(), key=len)
        for policy, own in excess.items():
            # Its episodes may have been easy or hard ones. The policy that has played them and more shows which.
            count, gaps = len(own) + episodes_left, own - most_played[: len(own)]
            most = max(count, len(most_played))
            alone, paired = variance(own) / count, variance(own) / most + variance(gaps) * (1 / count - 1 / most)
            is_paired = variance(gaps) < variance(own)
            mean = np.where(is_paired, most_played.mean(axis=0) + gaps.mean(axis=0), own.mean(axis=0))
            bound = mean + margin(np.sqrt(np.where(is_paired, paired, alone)), room)
            doubts[policy] = float(np.maximum(bound - 1e-9, 0).sum())
        return doubts

    def _excess(self, episodes: np.ndarray) -> np.ndarray:
        """`[episodes, limits]`, as shares of the limits."""
        pairs = zip(self._limits, episodes[:, 1:].T, strict=True)
        return np.column_stack([limit.excess(figures) / (abs(limit.limit) or 1.0) for limit, figures in pairs])
