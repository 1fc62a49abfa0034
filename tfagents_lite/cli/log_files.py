"""A log file in the place of an env, and the options that say which column is what."""

import argparse
import datetime
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any

import tfagents_lite as rl

_TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".parquet", ".pq")
_ARCHIVES = (".gz", ".zip", ".bz2", ".xz")
_DATABASES, _SQLITE = (".db", ".sqlite", ".sqlite3"), b"SQLite format 3\0"
_LISTS = {
    "state": "the columns of the observation",
    "action": "the columns of the action",
    "next_state": "what each of --state became. Default: the next row of the episode",
    "categorical": "columns of numbers that are really codes",
    "amounts": "columns of numbers that are amounts, even if they look like codes",
    "features": "the columns of --catalogue that describe an item. Default: all but the id",
}
_SINGLE = {
    "reward": "the column of what each step earned",
    "episode": "the column that says which episode a row is in. Default: each row is one",
    "order": "the column of numbers or dates that orders an episode's rows",
    "propensity": "the column of the probability with which the action was chosen",
    "catalogue": "a file of the items that --action chooses among: their ids in that column, and their features",
    "offered": "the column with the ids on offer in each row. Default: the whole of --catalogue",
    "terminated": "a column that marks real endings; or true, for each episode's last row; or false",
    "missing": "for empty cells: drop, or values as JSON, such as '{\"stock\": 0}'",
    "date_format": "such as %%d/%%m/%%Y; or number",
    "decimal": "the decimal mark, if it is a comma",
    "encoding": "of a CSV file. Default: UTF-8",
}
_OF_A_JOURNAL = {
    "since": "of a journal: only the decisions from this time on, such as 2025-03-01 or 2025-03-01T09:30",
    "until": "of a journal: only the decisions before this time",
    "pending": "of a journal: drop, to read all answered decisions even if they may not stand for the others",
}


def add_arguments(parser: argparse.ArgumentParser, title: str = "when ENV is a log file") -> None:
    group = parser.add_argument_group(title)
    for name, meaning in (_LISTS | _SINGLE | _OF_A_JOURNAL).items():
        several: dict[str, Any] = {"nargs": "+", "metavar": "COLUMN"} if name in _LISTS else {"metavar": "TEXT"}
        group.add_argument(f"--{name.replace('_', '-')}", help=meaning, **several)


def given(options: argparse.Namespace) -> dict[str, Any]:
    """As the keywords of `Log.from_csv` or `Log.from_journal`."""
    names = _LISTS | _SINGLE | _OF_A_JOURNAL
    roles = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    for name in roles.keys() & _LISTS:
        roles[name] = [column.strip() for word in roles[name] for column in word.split(",") if column.strip()]
    if roles.get("terminated", "").lower() in ("true", "false"):
        roles["terminated"] = roles["terminated"].lower() == "true"
    if roles.get("missing", "").startswith("{"):
        roles["missing"] = json.loads(roles["missing"])
    return roles


def is_log(name: str) -> bool:
    is_table = Path(name).suffix.lower() in _TABLES + _ARCHIVES and (":" not in name or Path(name).exists())
    return is_table or is_journal(name)


def is_journal(name: str) -> bool:
    """By its name alone if it is missing, so that the error is about the file."""
    if not os.path.isfile(name):
        return Path(name).suffix.lower() in _DATABASES and ":" not in name
    with open(name, "rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def read(name: str, roles: dict[str, Any] | None) -> Any:
    roles = roles or {}
    if not is_log(name):
        raise ValueError(
            f"A log is needed here, but {name} is not a .csv, .xlsx, .jsonl or .parquet file, or a journal."
        )
    for role in [role for role in roles if (role in _OF_A_JOURNAL) != is_journal(name)]:
        kind = "a journal, which knows its own columns" if is_journal(name) else "a table"
        raise ValueError(f"--{role.replace('_', '-')} does not apply to {name}, as that is {kind}.")
    if is_journal(name):
        times = {role: _time(role, roles[role]) for role in roles.keys() & {"since", "until"}}
        return rl.Log.from_journal(name, **roles | times)
    if not {"state", "action"} <= roles.keys():
        raise ValueError(
            f"Say which column of {name} is what, as in: --state stock price --action order --reward profit"
        )
    files = [Path(path) for path in (name, roles.get("catalogue")) if path is not None]
    return _read(Path(name), tuple((file.resolve(), file.stat().st_mtime_ns) for file in files), json.dumps(roles))


def estimate(agent: Any, log: Any, against: Any = None) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This log cannot tell")  # The estimate says so itself.
        return rl.estimate_value(agent, log, against=against)


def usual_updates(log: Any, candidates: Any) -> int:
    from tfagents_lite.logs.picks import spaces_with
    from tfagents_lite.logs.transitions import Transitions
    from tfagents_lite.sources.log import default_updates

    return default_updates(Transitions.of(log, spaces_with(log, candidates)))


def _time(role: str, text: str) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"--{role} takes a time such as 2025-03-01 or 2025-03-01T09:30, not {text!r}.") from None


@functools.lru_cache(1)
def _read(path: Path, versions: tuple[tuple[Path, int], ...], roles: str) -> Any:
    """`versions` is only a key of the cache, so that another or a changed file is read anew."""
    return rl.Log.from_csv(path, **json.loads(roles))
