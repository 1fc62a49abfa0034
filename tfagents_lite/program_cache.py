"""Keeps XLA's compiled programs from one process to the next, in the user's cache folder.

They are machine code, which XLA runs unchecked. So XLA gets a folder for this process alone. It starts with links
to the stored programs that pass their checksum, and what is new in it is stored as the process ends.
"""

import atexit
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

MOST_BYTES = 2**28
"""Beyond it the oldest programs go. Each start reads them all, at about 1 GB a second."""
_LEAST_FREE_BYTES = 2**30
"""XLA takes a failure to write for a failure to compile."""
_FLAG, _CPU_ONLY = "--tf_xla_persistent_cache_directory", "--tf_xla_persistent_cache_device_types=CPU"
_PROCESSOR = Path("/proc/cpuinfo")


@functools.cache
def turn_on() -> None:
    """It has no effect once TensorFlow has run an op. A child process inherits the folder."""
    flags, root = os.environ.get("TF_XLA_FLAGS", ""), os.environ.get("TFAGENTS_LITE_CACHE")
    if (inherited := re.search(f' {_FLAG}="[^"]*/xla/running[^"]*" {_CPU_ONLY}', flags)) and _running() not in flags:
        os.environ["TF_XLA_FLAGS"] = flags = flags.replace(inherited[0], "")  # From a job's parent on another machine.
    # A value that does not start with a dash is a file of flags.
    if _FLAG in flags or root == "" or re.match(r"\s*[^-\s]", flags) or sys.platform != "linux":
        return
    with suppress(OSError, importlib.metadata.PackageNotFoundError):
        cache = ProgramCache(Path(root or platformdirs.user_cache_dir("tfagents_lite")).absolute() / "xla", _compiler())
        if folder := cache.open():
            os.environ["TF_XLA_FLAGS"] = f'{flags} {_FLAG}="{folder}" {_CPU_ONLY}'
            atexit.register(cache.close)


def _compiler() -> str:
    """What a program's code depends on, beside the program. A home folder can serve several kinds of machine."""
    features = re.findall(r"^(?:model name|flags|Features)\s*:.*", _PROCESSOR.read_text(), re.MULTILINE)
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_XLA_FLAGS", "TF_NUM_INTRAOP_THREADS")]
    facts = importlib.metadata.version("tensorflow"), platform.machine(), sorted(set(features)), settings
    return hashlib.sha256(repr((facts, len(os.sched_getaffinity(0)))).encode()).hexdigest()[:16]


class ProgramCache:
    """A stored program is named `compiler.checksum.name`, and the folder of a process `running.machine.pid.*`."""

    def __init__(self, store: Path, compiler: str, most_bytes: int = MOST_BYTES) -> None:
        self._store, self._compiler, self._most_bytes, self._pid = store, compiler, most_bytes, os.getpid()
        self._given: set[str] = set()

    def open(self) -> Path | None:
        """The folder for XLA. None if others could write there, the disk is nearly full, or a flag cannot name it."""
        self._store.mkdir(0o700, parents=True, exist_ok=True)
        status = self._store.stat()
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
        has_room = shutil.disk_usage(self._store).free >= _LEAST_FREE_BYTES
        if not (is_private and has_room) or re.search(r'["\\]', str(self._store)):
            return None
        for left in self._store.glob(f"{_running()}*"):
            if not psutil.pid_exists(int(left.name.split(".")[2])):
                shutil.rmtree(left, ignore_errors=True)
        self._folder = Path(tempfile.mkdtemp(dir=self._store, prefix=f"{_running()}{self._pid}."))
        for stored in self._store.glob(f"{self._compiler}.*.*"):
            _, checksum, name = stored.name.split(".", 2)
            with suppress(OSError):  # Another process may remove it meanwhile.
                if _checksum(stored) == checksum:
                    os.link(stored, self._folder / name)
                    self._given.add(name)
                else:
                    stored.unlink()
        return self._folder

    def close(self) -> None:
        if os.getpid() != self._pid:  # A fork, whose parent still uses the folder.
            return
        with suppress(OSError):
            for new in self._folder.glob("*.pb"):
                if new.name not in self._given:
                    new.replace(self._store / f"{self._compiler}.{_checksum(new)}.{new.name}")
            self._trim()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _trim(self) -> None:
        room = self._most_bytes
        for stored in sorted(self._store.glob("*.pb"), key=lambda x: -x.stat().st_mtime):
            room -= stored.stat().st_size
            if room < 0:
                stored.unlink(missing_ok=True)


def _running() -> str:
    return f"running.{zlib.crc32(platform.node().encode())}."


def _checksum(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"
