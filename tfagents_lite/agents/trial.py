"""The end of a `fit` with constraints: some of its policies play greedily, and the best within the limits stays.

A policy swings about its limits as it learns, so the episodes of training cannot vouch for any one set of weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from tfagents_lite.core.constraints import Limit, margin

_BORROWED_EPISODES = 4
"""A few episodes may all miss a rare cost, so each policy's variance leans on the others' by this weight."""
_NEARLY, _LEAST_SHARE = 0.8, 0.15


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
        is_new = counts[-1] < min(counts[:-1], default=0)
        takes_turns = min(counts) == 0 or is_new or 2 * sum(counts) < episodes_left
        return int(np.argmin(counts)) if takes_turns else self.leader(episodes_left)

    def admit_mixture(self, episodes_left: float) -> tuple[int, int, float] | None:
        """Adds a policy on the way from the leader to one that earns more, and short of where that crosses a limit.

        Returns those two, and the share of the way. None if there is no room for one.
        """
        if not all(map(len, self.results)):
            return None
        leader, bounds = self.leader(episodes_left), self._bounds(episodes_left)
        inside, gains = bounds[leader], {}
        for policy, outside in bounds.items():
            if (inside <= 0).all() and (is_over := outside > 0).any():
                share = _NEARLY * np.min(inside[is_over] / (inside - outside)[is_over])
                gains[policy, float(share)] = share * self._gaps(policy, leader).mean() if share > _LEAST_SHARE else 0
        if max(gains.values(), default=0) <= 0:
            return None
        self.results.append(self.results[0][:0])
        return leader, *max(gains, key=gains.__getitem__)

    def leader(self, episodes_left: float = 0) -> int:
        """The best of those that would prove to be within the limits, if they did as well in the episodes left.

        If none would, it is the one that comes closest.
        """
        if not any(map(len, self.results)):
            return 0
        doubts = {policy: np.maximum(x, 0).sum() for policy, x in self._bounds(episodes_left).items()}
        best, *others = [policy for policy in doubts if doubts[policy] <= min(doubts.values()) * (1 + 1e-9)]
        for policy in others:
            gaps = self._gaps(policy, best)
            if gaps.mean() > gaps.std() / math.sqrt(len(gaps)):  # Within the noise, the first stays.
                best = policy
        return best

    def figures(self, policy: int) -> np.ndarray:
        """Its mean figures, corrected for how easy its episodes were."""
        pairs = zip(self._limits, self._estimates(0)[policy][0], strict=True)
        return np.array([x.limit + x.sign * share * x.unit for x, share in pairs])

    def _gaps(self, first: int, second: int) -> np.ndarray:
        """Between their returns, in the episodes that both have played."""
        shared = min(len(self.results[first]), len(self.results[second]))
        return self.results[first][:shared, 0] - self.results[second][:shared, 0]

    def _bounds(self, episodes_left: float) -> dict[int, np.ndarray]:
        """For each policy that has played, how far its upper bounds would pass each limit."""
        return {policy: mean + safety - 1e-9 for policy, (mean, safety) in self._estimates(episodes_left).items()}

    def _estimates(self, episodes_left: float) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Its mean excess over each limit, and the margin that so many episodes would need."""
        excess = {policy: self._excess(x) for policy, x in enumerate(self.results) if len(x)}
        room = -np.concatenate(list(excess.values())).min(axis=0)
        variances = np.array([x.var(axis=0) for x in excess.values()])
        is_near = np.array([x.mean(axis=0) <= 2 * x.std(axis=0) / math.sqrt(len(x)) for x in excess.values()])
        usual = (variances * is_near).sum(axis=0) / np.maximum(is_near.sum(axis=0), 1)

        def variance(x: np.ndarray) -> np.ndarray:
            return (len(x) * x.var(axis=0) + _BORROWED_EPISODES * usual) / (len(x) + _BORROWED_EPISODES)

        estimates, most_played = {}, max(excess.values(), key=len)
        for policy, own in excess.items():
            # Its episodes may have been easy or hard ones. The policy that has played them and more shows which.
            count, gaps = len(own) + episodes_left, own - most_played[: len(own)]
            most = max(count, len(most_played))
            alone, paired = variance(own) / count, variance(own) / most + variance(gaps) * (1 / count - 1 / most)
            is_paired = variance(gaps) < variance(own)
            mean = np.where(is_paired, most_played.mean(axis=0) + gaps.mean(axis=0), own.mean(axis=0))
            estimates[policy] = mean, margin(np.sqrt(np.where(is_paired, paired, alone)), room)
        return estimates

    def _excess(self, episodes: np.ndarray) -> np.ndarray:
        """`[episodes, limits]`, as shares of the limits."""
        pairs = zip(self._limits, episodes[:, 1:].T, strict=True)
        return np.column_stack([limit.excess(figures) / limit.unit for limit, figures in pairs])
