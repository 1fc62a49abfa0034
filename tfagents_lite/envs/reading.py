"""Reads what Gymnasium envs return into checked NumPy batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from tfagents_lite import spaces
from tfagents_lite.envs.batch import View, bad_value
from tfagents_lite.masks import allows_an_action, flat_mask


def _all(flags: np.ndarray) -> bool:
    return np.count_nonzero(flags) == flags.size  # On a few values it takes a third of the time of `all`.


def unusable_rows(space: Any, batch: np.ndarray) -> np.ndarray | None:
    """The indices of the rows of one leaf that are not finite, or not among its categories, if any."""
    if batch.dtype.kind == "f":
        good = np.isfinite(batch)
    elif isinstance(space, Discrete | MultiDiscrete):
        sizes: Any = space.n if isinstance(space, Discrete) else space.nvec
        good = (batch >= space.start) & (batch - space.start < sizes)
    else:
        return None
    return None if _all(good) else np.flatnonzero(~good.reshape(len(batch), -1).all(axis=1))


class Reader:
    """Checks shapes, values and masks, and names the env, step and key of whatever is wrong."""

    def __init__(self, env_spaces: spaces.EnvSpaces, masked: bool) -> None:
        self.env_spaces = env_spaces
        self.leaves = spaces.leaves(env_spaces.observation)
        self.mask_size = spaces.mask_size(env_spaces.action) if masked else 0
        self._mask_parts = spaces.mask_parts(env_spaces.action)
        self.step = 0

    def stack(self, observations: Sequence[Any]) -> list[np.ndarray]:
        """One observation for each env, as one new array for each leaf."""
        return [self._array(x, len(observations), lambda x: [x.pick(o) for o in observations]) for x in self.leaves]

    def copy(self, batch: Any, count: int) -> list[np.ndarray]:
        """A vector env's batch, as one new array for each leaf."""
        return [self._array(leaf, count, lambda leaf: leaf.pick(batch)) for leaf in self.leaves]

    def mask(self, info: dict[str, Any], ask_env: Any) -> np.ndarray:
        """One env's mask: from its info, or else from `ask_env()`."""
        try:
            mask = info[spaces.MASK_KEY] if spaces.MASK_KEY in info else ask_env()
        except AttributeError as error:
            if "action_masks" not in str(error):
                raise
            raise ValueError(
                'action_mask=True, but the env has no info["action_mask"], no action_masks() method '
                'and no "action_mask" key in its observation.'
            ) from None
        return self._sized(flat_mask(mask))

    def view(self, arrays: list[np.ndarray], masks: Any, over: Any = False) -> View:
        """Envs whose episode is `over` take no action, so their masks may be empty."""
        observation = spaces.pack(self.env_spaces.observation, arrays) if self.leaves[0].path else arrays[0]
        if not self.mask_size:
            return View(observation, ())
        if self.env_spaces.mask_in_observation:
            masks = observation[spaces.MASK_KEY].reshape(len(arrays[0]), -1)
        masks = self._sized(np.array(masks, bool))
        stuck = ~allows_an_action(masks, self._mask_parts)
        if (stuck & np.logical_not(over)).any():
            raise bad_value("action_mask", int(np.argmax(stuck & np.logical_not(over))), self.step)
        masks[stuck] = True
        return View(observation, masks)

    def rewards(self, values: Any, count: int) -> np.ndarray:
        try:
            rewards = np.array(values, np.float32).reshape(count)
        except (TypeError, ValueError):
            raise ValueError(f"Each reward must be one number, but step {self.step} gave {values!r}.") from None
        if not _all(np.isfinite(rewards)):
            raise bad_value("reward", int(np.argmin(np.isfinite(rewards))), self.step)
        return rewards

    def _sized(self, masks: np.ndarray) -> np.ndarray:
        if masks.shape[-1] != self.mask_size:
            raise ValueError(
                f"The env's action mask has {masks.shape[-1]} entries, "
                f"but {self.env_spaces.action} needs {self.mask_size}."
            )
        return masks

    def _array(self, leaf: spaces.Leaf, count: int, pick: Any) -> np.ndarray:
        try:
            array = np.array(pick(leaf), leaf.space.dtype)
        except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"At step {self.step} the env's {leaf.name('observation')} is missing or does not fit "
                f"the shape and dtype of {leaf.space} ({type(error).__name__}: {error})."
            ) from None
        if array.shape != (count, *leaf.space.shape):
            raise ValueError(
                f"At step {self.step} the env's {leaf.name('observation')} has shape {array.shape[1:]}, "
                f"but its observation_space says {leaf.space.shape}."
            )
        if (bad := unusable_rows(leaf.space, array)) is None:
            return array
        if array.dtype.kind == "f":
            raise bad_value(leaf.name("observation"), int(bad[0]), self.step)
        raise ValueError(
            f"The {leaf.name('observation')} of env {bad[0]} at step {self.step} is {array[bad[0]]}, "
            f"outside {leaf.space}."
        )
