"""A journal's answered decisions as a log."""

import dataclasses
import datetime
import errno
import json
import math
import os
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.core.catalogue import latest
from tfagents_lite.core.column import Column, spelling
from tfagents_lite.core.columns import Columns, Dropped
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import concatenate
from tfagents_lite.journal import steps as stored
from tfagents_lite.journal.form import Form, as_array, by_column, columns_of
from tfagents_lite.journal.journal import Journal
from tfagents_lite.logs import live_steps
from tfagents_lite.logs.arrays import pick_rows
from tfagents_lite.logs.unanswered import fair_part

Contents = tuple[dict[str, Any], EnvSpaces, Columns | None, Dropped | None, str]
"""The arguments of `Log.trusted`."""
_AT_ONCE = 2000
_DECISIONS = """
    SELECT d.id, d.form, d.time, r.time, reward FROM decisions d LEFT JOIN rewards r ON decision = d.id
    WHERE d.time >= ? AND d.time < ? ORDER BY d.id"""


def read_journal(path: str | os.PathLike[str], since: Any, until: Any, pending: str) -> Contents:
    """The arguments are those of `Log.from_journal`."""
    period = _seconds("since", since, -math.inf), _seconds("until", until, math.inf)
    checks.one_of("check", "drop")("pending", pending)
    if not os.path.getsize(path):
        raise FileNotFoundError(errno.ENOENT, f"{os.fspath(path)} is empty, and no journal yet")
    with Journal(path) as journal:
        journal.settle_overdue()
        with journal.file.transaction(writes=False):
            found = np.array(journal.file.read(_DECISIONS, period), np.float64).reshape(-1, 5)
            ids, forms, times, answered_at, rewards = found.T
            if not (is_read := ~np.isnan(rewards)).any():
                part = "" if since is None and until is None else " in that time"
                raise ValueError(
                    f"The journal has {len(ids):,} decisions{part}, and no reward for any: there is no log."
                )
            count, dropped = fair_part(times, answered_at, rewards) if pending == "check" else (len(ids), None)
            is_read[count:] = False
            used = [journal.form(int(x)) for x in dict.fromkeys(forms[is_read][::-1])]
            return read_decisions(journal, ids[is_read].astype(np.int64), _common_form(used), dropped)


def read_decisions(journal: Journal, ids: np.ndarray, form: Form, dropped: Dropped | None = None) -> Contents:
    """Call it within a transaction. A table's `form` gains the labels that it lacks."""
    parts, names, has_successors = [], [], False
    catalogues: dict[str, None] = {}
    for start in range(0, len(ids), _AT_ONCE):
        chosen = [str(ids[start : start + _AT_ONCE].tolist())]
        steps = stored.select(journal.file, "d.id IN (SELECT value FROM json_each(?))", chosen)
        form = _with_labels_of(steps, form, catalogues)
        places = {"id": "id", "episode": "first", "step": "step", "named": "named", "moments": "time"}
        parts.append(
            stored.unpack(steps, form) | {k: np.array([getattr(x, v) for x in steps]) for k, v in places.items()}
        )
        names += [x.episode.encode() for x in steps if x.named]
        has_successors |= any(x.next_inputs for x in steps)
    batches = concatenate(parts)
    del parts
    if len(names) == len(batches["id"]):
        batches["ids"] = np.array(names)
    batches = _in_episodes(batches)
    if not has_successors:
        batches = {name: batch for name, batch in batches.items() if not name.startswith("next_")}
    if (is_unknown := np.isnan(batches["propensities"])).any():
        del batches["propensities"]
        if not is_unknown.all():
            warnings.warn(
                f"This log has no propensities, since {is_unknown.sum():,} of its decisions were made by a policy that "
                "gives none. Read the others with since=... or until=...",
                stacklevel=4,
            )
    if form.columns and form.catalogue:
        items, newest = latest(form.stored_offer(name)[0] for name in catalogues), next(reversed(catalogues))
        catalogue = dataclasses.replace(form.catalogue, items=items, newest=form.stored_offer(newest)[0])
        form = _for_columns(dataclasses.replace(form.columns, catalogue=catalogue), form)
    plain = EnvSpaces(form.env_spaces.observation, form.env_spaces.action)
    return batches, plain, form.columns, dropped, journal.id


def _in_episodes(batches: dict[str, Any]) -> dict[str, Any]:
    """With the episodes in the order of their starts."""
    batches = pick_rows(batches, np.lexsort((batches["id"], batches["episode"])))
    steps = {name: batches.pop(name) for name in ("episode", "step", "truncated")}
    steps |= {"named": batches.pop("named").astype(bool), "terminated": batches["terminated"]}
    batches["times"] = times = batches.pop("id").argsort().argsort().astype(np.float64)
    seen = (tf.nest.flatten(batches[name]) for name in ("observations", "next_observations"))
    batches |= live_steps.episode_batches(steps, live_steps.goes_on(steps, *seen), times)
    if (episodes := batches.get("episodes")) is not None:
        batches["episodes"] = times[np.searchsorted(episodes, episodes)].astype(np.int64)
    return batches


def _common_form(forms: list[Form]) -> Form:
    """The first, which is the latest. A column that any of them takes for an amount is one, over all their ranges."""
    if not (columns := forms[0].columns):
        return forms[0]
    versions = [columns_of(form.columns) for form in forms if form.columns]
    common = [
        [_common_column([x for version in versions for x in version[role] if x.name == own.name]) for own in part]
        for role, part in versions[0].items()
    ]
    return _for_columns(
        _with(dataclasses.replace(columns, others={"reward": "reward"} | columns.others), *common), forms[0]
    )


def _common_column(versions: list[Column]) -> Column:
    if all(x.labels for x in versions) or any(x.labels and isinstance(x.labels[0], str) for x in versions):
        return dataclasses.replace(next(x for x in versions if x.labels), ranked=False, whole=False, high=0.0)
    values = np.array([value for x in versions for value in x.labels or (x.low, x.high)], np.float64)
    whole = bool((values % 1 == 0).all()) and all(x.whole or x.labels for x in versions)
    low, high, wide = float(values.min()), float(values.max()), any(x.wide for x in versions)
    return Column(versions[0].name, whole=whole, low=low, high=high, wide=wide)


def _with_labels_of(steps: list[stored.Step], form: Form, catalogues: dict[str, None]) -> Form:
    """New labels go at the end, so the rows that were read before keep their numbers.

    It notes the hashes of the steps' `catalogues`, with the latest last.
    """
    if not (columns := form.columns):
        return form
    rows = by_column([cell for x in steps for cell in (x.inputs, x.next_inputs, x.later_inputs) if cell])
    actions, features = by_column([x.action for x in steps]), columns_of(columns)["catalogue's"]
    for name in (x["catalogue"] for x in rows[form.catalogue.name]) if form.catalogue else ():
        if catalogues.pop(name, True) and any(x.labels for x in features):
            cells = json.loads(form.load(name))
            features = [_grown(x, {x.name: as_array(cells[x.name])}) for x in features]
        catalogues[name] = None
    grown = _with(
        columns, [_grown(x, rows) for x in columns.state], [_grown(x, actions) for x in columns.action], features
    )
    return form if grown == columns else _for_columns(grown, form)


def _with(columns: Columns, state: list[Column], action: list[Column], features: list[Column]) -> Columns:
    catalogue = columns.catalogue and dataclasses.replace(columns.catalogue, features=features)
    return dataclasses.replace(columns, state=state, action=action, catalogue=catalogue)


def _grown(column: Column, rows: dict[str, np.ndarray]) -> Column:
    if not column.labels or column.one_hot:
        return column
    new = list(dict.fromkeys(rows[column.name][column.encode(rows, strict=False) < 0].tolist()))
    if not new:
        return column
    labels = [*column.labels, *new]
    if any(isinstance(label, str) for label in labels):
        fallback = None if column.fallback is None else spelling(column.fallback)
        return dataclasses.replace(column, labels=list(dict.fromkeys(map(spelling, labels))), fallback=fallback)
    return dataclasses.replace(column, labels=np.array(labels).tolist())


def _for_columns(columns: Columns, like: Form) -> Form:
    return Form(columns.env_spaces, columns, like.masked, like.load)


def _seconds(name: str, moment: Any, default: float) -> float:
    if isinstance(moment, datetime.datetime):
        return datetime.datetime.timestamp(moment)  # pandas would take a time with no zone for UTC.
    return default if moment is None else checks.number()(f"{name}, as a datetime or as time.time() gives it,", moment)
