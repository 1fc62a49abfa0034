"""Replaces a file all at once, so that a crash or a full disk leaves the old one whole."""

import errno
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_PREFIX = ".saving-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block ends without an error.

    As with writing in place, a file keeps its permissions and owner, and a link's target gets the new content.
    """
    check_local(path)
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    if target.is_symlink():
        raise OSError(errno.ELOOP, f"Cannot write {path}: it is a loop of links")
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, f"Cannot write {path}: it is a folder")
    is_stream = target.exists() and not target.is_file()  # A pipe or a device, which a rename would remove.
    with tempfile.TemporaryDirectory() if is_stream else drafts(target.parent) as folder:
        draft = Path(folder, path.name).absolute()
        yield draft
        if is_stream:
            with draft.open("rb") as source, target.open("wb") as stream:
                shutil.copyfileobj(source, stream)
            return
        flush(draft)
        if target.exists():
            _inherit(target, draft)
        draft.replace(target)
        flush_folder(target.parent)


def copy(source: Path, target: Path) -> None:
    """Replaces `target` with a copy. A new file is as private as its source."""
    with replacing(target) as draft:
        shutil.copy(source, draft)


def link_or_copy(source: Path, new: Path) -> None:
    """A second name costs no time or space, and keeps the old content when `replacing` writes to the first."""
    try:
        os.link(os.path.realpath(source), new)
    except OSError:
        copy(source, new)


def keep_aside(path: Path) -> Path:
    """Keeps a file that is about to be replaced: log.csv as log.1.csv, then as log.2.csv, and so on."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    copy(path, kept)
    return kept


def drafts(parent: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder on the same file system as `parent`, under a name that a model server ignores."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=parent, prefix=DRAFT_PREFIX)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write in {parent}: {error.strerror}") from None


def check_local(path: str | os.PathLike[str]) -> None:
    """`Path` turns gs://bucket into the local gs:/bucket, where a user would never look."""
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+]+:)/", os.fspath(path))
    if scheme and ("://" in os.fspath(path) or not os.path.isdir(scheme[1])):
        raise ValueError(f"{scheme[1]}// is not a local path: write to a local folder, then copy the result there.")


def flush(path: Path) -> None:
    # Windows syncs only a file that is open for writing. Elsewhere the file may be read-only.
    with path.open("rb+" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, on the systems that can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _inherit(old: Path, new: Path) -> None:
    """Gives `new` the owner, group, mode and access list of `old`, as far as this user and file system can."""
    status = old.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)
