"""How much a bandit shrinks each block of its features, and whether it uses its network's. The data decides both."""

import numpy as np

from tfagents_lite.learning.bandit import ridge
from tfagents_lite.models.bandit import Blocks

OFF = 1e12
"""The strength of a block that is not used."""
_SIGNAL_TO_NOISE = np.array([1.0, 6.0, 6.0, 6.0, 8.0])
"""What each of `Blocks` is first expected to explain, in units of the noise's variance."""
_MOST_PRIOR_ROWS = np.array([0.25, 4.0, 0.25, 4.0])
"""For each row of an arm. A tighter prior on what sets the choices apart would end the exploration that tests it."""
_NETWORK_STRENGTHS = (OFF, 4096.0, 256.0, 16.0, 1.0)
_STEP, _LEAST_ERRORS = 4.0, 1.5


def penalties(sums: np.ndarray, blocks: Blocks, strengths: np.ndarray) -> np.ndarray:
    """`[size]`, from a strength for each block."""
    return (_least_penalties(sums, blocks) * strengths)[blocks.kinds]


def likeliest(sums: np.ndarray, blocks: Blocks, strengths: np.ndarray) -> np.ndarray:
    """Empirical Bayes for all blocks but the network's, whose features have been fitted to these very rewards."""
    linear = np.append(np.flatnonzero(blocks.kinds < len(_MOST_PRIOR_ROWS)), -1)
    least, used = _least_penalties(sums, blocks), sums[sums[:, 0, 0] > 0][:, linear][:, :, linear]
    most = np.maximum(_MOST_PRIOR_ROWS * ridge.count(sums) / len(sums) / least[:-1], 1)
    strengths = np.append(np.minimum(strengths[:-1], most), strengths[-1])

    def score(strengths: np.ndarray) -> float:
        return ridge.log_evidence(used, (least * strengths)[blocks.kinds[linear[:-1]]])

    best = score(strengths)
    for block in np.flatnonzero(blocks[:-1])[::-1]:
        for factor in (_STEP, 1 / _STEP):
            while True:
                trial = strengths.copy()
                trial[block] = np.clip(factor * trial[block], 1, most[block])
                if trial[block] == strengths[block] or (found := score(trial)) <= best:
                    break
                best, strengths = found, trial
    return strengths


def network_strength(
    sums: np.ndarray, blocks: Blocks, strengths: np.ndarray, rows: np.ndarray, arms: np.ndarray
) -> float:
    """The strongest that is not clearly worse than the best, on `rows` that neither the network nor `sums` has seen."""

    def errors(strength: float) -> np.ndarray:
        mean = ridge.solve(sums, penalties(sums, blocks, np.append(strengths[:-1], strength))).mean
        return (rows[:, -1] - np.einsum("ni,ni->n", rows[:, :-1], mean[arms])) ** 2

    table = np.stack([errors(strength) for strength in _NETWORK_STRENGTHS])
    excess = table - table[table.mean(axis=1).argmin()]
    is_close = excess.mean(axis=1) <= _LEAST_ERRORS * excess.std(axis=1) / len(rows) ** 0.5
    return _NETWORK_STRENGTHS[is_close.argmax()]


def _least_penalties(sums: np.ndarray, blocks: Blocks) -> np.ndarray:
    """For each block. The more features it has, the less each is expected to matter."""
    squares = np.einsum("kii->i", sums)[:-1] / max(ridge.count(sums), 1e-300)
    return np.maximum(np.bincount(blocks.kinds, squares, len(blocks)), 1) / _SIGNAL_TO_NOISE
