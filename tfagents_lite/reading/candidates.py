"""Holds the candidates and their masks to their rules."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import picks_and_places, places_in_dtype
from tfagents_lite.core.masks import NO_ACTION, candidate_mask, fills_slate
from tfagents_lite.reading.leaves import read_mask
from tfagents_lite.reading.protocol import Source


class CandidateRules:
    """Each step that an action follows must have enough legal candidates, and none may have too many.

    Args:
        trained_rows: for a policy that learnt on so many rows, and now takes any number.
    """

    def __init__(self, env_spaces: EnvSpaces, source: Source, trained_rows: int | None = None) -> None:
        self._leaf, self._source, self._action = env_spaces.lists[-1], source, env_spaces.action
        self._picks, self._places = picks_and_places(env_spaces.action)
        self._key, self._trained_rows = self._leaf.name("observation"), trained_rows
        self._most = places_in_dtype(self._action) if trained_rows else self._places
        paths = [leaf.path for leaf in spaces.leaves(env_spaces.observation)]
        self._index = None if self._leaf.rows else paths.index(self._leaf.path)

    def lengths(self, arrays: Sequence[np.ndarray]) -> list[int]:
        """Takes a batch, as one array for each leaf of the observation."""
        if self._index is None:
            return [self._leaf.rows or 0] * len(arrays[0])
        return self._leaf.space.lengths(arrays[self._index]).tolist()

    def check_lengths(self, arrays: Sequence[np.ndarray], over: Collection[int] = ()) -> None:
        """No action follows in the envs that are `over`."""
        for env, length in enumerate(self.lengths(arrays)):
            if length > self._most:
                holder = (
                    f"an action of {self._action.dtype}" if self._trained_rows else f"the action space {self._action}"
                )
                problem = f"has {length} candidates, but {holder} has places for {self._most}"
                raise self._source.error(self._key, env, problem)
            if length < self._picks and env not in over:
                problem = f"has {length} candidates, too few for a slate of {self._picks}"
                remedy = "End the episode there, or keep an item in the list that stands for waiting"
                raise self._source.error(
                    self._key, env, f"{problem if length else 'is empty, so there is no candidate to pick'}. {remedy}"
                )

    def legal(
        self, lengths: list[int], masks: Sequence[np.ndarray] | np.ndarray, over: Collection[int] = ()
    ) -> np.ndarray:
        """bool `[B, picks * places]`, from each env's flat mask. Places past a list's end are not legal."""
        width = max(lengths, default=1) if self._trained_rows else self._places
        legal = np.zeros((len(lengths), self._picks, width), bool)
        for env, (length, flat) in enumerate(zip(lengths, masks, strict=True)):
            places = length if self._trained_rows else self._places
            if flat.size == length:
                legal[env, :, :length] = flat
            elif (mask := candidate_mask(flat, length, self._picks, places)) is not None:
                legal[env, :, :length] = mask
            elif env not in over:
                problem = f"has {flat.size} entries, for {length} candidates and the action space {self._action}"
                raise self._source.error("action_mask", env, problem)
        fills = fills_slate(legal) if self._picks > 1 else legal.any(axis=(1, 2))
        for env in np.flatnonzero(~fills).tolist():
            if env not in over:
                slate = f": it leaves too few items for a slate of {self._picks}" if legal[env].any() else ""
                raise self._source.error("action_mask", env, NO_ACTION + slate)
            legal[env, :, : lengths[env]] = True
        return legal.reshape(len(lengths), self._picks * width)

    def one_for_each(self, given: Any, count: int) -> list[np.ndarray]:
        """The flat masks of a caller's batch, which may differ in length. One mask may serve them all."""
        given = np.asarray(given) if hasattr(given, "shape") else given
        is_listed = isinstance(given, list | tuple) or np.ndim(given) > 0
        if is_listed and len(given) and np.iterable(given[0]):
            if len(given) == count:
                return [read_mask(self._source, mask, env) for env, mask in enumerate(given)]
            if len(given) not in (1, self._picks):
                wanted = "one observation" if count == 1 else f"a batch of {count}"
                raise ValueError(f"action_mask is a batch of {len(given)} masks, for {wanted}.")
        return [read_mask(self._source, given, None)] * count
