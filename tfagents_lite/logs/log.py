"""Logged steps: what agents learn from, and are judged by, when there is no env."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.acting import evaluation
from tfagents_lite.core import spaces
from tfagents_lite.core.catalogue import Catalogue, Offer
from tfagents_lite.core.column import decode, fold_name
from tfagents_lite.core.columns import Columns, Dropped, lay_out, to_cells
from tfagents_lite.core.env_spaces import EnvSpaces, check_usable
from tfagents_lite.core.space_differences import difference
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs import arrays, journals, lists, minari_data
from tfagents_lite.logs.arrays import copy_batch, fit_to, infer_space, outline
from tfagents_lite.system import limits


@keras.saving.register_keras_serializable("tfagents_lite", "Demonstrations")  # The name in saved agents.
class Log:
    """Observations, the actions taken in them, and optionally their rewards and propensities.

    Rows are grouped by episode, and keep their order within it.
    """

    def __init__(
        self, batches: dict[str, Nest], known_spaces: dict[str, gym.Space], columns: Columns | None = None
    ) -> None:
        self._batches, self._known_spaces, self.columns = batches, known_spaces, columns
        self.dropped: Dropped | None = None
        self.journal: str | None = None
        """The id of the journal that it was read from. Its batch "spans" then says which rewards of that it has."""
        self._has_inferred_lists = False
        """Packed lists need a space, so that of their observations is among the known ones even if it was inferred."""

    @classmethod
    def record(
        cls,
        agent: Any,
        env: Any,
        episodes: int = 20,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        max_steps: int | None = None,
    ) -> "Log":
        """Plays whole episodes with an agent, or with a function from an observation to an action."""
        episodes = limits.episodes("episodes", episodes)
        max_steps = checks.optional(checks.integer())("max_steps", max_steps)
        seed = checks.optional(checks.integer(0))("seed", seed)
        env_spaces, batches = evaluation.record(agent, env, episodes, seed, deterministic, max_steps)
        # A function has no columns, and of envs only a learnt simulator has.
        columns = getattr(agent, "columns", None) or getattr(env, "log_columns", None)
        return cls.trusted(batches, env_spaces, columns)

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        *,
        rewards: Any = None,
        propensities: Any = None,
        action_masks: Any = None,
        next_observations: Any = None,
        episodes: Any = None,
        terminated: Any = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> "Log":
        """Copies arrays with one row for each step. For Dict and Tuple spaces, pass dicts and tuples of arrays.

        Args:
            observations: as the env gives them. For a Sequence or a Graph, a Python list with one for each step.
            actions: as the env takes them.
            rewards: what each step earned.
            propensities: the probability with which each action was chosen; for real numbers, its density.
            action_masks: the actions that were legal, `[steps, mask size]`. With candidates, each step's may be as
                long as its list.
            next_observations: what each step led to. By default, the next row of the same episode.
            episodes: an id for each row. Episodes may be interleaved.
            terminated: whether each step really ended its episode. By default none did, but GAIL counts an
                episode that is shorter than the env's time limit. With neither `episodes` nor `next_observations`,
                an episode starts after each ending.
            observation_space: by default the env's, or with no env what the dtypes suggest.
            action_space: likewise.
        """
        if observation_space is None:
            found = lists.find([observations] if next_observations is None else [observations, next_observations])
        else:
            check_usable(observation_space, "observation")
            found = lists.spaces_in(observation_space)
        batches = {"observations": copy_batch("observations", observations, None, lists.packers(found, "observations"))}
        rows = arrays.count_rows(batches["observations"])
        batches["actions"] = copy_batch("actions", actions, rows)
        choices = batches["actions"]
        if isinstance(choices, np.ndarray) and choices.dtype.kind in "iu" and choices.shape[1:] == (1,):
            batches["actions"] = choices[:, 0]  # As other libraries store Discrete actions.
        if next_observations is not None:
            packers = lists.packers(found, "next_observations")
            batches["next_observations"] = copy_batch("next_observations", next_observations, rows, packers)
            before, after = outline(batches["observations"]), outline(batches["next_observations"])
            if before != after:
                raise ValueError(f"next_observations have shape {after}, but observations have {before}.")
        if terminated is not None:
            flags = copy_batch("terminated", np.asanyarray(terminated), rows)
            batches["terminated"] = fit_to(gym.spaces.Discrete(2), flags, "terminated") == 1
        for name, values in {"rewards": rewards, "propensities": propensities}.items():
            if values is not None:
                batches[name] = arrays.one_number_each(name, values, rows)
        if action_masks is not None:
            batches["masks"] = lists.copy_masks(action_masks, rows)
        if infers_lists := bool(found) and observation_space is None:
            observation_space = lists.infer_space(found, [x for name, x in batches.items() if "observation" in name])
        given = {"observation": observation_space, "action": action_space}
        known_spaces = {role: space for role, space in given.items() if space is not None}
        for role, space in known_spaces.items():
            check_usable(space, role)
            batches |= {name: fit_to(space, batch, name) for name, batch in batches.items() if role in name}
        if propensities is not None:
            arrays.check_propensities(batches["propensities"], batches["actions"])
        if episodes is not None:
            batches |= arrays.number_episodes(episodes, rows)
        elif terminated is not None and next_observations is None:
            batches["episodes"] = arrays.divide_at_endings(batches["terminated"])
        log = cls(arrays.grouped(batches), known_spaces)
        log._has_inferred_lists = infers_lists
        return log

    @classmethod
    def from_frame(
        cls, frame: Any, *, state: str | Sequence[str], action: str | Sequence[str], **options: Any
    ) -> "Log":
        """Reads a DataFrame with a row for each step. Text, booleans and codes are categories, and the rest amounts.

        With no `episode`, `next_state` or `terminated` column, each row is an episode of one step.

        Args:
            frame: a pandas DataFrame.
            state: the columns of the observation. Names match in any letter case.
            action: the columns of the action.
            reward: the column of what each step earned.
            propensity: the column of the probability with which the action was chosen, or of its density.
            episode: the column that says which episode a row belongs to.
            order: a column of numbers or dates that orders each episode's rows. By default, they are in order.
            date_format: of `order`, such as "%d/%m/%Y", or "number", where it can be read in two ways.
            next_state: what each of `state` became. By default, the next row of the same episode.
            terminated: a column of 0 and 1 that marks real endings. True makes each episode's last row one, and
                False says that all episodes were only cut off.
            categorical: columns that are categories whatever they hold, or a dict from each to its labels.
            amounts: columns of numbers that are amounts, even if they look like codes or choices.
            one_hot: a dict from a name used in `state` or `action` to the 0/1 columns that spell that category.
            missing: for empty cells, NULL and NA: a dict gives a column's a value, such as 0 for a reward that was not
                earned. "drop" leaves out their rows, and estimates allow for what those may hide.
            decimal: "." or ",". By default ".", unless that could be a mark of thousands.
            catalogue: the items that the action chooses among, as a DataFrame or a file. It has the `action` column
                for their ids, and their features. `categorical`, `amounts` and `missing` may name those too.
            features: the catalogue's columns that describe an item. By default, all but the id.
            offered: the column with the ids on offer in each row. By default, the whole catalogue is.
        """
        return cls.trusted(*_files().read_frame(frame, {"state": state, "action": action, **options}))

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        state: str | Sequence[str],
        action: str | Sequence[str],
        encoding: str = "utf-8-sig",
        **options: Any,
    ) -> "Log":
        """As `from_frame`, from a file of the kind that its suffix says: .xlsx, .jsonl, .parquet, or else text.

        Text is split by commas, semicolons, tabs or `|`. The file may be packed as .gz, .zip, .bz2 or .xz.
        """
        return cls.trusted(*_files().read_file(path, {"state": state, "action": action, **options}, encoding))

    @classmethod
    def from_parquet(
        cls, path: str | os.PathLike[str], *, state: str | Sequence[str], action: str | Sequence[str], **options: Any
    ) -> "Log":
        """As `from_frame`, from a Parquet file or a folder of them."""
        options |= {"state": state, "action": action}
        return cls.trusted(*_files().read_file(path, options, format="parquet"))

    @classmethod
    def from_minari(cls, dataset: Any, *, observation_keys: Sequence[str] | None = None) -> "Log":
        """Reads a Minari data set, or the local one with this id. Nothing is downloaded.

        `observation_keys` are the parts of a Dict observation to keep. By default, all but text that never changes.
        """
        given = minari_data.read_minari(dataset, observation_keys)
        next_masks, log = given.pop("next_masks", None), cls.from_arrays(**given)
        if next_masks is not None:
            log._batches["next_masks"] = next_masks
        return log

    @classmethod
    def from_journal(
        cls, path: str | os.PathLike[str], *, since: Any = None, until: Any = None, pending: str = "check"
    ) -> "Log":
        """Reads the answered decisions of a journal, as it is at this moment. Others may go on writing.

        Args:
            path: of the file that `online` or a `Client` wrote.
            since: only the decisions from this time on: a `datetime`, or seconds as `time.time()` gives them.
            until: only those before this time.
            pending: with "check", it refuses a journal whose answered decisions cannot stand for the others, and
                leaves out the latest ones if some rewards come sooner than others. "drop" reads all that are answered.
        """
        return cls.trusted(*journals.read_journal(path, since, until, pending))

    def __len__(self) -> int:
        return arrays.count_rows(self.actions)

    def __repr__(self) -> str:
        if not self.has_rows:
            return "Log(without rows)"
        episodes = "" if self.episodes is None else f" in {self.episodes[-1] + 1:,} episodes"
        return f"Log({len(self):,} steps{episodes})"

    @property
    def observations(self) -> Nest:
        """A Sequence or a Graph comes as a new Python list, with one for each step."""
        return lists.unpacked(self._known_spaces.get("observation"), self.batch("observations"))

    @property
    def actions(self) -> Nest:
        return self.batch("actions")

    @property
    def rewards(self) -> np.ndarray | None:
        return self.batch("rewards")

    @property
    def propensities(self) -> np.ndarray | None:
        return self.batch("propensities")

    @property
    def next_observations(self) -> Nest | None:
        return lists.unpacked(self._known_spaces.get("observation"), self.batch("next_observations"))

    @property
    def episodes(self) -> np.ndarray | None:
        """Each row's episode, numbered from 0 as they first appear."""
        return self.batch("episodes")

    @property
    def terminated(self) -> np.ndarray | None:
        return self.batch("terminated")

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
        return self.columns.labels if self.columns else {}

    def encode(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The observation for a state that is written as in the log. With a catalogue, it has the items on offer."""
        columns = self._require_columns("encode")
        if not (catalogue := columns.catalogue):
            return columns.encode_states(row)
        observation = columns.observe(row)[0]
        strings = observation[catalogue.name].strings
        items = lists.unpacked(catalogue.space, strings.reshape(-1, 1))
        return observation | {catalogue.name: items if strings.ndim > 1 else items[0]}

    def decode(self, action: Any, row: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """One action, written as in the log. With `offered`, it is a place among the ids on offer in `row`."""
        columns, offers = self._require_columns("decode"), None
        if catalogue := columns.catalogue:
            if catalogue.offered and row is None:
                raise ValueError(f"An action is a place among a row's {catalogue.offered!r}: call decode(action, row).")
            offers = catalogue.offers({} if row is None else row, None)
            checks.integer(0, len(offers[0].ids) - 1)("action", np.asarray(action).item())
        batch = spaces.map_leaves(lambda leaf: np.asarray(leaf.pick(action))[None], self.action_space)
        cells = columns.decode_actions(fit_to(self.action_space, batch, "actions", clips=False), offers)
        return {name: values.tolist()[0] for name, values in cells.items()}

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each step, in the log's own columns, labels and units if it has such."""
        self.require_rows()
        space, batches = self._known_spaces.get("observation"), dict(self._batches)
        for name in {"observations", "next_observations"} & batches.keys():
            if self.columns is None:  # A list takes one cell.
                batches[name] = lists.unpacked(space, batches[name], lambda cells: np.fromiter(cells, object))
        return checks.require("pandas", "csv").DataFrame(to_cells(batches, self.columns))

    def get_config(self) -> dict[str, Any]:
        """All but the rows, which an agent saves beside its weights."""
        return {
            "structure": arrays.structure_to_json(self._batches),
            "spaces": {role: spaces.to_json(space) for role, space in self._known_spaces.items()},
            "columns": self.columns and self.columns.to_json(),
            **({"dropped": self.dropped._asdict()} if self.dropped else {}),
            **({"inferred_lists": True} if self._has_inferred_lists else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Log":
        known_spaces = {role: spaces.from_json(space) for role, space in config["spaces"].items()}
        columns = Columns.from_json(config["columns"]) if config["columns"] else None
        log = cls(arrays.structure_from_json(config["structure"]), known_spaces, columns)
        log.dropped = Dropped(**config["dropped"]) if "dropped" in config else None
        log._has_inferred_lists = config.get("inferred_lists", False)
        return log

    @classmethod
    def trusted(
        cls,
        batches: Nest,
        env_spaces: EnvSpaces,
        columns: Columns | None,
        dropped: Dropped | None = None,
        journal: str | None = None,
    ) -> "Log":
        """From arrays that are known to fit the spaces, with no copy or check. Lists come packed.

        With a catalogue, `batches["offers"]` is an array of objects, with each row's `Offer`.
        """
        known_spaces = {"observation": env_spaces.observation, "action": env_spaces.action}
        log = cls(arrays.grouped(batches), known_spaces, columns)
        log.dropped, log.journal = dropped, journal
        return log

    def after(self, rows: np.ndarray) -> "Log | None":
        """A journal's episodes that began after the last of these rows, if there are both.

        The other rows before that would mislead: they are those whose rewards were slow to come.
        """
        if not rows.any() or (times := self.times) is None:
            return None
        starts = times if self.episodes is None else times[np.searchsorted(self.episodes, self.episodes)]
        if not (later := starts > times[rows].max()).any():
            return None
        batches = arrays.pick_rows(self._batches, later)
        return self.trusted(batches, self.env_spaces, self.columns, self.dropped, self.journal)

    def in_columns(self, columns: Columns) -> "Log":
        """The same rows with the labels numbered, and the actions bounded, as in another log.

        They keep their own catalogue's items.
        """
        own, batches = self._require_columns("An agent that learnt from a table"), dict(self._batches)
        if bool(own.catalogue) != bool(columns.catalogue):
            how = "with" if columns.catalogue else "without"
            raise ValueError(f"This agent learnt from a log {how} a catalogue: read this one {how} catalogue=... too.")
        for name in {"observations", "next_observations"} & batches.keys():
            batches[name] = columns.encode_states(decode(own.state, batches[name]))
        if own.catalogue and columns.catalogue:
            columns = replace(columns, catalogue=self._translate_items(own.catalogue, columns.catalogue, batches))
            return self.trusted(batches, columns.env_spaces, columns, self.dropped)
        cells = own.decode_actions(self.actions)
        actions = columns.pack_actions({column.name: column.encode(cells) for column in columns.action})
        batches["actions"] = fit_to(columns.env_spaces.action, actions, "actions", clips=False)
        for name in {"masks", "next_masks"} & batches.keys():
            batches[name] = own.masks_in(columns, batches[name])
        return self.trusted(batches, columns.env_spaces, columns, self.dropped)

    def _translate_items(self, own: Catalogue, other: Catalogue, batches: dict[str, Nest]) -> Catalogue:
        """Puts the items into `batches` as `other` packs them. Returns that, with this log's items."""
        for role, ours, theirs in (("action", own.name, other.name), ("offered", own.offered, other.offered)):
            if ours and theirs and fold_name(ours) != fold_name(theirs):
                raise ValueError(f"This agent learnt with {role}={theirs!r}, and this log has {ours!r}: rename it.")
        names = [name for name in ("observations", "next_observations") if name in batches]
        items = Offer(own.items.ids, *other.repack([own.items.data], own))
        distinct = {id(data): data for name in names for data in self._batches[name][own.name][:, 0]}
        repacked = dict(zip(distinct, other.repack(list(distinct.values()), own), strict=True))
        for name in names:
            strings = (repacked[id(data)] for data in self._batches[name][own.name][:, 0])
            batches[name][other.name] = np.fromiter(strings, object)[:, None]
        if "offers" in batches:
            pairs = zip(batches["offers"], batches["observations"][other.name][:, 0], strict=True)
            offers = {id(offer): Offer(offer.ids, data) for offer, data in pairs}
            batches["offers"] = np.fromiter((offers[id(offer)] for offer in batches["offers"]), object)
        newest = own.newest and Offer(own.newest.ids, other.repack([own.newest.data], own)[0])
        return replace(other, items=items, offered=own.offered, newest=newest)

    @property
    def catalogue(self) -> Catalogue | None:
        return self.columns.catalogue if self.columns else None

    @property
    def env_spaces(self) -> EnvSpaces:
        if self.columns and self.columns.catalogue:
            return self.columns.env_spaces
        return EnvSpaces(self.observation_space, self.action_space, inferred=self.inferred)

    @property
    def inferred(self) -> tuple[str, ...]:
        """Which of "observation" and "action" have a space that is only what the arrays suggest."""
        given = self._known_spaces.keys() - ({"observation"} if self._has_inferred_lists else set())
        return tuple(role for role in ("observation", "action") if role not in given)

    @property
    def times(self) -> np.ndarray | None:
        """Each row's rank by the `order` column over the whole table, as float64; or None if no `order` was given."""
        return self.batch("times")

    @property
    def has_rows(self) -> bool:
        return tf.nest.flatten(self._batches)[0] is not None

    def store(self, store: Any) -> None:
        for index, array in enumerate(tf.nest.flatten(self._batches) if self.has_rows else []):
            arrays.store_array(store, f"demonstrations.{index}", array)

    def restore(self, store: Any) -> None:
        if not self.has_rows and "demonstrations.0" in store.keys():  # noqa: SIM118
            count = len(tf.nest.flatten(self._batches))
            leaves = [arrays.restore_array(store, f"demonstrations.{index}") for index in range(count)]
            self._batches = tf.nest.pack_sequence_as(self._batches, leaves)

    def require_rows(self) -> None:
        if not self.has_rows:
            raise ValueError(
                "The demonstrations' rows were not saved with this agent: open it with "
                "rl.load(path, demonstrations=log), or save it with replay=True."
            )

    def batch(self, name: str) -> Any:
        """As the library holds it, with lists packed."""
        self.require_rows()
        return self._batches.get(name)

    def _require_columns(self, verb: str) -> Columns:
        if self.columns is None:
            raise ValueError(f"{verb} needs a log with columns, and this one is plain arrays.")
        return self.columns

    def in_space(self, name: str, env_spaces: EnvSpaces) -> Nest:
        """One of the batches, as an env with these spaces has it; or an error that says why it does not fit."""
        role, batch = name.removeprefix("next_").removesuffix("s"), self.batch(name)
        space, known, inferred = getattr(env_spaces, role), self._known_spaces.get(role), role in env_spaces.inferred
        if known is not None and spaces.to_json(known) == spaces.to_json(space):
            return batch
        if self.catalogue:
            raise ValueError(f"This log has a catalogue, so its {name} are in {known}, and cannot be put in {space}.")
        is_loose = inferred or role in self.inferred  # Then only the rows themselves can say whether they fit.
        if self.columns is not None and lists.spaces_in(space):
            raise ValueError(f"A table holds no lists, but the env's {role} space is {space}: use rl.Log.from_arrays.")
        if self.columns is not None and role == "action":
            batch = lay_out(self.columns.action, self.columns.unpack_actions(batch), space, role)
        elif self.columns is not None:
            batch = lay_out(self.columns.state, batch, space, role)
        elif known is not None and not is_loose and (found := difference(role, known, space)):
            raise ValueError(f"The log's {role} space is {known}, but the env's is {space}: {found}.")
        return fit_to(space, lists.repacked(batch, known, space, name), name, clips=not inferred)


def _files() -> ModuleType:
    """The readers of tables are imported late, since they need pandas."""
    checks.require("pandas", "csv")
    from tfagents_lite.logs import files

    return files
