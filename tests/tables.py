"""Small logs whose best actions are known."""

import numpy as np
import pandas as pd

BEST_OFFER = {"north": "café", "south": "gift"}
OFFER_ROLES = {"state": ["region", "spend"], "action": "offer", "reward": "profit"}


def offers(rows=2000, seed=0):
    """One-step episodes. A region's best offer earns 1,000 more than the others, and offers are made at random."""
    random = np.random.default_rng(seed)
    region, offer = random.choice(list(BEST_OFFER), rows), random.choice(["café", "gift", "none"], rows)
    profit = 5000 + 1000 * (offer == pd.Series(region).map(BEST_OFFER)) + random.normal(0, 100, rows)
    spend = random.normal(20, 3, rows).round(2)
    return pd.DataFrame({"region": region, "spend": spend, "offer": offer, "profit": profit.round(), "chance": 1 / 3})


CHAIN_ROLES = {"state": "invested", "action": "invest", "reward": "cash", "episode": "firm", "order": "year"}


def investments(firms=150, years=6, seed=0):
    """Investing costs 1 now and pays 3 in the next year, so only a learner that looks ahead does it."""
    invest = np.random.default_rng(seed).integers(2, size=(firms, years))
    invested = np.pad(invest, [(0, 0), (1, 0)])[:, :-1]
    columns = {"invested": invested, "invest": invest, "cash": 3.0 * invested - invest}
    columns |= dict(zip(["firm", "year"], np.indices(invest.shape), strict=True))
    return pd.DataFrame({name: x.ravel() for name, x in columns.items()})
