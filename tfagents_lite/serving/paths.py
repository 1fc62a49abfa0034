"""Paths that TensorFlow can take. It reads a checkpoint's path as a glob pattern, and needs UTF-8."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MISREAD = re.compile("[*?[\ud800-\udfff]" if os.name == "nt" else "[*?[\\\\\ud800-\udfff]")


@contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Yields the folder, or else a stand-in with a plain name.

    Under its own name, `lr[0.1]` would not be found, or would get the weights in `lr0`.
    """
    folder = folder.absolute()
    if not _MISREAD.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(dir="/tmp" if _MISREAD.search(tempfile.gettempdir()) else None) as place:
        stand_in = Path(place, "model")
        try:
            stand_in.symlink_to(folder, target_is_directory=True)
        except OSError:  # On Windows, links need a privilege.
            shutil.copytree(folder, stand_in)
        yield stand_in
