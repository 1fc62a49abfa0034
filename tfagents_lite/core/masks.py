"""Action masks in NumPy. The serving client reads them too, so nothing here imports TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

NO_ACTION = "allows no action"
NOT_A_MASK = "holds other numbers than 1 for a legal action and 0 for an illegal one"


def flat_mask(mask: Any) -> np.ndarray:
    """One env's mask as new flat bools. A MultiDiscrete or nested action may have one array for each part."""
    if parts := _parts(mask):
        return np.concatenate([flat_mask(part) for part in parts])
    try:
        values = np.asarray(mask).ravel()
        values = values if values.dtype.kind in "biuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"An action mask must be an array of zeros and ones, not {mask!r}.") from None
    allowed = values.astype(bool)
    # The first test is the quick one, for the usual bool and int8.
    if allowed.tobytes() != values.tobytes() and not np.array_equal(allowed, values):
        raise ValueError(
            f"The action mask {NOT_A_MASK}, such as {values[allowed != values][0]}. "
            "A mask is not a list of the legal actions, nor their weights."
        )
    return allowed


def flat_masks(masks: Any, count: int, size: int) -> np.ndarray:
    """The masks of `count` envs end to end, or one for all. They may come as one batch for each part of the action.

    Where both readings fit, a tuple holds the parts, as an action does, and a list or an array holds the rows.
    """
    if (parts := _parts(masks)) and (flat := flat_mask(masks)).size == size:
        return flat
    may_be_rows = not isinstance(masks, tuple) and all(flat_mask(part).size == size for part in parts)
    if parts and (isinstance(masks, Mapping) or (not may_be_rows and all(_is_batch(x, count) for x in parts))):
        batches = [flat_masks(part, count, 0) for part in parts]
        if any(batch.size % count for batch in batches):
            raise ValueError(f"Each part of a batch of action masks must have a row for each of {count} observations.")
        return np.concatenate([batch.reshape(count, -1) for batch in batches], axis=1).ravel()
    if count != size and min(count, size) > 1 and getattr(masks, "shape", None) == (size, count):
        raise ValueError(f"A batch of action masks must have shape {(count, size)}, not {(size, count)}.")
    return flat_mask(masks)


def mask_rows(flat: np.ndarray, count: int, size: int) -> np.ndarray:
    """`[count, size]`, from what `flat_masks` gives."""
    if flat.size not in (size, count * size):
        raise ValueError(f"action_mask must have {size} entries for each observation, not {flat.size} in all.")
    return np.broadcast_to(flat.reshape(-1, size), (count, size))


def allows_an_action(masks: np.ndarray, parts: Sequence[slice]) -> Any:
    """Whether each flat mask leaves a choice in every one of `spaces.mask_parts`."""
    return np.logical_or.reduceat(masks, [part.start for part in parts], axis=-1).all(axis=-1)


def candidate_mask(flat: np.ndarray, length: int, picks: int, places: int) -> np.ndarray | None:
    """`[picks, length]`, or None if `flat` has no size that fits.

    It may have an entry for each item, for each of the action's places, or for each place of each pick.
    """
    if flat.size not in (length, places, picks * places):
        return None
    parts = flat.reshape(picks, places) if flat.size == picks * places else flat[None]
    return np.broadcast_to(parts[:, :length], (picks, length))


def fills_slate(legal: np.ndarray) -> np.ndarray:
    """For `[N, picks, places]`: whether each pick has a legal item left, whatever the earlier ones took."""
    counts = legal.astype(np.float32)
    rivals = np.tril(counts @ counts.swapaxes(1, 2) > 0, -1).sum(axis=2)
    return np.asarray((counts.sum(axis=2) > rivals).all(axis=1))


def _is_batch(part: Any, count: int) -> bool:
    rows = part if getattr(part, "ndim", 0) > 1 else _parts(part) if isinstance(part, list) else []
    return len(rows) == count and len({flat_mask(row).size for row in rows}) == 1


def _parts(mask: Any) -> list[Any]:
    """The arrays that a mask is made of, or none if it is one array. None stands for a part with no mask."""
    if isinstance(mask, np.ndarray):
        if mask.dtype != object or not mask.ndim:
            return []
    elif isinstance(mask, Mapping):
        return [mask[key] for key in sorted(mask) if mask[key] is not None]
    elif not isinstance(mask, tuple | list):
        return []
    nested = any(part is None or (np.iterable(part) and not isinstance(part, str)) for part in mask)
    return [part for part in mask if part is not None] if nested else []
