"""Logged steps for GAIL to imitate."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks, limits, spaces
from tfagents_lite.logs import columns as column_tools
from tfagents_lite.logs import logged_arrays, recording
from tfagents_lite.logs.columns import Columns
from tfagents_lite.logs.csv_options import read_log
from tfagents_lite.logs.logged_arrays import copy_batch, fit_to, infer_space, outline, pick_rows
from tfagents_lite.trajectory import Nest


@keras.saving.register_keras_serializable("tfagents_lite")
class Demonstrations:
    """Observations and the actions taken in them. Make one with `record`, `from_arrays` or `from_csv`.

    Rows are grouped by episode, and keep their order within it.
    """

    def __init__(
        self, batches: dict[str, Nest], known_spaces: dict[str, gym.Space], columns: Columns | None = None
    ) -> None:
        self._batches, self._known_spaces, self._columns = batches, known_spaces, columns

    @classmethod
    def record(
        cls,
        agent: Any,
        env: Any,
        episodes: int = 20,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        max_steps: int = 27_000,
    ) -> "Demonstrations":
        """Plays whole episodes with an agent, or with a function from an observation to an action."""
        episodes, max_steps = limits.episodes("episodes", episodes), checks.integer()("max_steps", max_steps)
        seed = checks.optional(checks.integer(0))("seed", seed)
        env_spaces, batches = recording.record(agent, env, episodes, seed, deterministic, max_steps)
        return cls._trusted(batches, env_spaces, getattr(env, "_log_columns", None))

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        *,
        next_observations: Any = None,
        episodes: Any = None,
        terminated: Any = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> "Demonstrations":
        """Copies arrays with one row for each step. For Dict and Tuple spaces, pass dicts and tuples of arrays.

        Args:
            observations: as the env gives them.
            actions: as the env takes them.
            next_observations: what each step led to. By default, the next row of the same episode.
            episodes: an id for each row. Episodes may be interleaved.
            terminated: whether each step really ended its episode. By default, an episode did if it is
                shorter than the env's time limit.
            observation_space: by default the env's, or with no env what the dtypes suggest.
            action_space: likewise.
        """
        batches = {"observations": copy_batch("observations", observations)}
        rows = logged_arrays.count_rows(batches["observations"])
        batches["actions"] = copy_batch("actions", actions, rows)
        if next_observations is not None:
            batches["next_observations"] = copy_batch("next_observations", next_observations, rows)
            before, after = outline(batches["observations"]), outline(batches["next_observations"])
            if before != after:
                raise ValueError(f"next_observations have shape {after}, but observations have {before}.")
        if terminated is not None:
            flags = copy_batch("terminated", np.asarray(terminated), rows)
            batches["terminated"] = fit_to(gym.spaces.Discrete(2), flags, "terminated") == 1
        given = {"observation": observation_space, "action": action_space}
        known_spaces = {role: space for role, space in given.items() if space is not None}
        for role, space in known_spaces.items():
            spaces.check_usable(space, role)
            batches |= {name: fit_to(space, batch, name) for name, batch in batches.items() if role in name}
        if episodes is not None:
            batches["episodes"] = _number_episodes(episodes, rows)
        return cls(_grouped(batches), known_spaces)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        state: str | Sequence[str],
        action: str | Sequence[str],
        episode: str | None = None,
        next_state: str | Sequence[str] | None = None,
        terminated: str | None = None,
        order: str | None = None,
        categorical: Sequence[str] | Mapping[str, Sequence[Any] | None] = (),
        one_hot: Mapping[str, Sequence[str]] | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> "Demonstrations":
        """Reads a log with one row for each step. A column of text or of 0 and 1 is a category, any other a number.

        Args:
            path: a file split by commas, semicolons, tabs or `|`.
            state: the columns of the observation. Names match in any letter case.
            action: the columns of the action.
            episode: the column that says which episode a row belongs to.
            next_state: what each of `state` became. By default, the next row of the same episode.
            terminated: a column of 0 and 1, as in `from_arrays`.
            order: a column of numbers that orders each episode's rows. By default, the file's order.
            categorical: columns that are categories whatever they hold, or a dict from each to its labels.
            one_hot: a dict from a name used in `state` or `action` to the 0/1 columns that spell that category.
            decimal: "." or ",". By default ".", unless that could be a mark of thousands.
            encoding: of the file.
        """
        columns, batches = read_log(
            path, state, action, episode, next_state, terminated, order, categorical, one_hot, decimal, encoding
        )
        return cls._trusted(batches, columns.env_spaces, columns)

    def __len__(self) -> int:
        return logged_arrays.count_rows(self.actions)

    def __repr__(self) -> str:
        if not self._has_rows:
            return "Demonstrations(without rows)"
        episodes = "" if self.episodes is None else f" in {self.episodes[-1] + 1:,} episodes"
        return f"Demonstrations({len(self):,} steps{episodes})"

    @property
    def observations(self) -> Nest:
        return self._batch("observations")

    @property
    def actions(self) -> Nest:
        return self._batch("actions")

    @property
    def next_observations(self) -> Nest | None:
        return self._batch("next_observations")

    @property
    def episodes(self) -> np.ndarray | None:
        """Each row's episode, numbered from 0 as they first appear."""
        return self._batch("episodes")

    @property
    def terminated(self) -> np.ndarray | None:
        return self._batch("terminated")

    @property
    def observation_space(self) -> gym.Space:
        if "observation" in self._known_spaces:
            return self._known_spaces["observation"]
        return infer_space("observation", *(x for x in (self.observations, self.next_observations) if x is not None))

    @property
    def action_space(self) -> gym.Space:
        if "action" in self._known_spaces:
            return self._known_spaces["action"]
        return infer_space("action", self.actions, bounded=True)

    @property
    def labels(self) -> dict[str, list[Any]]:
        """Each category column's labels. Agents see a label as its index in this list."""
        columns = [*self._columns.state, *self._columns.action] if self._columns else []
        return {column.name: list(column.labels) for column in columns if column.labels}

    def encode(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The observation for a state that is written as in the log."""
        return {column.name: column.encode(row) for column in self._csv_columns("encode").state}

    def decode(self, action: Any) -> dict[str, Any]:
        """One action, written as in the log."""
        columns = self._csv_columns("decode")
        batch = spaces.map_leaves(lambda leaf: np.asarray(leaf.pick(action))[None], self.action_space)
        by_name = columns.unpack_actions(fit_to(self.action_space, batch, "actions"))
        return {name: cells.tolist()[0] for name, cells in column_tools.decode(columns.action, by_name).items()}

    def to_frame(self) -> Any:
        """A pandas DataFrame with the log's episode, state and action columns, in its labels and units."""
        columns = self._csv_columns("to_frame")
        cells = {} if self.episodes is None else {columns.episode: self.episodes}
        cells |= column_tools.decode(columns.state, self.observations)
        cells |= column_tools.decode(columns.action, columns.unpack_actions(self.actions))
        return checks.require("pandas", "csv").DataFrame(cells)

    def get_config(self) -> dict[str, Any]:
        """All but the rows, which an agent saves beside its weights."""
        return {
            "structure": logged_arrays.structure_to_json(self._batches),
            "spaces": {role: spaces.to_json(space) for role, space in self._known_spaces.items()},
            "columns": self._columns and self._columns.to_json(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Demonstrations":
        known_spaces = {role: spaces.from_json(space) for role, space in config["spaces"].items()}
        columns = Columns.from_json(config["columns"]) if config["columns"] else None
        return cls(logged_arrays.structure_from_json(config["structure"]), known_spaces, columns)

    @classmethod
    def _trusted(cls, batches: Nest, env_spaces: spaces.EnvSpaces, columns: Columns | None) -> "Demonstrations":
        return cls(_grouped(batches), {"observation": env_spaces.observation, "action": env_spaces.action}, columns)

    @property
    def _has_rows(self) -> bool:
        return tf.nest.flatten(self._batches)[0] is not None

    def _store(self, store: Any) -> None:
        for index, array in enumerate(tf.nest.flatten(self._batches) if self._has_rows else []):
            store[f"demonstrations.{index}"] = array

    def _restore(self, store: Any) -> None:
        if not self._has_rows and "demonstrations.0" in store.keys():  # noqa: SIM118
            count = len(tf.nest.flatten(self._batches))
            arrays = [np.array(store[f"demonstrations.{index}"]) for index in range(count)]
            self._batches = tf.nest.pack_sequence_as(self._batches, arrays)

    def _require_rows(self) -> None:
        if not self._has_rows:
            raise ValueError("A config holds no demonstrated steps: use agent.save and rl.load, which keep them.")

    def _batch(self, name: str) -> Any:
        self._require_rows()
        return self._batches.get(name)

    def _csv_columns(self, verb: str) -> Columns:
        if self._columns is None:
            raise ValueError(f"{verb} needs the columns of a CSV log: these demonstrations are plain arrays.")
        return self._columns

    def _in_space(self, name: str, space: gym.Space) -> Nest:
        """One of the batches, as an env with this space has it; or an error that says why it does not fit."""
        role, batch = name.removeprefix("next_").removesuffix("s"), self._batch(name)
        known = self._known_spaces.get(role)
        if known is not None and spaces.to_json(known) == spaces.to_json(space):
            return batch
        if self._columns is not None and role == "action":
            batch = column_tools.lay_out(self._columns.action, self._columns.unpack_actions(batch), space, role)
        elif self._columns is not None:
            batch = column_tools.lay_out(self._columns.state, batch, space, role)
        elif known is not None and (found := spaces.difference(role, known, space)):
            raise ValueError(f"The demonstrations' {role} space is {known}, but the env's is {space}: {found}.")
        return fit_to(space, batch, name)


def _number_episodes(ids: Any, rows: int) -> np.ndarray:
    ids = np.asarray(ids)
    if ids.shape != (rows,):
        raise ValueError(f"episodes must have an id for each of the {rows:,} steps, but has shape {ids.shape}.")
    numbers: dict[Any, int] = {}
    for row, name in enumerate(names := ids.tolist()):
        if name is None or name != name:
            raise ValueError(f"episodes[{row}] is {name}, which is not an id.")
        numbers.setdefault(name, len(numbers))
    return np.array([numbers[name] for name in names], np.int64)


def _grouped(batches: dict[str, Nest]) -> dict[str, Nest]:
    if "episodes" not in batches or (np.diff(batches["episodes"]) >= 0).all():
        return batches
    return pick_rows(batches, np.argsort(batches["episodes"], kind="stable"))
