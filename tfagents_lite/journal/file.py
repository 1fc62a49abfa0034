"""The SQLite file: its tables, which docs/journal.md describes, and a connection that threads can share."""

import errno
import os
import secrets
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tfagents_lite.system.atomic import check_local

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"RLjr")
_PATIENCE = 30.0
"""Seconds to wait for another writer."""
_SETTINGS = [
    "PRAGMA journal_mode = WAL",
    # A commit reaches the operating system at once, and the disk at a checkpoint: once in about 1,000 decisions.
    "PRAGMA synchronous = NORMAL",
    "PRAGMA wal_autocheckpoint = 10000",
    "PRAGMA journal_size_limit = 67108864",
    "PRAGMA secure_delete = ON",
]
_SCHEMA = [
    "CREATE TABLE journal (id TEXT NOT NULL, default_reward REAL, default_after REAL)",
    "CREATE TABLE forms (id INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE)",
    "CREATE TABLE catalogues (hash TEXT PRIMARY KEY, items TEXT NOT NULL)",
    """CREATE TABLE decisions (
        id INTEGER PRIMARY KEY AUTOINCREMENT, ticket TEXT NOT NULL UNIQUE, time REAL NOT NULL,
        model TEXT NOT NULL, version INTEGER, form INTEGER NOT NULL,
        episode TEXT NOT NULL, named INTEGER NOT NULL, step INTEGER NOT NULL, first INTEGER, follows INTEGER,
        action TEXT NOT NULL, propensity REAL, catalogue TEXT, mask BLOB, internals BLOB, inputs BLOB NOT NULL)""",
    "CREATE INDEX by_episode ON decisions (episode)",
    """CREATE TABLE rewards (
        number INTEGER PRIMARY KEY AUTOINCREMENT, previous INTEGER NOT NULL, decision INTEGER NOT NULL UNIQUE,
        time REAL NOT NULL, reward REAL NOT NULL, is_default INTEGER NOT NULL,
        terminated INTEGER NOT NULL, truncated INTEGER NOT NULL, next_catalogue TEXT, next_mask BLOB,
        next_inputs BLOB)""",
    "CREATE INDEX by_catalogue ON decisions (catalogue) WHERE catalogue IS NOT NULL",
    "CREATE INDEX by_next_catalogue ON rewards (next_catalogue) WHERE next_catalogue IS NOT NULL",
    "INSERT INTO sqlite_sequence VALUES ('rewards', 0)",
    "CREATE TABLE pending (time REAL, decision INTEGER, PRIMARY KEY (time, decision)) WITHOUT ROWID",
    "CREATE TRIGGER asked AFTER INSERT ON decisions BEGIN INSERT INTO pending VALUES (new.time, new.id); END",
    """CREATE TRIGGER answered AFTER INSERT ON rewards BEGIN DELETE FROM pending
        WHERE decision = new.decision AND time = (SELECT time FROM decisions WHERE id = new.decision); END""",
    "CREATE TABLE loops (id TEXT PRIMARY KEY, learnt INTEGER NOT NULL, time REAL NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
]
_IDENTITY = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"

_files: "weakref.WeakSet[File]" = weakref.WeakSet()
_opening = threading.Lock()
"""Closing any descriptor of a file drops all of the process's locks on it. So no thread connects while one creates."""


class File:
    """Makes the journal if there is none. It connects when it is used, and so also after `close` or a fork."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"A journal is the path of a file, not {path!r}.")
        check_local(path)
        self.path, self._lock = Path(os.path.realpath(path)), threading.RLock()
        self._connection: sqlite3.Connection | None = None
        with _opening:
            _create_private(self.path)
            _files.add(self)
        self._inode = self.path.stat().st_ino
        with self._lock:
            self._connect()

    def read(self, sql: str, values: Any = ()) -> list[Any]:
        return self._run(sql, values)[0]

    def write(self, sql: str, values: Any = ()) -> int:
        """Returns how many rows changed. Outside a `transaction`, they are committed by then."""
        # SQLite would go on writing to a file that nobody can open any more.
        if not self._is_in_place():
            raise FileNotFoundError(errno.ENOENT, f"The journal {self.path} was moved or deleted while it was open")
        return self._run(sql, values)[1]

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[None]:
        """All of it is written or none, and it reads the file as it was at one moment."""
        with self._lock:
            try:
                self.write("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield
                self.write("COMMIT")
            finally:
                if self._connection and self._connection.in_transaction:
                    self._connection.rollback()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _run(self, sql: str, values: Any) -> tuple[list[Any], int]:
        with self._lock:
            deadline = time.monotonic() + _PATIENCE
            while True:
                try:
                    cursor = (self._connection or self._connect()).execute(sql, values)
                    return cursor.fetchall(), cursor.rowcount
                except sqlite3.DatabaseError as error:
                    kind = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    if kind not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or time.monotonic() > deadline:
                        raise self._explained(error, kind) from None
                time.sleep(0.0005)  # SQLite's own waits grow to 100 ms, in which a busy writer takes every turn.

    def _is_in_place(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self._inode
        except FileNotFoundError:
            return False

    def _connect(self) -> sqlite3.Connection:
        address = f"{self.path.as_uri()}?mode=rw"
        try:
            self._connection = sqlite3.connect(address, 0, isolation_level=None, check_same_thread=False, uri=True)
        except sqlite3.DatabaseError as error:
            raise self._explained(error, sqlite3.SQLITE_CANTOPEN) from None
        try:
            is_new = self._is_new()  # First, so that a file of another kind is left as it is.
            for setting in _SETTINGS:
                self.read(setting)
            if is_new:
                self._create_tables()
        except BaseException:
            self.close()
            raise
        return self._connection

    def _is_new(self) -> bool:
        """Whether the file has no tables yet. It refuses one that it cannot read as a journal."""
        application, version, tables = self.read(_IDENTITY)[0]
        if application != _APPLICATION_ID and (application or version or tables):
            raise ValueError(
                f"{self.path} is a SQLite database, but not a journal. Give the journal a file of its own."
            )
        if version > FORMAT_VERSION:
            raise ValueError(
                f"The journal {self.path} has format version {version}, which is newer than the {FORMAT_VERSION} that "
                "this release reads: upgrade tfagents-lite."
            )
        return not tables

    def _create_tables(self) -> None:
        with self.transaction():
            if self._is_new():  # Another process may have been quicker.
                for statement in _SCHEMA:
                    self.write(statement)
                self.write("INSERT INTO journal (id) VALUES (?)", [secrets.token_hex(8)])

    def _explained(self, error: sqlite3.DatabaseError, kind: int) -> Exception:
        again = "This call wrote nothing, and can be made again"
        if kind in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            number = errno.ENOSPC if kind == sqlite3.SQLITE_FULL else errno.EIO
            return OSError(number, f"The disk of the journal {self.path} is full or failing ({error}). {again}")
        if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
            return TimeoutError(f"Another program has locked the journal {self.path} for {_PATIENCE:g} s. {again}.")
        if kind in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return OSError(f"The journal {self.path} must be a file that you may write, in such a folder ({error}).")
        if kind in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return ValueError(f"{self.path} is damaged, or is not a journal ({error}).")
        return error


def _create_private(path: Path) -> None:
    """SQLite gives the -wal and -shm files the mode of this one."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not path.is_file():
        raise ValueError(f"A journal is a file, and {path} is a folder or a device.")
    if not path.stat().st_size:
        path.chmod(0o600)


def _before_fork() -> None:
    """A child would take its parent's locks for its own, and so could lose what it writes."""
    _opening.acquire()
    _held[:] = _files
    for file in _held:
        file._lock.acquire()
        file.close()


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _opening.release()


_held: list[File] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
