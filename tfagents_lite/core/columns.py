"""A log's columns: the spaces that they make, and the way between labels and the numbers that agents see.

The client imports this, so it must not import TensorFlow.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tfagents_lite import checks
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import MOST_ITEMS
from tfagents_lite.core.nests import AlreadyPacked

if TYPE_CHECKING:
    from tfagents_lite.core.catalogue import Catalogue, Offer
    from tfagents_lite.core.trajectory import Nest

NO_CATALOGUE = "This agent did not learn from a log with a catalogue, so it cannot take catalogue=..."
BOOLEANS = {"false": "0", "true": "1"}
_ROLES = {"rewards": "reward", "propensities": "propensity", "terminated": "terminated"}
_NUMBERS = (int, float, np.integer, np.floating)
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,3})?")


def fold_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def spelling(value: Any) -> str:
    """A cell as text. An accent is the same whether it was typed with its letter or after it, and 5.0 is 5."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip().rstrip("\0"))


def is_blank(cell: Any) -> bool:
    """Whether it is missing, as Python, NumPy or pandas has that."""
    return not cell.strip() if isinstance(cell, str) else str(cell) in ("None", "nan", "<NA>", "NaT")


def as_texts(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == object else np.array([spelling(value) for value in values], object)


def is_blurred_by_float32(values: np.ndarray) -> bool:
    """Whether rounding would hide the differences between some column's rows, as it does between timestamps."""
    if values.dtype != np.float64:
        return False
    with np.errstate(over="ignore"):
        errors, spread = np.abs(values - values.astype(np.float32)).max(axis=0), values.std(axis=0)
    return bool(((spread > 0) & (errors > 1e-3 * spread)).any())


class _UnknownLabel(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Column:
    """A category, held as the index of its label, or else a number. Labels are texts, booleans, ints or floats."""

    name: str
    labels: list[Any] | None = None
    ordered: bool = False
    """Whether the user chose the order of the labels."""
    one_hot: bool = False
    """Whether the file has a 0/1 column for each label."""
    whole: bool = False
    low: float = 0.0
    high: float = 0.0
    wide: bool = False
    """Whether float32 would blur it, as it does a timestamp."""
    may_be_amounts: bool = False
    """Whether the labels are numbers that the user has not called categories."""
    ranked: bool = False
    """Whether agents see the index of the label as a whole amount, and not as a choice."""
    fallback: Any = dataclasses.field(default=None, compare=False)
    """The label that stands for any unknown one, if the user has named one."""

    @classmethod
    def of_numbers(cls, name: str, values: np.ndarray) -> Column:
        if np.isin(values, (0, 1)).all():
            return cls(name, [0, 1])
        whole = bool((values % 1 == 0).all() and np.abs(values).max() < 2**53)
        wide = is_blurred_by_float32(values)
        return cls(name, whole=whole, low=float(values.min()), high=float(values.max()), wide=wide)

    @property
    def dtype(self) -> Any:
        return np.int64 if self.labels else np.float64 if self.wide else np.float32

    @property
    def space(self) -> gym.Space:
        """As a part of an observation."""
        return Discrete(len(self.labels)) if self.labels else Box(-np.inf, np.inf, (), self.dtype)

    @property
    def has_repeats(self) -> bool:
        return len(self._places) < len(self.labels or ())

    @property
    def label_array(self) -> np.ndarray:
        assert self.labels
        return np.array(self.labels, object if isinstance(self.labels[0], str) else None)

    @property
    def is_choice(self) -> bool:
        return bool(self.labels) and not self.ranked

    @property
    def members(self) -> list[str]:
        """Its columns in the file."""
        return self.labels if self.one_hot and self.labels else [self.name]

    def encode(self, rows: Any, strict: bool = True) -> np.ndarray:
        """From one row, or from a column of cells under each name. Unless `strict`, an unknown label gives -1."""
        cells = [_cells(rows, name) for name in self.members]
        if self.one_hot:
            bits = np.stack(cells, axis=-1)
            if not (np.isin(bits, (0, 1)).all() and (bits.sum(axis=-1) == 1).all()):
                raise ValueError(f"Exactly one of {self.members} must be 1 and the others 0.")
            return bits.argmax(axis=-1)
        if self.labels is None:
            values = cells[0]
            if values.dtype == object and all(isinstance(x, str) and x.isdecimal() for x in values.flat):
                values = values.astype(np.float64)  # Another log's codes, such as 00107.
            if values.dtype.kind not in "biuf" or not np.isfinite(values.astype(self.dtype)).all():
                values = np.reshape([checks.number(-3e38, 3e38)(self.name, x) for x in values.flat], values.shape)
            return values.astype(self.dtype)
        given = cells[0].ravel().tolist()
        found = {cell: self.place(cell) for cell in dict.fromkeys(given)}
        for cell in [cell for cell, place in found.items() if place < 0 and strict]:
            if self.fallback is None or is_blank(cell):
                raise self._refusal(cell)
            found[cell] = self.labels.index(self.fallback)
        return np.array([found[cell] for cell in given], np.int64).reshape(cells[0].shape)[()]

    def place(self, cell: Any) -> int:
        """The index of one cell's label, or -1."""
        assert self.labels
        if isinstance(self.labels[0], str) and isinstance(cell, _NUMBERS) and not isinstance(cell, bool):
            # pandas reads the label 09 as 9, so a number stands for the one label that reads as it.
            matches = self._places_of_numbers.get(Decimal(spelling(cell)), [])
            if len(matches) > 1:
                labels = [self.labels[place] for place in matches]
                raise ValueError(f"{cell!r} may be any of the labels {labels} of {self.name!r}: give it as text.")
            if matches:
                return matches[0]
        return self._places.get(self._key(cell), -1)

    def to_json(self) -> dict[str, Any]:
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "fallback" or x is not None}

    def decode(self, values: np.ndarray) -> dict[str, np.ndarray]:
        if self.labels is None:  # A later row may have a fraction, where the log had only whole numbers.
            return {self.name: values.astype(np.int64) if self.whole and not np.any(values % 1) else values}
        if self.one_hot:
            return {label: (values == index).astype(np.int64) for index, label in enumerate(self.labels)}
        return {self.name: self.label_array[values]}

    def from_env(self, values: Any, first_category: int) -> Any:
        """The inverse of `for_env`, for one value."""
        if self.labels is None or not isinstance(self.labels[0], str):
            return self.encode({self.name: values})
        return np.int64(values - self.for_env(np.int64(0), first_category))

    def for_env(self, values: Any, first_category: int) -> np.ndarray:
        """As the numbers of an env that knows nothing of labels."""
        if self.labels is None:
            return values
        if not isinstance(self.labels[0], str):
            return self.label_array[values]
        if not self.ordered:
            raise ValueError(
                f"Column {self.name!r} holds labels, and the env has numbers. List the labels in the env's "
                f"order: from_csv(..., categorical={{{self.name!r}: {self.labels[:4]}}})."
            )
        return values + first_category

    def _refusal(self, cell: Any) -> ValueError:
        hint = checks.suggestion(str(cell), map(spelling, self.labels or ()))
        if self.label_array.dtype.kind in "if" and not self.ordered:
            hint = f" If its numbers are amounts, read the log with amounts=[{self.name!r}]."
        kind = ValueError if is_blank(cell) else _UnknownLabel
        return kind(f"{cell!r} is not among the log's labels for {self.name!r}.{hint}")

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {self._key(label): index for index, label in enumerate(self.labels or ())}

    @functools.cached_property
    def _places_of_numbers(self) -> dict[Decimal, list[int]]:
        places: dict[Decimal, list[int]] = {}
        for place, label in enumerate(self.labels or ()):
            if _NUMBER.fullmatch(label):
                places.setdefault(Decimal(label), []).append(place)
        return places

    def _key(self, cell: Any) -> Any:
        """What a label is looked up by, so that True is also 1 and "TRUE", and 9.99 is itself in float32."""
        assert self.labels
        text = spelling(cell)
        if isinstance(self.labels[0], str):  # A saved agent may have the texts "False" and "True" as its labels.
            return text.title() if text.lower() in BOOLEANS and len(self.labels) <= 2 else text
        if isinstance(self.labels[0], float):
            with contextlib.suppress(ValueError), np.errstate(over="ignore"):
                return np.float32(text)
        return BOOLEANS.get(text.lower(), text.removesuffix(".0"))


@dataclasses.dataclass(frozen=True)
class Columns:
    """States are a Dict by column. Actions are too, unless a Discrete or a Box, which more agents take, will do."""

    state: list[Column]
    action: list[Column]
    episode: str
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The names of the reward, propensity, terminated and next_state columns, where there are such."""
    catalogue: Catalogue | None = None
    """With one, the state also has the items on offer, and the action is a place among them."""

    @property
    def env_spaces(self) -> EnvSpaces:
        state: Any = {x.name: x.space for x in self.state}
        if items := self.catalogue:  # A later catalogue may have any size.
            observation = Dict(state | {items.name: items.space})
            return EnvSpaces(observation, Discrete(MOST_ITEMS), inferred=("action",), candidates=(items.name,))
        action: Any = {
            x.name: Discrete(len(x.labels or ())) if x.is_choice else _logged_range([x], ()) for x in self.action
        }
        if self._action_is_vector:
            return EnvSpaces(Dict(state), _logged_range(self.action, (len(self.action),)))
        return EnvSpaces(Dict(state), Dict(action) if len(action) > 1 else action[self.action[0].name])

    @property
    def labels(self) -> dict[str, list[Any]]:
        return {x.name: list(x.labels) for x in (*self._features, *self.state, *self.action) if x.labels}

    @property
    def fallbacks(self) -> dict[str, Any]:
        return {x.name: x.fallback for x in (*self._features, *self.state) if x.fallback is not None}

    def with_fallbacks(self, fallbacks: Mapping[str, Any]) -> Columns:
        """In the place of any earlier ones. A name may be that of both a state column and a feature."""
        labelled = [x for x in (*self.state, *self._features) if x.labels and not x.one_hot]
        chosen: dict[int, Any] = {}
        for name, label in fallbacks.items():
            if not (named := [x for x in labelled if fold_name(x.name) == fold_name(str(name))]):
                names = [x.name for x in labelled]
                raise ValueError(f"{name!r} is not among the state's or the items' columns of labels, {names}.")
            if not (known := {id(x): x.labels[at] for x in named if x.labels and (at := x.place(label)) >= 0}):
                raise ValueError(f"A fallback must be a label that the agent knows, and {named[0]._refusal(label)}")
            chosen |= known
        state, features = (
            [dataclasses.replace(x, fallback=chosen.get(id(x))) for x in part] for part in (self.state, self._features)
        )
        catalogue = self.catalogue and dataclasses.replace(self.catalogue, features=features)
        return dataclasses.replace(self, state=state, catalogue=catalogue)

    def followed_by(self, later: Columns | None) -> Columns:
        """What an agent keeps after a further log, which has been brought into these columns."""
        if not (self.catalogue and later and later.catalogue):
            return self
        return dataclasses.replace(self, catalogue=self.catalogue.followed_by(later.catalogue))

    def with_ranked_actions(self) -> Columns:
        """For an agent that takes only a Box. It moves along the logged numbers, and never lands between two."""
        action = [
            dataclasses.replace(x, ranked=True, whole=True, high=len(x.label_array) - 1) if x.may_be_amounts else x
            for x in self.action
        ]
        return dataclasses.replace(self, action=action)

    def encode_states(self, rows: Any) -> dict[str, np.ndarray]:
        return encode_inputs(self.state, rows)

    def observe(self, rows: Any, catalogue: Any = None) -> tuple[dict[str, Any], list[Offer] | None]:
        """The observation for one row or a table of them, as a reader takes it; and what is on offer in each.

        `catalogue` is as `Catalogue.read` takes it, or None for these columns' own items.
        """
        from tfagents_lite.core.catalogue import packed

        if not hasattr(rows := as_table(rows), "keys"):
            names = [member for column in self.state for member in column.members]
            raise TypeError(
                f"This agent learnt from a table, so it takes a dict, a Series or a DataFrame with {names}."
            )
        observation: dict[str, Any] = self.encode_states(rows)
        if not self.catalogue:
            if catalogue is not None:
                raise ValueError(NO_CATALOGUE)
            return observation, None
        shapes = {name: np.shape(cells) for name, cells in observation.items()}
        if len(set(shapes.values())) > 1 or len(shape := next(iter(shapes.values()))) > 1:
            raise ValueError(f"The columns must each have one cell, or one for each row, but have shapes {shapes}.")
        offers = self.catalogue.offers(rows, shape[0] if shape else None, catalogue)
        strings = packed(offers)
        return observation | {self.catalogue.name: AlreadyPacked(strings if shape else strings[0])}, offers

    def decode_actions(self, actions: Nest, offers: Sequence[Offer] | None = None) -> dict[str, np.ndarray]:
        from tfagents_lite.core.catalogue import chosen_ids

        if self.catalogue:
            if offers is None:
                raise ValueError("With a catalogue, an action is a place, and the ids at those places are not known.")
            return {self.catalogue.name: chosen_ids(offers, actions)}
        return decode(self.action, self.unpack_actions(actions))

    def masks_in(self, theirs: Columns, masks: np.ndarray) -> np.ndarray:
        """For the labels of another table's actions. One that the log lacks was never legal in it."""
        ours, parts, first = {x.name: x for x in self.action if x.is_choice}, {}, 0
        for name in sorted(ours):
            size = len(ours[name].label_array)
            parts[name], first = np.pad(masks[:, first : first + size], [(0, 0), (0, 1)]), first + size
        wanted = sorted((x for x in theirs.action if x.is_choice), key=lambda column: column.name)
        if [x.name for x in wanted] != sorted(ours):
            raise ValueError(
                f"The log has masks for {sorted(ours)}, but the policy chooses {[x.name for x in wanted]}."
            )
        return np.hstack([parts[x.name][:, list(map(ours[x.name].place, x.label_array))] for x in wanted])

    def pack_actions(self, by_name: dict[str, np.ndarray]) -> Nest:
        values = [by_name[x.name].astype(np.int64 if x.whole else x.dtype) for x in self.action]
        if self._action_is_vector:
            return np.stack(values, axis=-1)
        return dict(zip(by_name, values, strict=True)) if len(values) > 1 else values[0]

    def unpack_actions(self, actions: Nest) -> dict[str, np.ndarray]:
        if self._action_is_vector:
            return {column.name: np.asarray(actions)[..., place] for place, column in enumerate(self.action)}
        return {x.name: np.asarray(actions[x.name] if len(self.action) > 1 else actions) for x in self.action}

    def to_json(self) -> dict[str, Any]:
        state, action = ([column.to_json() for column in columns] for columns in (self.state, self.action))
        found = {"state": state, "action": action, "episode": self.episode, "others": dict(self.others)}
        return found | {"catalogue": self.catalogue.to_json()} if self.catalogue else found

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Columns:
        from tfagents_lite.core.catalogue import Catalogue

        state, action = ([Column(**fields) for fields in description[role]] for role in ("state", "action"))
        catalogue = Catalogue.from_json(description["catalogue"]) if "catalogue" in description else None
        return cls(state, action, description["episode"], description.get("others", {}), catalogue)

    @property
    def _features(self) -> list[Column]:
        return self.catalogue.features if self.catalogue else []

    @property
    def _action_is_vector(self) -> bool:
        return not any(x.is_choice for x in self.action) and len({x.whole for x in self.action}) == 1


class Dropped(NamedTuple):
    """What `missing="drop"` left out of a log. Cells are seldom empty by chance, so the other rows may mislead."""

    share: float
    """Of the table's rows."""
    unrewarded: float
    """The share of the rows that have no reward; or that of one action's rows, if it is higher beyond chance."""
    least: float
    most: float
    """The range of the dropped rows' rewards, and of 0, which an empty one often means."""
    uneven: str
    """What to tell the user if the reward is empty clearly more often for some actions than for others, or ""."""


def is_frame(value: Any) -> bool:
    """Whether it is a pandas DataFrame, with no import of pandas."""
    return hasattr(value, "columns") and hasattr(value, "iloc")


def as_table(given: Any) -> Any:
    """A list of dicts as a dict of columns. Anything else stays as it is."""
    if isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
        return {name: [row.get(name) for row in given] for name in dict.fromkeys(key for row in given for key in row)}
    return given


def find_column(rows: Any, name: str) -> Any:
    """Its key, or None. Names match in any letter case, as they do in a file."""
    if name in rows:
        return name
    return next((key for key in rows.keys() if fold_name(str(key)) == fold_name(name)), None)  # noqa: SIM118


def _cells(rows: Any, name: str) -> np.ndarray:
    if (key := find_column(rows, name)) is None:
        raise ValueError(f"The row has no {name!r}.{checks.suggestion(name, map(str, rows.keys()))}")
    return np.asarray(rows[key])


def encode_inputs(columns: list[Column], rows: Any) -> dict[str, np.ndarray]:
    """Of a state or of items, where an unknown label may have a fallback. An action's cannot."""
    encoded = {}
    for column in columns:
        try:
            encoded[column.name] = column.encode(rows)
        except _UnknownLabel as error:
            example = {column.name: (column.labels or [])[0]}
            raise ValueError(
                f"{error} To have an agent take unknown labels for a known one, name that: "
                f"agent.set_fallbacks({example})."
            ) from None
    return encoded


def _logged_range(columns: list[Column], shape: tuple[int, ...]) -> Box:
    """A log says nothing of what actions beyond its range do."""
    dtype: Any = np.int64 if columns[0].whole else np.result_type(*(x.dtype for x in columns))
    low, high = (np.array([getattr(x, side) for x in columns], dtype).reshape(shape) for side in ("low", "high"))
    return Box(low, high, shape, dtype)


def decode(columns: list[Column], by_name: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: cells for column in columns for name, cells in column.decode(by_name[column.name]).items()}


def lay_out(columns: list[Column], by_name: Mapping[str, np.ndarray], space: gym.Space, role: str) -> Nest:
    """Fills an env's space from the columns: a Dict by name, and any other in order."""
    arrays = []
    for leaf, placed in places_in(space, columns, role):
        filled = [column.for_env(by_name[column.name], first) for column, first in placed]
        arrays.append(np.stack(filled, axis=-1).reshape(-1, *leaf.space.shape))
    return spaces.pack(space, arrays)


def places_in(space: gym.Space, columns: list[Column], role: str) -> list[tuple[spaces.Leaf, list[tuple[Column, int]]]]:
    """For each leaf, the column of each of its numbers, and that number's first category."""
    leaves, names = spaces.leaves(space), [column.name for column in columns]
    sizes = [math.prod(leaf.space.shape) for leaf in leaves]
    by_key = isinstance(space, Dict)
    if sum(sizes) != len(columns) or (by_key and sorted(names) != sorted(space.spaces)):  # type: ignore[attr-defined]
        wanted = "a column named for each key" if by_key else f"{sum(sizes)} columns"
        raise ValueError(f"The env's {role} space, {space}, needs {wanted}, but the log has {names}.")
    remaining, found = iter(sorted(columns, key=lambda x: x.name) if by_key else columns), []
    for leaf, size in zip(leaves, sizes, strict=True):
        firsts = spaces.categories(leaf.space)[1] if isinstance(leaf.space, Discrete | MultiDiscrete) else [0] * size
        found.append((leaf, [(column, first) for first, column in zip(firsts, remaining, strict=False)]))
    return found


def to_cells(batches: dict[str, Nest], columns: Columns | None) -> dict[str, Any]:
    """A log's arrays as the columns of a table."""
    if "ids" in batches:
        ids = batches["ids"]
        batches = batches | {"episodes": np.char.decode(ids, "utf-8") if ids.dtype.kind == "S" else ids}
    if columns is None:
        parts = {"episode": "episodes", "observation": "observations", "action": "actions"}
        parts |= {role: name for name, role in _ROLES.items()} | {"next_observation": "next_observations"}
        return _spread({role: batches[name] for role, name in parts.items() if name in batches})
    found = {columns.episode: batches["episodes"]} if "episodes" in batches else {}
    found |= decode(columns.state, batches["observations"])
    found |= columns.decode_actions(batches["actions"], batches.get("offers"))
    if columns.catalogue and columns.catalogue.offered:
        lists = {id(offer): list(offer.ids) for offer in {id(x): x for x in batches["offers"]}.values()}
        found[columns.catalogue.offered] = np.fromiter((lists[id(offer)] for offer in batches["offers"]), object)
    for name, role in _ROLES.items():
        # Without rewards, only the roles that the table had: demonstrations are often states and actions alone.
        if name in batches and (role in columns.others or "rewards" in batches):
            found[columns.others.get(role, role)] = batches[name]
    successors = columns.others.get("next_state", ()) if "next_observations" in batches else ()
    for column, name in zip(columns.state, successors, strict=False):
        after = column.decode(batches["next_observations"][column.name])
        found |= {f"{name}_{member}" if column.one_hot else name: values for member, values in after.items()}
    return found


def _spread(batches: dict[str, Nest]) -> dict[str, np.ndarray]:
    """A column for each number, as in `observation_goal_0`."""
    found = {}
    for name, batch in batches.items():
        if isinstance(batch, np.ndarray) and batch.ndim == 1:
            found[name] = batch
        else:
            parts = batch.reshape(len(batch), -1).T if isinstance(batch, np.ndarray) else batch
            pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
            found |= _spread({f"{name}_{key}": part for key, part in pairs})
    return found
