"""A log's columns: the spaces that they make, and the way between its rows and an agent's states and actions.

The client imports this, so it must not import TensorFlow.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tfagents_lite.core import spaces
from tfagents_lite.core.catalogue import Catalogue, Offer, chosen_ids, packed
from tfagents_lite.core.column import Column, as_table, decode, encode_inputs, fold_name
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import MOST_ITEMS
from tfagents_lite.core.nests import AlreadyPacked

if TYPE_CHECKING:
    from tfagents_lite.core.trajectory import Nest

NO_CATALOGUE = "This agent did not learn from a log with a catalogue, so it cannot take catalogue=..."
_ROLES = {"rewards": "reward", "propensities": "propensity", "terminated": "terminated"}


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
                raise ValueError(f"A fallback must be a label that the agent knows, and {named[0].refusal(label)}")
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

    def served_cells(self, states: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Encoded states as an export takes them: a batch, with labels decoded, and numbers in their own dtype."""
        cells: dict[str, np.ndarray] = {}
        for column in self.state:
            values = np.atleast_1d(states[column.name])
            cells |= column.decode(values) if column.labels else {column.name: values}
        return cells

    def observe(self, rows: Any, catalogue: Any = None) -> tuple[dict[str, Any], list[Offer] | None]:
        """The observation for one row or a table of them, as a reader takes it; and what is on offer in each.

        `catalogue` is as `Catalogue.read` takes it, or None for these columns' own items.
        """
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


def _logged_range(columns: list[Column], shape: tuple[int, ...]) -> Box:
    """A log says nothing of what actions beyond its range do."""
    dtype: Any = np.int64 if columns[0].whole else np.result_type(*(x.dtype for x in columns))
    low, high = (np.array([getattr(x, side) for x in columns], dtype).reshape(shape) for side in ("low", "high"))
    return Box(low, high, shape, dtype)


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
