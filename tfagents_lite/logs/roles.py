"""Which column is what, and from that the arrays of a log."""

import dataclasses
import numbers
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.logs import kinds
from tfagents_lite.logs.columns import Column, Columns, fold_name, spelling
from tfagents_lite.logs.dropped import Dropped
from tfagents_lite.logs.logged_arrays import MOST_CATEGORIES, divide_at_endings, pick_rows, storable_ids
from tfagents_lite.logs.table import Table
from tfagents_lite.logs.times import read_times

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

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Roles":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - known:
            raise TypeError(f"A log has no option {name!r}.{checks.suggestion(name, known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        self.state, self.action = _names("state", self.state), _names("action", self.action)
        self.next_state = [] if self.next_state is None else _names("next_state", self.next_state)
        if self.next_state and len(self.next_state) != len(self.state):
            raise ValueError(f"next_state must name a column for each of state's {len(self.state)}, in the same order.")
        one_hot = checks.instance(Mapping, "a dict from a name to its 0/1 columns")("one_hot", self.one_hot or {})
        self.one_hot = {name: _names(f"one_hot[{name!r}]", members) for name, members in one_hot.items()}
        self.categorical = _declared_labels(self.categorical)
        self.amounts = _names("amounts", self.amounts) if self.amounts else []
        for name in self.categorical.keys() & set(self.amounts):
            raise ValueError(f"{name!r} is named in both categorical and amounts.")
        for argument in ("categorical", "amounts", "one_hot"):
            for name in set(getattr(self, argument)) - {*self.state, *self.action, *self.next_state}:
                hint = checks.suggestion(name, self.state + self.action)
                raise ValueError(f"{argument} names {name!r}, which is not in state or action.{hint}")
        if not isinstance(self.missing, Mapping) and self.missing not in (None, "drop"):
            raise ValueError(f'missing must be "drop", or a dict from a column to its value, not {self.missing!r}.')
        if self.terminated is True and not self.episode:
            raise ValueError("terminated=True makes each episode's last row an ending, so it needs episode=... too.")
        checks.one_of(None, ".", ",")("decimal", self.decimal)

    def read(self, open_table: Callable[..., Table]) -> tuple[Columns, dict[str, Any], Dropped | None]:
        """The log's columns, arrays and lost rows. `open_table` takes the names of the columns, and `decimal`."""
        names = self._in_source()
        table = open_table(names, self.decimal)
        filled = self.missing if isinstance(self.missing, Mapping) else {}
        for name in filled.keys() - names:
            raise ValueError(f"missing names {name!r}, which is not among {names}.")
        for name in names:
            self._find_missing(table, name, handled=self.missing == "drop" or name in filled)
        self._refuse_totals(table)
        for name, value in filled.items():
            table.fill(name, value)
        order, placing = self._placing(table)
        actions = [x for name in self.action for x in self.one_hot.get(name, [name])]
        dropped = Dropped.of(table, self.reward, actions) if self.missing == "drop" else None
        if self.missing == "drop" and not (kept := table.drop_empty()).all():
            if "episodes" in placing:  # So that the rows either side of a dropped one are not taken for a step.
                placing["steps"] = _steps(placing["episodes"], order)
            order, placing = (np.cumsum(kept) - 1)[order[kept[order]]], pick_rows(placing, kept)
        columns, batches = self._contents(table)
        return columns, pick_rows(batches | placing, order), dropped

    def _in_source(self) -> list[str]:
        names = [x for name in self.state + self.action + self.next_state for x in self.one_hot.get(name, [name])]
        for role in ("reward", "propensity", "episode", "terminated", "order"):
            name = getattr(self, role)
            if name is None or (role == "terminated" and isinstance(name, bool)) or (role == "order" and name in names):
                continue
            names.append(_a_name(role, name))
        if twice := [name for name, count in Counter(map(fold_name, names)).items() if count > 1]:
            raise ValueError(f"Column {twice[0]!r} is named twice: a column can have only one role.")
        return names

    def _find_missing(self, table: Table, name: str, handled: bool) -> None:
        state = dict(zip(self.next_state, self.state, strict=False)).get(name, name)
        roles = {self.episode: "episode"} | dict.fromkeys(self.state, "state") | dict.fromkeys(self.action, "action")
        declared = state in self.categorical or name in table.categorical
        labels = kinds.marks_that_are_labels(table, name, roles.get(state, "other"), declared, handled)
        table.find_marks(name, but=self.categorical.get(state) or labels)

    def _refuse_totals(self, table: Table) -> None:
        for row in (len(table.rows) - 1, 0):
            will_be_dropped = self.missing == "drop" and any(empty[row] for empty in table.empty.values())
            for name in table.columns:
                if name not in (self.episode, self.order) and not will_be_dropped:
                    table.refuse_total(name, row)

    def _placing(self, table: Table) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The order of the rows, and what is known of each one's place in an episode."""
        placing = self._episodes(table, self.episode) if self.episode else {}
        episodes = placing.get("episodes", np.zeros(len(table.rows), np.int64))
        flags_divide = isinstance(self.terminated, str) and not (self.episode or self.next_state)
        order = np.argsort(episodes, kind="stable")
        if self.order:
            placing["times"] = read_times(table.cells(self.order, droppable=False), episodes, self.date_format)
            order = np.lexsort((placing["times"], episodes))
        if self.episode or flags_divide:
            self._check_order(table, order, episodes, placing.get("times"))
        if flags_divide:
            ends = table.parse_flags(table.columns[str(self.terminated)]) == 1
            placing["episodes"] = divide_at_endings((ends & ~table.empty[str(self.terminated)])[order])[
                np.argsort(order)
            ]
        elif isinstance(self.terminated, bool):
            placing["terminated"] = np.zeros(len(order), bool)
            placing["terminated"][order] = np.append(np.diff(episodes[order]) != 0, True) & self.terminated
        return order, placing

    def _episodes(self, table: Table, name: str) -> dict[str, np.ndarray]:
        if self.missing != "drop":
            table.cells(name)
        known, episodes = ~table.empty[name], np.full(len(table.rows), np.nan)
        codes, ids = table.pandas.factorize(table.columns[name][known])
        if ids.dtype == object and all(re.fullmatch(r"-?\d+(\.0)?", text) for text in ids):  # 101.0 is 101.
            merged, ids = table.pandas.factorize(np.array([text.removesuffix(".0") for text in ids], object))
            codes = merged[codes]
        episodes[known] = codes
        ids = storable_ids(ids, f"{table.source}, column {name!r}")
        # A row with no id, between two rows of one episode, is a step of it that will be dropped.
        before, after = table.pandas.Series(episodes).ffill(), table.pandas.Series(episodes).bfill()
        episodes = np.where(before == after, before, len(ids) + np.cumsum(~known)).astype(np.int64)
        return {"episodes": episodes, "ids": ids.take(episodes, mode="clip") if len(ids) else episodes}

    def _check_order(self, table: Table, order: np.ndarray, episodes: np.ndarray, times: np.ndarray | None) -> None:
        same = np.diff(episodes[order]) == 0
        if times is not None:
            has_id = ~table.empty[self.episode][order] if self.episode else np.ones(len(order), bool)
            if (repeats := same & (np.diff(times[order]) == 0) & has_id[1:] & has_id[:-1]).any():
                first, second = order[repeats.argmax() :][:2]
                problem = f"this time repeats that of row {table.rows[first]}, in the same episode, so their order is "
                problem += "unknown. Leave `order` out if the rows are in order."
                raise table.fault([str(self.order)], second, problem)
        elif table.files is not None and (same & (np.diff(table.files[order]) != 0)).any():
            raise ValueError(
                f"{table.source} has an episode in several files, whose names do not tell their order: pass order=..."
            )

    def _contents(self, table: Table) -> tuple[Columns, dict[str, Any]]:
        batches: dict[str, Any] = {}
        if self.reward:
            cells = table.cells(self.reward, is_reward=True)
            batches["rewards"] = cells.numbers()[cells.codes]
        if self.propensity:
            chances = (cells := table.cells(self.propensity)).numbers()[cells.codes]
            if (bad := (chances <= 0) | (chances > 1)).any():
                problem = f"{chances[bad][0]:g} is not a probability above 0 and at most 1."
                raise table.fault([self.propensity], int(bad.argmax()), problem)
            batches["propensities"] = chances
        if isinstance(self.terminated, str):
            batches["terminated"] = table.cells(self.terminated).flags()
        pairs = zip(self.state, self.next_state, strict=True) if self.next_state else zip(self.state, strict=True)
        states = [self._column(table, names) for names in pairs]
        actions = [self._column(table, [name], batches.get("rewards")) for name in self.action]
        others = {role: getattr(self, role) for role in ("reward", "propensity", "terminated", "next_state")}
        others = {role: name for role, name in others.items() if isinstance(name, str | list) and name}
        columns = Columns([x for x, _ in states], [x for x, _ in actions], self.episode or "episode", others)
        batches["actions"] = columns.pack_actions({column.name: values[0] for column, values in actions})
        batches["observations"] = {column.name: values[0].astype(column.dtype) for column, values in states}
        if self.next_state:
            batches["next_observations"] = {column.name: values[1].astype(column.dtype) for column, values in states}
        return columns, batches

    def _column(self, table: Table, names: Sequence[str], rewards: Any = None) -> tuple[Column, np.ndarray]:
        """An action, a state, or a state and what it became; and their values as `[len(names), rows]`."""
        if len({len(self.one_hot.get(name, ())) for name in names}) > 1:
            raise ValueError(f"{names[0]!r} and {names[1]!r} must be one_hot groups of the same size.")
        if names[0] in self.one_hot:
            column = Column(names[0], self.one_hot[names[0]], ordered=True, one_hot=True)
            return column, np.stack([_hot_places(table, self.one_hot[name]) for name in names])
        cells = table.cells(*names)
        if {*names} & {*self.amounts}:
            column, values = kinds.amounts(cells)
        elif {*names} & {*self.categorical, *table.categorical}:
            column, values = kinds.category(cells, self.categorical.get(names[0]))
        else:
            column, values = kinds.infer(cells, names[0] in self.action, rewards)
        return column, values[cells.codes].reshape(len(names), -1)


def _hot_places(table: Table, group: list[str]) -> np.ndarray:
    bits = np.stack([table.cells(member).flags() for member in group], axis=1)
    if (wrong := bits.sum(axis=1) != 1).any():
        raise table.fault(group, wrong.argmax(), f"exactly one of {group} must be 1.")
    return bits.argmax(axis=1)


def _steps(episodes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each row's position in its episode."""
    steps = np.empty(len(order), np.int64)
    steps[order] = np.arange(len(order)) - np.searchsorted(episodes[order], episodes[order])
    return steps


def _names(argument: str, value: Any) -> list[str]:
    if names := checks.sequence(_a_name)(argument, [value] if isinstance(value, str) else value):
        return list(map(str, names))
    raise ValueError(f"{argument} must name at least one column.")


def _declared_labels(categorical: Any) -> dict[str, list[Any] | None]:
    if not isinstance(categorical, Mapping):
        return dict.fromkeys(_names("categorical", categorical) if categorical else [])
    return {name: None if labels is None else _labels(name, labels) for name, labels in categorical.items()}


def _labels(name: str, given: Any) -> list[Any]:
    labels = checks.sequence(lambda _, label: label)(f"categorical[{name!r}]", given)
    texts = all(isinstance(label, str) for label in labels)
    reals = all(isinstance(label, numbers.Real | np.bool_) for label in labels)
    if not (texts or reals) or not 0 < len(labels) == len(set(labels)) <= MOST_CATEGORIES:
        raise ValueError(f"categorical[{name!r}] must list 1 to {MOST_CATEGORIES:,} distinct strings, or numbers.")
    return [spelling(label) for label in labels] if texts else np.array(labels).tolist()
