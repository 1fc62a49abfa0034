"""Replaces a file all at once, so that a crash or a full disk leaves the old one whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".saving-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block ends without an error."""
    with drafts(path.parent) as folder:
        draft = Path(folder, path.name).absolute()
        yield draft
        flush(draft)
        draft.replace(path)


def drafts(parent: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder on the same file system as `parent`, under a name that a model server ignores."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=parent, prefix=DRAFT_PREFIX)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write in {parent}: {error.strerror}") from None


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
