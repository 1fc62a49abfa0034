"""From the arguments of `Demonstrations.from_csv` to arrays."""

import numbers
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.logs.columns import Column, Columns
from tfagents_lite.logs.csv_log import Table, fold_name
from tfagents_lite.logs.logged_arrays import MOST_CATEGORIES, pick_rows

_a_name = checks.instance(str, "a column's name")


def read_log(
    path: str | os.PathLike[str],
    state: Any,
    action: Any,
    episode: str | None,
    next_state: Any,
    terminated: str | None,
    order: str | None,
    categorical: Any,
    one_hot: Mapping[str, Any] | None,
    decimal: str | None,
    encoding: str,
) -> tuple[Columns, dict[str, Any]]:
    """The log's columns, and the arguments of `Demonstrations.from_arrays`."""
    state, action = _names("state", state), _names("action", action)
    next_state = [] if next_state is None else _names("next_state", next_state)
    if next_state and len(next_state) != len(state):
        raise ValueError(f"next_state must name a column for each of state's {len(state)}, in the same order.")
    single = {"episode": episode, "terminated": terminated, "order": order}
    extras = [_a_name(role, name) for role, name in single.items() if name is not None]
    one_hot = checks.instance(Mapping, "a dict from a name to its 0/1 columns")("one_hot", one_hot or {})
    groups = {name: _names(f"one_hot[{name!r}]", members) for name, members in one_hot.items()}
    labels = _declared_labels(categorical)
    for argument, names in (("categorical", labels), ("one_hot", groups)):
        if unknown := [name for name in names if name not in state + action + next_state]:
            hint = checks.suggestion(unknown[0], state + action)
            raise ValueError(f"{argument} names {unknown[0]!r}, which is not in state or action.{hint}")
    in_file = [member for name in state + action + next_state for member in groups.get(name, [name])]
    in_file += [name for name in extras if name != order or name not in in_file]
    if twice := [name for name, count in Counter(map(fold_name, in_file)).items() if count > 1]:
        raise ValueError(f"Column {twice[0]!r} is named twice: a column can have only one role.")
    table = Table(path, in_file, checks.one_of(None, ".", ",")("decimal", decimal), encoding)

    def read(*names: str) -> tuple[Column, np.ndarray]:
        if len({len(groups.get(name, ())) for name in names}) > 1:
            raise ValueError(f"{names[0]!r} and {names[1]!r} must be one_hot groups of the same size.")
        if names[0] in groups:
            return table.one_hot(names[0], [groups[name] for name in names])
        return table.column(names, any(name in labels for name in names), labels.get(names[0]))

    states = [read(*names) for names in (zip(state, next_state, strict=True) if next_state else zip(state))]
    actions = [read(name) for name in action]
    columns = Columns([x for x, _ in states], [x for x, _ in actions], episode or "episode")
    batches = {"actions": columns.pack_actions({column.name: values[0] for column, values in actions})}
    for side, name in enumerate(["observations", "next_observations"][: 1 + bool(next_state)]):
        batches[name] = {x.name: values[side].astype(np.int64 if x.labels else np.float32) for x, values in states}
    if episode is not None:
        batches["episodes"] = table.texts([episode])[0]
    if terminated is not None:
        batches["terminated"] = table.flags(terminated)
    if order is not None:
        episodes = batches.get("episodes", np.zeros(len(table.rows)))
        batches = pick_rows(batches, np.lexsort((table.numbers(order), episodes)))
    return columns, batches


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
    return [str(label) if texts else int(label) for label in labels]
