"""Logs with two different policies whose true values are equal, or apart by a known share."""

import dataclasses

import numpy as np

import tfagents_lite as rl

CONTEXTS = 200


@dataclasses.dataclass(frozen=True)
class Regime:
    """Each visitor is one of 200 kinds, and is shown one of `arms` items.

    Attributes:
        rate: the old policy's mean chance of a click, where the two differ.
        logging: "uniform"; "skewed", by Zipf's law; or "greedy", with a `floor` for each other item.
        favoured: the policy whose picks the log makes most often. The other's get the small propensities.
        differing: the share of the visitors whom the two treat differently.
        lumpy: whether the other policy earns it all from a tenth of the visitors, and there from its rarest pick.
        prices: the deviation of the logarithm of what a click pays.
    """

    rows: int
    arms: int
    rate: float
    logging: str = "uniform"
    floor: float = 0.0
    favoured: str = "new"
    differing: float = 1.0
    lumpy: bool = False
    prices: float = 0.0

    def draw(self, seed, lift=0.0, candidates=True):
        """A log, the new policy, the old one, and the true gain. Where they differ, the new earns `lift` more."""
        random, kinds = np.random.default_rng(seed), np.arange(CONTEXTS)
        by_rank = random.random((CONTEXTS, self.arms)).argsort(axis=1)
        odds = {
            "uniform": np.ones(self.arms),
            "skewed": 1 / np.arange(1, self.arms + 1) ** 1.5,
            "greedy": np.append(1 - self.floor * (self.arms - 1), np.full(self.arms - 1, self.floor)),
        }[self.logging]
        odds /= odds.sum()
        differs, is_lump = kinds < self.differing * CONTEXTS, kinds % 10 == 0
        ranks = np.where(is_lump, self.arms - 1, 1) if self.lumpy else random.integers(1, self.arms, CONTEXTS)
        usual, other = by_rank[:, 0], by_rank[kinds, ranks * differs]
        new, old = (usual, other) if self.favoured == "new" else (other, usual)

        keenness = random.uniform(0.3, 1.7, CONTEXTS)
        chances = self.rate * keenness[:, None] * random.uniform(0.5, 1, (CONTEXTS, self.arms))
        if self.lumpy:
            chances[kinds, other] *= is_lump | ~differs
        for picks, rate in ((old, self.rate), (new, self.rate * (1 + lift))):
            chances[kinds[differs], picks[differs]] *= rate / chances[kinds, picks][differs].mean()
        assert chances.max() <= 1

        visitors, ranks = random.integers(CONTEXTS, size=self.rows), random.choice(self.arms, self.rows, p=odds)
        shown = by_rank[visitors, ranks]
        prices = random.lognormal(-(self.prices**2) / 2, self.prices, self.rows)
        rewards = (random.random(self.rows) < chances[visitors, shown]) * prices
        seen = np.float32(np.c_[kinds, keenness])
        if candidates:  # Each item has the visitor's two numbers, and its own rank.
            seen = np.dstack([np.repeat(seen[:, None], self.arms, axis=1), np.float32(by_rank.argsort(axis=1))])
        log = rl.Log.from_arrays(seen[visitors], shown, rewards=rewards, propensities=odds[ranks])
        truth = float(np.mean(chances[kinds, new] - chances[kinds, old]))
        return log, _policy(new), _policy(old), truth


def _policy(picks):
    return lambda seen: picks[int(seen.item(0))]
