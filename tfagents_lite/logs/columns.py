"""A log's columns: the spaces that they make, and the way between labels and the numbers that agents see."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tfagents_lite import checks, spaces
from tfagents_lite.trajectory import Nest


@dataclasses.dataclass(frozen=True)
class Column:
    """A category, held as the index of its label, or else a number."""

    name: str
    labels: list[Any] | None = None
    ordered: bool = False
    """Whether the user chose the order of the labels."""
    one_hot: bool = False
    """Whether the file has a 0/1 column for each label."""
    whole: bool = False
    low: float = 0.0
    high: float = 0.0

    def encode(self, row: Mapping[str, Any]) -> Any:
        needed = self.labels if self.one_hot and self.labels else [self.name]
        if missing := [name for name in needed if name not in row]:
            raise ValueError(f"The row has no {missing[0]!r}.")
        cells = [row[name] for name in needed]
        if self.one_hot:
            if sorted(cells) != [0] * (len(cells) - 1) + [1]:
                raise ValueError(f"Exactly one of {needed} must be 1 and the others 0, but they are {cells}.")
            return np.int64(cells.index(1))
        if self.labels is None:
            return np.array(checks.number()(self.name, cells[0]), np.float32)
        if cells[0] not in self.labels:
            hint = checks.suggestion(str(cells[0]), map(str, self.labels))
            raise ValueError(f"{cells[0]!r} is not among the log's labels for {self.name!r}.{hint}")
        return np.int64(self.labels.index(cells[0]))

    def decode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        if self.labels is None:
            return {self.name: np.rint(values).astype(np.int64) if self.whole else values}
        if self.one_hot:
            return {label: (values == index).astype(np.int64) for index, label in enumerate(self.labels)}
        return {self.name: np.array(self.labels, object if isinstance(self.labels[0], str) else np.int64)[values]}

    def for_env(self, values: np.ndarray, first_category: int) -> np.ndarray:
        """As the numbers of an env that knows nothing of labels."""
        if self.labels is None:
            return values
        if isinstance(self.labels[0], numbers.Integral):
            return np.array(self.labels)[values]
        if not self.ordered:
            raise ValueError(
                f"Column {self.name!r} holds labels, and the env has numbers. List the labels in the env's "
                f"order: from_csv(..., categorical={{{self.name!r}: {self.labels[:4]}}})."
            )
        return values + first_category


@dataclasses.dataclass(frozen=True)
class Columns:
    """States are a Dict by column. Actions are too, unless a Discrete or a Box, which more agents take, will do."""

    state: list[Column]
    action: list[Column]
    episode: str

    @property
    def env_spaces(self) -> spaces.EnvSpaces:
        state: Any = {x.name: Discrete(len(x.labels)) if x.labels else Box(-np.inf, np.inf, ()) for x in self.state}
        action: Any = {x.name: Discrete(len(x.labels)) if x.labels else _logged_range([x], ()) for x in self.action}
        if self._action_is_vector:
            return spaces.EnvSpaces(Dict(state), _logged_range(self.action, (len(self.action),)))
        return spaces.EnvSpaces(Dict(state), Dict(action) if len(action) > 1 else action[self.action[0].name])

    def pack_actions(self, by_name: dict[str, np.ndarray]) -> Nest:
        values = [by_name[x.name].astype(np.int64 if x.whole or x.labels else np.float32) for x in self.action]
        if self._action_is_vector:
            return np.stack(values, axis=-1)
        return dict(zip(by_name, values, strict=True)) if len(values) > 1 else values[0]

    def unpack_actions(self, actions: Nest) -> dict[str, np.ndarray]:
        if self._action_is_vector:
            return {column.name: np.asarray(actions)[..., place] for place, column in enumerate(self.action)}
        return {x.name: np.asarray(actions[x.name] if len(self.action) > 1 else actions) for x in self.action}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> "Columns":
        state, action = ([Column(**fields) for fields in description[role]] for role in ("state", "action"))
        return cls(state, action, description["episode"])

    @property
    def _action_is_vector(self) -> bool:
        return not any(x.labels for x in self.action) and len({x.whole for x in self.action}) == 1


def _logged_range(columns: list[Column], shape: tuple[int, ...]) -> Box:
    """A log says nothing of what actions beyond its range do."""
    dtype: Any = np.int64 if columns[0].whole else np.float32
    low, high = (np.array([getattr(x, side) for x in columns], dtype).reshape(shape) for side in ("low", "high"))
    return Box(low, high, shape, dtype)


def decode(columns: list[Column], by_name: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: cells for column in columns for name, cells in column.decode(by_name[column.name]).items()}


def lay_out(columns: list[Column], by_name: Mapping[str, np.ndarray], space: gym.Space, role: str) -> Nest:
    """Fills an env's space from the columns: a Dict by name, and any other in order."""
    leaves, names = spaces.leaves(space), [column.name for column in columns]
    sizes = [math.prod(leaf.space.shape) for leaf in leaves]
    by_key = isinstance(space, Dict)
    if sum(sizes) != len(columns) or (by_key and sorted(names) != sorted(space.spaces)):  # type: ignore[attr-defined]
        wanted = "a column named for each key" if by_key else f"{sum(sizes)} columns"
        raise ValueError(f"The env's {role} space, {space}, needs {wanted}, but the log has {names}.")
    remaining, arrays = iter(sorted(columns, key=lambda x: x.name) if by_key else columns), []
    for leaf, size in zip(leaves, sizes, strict=True):
        firsts = spaces.categories(leaf.space)[1] if isinstance(leaf.space, Discrete | MultiDiscrete) else [0] * size
        filled = [x.for_env(by_name[x.name], first) for first, x in zip(firsts, remaining, strict=False)]
        arrays.append(np.stack(filled, axis=-1).reshape(-1, *leaf.space.shape))
    return spaces.pack(space, arrays)
