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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write in {path.parent}: {error.strerror}") from None
    with folder:
        draft = Path(folder.name, path.name).absolute()
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
