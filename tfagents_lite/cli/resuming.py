"""Which agent `train --resume` goes on from."""

import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

from tfagents_lite import atomic
from tfagents_lite.cli.options import load_agent
from tfagents_lite.cli.run_folder import RunFolder


def check_resumable(folder: RunFolder) -> None:
    """Starting afresh is right only for a run that never reached a checkpoint."""
    if folder.agent.exists():
        return
    if spares := _spares(folder):
        raise ValueError(
            f"{folder.agent} is missing, but the run has trained. To go on, copy {' or '.join(map(str, spares))} to "
            "that name; to start again, use --overwrite in place of --resume."
        )
    if len(folder.read_rows()) > 1 or folder.agent.is_symlink():  # One row is written before the first checkpoint.
        raise ValueError(
            f"The run in {folder.path} has trained, but has neither agent.keras nor best.keras to go on from. "
            "To start again, use --overwrite in place of --resume, or choose another --out."
        )


def last_good_agent(folder: RunFolder) -> Any:
    """The checkpoint. If it is damaged, the furthest spare that is whole takes its place."""
    if _is_whole(folder.agent):
        return load_agent(folder.agent)
    agents = {path: load_agent(path) for path in _spares(folder) if _is_whole(path)}
    if not agents:
        raise ValueError(
            f"{folder.agent} is cut off or damaged, and the run has no whole previous.keras or best.keras to go on "
            "from. To start again, use --overwrite in place of --resume."
        )
    spare = max(agents, key=lambda path: agents[path].env_steps)
    kept = atomic.keep_aside(folder.agent)
    atomic.copy(spare, folder.agent)
    lacks = ", which holds no replay" if spare == folder.best else ""
    warnings.warn(f"{folder.agent} is damaged, and is kept as {kept.name}. Going on from {spare}{lacks}.", stacklevel=2)
    return agents[spare]


def _spares(folder: RunFolder) -> list[Path]:
    return [path for path in (folder.previous, folder.best) if path.exists()]


def _is_whole(path: Path) -> bool:
    """By its checksums. A whole file that does not load, say for a missing class, is the user's to mend."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return "config.json" in archive.namelist() and archive.testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            return False
