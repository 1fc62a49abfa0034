"""Action masks in NumPy. The serving client reads them too, so nothing here imports TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def flat_mask(mask: Any) -> np.ndarray:
    """One env's mask as flat bools. A MultiDiscrete or nested action may have one array for each part."""
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask)]
    if isinstance(mask, tuple | list) and any(part is None or np.iterable(part) for part in mask):
        return np.concatenate([flat_mask(part) for part in mask if part is not None])
    return np.asarray(mask, bool).ravel()


def allows_an_action(masks: np.ndarray, parts: Sequence[slice]) -> Any:
    """Whether each flat mask leaves a choice in every one of `spaces.mask_parts`."""
    return np.logical_or.reduceat(masks, [part.start for part in parts], axis=-1).all(axis=-1)
