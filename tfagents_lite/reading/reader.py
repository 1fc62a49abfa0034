"""The one reader through which `fit`, `evaluate`, `predict`, `estimates` and `actor` take observations and masks."""

import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.masks import NO_ACTION, allows_an_action, flat_mask, flat_masks
from tfagents_lite.reading.numbers import Rule, all_true, as_numbers, cast
from tfagents_lite.reading.protocol import Caller, Protocol, Source

_SCALARS = frozenset({int, float, bool, np.int32, np.int64, np.float32, np.float64, np.bool_})
_LISTS = frozenset({list, tuple})
_ROWS = 256
"""`RoundingWatch` looks at the first so many observations, and gives a verdict after each so many."""
_EVERY = 251
"""After those, one batch in so many is. A prime does not keep in step with episodes."""
_MOST_ERROR = 0.05
"""The rounding error that is allowed, as a share of the range that the feature has covered."""
Arrays = list[np.ndarray]
"""A batch of observations, as one array for each leaf."""

NO_MASK = (
    'action_mask=True, but the env has no info["action_mask"], no action_masks() method '
    'and no "action_mask" key in its observation.'
)


class LeafReader:
    """`snapshot` takes one env's value before anything can overwrite it, and `read` checks a batch of those."""

    def __init__(self, leaf: spaces.Leaf, source: Source) -> None:
        self.leaf, self.key, self._source = leaf, leaf.name("observation"), source
        # NumPy's own object for the dtype, which one that was unpickled is not, so that `is` can compare it.
        self.shape, self.dtype = leaf.space.shape, np.dtype(leaf.space.dtype.type)
        self._path, self._is_float = leaf.path, self.dtype.kind == "f"
        self._rule = Rule(leaf.space)
        self._rounding = RoundingWatch(self.dtype) if self._is_float and source.checks_rounding else None

    def snapshot(self, observation: Any, env: int) -> Any:
        """This leaf of one observation, as numbers in the space's shape that the env cannot change."""
        value = self._pick(observation, env) if self._path else observation
        if type(value) is np.ndarray:
            if value.shape == self.shape and value.dtype.kind in "biuf":
                return value.copy()
        elif type(value) in _SCALARS:
            if not self.shape:
                return value
        elif type(value) in _LISTS and (len(value),) == self.shape and _SCALARS.issuperset(map(type, value)):
            return tuple(value)
        return self.shaped(self._numbers(value, env), env).copy()

    def numbers(self, observation: Any, env: int | None) -> np.ndarray:
        """This leaf of an observation or a batch, in whatever shape and dtype it has."""
        value = self._pick(observation, env) if self._path else observation
        return value if type(value) is np.ndarray and value.dtype is self.dtype else self._numbers(value, env)

    def fits_one(self, value: np.ndarray) -> bool:
        """Whether `value` is one observation's. A single number may come in any shape."""
        return value.shape == self.shape or value.size == 1 == math.prod(self.shape)

    def shaped(self, value: np.ndarray, env: int | None) -> np.ndarray:
        if not self.fits_one(value):
            raise self._source.wrong_shape(self.key, env, value.shape, self.shape)
        return value.reshape(self.shape)

    def stack(self, snapshots: list[Any]) -> np.ndarray:
        batch = np.array(snapshots)
        return batch if batch.dtype.kind != "O" else self._numbers(batch, None)

    def read(self, batch: np.ndarray, terminated: Collection[int] = ()) -> np.ndarray:
        """A batch `[B, ...]` in the space's dtype, all finite and among its categories. It may be `batch` itself."""
        result = batch if batch.dtype == self.dtype else self.convert(batch, terminated)
        if self._rule.allows and not all_true(valid := self._rule.allows(result)):
            env = int(valid.reshape(len(valid), -1).all(axis=1).argmin())
            if self._is_float:  # It may have been finite before the cast.
                raise self._source.error(self.key, env, self._rule.why_lost(batch[~valid][0]))
            raise self._source.error(self.key, env, self._rule.why_invalid(result[env]))
        return result

    def convert(self, batch: np.ndarray, terminated: Collection[int] = (), first_env: int = 0) -> np.ndarray:
        """A new batch in the space's dtype. What that cannot hold is refused."""
        result, lost = cast(batch, self.dtype)
        if lost is not None:
            self._refuse_lost(batch, lost, terminated, first_env)
        elif self._rounding and self._rounding.is_due():
            self._check_rounding(batch)
        return result

    def before_batching(self, value: Any, env: int, terminated: bool) -> Any:
        """Checks what Gymnasium's cast of a `snapshot` would hide from `read`."""
        if self._is_float:
            if self._rounding and self._rounding.is_due():
                self._check_rounding(self.stack([value]))
            return value
        if np.can_cast(np.asarray(value).dtype, self.dtype):
            return value
        return self.convert(self.stack([value]), [env] if terminated else (), env)[0]

    def _refuse_lost(self, batch: np.ndarray, lost: np.ndarray, terminated: Collection[int], first_env: int) -> None:
        for row in np.flatnonzero(lost.reshape(len(batch), -1).any(axis=1)).tolist():
            # No action follows a terminal observation and its value is 0, but hindsight makes a goal of it.
            is_unused = first_env + row in terminated and self._path[:1] != (spaces.ACHIEVED,)
            if not (is_unused and np.isfinite(batch[row]).all()):
                raise self._source.error(self.key, first_env + row, self._rule.why_lost(batch[row][lost[row]][0]))

    def _check_rounding(self, batch: np.ndarray) -> None:
        assert self._rounding
        if problem := self._rounding.problem_after(batch):
            raise self._source.error(self.key, None, problem)

    def _pick(self, observation: Any, env: int | None) -> Any:
        try:
            return self.leaf.pick(observation)
        except (KeyError, IndexError, TypeError, ValueError):
            raise self._source.error(self.key, env, f"is missing from {reprlib.repr(observation)}") from None

    def _numbers(self, value: Any, env: int | None) -> np.ndarray:
        if (array := as_numbers(value)) is None:
            raise self._source.error(self.key, env, f"is not numbers that fit {self.leaf.space}: {reprlib.repr(value)}")
        return array


class RoundingWatch:
    """Finds a feature whose changes a dtype rounds away. In float32, a timestamp moves in steps of 128."""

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


class Reader:
    """Reads into the shapes and dtypes of `env_spaces`, and has `source` name whatever is wrong."""

    def __init__(self, env_spaces: spaces.EnvSpaces, masked: bool, source: Source) -> None:
        self.env_spaces, self.source, self.protocol = env_spaces, source, Protocol(source)
        self.leaves = [LeafReader(leaf, source) for leaf in spaces.leaves(env_spaces.observation)]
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
        if flat.size != count * self.mask_size:
            problem = f"has {flat.size} entries, but {self.env_spaces.action} needs {self.mask_size}"
            raise self.source.error("action_mask", env, f"{problem} for each env" if count > 1 else problem)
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
        masks = np.array(masks).reshape(count, self.mask_size)
        if not all_true(free := allows_an_action(masks, self._mask_parts)):
            for env in np.flatnonzero(~free).tolist():
                if env not in over:
                    raise self.source.error("action_mask", env, NO_ACTION)
            masks[~free] = True
        return masks


class ArgumentReader(Reader):
    """For what a caller passes on from an env: one observation or a batch, and perhaps a mask."""

    def __init__(self, env_spaces: spaces.EnvSpaces, masked: bool) -> None:
        super().__init__(env_spaces, masked, Caller())

    def observations(self, observation: Any, only_one: bool) -> tuple[Arrays, bool]:
        """The observation as a batch, and whether it was a single one."""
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
            shapes = ", ".join(f"{leaf.key} has {x.shape}" for leaf, x in pairs)
            raise ValueError(f"The parts of the observation have different batch shapes: {shapes}.")
        return [leaf.read(leaf.shaped(x, None)[None]) for leaf, x in pairs], True

    def masks(self, arrays: Arrays, given: Any, needed: bool) -> Any:
        """bool `[B, mask_size]`, or `()` for a policy that takes none. One mask may serve a whole batch."""
        count, size = len(arrays[0]), self.mask_size
        if not size:
            if given is not None:
                raise ValueError("This agent was made without action_mask=True, so it cannot take a mask.")
            return ()
        if given is None and self.asks_for_masks:
            if needed:
                raise ValueError("This agent was made with action_mask=True, so it needs action_mask=... here.")
            return np.ones((count, size), bool)
        if given is not None:
            flat = read_mask(self.source, given, None, count, size)
            if flat.size not in (size, count * size):
                raise ValueError(f"action_mask must have {size} entries for each observation, not {flat.size} in all.")
            given = np.broadcast_to(flat.reshape(-1, size), (count, size))
        return self.legal_actions(arrays, given) if count else np.ones((0, size), bool)

    def _hint(self, observation: Any) -> str:
        if self._nested and isinstance(observation, list):
            return " A batch has the structure of one observation, with a leading axis on each array."
        from_reset = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
        return " Unpack `observation, info = env.reset()`." if from_reset else ""


def find_method(env: gym.Env, name: str) -> Any:
    """From behind any wrappers; or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def find_mask(env: gym.Env, info: Mapping[str, Any]) -> Any:
    """One env's mask, from its info or else from its method. None if it has neither."""
    if (given := info.get(spaces.MASK_KEY)) is not None:
        return given
    return method() if (method := find_method(env, "action_masks")) else None


def read_mask(source: Source, given: Any, env: int | None, count: int = 1, size: int = 0) -> np.ndarray:
    try:
        return flat_mask(given) if count == 1 else flat_masks(given, count, size)
    except ValueError as error:
        raise ValueError(f"{source.name('action_mask', env)} cannot be used. {error}") from None
