"""The one reader through which `fit`, `evaluate`, `predict`, `estimates` and `actor` take observations and masks."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import MOST_IN_A_BATCH
from tfagents_lite.core.masks import NO_ACTION, allows_an_action, fills_slate, mask_rows
from tfagents_lite.reading.candidates import CandidateRules
from tfagents_lite.reading.leaves import LeafReader, read_mask
from tfagents_lite.reading.lists import ListReader
from tfagents_lite.reading.numbers import all_true
from tfagents_lite.reading.protocol import Caller, Protocol, Source

Arrays = list[np.ndarray]
"""A batch of observations, as one array for each leaf."""

NO_MASK = (
    'action_mask=True, but the env has no info["action_mask"], no action_masks() method '
    'and no "action_mask" key in its observation.'
)


def leaf_reader(leaf: spaces.Leaf, source: Source) -> LeafReader:
    return ListReader(leaf, source) if leaf.is_list else LeafReader(leaf, source)


class Reader:
    """Reads into the shapes and dtypes of `env_spaces`, and has `source` name whatever is wrong."""

    def __init__(self, env_spaces: EnvSpaces, masked: bool, source: Source) -> None:
        self.env_spaces, self.source, self.protocol = env_spaces, source, Protocol(source)
        self.leaves = [leaf_reader(leaf, source) for leaf in spaces.leaves(env_spaces.observation)]
        self.candidates = CandidateRules(env_spaces, source) if env_spaces.picks else None
        self.mask_size = spaces.mask_size(env_spaces.action) if masked else 0
        self.asks_for_masks = bool(self.mask_size) and not env_spaces.mask_in_observation
        self._mask_parts = spaces.mask_parts(env_spaces.action)
        self._nested = bool(self.leaves[0].leaf.path)

    def stack(self, snapshots: list[list[Any]], terminated: Collection[int] = ()) -> Arrays:
        """`snapshots` has a list for each leaf, with one `LeafReader.snapshot` for each env."""
        return [leaf.read(leaf.stack(snapshots[index]), terminated) for index, leaf in enumerate(self.leaves)]

    def batch(self, observations: Any, count: int, terminated: Collection[int] = ()) -> Arrays:
        """A copy of a vector env's batch."""
        arrays = []
        for leaf in self.leaves:
            given = leaf.numbers(observations, None)
            if given.shape != (count, *leaf.shape):
                raise self.source.wrong_shape(leaf.key, None, given.shape, (count, *leaf.shape))
            array = leaf.read(given, terminated)
            arrays.append(array.copy() if array is given else array)
        return arrays

    def observation(self, arrays: Arrays) -> Any:
        return spaces.pack(self.env_spaces.observation, arrays) if self._nested else arrays[0]

    def mask(self, given: Any, env: int | None, count: int = 1) -> np.ndarray:
        """The new flat mask of one env, or those of `count` envs end to end."""
        flat = read_mask(self.source, given, env, count, self.mask_size)
        if self.candidates:  # It may be as long as the list, which `legal_actions` knows.
            return flat
        if flat.size != count * self.mask_size:
            problem = f"has {flat.size} entries, but {self.env_spaces.action} needs {self.mask_size}"
            error = self.source.error("action_mask", env, f"{problem} for each env" if count > 1 else problem)
            raise ValueError(f"{error}{self.env_spaces.candidates_hint}")
        return flat

    def mask_or_all(self, given: Any, env: int, needed: bool) -> np.ndarray:
        """`mask` for one env. If it gave none and none is `needed`, every action is legal."""
        if given is not None:
            return self.mask(given, env)
        if needed:
            raise ValueError(NO_MASK)
        return np.ones(self.mask_size, bool)

    def legal_actions(self, arrays: Arrays, masks: Any, over: Collection[int] = ()) -> np.ndarray:
        """New bool `[B, mask_size]`. Envs whose episode is `over` take no action, so their masks may be empty."""
        count = len(arrays[0])
        if masks is None:
            pairs = zip(self.leaves, arrays, strict=True)
            parts = [array.reshape(count, -1) for leaf, array in pairs if leaf.leaf.path[0] == spaces.MASK_KEY]
            masks = self.mask(np.concatenate(parts, axis=1), None, count)
        if self.candidates:
            each = masks.reshape(count, -1) if isinstance(masks, np.ndarray) else masks
            return self.candidates.legal(self.candidates.lengths(arrays), each, over)
        masks = np.array(masks).reshape(count, self.mask_size)
        if not all_true(free := allows_an_action(masks, self._mask_parts)):
            for env in np.flatnonzero(~free).tolist():
                if env not in over:
                    raise self.source.error("action_mask", env, NO_ACTION)
            masks[~free] = True
        return masks


class ArgumentReader(Reader):
    """For what a caller passes on from an env: one observation or a batch, and perhaps a mask."""

    def __init__(self, env_spaces: EnvSpaces, masked: bool) -> None:
        super().__init__(env_spaces, masked, Caller())

    def observations(self, observation: Any, only_one: bool, over: Collection[int] = ()) -> tuple[Arrays, bool]:
        """The observation as a batch, and whether it was a single one. No action follows those that are `over`."""
        arrays, single = self._observations(observation, only_one)
        if self.candidates:
            self.candidates.check_lengths(arrays, over)
        return arrays, single

    def _observations(self, observation: Any, only_one: bool) -> tuple[Arrays, bool]:
        try:
            pairs = [(leaf, leaf.numbers(observation, None)) for leaf in self.leaves]
        except ValueError as error:
            raise ValueError(f"{error}{self._hint(observation)}") from None
        rows = [len(x) if x.ndim and x.shape[1:] == leaf.shape else None for leaf, x in pairs]
        is_batch = None not in rows and len(set(rows)) == 1
        if is_batch and not only_one:
            return [leaf.read(x) for leaf, x in pairs], False
        if any(count is not None and not leaf.fits_one(x) for count, (leaf, x) in zip(rows, pairs, strict=True)):
            if is_batch:
                raise ValueError("An actor plays one episode, so it takes one observation, not a batch.")
            shapes = ", ".join(f"{leaf.key} {_form_of(leaf, x)}" for leaf, x in pairs)
            raise ValueError(f"The parts of the observation have different batch shapes: {shapes}.")
        return [leaf.read(leaf.shaped(x, None)[None]) for leaf, x in pairs], True

    def masks_with(self, observation: Any, arrays: Arrays, given: Any, needed: bool) -> Any:
        """`masks`, for a caller that still has the observation from which the arrays came."""
        return self.masks(arrays, given, needed)

    def masks(self, arrays: Arrays, given: Any, needed: bool) -> Any:
        """bool `[B, mask_size]`, or `()` for a policy that takes none. One mask may serve a whole batch.

        If the observation has a mask too, an action must be allowed by both.
        """
        legal = self._masks(arrays, given, needed)
        if given is None or self.asks_for_masks or not len(legal):
            return legal
        return self._both(legal, self.legal_actions(arrays, None))

    def _both(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        legal, picks = first & second, self.env_spaces.picks
        free = fills_slate(legal.reshape(len(legal), picks, -1)) if picks else allows_an_action(legal, self._mask_parts)
        if not free.all():
            raise self.source.error(
                "action_mask", int(free.argmin()), f"{NO_ACTION} that the observation's mask allows"
            )
        return legal

    def _masks(self, arrays: Arrays, given: Any, needed: bool) -> Any:
        count, size = len(arrays[0]), self.mask_size
        if not size:
            if given is not None:
                raise ValueError("This agent was made without action_mask=True, so it cannot take a mask.")
            return ()
        if given is None and self.asks_for_masks:
            if needed:
                raise ValueError("This agent was made with action_mask=True, so it needs action_mask=... here.")
            return np.ones((count, size), bool)
        if given is not None and self.candidates:
            given = self.candidates.one_for_each(given, count)
        elif given is not None:
            given = mask_rows(read_mask(self.source, given, None, count, size), count, size)
        return self.legal_actions(arrays, given) if count else np.ones((0, size), bool)

    def _hint(self, observation: Any) -> str:
        if self._nested and isinstance(observation, list):
            lists = " In the place of a list of items, it has a list of those lists." if self.env_spaces.lists else ""
            return f" A batch has the structure of one observation, with a leading axis on each array.{lists}"
        from_reset = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
        return " Unpack `observation, info = env.reset()`." if from_reset else ""


class AnyLengthReader(ArgumentReader):
    """For a trained policy with lists, which takes more or fewer rows than its env had, and masks to match."""

    def __init__(self, env_spaces: EnvSpaces, masked: bool) -> None:
        super().__init__(env_spaces.at_any_length, masked)
        self._takes_mask_apart = bool(masked and env_spaces.picks and env_spaces.mask_in_observation)
        if self.candidates:
            self.candidates = CandidateRules(self.env_spaces, self.source, trained_rows=env_spaces.lists[-1].rows)

    def observations(self, observation: Any, only_one: bool, over: Collection[int] = ()) -> tuple[Arrays, bool]:
        arrays, single = super().observations(observation, only_one, over)
        for reader, array in zip(self.leaves, arrays, strict=True):
            if reader.leaf.is_list and (total := int(reader.leaf.space.lengths(array).sum())) > MOST_IN_A_BATCH:
                raise ValueError(
                    f"{reader.key} has {total:,} items in this batch, and the limit is {MOST_IN_A_BATCH:,}: split it."
                )
        return arrays, single

    def masks_with(self, observation: Any, arrays: Arrays, given: Any, needed: bool) -> Any:
        """A mask of candidates in the observation may have any length, so it is not among the arrays."""
        if not self._takes_mask_apart:
            return self.masks(arrays, given, needed)
        if not isinstance(observation, Mapping) or observation.get(spaces.MASK_KEY) is None:
            raise ValueError(f"observation[{spaces.MASK_KEY!r}] is missing.")
        own = self.masks(arrays, observation[spaces.MASK_KEY], needed)
        return own if given is None or not len(own) else self._both(own, self.masks(arrays, given, needed))

    def masks(self, arrays: Arrays, given: Any, needed: bool) -> Any:
        if self.candidates and self.mask_size and given is None and not needed:
            given = [np.ones(length, bool) for length in self.candidates.lengths(arrays)]
        return super().masks(arrays, given, needed)


def _form_of(reader: LeafReader, value: np.ndarray) -> str:
    if reader.leaf.is_list:
        return f"is a batch of {len(value)} lists" if value.ndim > 1 else "is one list"
    return f"has {value.shape}"


def find_method(env: gym.Env, name: str) -> Any:
    """From behind any wrappers; or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def find_mask(env: gym.Env, info: Mapping[str, Any]) -> Any:
    """One env's mask, from its info or else from its method. None if it has neither."""
    if (given := info.get(spaces.MASK_KEY)) is not None:
        return given
    return method() if (method := find_method(env, "action_masks")) else None
