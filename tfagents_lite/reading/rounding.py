"""Finds a feature whose changes its space's dtype rounds away. In float32, a timestamp moves in steps of 128."""

from typing import Any

import numpy as np

_ROWS = 256
"""Observations between verdicts. The first so many are all looked at."""
_EVERY = 251
"""After those, one batch in so many is. A prime does not keep in step with episodes."""
_MOST_ERROR = 0.05
"""As a share of the range that the feature has covered."""


class RoundingWatch:
    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._batches, self._rows = dtype, 0, 0
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._error: Any = 0.0

    def is_due(self) -> bool:
        """Counts a batch, and says whether to look at it."""
        self._batches += 1
        return self._rows < _ROWS or self._batches % _EVERY == 0

    def problem_after(self, batch: np.ndarray) -> str | None:
        rows_before, self._rows = self._rows, self._rows + len(batch)
        if not batch.size or np.can_cast(batch.dtype, self._dtype):
            return None
        with np.errstate(invalid="ignore", over="ignore"):  # What is not finite gets its own refusal.
            batch = batch.astype(np.float64)
            self._low, self._high = np.minimum(self._low, batch.min(axis=0)), np.maximum(self._high, batch.max(axis=0))
            self._error = np.maximum(self._error, np.abs(batch.astype(self._dtype) - batch).max(axis=0))
            if rows_before // _ROWS == self._rows // _ROWS:
                return None
            spread = self._high - self._low
            noise = np.maximum(1e-4 * np.minimum(np.abs(self._high), 1), 1e-13 * np.abs(self._high))
            hidden = (self._error > _MOST_ERROR * spread) & (spread > noise)
        if not hidden.any():
            return None
        return (
            f"has varied by {np.extract(hidden, spread)[0]:.3g} around {np.extract(hidden, self._high)[0]:.3g}, which "
            f"is lost in {self._dtype}. Declare the space with dtype=np.float64, for a new agent; or, if such changes "
            f"do not matter, have the env give {self._dtype}"
        )
