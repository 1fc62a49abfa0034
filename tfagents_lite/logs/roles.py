"""Which column is what, and from that the arrays of a log."""

import dataclasses
import numbers
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from tfagents_lite import checks
from tfagents_lite.core.column import Column, fold_name, spelling
from tfagents_lite.core.columns import Columns, Dropped
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.logs import column_types
from tfagents_lite.logs.arrays import MOST_CATEGORIES, bad_propensities, divide_at_endings, pick_rows, storable_ids
from tfagents_lite.logs.table import MISSING_MARKS, Table, Wanted
from tfagents_lite.logs.times import read_times

Contents = tuple[dict[str, Any], EnvSpaces, Columns, Dropped | None]
"""The arguments of `Log.trusted`."""
_FALSE_ALARMS, _LEAST_GAP, _PARTS = 0.001, 0.01, 5
_a_name = checks.instance(str, "a column's name")


@dataclasses.dataclass(kw_only=True)
class Roles:
    """The options of `Log.from_frame`, which describes them."""

    state: Any
    action: Any
    reward: str | None = None
    propensity: str | None = None
    episode: str | None = None
    next_state: Any = None
    terminated: str | bool | None = None
    order: str | None = None
    date_format: str | None = None
    categorical: Any = ()
    amounts: Any = ()
    one_hot: Any = None
    missing: Any = None
    decimal: str | None = None
    catalogue: Any = None
    offered: str | None = None
    features: Any = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - known:
            raise TypeError(f"A log has no option {name!r}.{checks.suggestion(name, known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        self.state, self.action = names_in("state", self.state), names_in("action", self.action)
        self.next_state = [] if self.next_state is None else names_in("next_state", self.next_state)
        if self.next_state and len(self.next_state) != len(self.state):
            raise ValueError(f"next_state must name a column for each of state's {len(self.state)}, in the same order.")
        one_hot = checks.instance(Mapping, "a dict from a name to its 0/1 columns")("one_hot", self.one_hot or {})
        self.one_hot = {name: names_in(f"one_hot[{name!r}]", members) for name, members in one_hot.items()}
        self.categorical = _declared_labels(self.categorical)
        self.amounts = names_in("amounts", self.amounts) if self.amounts else []
        for name in self.categorical.keys() & set(self.amounts):
            raise ValueError(f"{name!r} is named in both categorical and amounts.")
        if self.catalogue is None and (self.offered is not None or self.features is not None):
            raise ValueError("offered and features describe the items of a catalogue: pass catalogue=... too.")
        if not isinstance(self.missing, Mapping) and self.missing not in (None, "drop"):
            raise ValueError(f'missing must be "drop", or a dict from a column to its value, not {self.missing!r}.')
        if self.terminated is True and not self.episode:
            raise ValueError("terminated=True makes each episode's last row an ending, so it needs episode=... too.")
        checks.one_of(None, ".", ",")("decimal", self.decimal)
        self.names = self._source_columns()
        self._fillings = self.missing if isinstance(self.missing, Mapping) else {}
        self._check_declared()

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.names, self.decimal, self.offered)

    def read(self, table: Table) -> Contents:
        """From a table with the columns `names`, which this fills and drops rows from."""
        self._find_empty_cells(table)
        self._refuse_totals(table)
        for name, value in self._fillings.items():
            table.fill(name, value)
        order, places = self._sort(table)
        dropped = None
        if self.missing == "drop" and not (kept := ~table.incomplete).all():
            if not kept.any():
                raise ValueError(f'{table.source} has an empty cell in every row, so missing="drop" leaves none.')
            if "episodes" in places:  # So that the rows either side of a dropped one are not taken for a step.
                places["steps"] = np.arange(len(kept)) - np.searchsorted(places["episodes"], places["episodes"])
            dropped = _describe_dropped(table, self.reward, self._members(self.action)) if self.reward else None
            table.keep(kept)
            order, places = (np.cumsum(kept) - 1)[order[kept[order]]], pick_rows(places, kept[order])
        columns, batches = self._contents(table)
        return pick_rows(batches, order) | places, columns.env_spaces, columns, dropped

    def _check_declared(self, features: Sequence[str] = ()) -> None:
        """Refuses an option that names a column with no role. `features` are the columns of a catalogue."""
        for argument, others in {"categorical": features, "amounts": features, "one_hot": ()}.items():
            for name in set(getattr(self, argument)) - {*self.state, *self.action, *self.next_state, *others}:
                hint = checks.suggestion(name, [*self.state, *self.action, *others])
                where = "state or action, or among the catalogue's features" if others else "state or action"
                raise ValueError(f"{argument} names {name!r}, which is not in {where}.{hint}")
        fillable = [name for name in (*self.names, *features) if name != self.offered]
        for name in self._fillings.keys() - fillable:
            raise ValueError(f"missing names {name!r}, which is not among {fillable}.")

    def _find_empty_cells(self, table: Table) -> None:
        for name, cells in table.columns.items():
            if cells.dtype == object:
                table.empty[name] |= pd.Index(cells, object).isin(self._missing_marks(table, name))

    def _members(self, names: list[str]) -> list[str]:
        """With each one-hot group replaced by its columns."""
        return [member for name in names for member in self.one_hot.get(name, [name])]

    def _source_columns(self) -> list[str]:
        names = self._members(self.state + self.action + self.next_state)
        flags = None if isinstance(self.terminated, bool) else self.terminated
        roles = {"reward": self.reward, "propensity": self.propensity, "episode": self.episode, "terminated": flags}
        roles["offered"] = self.offered
        names += [_a_name(role, name) for role, name in roles.items() if name is not None]
        if self.order is not None and self.order not in names:  # It may be a state too.
            names.append(_a_name("order", self.order))
        if twice := [name for name, count in Counter(map(fold_name, names)).items() if count > 1]:
            raise ValueError(f"Column {twice[0]!r} is named twice: a column can have only one role.")
        return names

    def _missing_marks(self, table: Table, name: str) -> frozenset[str]:
        """Which of `NULL` and its like stand for a missing value in a column of texts. The others are labels."""
        state = dict(zip(self.next_state, self.state, strict=False)).get(name, name)
        if declared := self.categorical.get(state):
            return MISSING_MARKS - set(declared)
        if name in self.action:
            return MISSING_MARKS - {"None"}  # To do nothing is an action.
        if state not in self.state and name != self.episode:
            return MISSING_MARKS
        texts = pd.unique(table.columns[name][:10_000])
        texts = texts[[text not in MISSING_MARKS and text != "" for text in texts]]
        # Beside EU or ZA, NA is North America or Namibia.
        labels = {"NA"} if len(texts) and all(re.fullmatch("[A-Z]{2,}", text) for text in texts) else set()
        is_text = not len(texts) or column_types.are_words(texts, table.parse(texts)).mean() > 0.5
        if name == self.episode or not (is_text or state in self.categorical or name in table.categorical):
            return MISSING_MARKS - labels
        # As a state, "unknown" is a category like any other, unless the user asks for something else.
        return MISSING_MARKS - labels - {"None"} if self.missing == "drop" or name in self._fillings else frozenset()

    def _refuse_totals(self, table: Table) -> None:
        for row in (len(table.rows) - 1, 0):
            will_be_dropped = self.missing == "drop" and table.incomplete[row]
            for name in table.columns:
                if name not in (self.episode, self.order) and not will_be_dropped:
                    table.refuse_total(name, row)

    def _sort(self, table: Table) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The rows' order by episode and time; and, in that order, what is known of each one's place in its episode."""
        places = self._episodes(table, self.episode) if self.episode else {}
        episodes = places.get("episodes", np.zeros(len(table.rows), np.int64))
        if self.order:
            places |= read_times(table.cells(self.order, droppable=False), episodes, self.date_format)
        order = np.lexsort((places.get("times", episodes), episodes))
        places, goes_on = pick_rows(places, order), np.diff(episodes[order]) == 0
        if isinstance(self.terminated, bool):
            places["terminated"] = np.append(~goes_on, True) & self.terminated
        elif self.terminated and not (self.episode or self.next_state):
            ends = table.parse_flags(table.columns[self.terminated]) == 1
            places["episodes"] = divide_at_endings((ends & ~table.empty[self.terminated])[order])
        if "episodes" in places:
            self._refuse_unknown_order(table, order, goes_on, places.get("times"))
        return order, places

    def _episodes(self, table: Table, name: str) -> dict[str, np.ndarray]:
        if self.missing != "drop":
            table.cells(name)  # It refuses an empty cell.
        known, episodes = ~table.empty[name], np.full(len(table.rows), np.nan)
        codes, ids = pd.factorize(table.columns[name][known])
        if ids.dtype == object and all(re.fullmatch(r"-?\d+(\.0)?", text) for text in ids):  # 101.0 is 101.
            merged, ids = pd.factorize(np.array([text.removesuffix(".0") for text in ids], object))
            codes = merged[codes]
        episodes[known] = codes
        ids = storable_ids(ids, f"{table.source}, column {name!r}")
        # A row with no id, between two rows of one episode, is a step of it that will be dropped.
        before, after = pd.Series(episodes).ffill(), pd.Series(episodes).bfill()
        episodes = np.where(before == after, before, len(ids) + np.cumsum(~known)).astype(np.int64)
        return {"episodes": episodes, "ids": ids.take(episodes, mode="clip") if len(ids) else episodes}

    def _refuse_unknown_order(
        self, table: Table, order: np.ndarray, goes_on: np.ndarray, times: np.ndarray | None
    ) -> None:
        """`goes_on` says whether each sorted row but the last has the same id as the next."""
        if times is not None:
            has_id = ~table.empty[self.episode][order] if self.episode else np.ones(len(times), bool)
            for row in np.flatnonzero(goes_on & (np.diff(times) == 0) & has_id[1:] & has_id[:-1]):
                first, second = order[row : row + 2]
                problem = f"this time repeats that of row {table.rows[first]}, in the same episode, so their order is "
                problem += "unknown. Leave `order` out if the rows are in order."
                raise table.fault([str(self.order)], second, problem)
        elif table.files is not None and (goes_on & (np.diff(table.files[order]) != 0)).any():
            raise ValueError(
                f"{table.source} has an episode in several files, whose names do not tell their order: pass order=..."
            )

    def _contents(self, table: Table) -> tuple[Columns, dict[str, Any]]:
        batches: dict[str, Any] = {}
        if self.reward:
            cells = table.cells(self.reward, is_reward=True)
            batches["rewards"] = cells.numbers()[cells.codes]
        if isinstance(self.terminated, str):
            batches["terminated"] = table.cells(self.terminated).flags()
        pairs = zip(self.state, self.next_state, strict=True) if self.next_state else zip(self.state, strict=True)
        states = [self._column(table, names) for names in pairs]
        others = {role: getattr(self, role) for role in ("reward", "propensity", "terminated", "next_state")}
        others = {role: name for role, name in others.items() if isinstance(name, str | list) and name}
        columns = Columns([x for x, _ in states], [], self.episode or "episode", others)
        batches["observations"] = {column.name: values[0].astype(column.dtype) for column, values in states}
        if self.next_state:
            batches["next_observations"] = {column.name: values[1].astype(column.dtype) for column, values in states}
        columns, batches = self._with_actions(table, columns, batches)
        if self.propensity:
            batches["propensities"] = chances = (cells := table.cells(self.propensity)).numbers()[cells.codes]
            bad, problem = bad_propensities(chances, batches["actions"])
            if bad.any():
                raise table.fault([self.propensity], int(bad.argmax()), f"{chances[bad][0]:g} {problem}.")
        return columns, batches

    def _with_actions(self, table: Table, columns: Columns, batches: dict[str, Any]) -> tuple[Columns, dict[str, Any]]:
        actions = [self._column(table, [name], batches.get("rewards")) for name in self.action]
        columns = dataclasses.replace(columns, action=[column for column, _ in actions])
        return columns, batches | {"actions": columns.pack_actions({x.name: values[0] for x, values in actions})}

    def _column(self, table: Table, names: Sequence[str], rewards: Any = None) -> tuple[Column, np.ndarray]:
        """An action, a state, or a state and what it became; and their values as `[len(names), rows]`."""
        if len({len(self.one_hot.get(name, ())) for name in names}) > 1:
            raise ValueError(f"{names[0]!r} and {names[1]!r} must be one_hot groups of the same size.")
        if names[0] in self.one_hot:
            column = Column(names[0], self.one_hot[names[0]], ordered=True, one_hot=True)
            return column, np.stack([_hot_places(table, self.one_hot[name]) for name in names])
        cells = table.cells(*names)
        if {*names} & {*self.amounts}:
            values = cells.numbers()
            column = Column.of_numbers(names[0], values)
        elif {*names} & {*self.categorical, *table.categorical}:
            column, values = column_types.category(cells, self.categorical.get(names[0]))
        else:
            column, values = column_types.infer(cells, names[0] in self.action, rewards)
        return column, values[cells.codes].reshape(len(names), -1)


def _hot_places(table: Table, group: list[str]) -> np.ndarray:
    bits = np.stack([table.cells(member).flags() for member in group], axis=1)
    if (wrong := bits.sum(axis=1) != 1).any():
        raise table.fault(group, wrong.argmax(), f"exactly one of {group} must be 1.")
    return bits.argmax(axis=1)


def _describe_dropped(table: Table, reward: str, actions: Sequence[str]) -> Dropped:
    """From a table that still has its incomplete rows."""
    empty = table.empty[reward]
    rewards = table.parse(table.columns[reward][table.incomplete & ~empty])
    rewards = np.append(rewards[np.isfinite(rewards)], 0)
    highest, uneven = float(empty.mean()), ""
    for rate, others, where in sorted(x for name in actions for x in _unusual_rates(table, name, empty)):
        highest = max(highest, rate)
        if abs(rate - others) > _LEAST_GAP:
            uneven = (
                f"The reward is empty in {rate:.1%} of the rows where {where}, but in {others:.1%} of the others, "
                f'so what missing="drop" leaves misjudges the actions. Pass missing={{{reward!r}: 0}} if empty '
                "means that nothing was earned. If it has nothing to do with the outcome, drop those rows yourself."
            )
    return Dropped(float(table.incomplete.mean()), highest, float(rewards.min()), float(rewards.max()), uneven)


def _unusual_rates(table: Table, action: str, empty: np.ndarray) -> Iterator[tuple[float, float, str]]:
    """For each group of actions whose share of `empty` is beyond chance: that share, the others', and its name."""
    empty = empty[known := ~table.empty[action]]
    if not empty.any():
        return
    codes, values = pd.factorize(table.columns[action][known])
    groupings = [(codes, "is", values)]
    if len(values) > _PARTS and np.isfinite(amounts := table.parse(values)[codes]).all():  # Amounts seldom repeat.
        starts = np.unique(np.quantile(amounts, np.arange(_PARTS) / _PARTS, method="lower"))
        groupings.append((np.searchsorted(starts, amounts, "right") - 1, "is in a range that starts at", starts))
    for groups, relation, labels in groupings:
        rows, hits = np.bincount(groups), np.bincount(groups, empty)
        # The binomial's two tails: so few empty cells, or so few full ones.
        tails = special.bdtr(hits, rows, empty.mean()), special.bdtr(rows - hits, rows, 1 - empty.mean())
        for group in np.flatnonzero(np.minimum(*tails) < _FALSE_ALARMS / 2 / len(rows)):
            others = (empty.sum() - hits[group]) / (len(empty) - rows[group])
            yield float(hits[group] / rows[group]), float(others), f"{action!r} {relation} {spelling(labels[group])}"


def names_in(argument: str, value: Any) -> list[str]:
    if names := checks.sequence(_a_name)(argument, [value] if isinstance(value, str) else value):
        return list(map(str, names))
    raise ValueError(f"{argument} must name at least one column.")


def _declared_labels(categorical: Any) -> dict[str, list[Any] | None]:
    if not isinstance(categorical, Mapping):
        return dict.fromkeys(names_in("categorical", categorical) if categorical else [])
    return {name: None if labels is None else _labels(name, labels) for name, labels in categorical.items()}


def _labels(name: str, given: Any) -> list[Any]:
    labels = checks.sequence(lambda _, label: label)(f"categorical[{name!r}]", given)
    texts = all(isinstance(label, str) for label in labels)
    reals = all(isinstance(label, numbers.Real | np.bool_) for label in labels)
    if not (texts or reals) or not 0 < len(labels) == len(set(labels)) <= MOST_CATEGORIES:
        raise ValueError(f"categorical[{name!r}] must list 1 to {MOST_CATEGORIES:,} distinct strings, or numbers.")
    return [spelling(label) for label in labels] if texts else np.array(labels).tolist()
