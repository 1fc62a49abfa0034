"""Which column is what, and from that the arrays of a log."""

import dataclasses
import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.logs.columns import Column, Columns, fold_name, spelling
from tfagents_lite.logs.logged_arrays import MOST_CATEGORIES, pick_rows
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
        for argument in ("categorical", "one_hot"):
            for name in getattr(self, argument).keys() - {*self.state, *self.action, *self.next_state}:
                hint = checks.suggestion(name, self.state + self.action)
                raise ValueError(f"{argument} names {name!r}, which is not in state or action.{hint}")
        if not isinstance(self.missing, Mapping) and self.missing not in (None, "drop"):
            raise ValueError(f'missing must be "drop", or a dict from a column to its value, not {self.missing!r}.')
        if self.terminated is True and not self.episode:
            raise ValueError("terminated=True makes each episode's last row an ending, so it needs episode=... too.")
        checks.one_of(None, ".", ",")("decimal", self.decimal)

    def read(self, open_table: Callable[[Sequence[str], str | None], Table]) -> tuple[Columns, dict[str, Any]]:
        """The log's columns and its arrays. `open_table` takes the names of the columns, and `decimal`."""
        names = self._in_source()
        table = open_table(names, self.decimal)
        for name, value in self.missing.items() if isinstance(self.missing, Mapping) else ():
            if name not in names:
                raise ValueError(f"missing names {name!r}, which is not among {names}.")
            table.fill(name, value)
        order, placing = self._placing(table)
        if self.missing == "drop" and not (kept := table.drop_empty()).all():
            if self.episode:  # So that the rows either side of a dropped one are not taken for a step.
                placing["steps"] = _steps(placing["episodes"], order)
            order, placing = (np.cumsum(kept) - 1)[order[kept[order]]], pick_rows(placing, kept)
        columns, batches = self._contents(table)
        return columns, pick_rows(batches | placing, order)

    def _in_source(self) -> list[str]:
        names = [x for name in self.state + self.action + self.next_state for x in self.one_hot.get(name, [name])]
        for role in ("reward", "propensity", "episode", "terminated", "order"):
            name = getattr(self, role)
            if (
                name is not None
                and (role, type(name)) != ("terminated", bool)
                and (role != "order" or name not in names)
            ):
                names.append(_a_name(role, name))
        if twice := [name for name, count in Counter(map(fold_name, names)).items() if count > 1]:
            raise ValueError(f"Column {twice[0]!r} is named twice: a column can have only one role.")
        return names

    def _placing(self, table: Table) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The order of the rows, and what is known of each one's place in an episode."""
        episodes = table.distinct([self.episode], droppable=False)[0] if self.episode else np.zeros(len(table.rows))
        placing = {"episodes": episodes} if self.episode else {}
        if self.order:
            times = read_times(table, self.order, episodes, self.date_format)
            order = np.lexsort((times, episodes))
            placing["times"] = np.unique(times, return_inverse=True)[1].astype(np.float64)
            repeats = (episodes[order[1:]] == episodes[order[:-1]]) & (times[order[1:]] == times[order[:-1]])
            if self.episode and repeats.any():
                self._object_to_a_repeat(table, *order[repeats.argmax() :][:2])
        else:
            order = np.argsort(episodes, kind="stable")
        if isinstance(self.terminated, bool):
            placing["terminated"] = np.zeros(len(order), bool)
            placing["terminated"][order] = np.append(np.diff(episodes[order]) != 0, True) & self.terminated
        return order, placing

    def _object_to_a_repeat(self, table: Table, first: int, second: int) -> None:
        problem = f"this time repeats that of row {table.rows[first]}, in the same episode, so their order is unknown."
        error = table.fault([str(self.order)], second, problem)
        if self.reward:
            raise error
        warnings.warn(f"{error} They stay as they are in the file.", stacklevel=5)

    def _contents(self, table: Table) -> tuple[Columns, dict[str, Any]]:
        def read(*names: str) -> tuple[Column, np.ndarray]:
            if len({len(self.one_hot.get(name, ())) for name in names}) > 1:
                raise ValueError(f"{names[0]!r} and {names[1]!r} must be one_hot groups of the same size.")
            if names[0] in self.one_hot:
                return table.one_hot(names[0], [self.one_hot[name] for name in names])
            return table.column(names, any(x in self.categorical for x in names), self.categorical.get(names[0]))

        states = [read(*names) for names in zip(self.state, *[self.next_state] * bool(self.next_state), strict=True)]
        actions = [read(name) for name in self.action]
        others = {role: getattr(self, role) for role in ("reward", "propensity", "terminated", "next_state")}
        others = {role: name for role, name in others.items() if isinstance(name, str | list) and name}
        columns = Columns([x for x, _ in states], [x for x, _ in actions], self.episode or "episode", others)
        batches = {"actions": columns.pack_actions({column.name: values[0] for column, values in actions})}
        for side, name in enumerate(["observations", "next_observations"][: 1 + bool(self.next_state)]):
            batches[name] = {column.name: values[side].astype(column.dtype) for column, values in states}
        if isinstance(self.terminated, str):
            batches["terminated"] = table.flags(self.terminated)
        if self.reward:
            batches["rewards"] = table.numbers(self.reward)
        if self.propensity:
            batches["propensities"] = chances = table.numbers(self.propensity)
            if (bad := (chances <= 0) | (chances > 1)).any():
                problem = f"{chances[bad][0]:g} is not a probability above 0 and at most 1."
                raise table.fault([self.propensity], int(bad.argmax()), problem)
        return columns, batches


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
    integers = all(isinstance(label, numbers.Integral) for label in labels)
    if not (texts or integers) or not 0 < len(labels) == len(set(labels)) <= MOST_CATEGORIES:
        raise ValueError(f"categorical[{name!r}] must list 1 to {MOST_CATEGORIES:,} distinct strings, or integers.")
    return [spelling(label) if texts else int(label) for label in labels]
