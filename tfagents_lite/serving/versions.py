"""A folder of numbered versions: publishing the next, and rolling back to an earlier one.

TensorFlow is imported late, so that a path can be checked before any work.
"""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

from tfagents_lite import checks
from tfagents_lite.system import atomic
from tfagents_lite.system.startup import import_tensorflow

LEDGER = ".versions"
"""A folder with a file for each number that was ever given out. A rollback's holds the number that it copied."""

_FILE_NAMES = {"litert": "policy.tflite", "onnx": "policy.onnx"}
_LONGEST_PATH_INSIDE = 160
"""In bytes: a draft folder, and the temporary names that TensorFlow gives to the variables' files."""


def single_file(path: Path, format: str) -> Path:
    """The file for a format that has no versions: `path` itself, or the usual one in that folder."""
    suffix = Path(_FILE_NAMES[format]).suffix
    if path.is_file() and path.suffix.lower() != suffix:
        raise ValueError(
            f"{path} exists and is not a {suffix} file, so an export would destroy it: "
            f"use a name such as {_FILE_NAMES[format]}."
        )
    return path / _FILE_NAMES[format] if path.is_dir() else path


def versions_in(base: Path) -> dict[int, Path]:
    """The numbered folders under `base`."""
    return {number: path for number, path in _numbered(base).items() if path.is_dir()}


def last_number(base: Path) -> int:
    """The highest number that `base` has ever given out, or 0."""
    present = versions_in(base) if base.is_dir() else {}
    recorded = _numbered(base / LEDGER) if (base / LEDGER).is_dir() else {}
    return max([0, *present, *recorded])


def find_base(directory: Path) -> Path:
    """The folder of versions: `directory` itself, or the one in a run folder."""
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a folder. Pass the folder that was given to export.")
    if (directory / "saved_model.pb").exists():
        raise ValueError(f"{directory} is one version. Pass the folder that holds the versions: {directory.parent}.")
    return directory / "export" if (directory / "export").is_dir() and not versions_in(directory) else directory


def check_writable(base: Path) -> None:
    """Refuses a folder in which no version could be published."""
    if base.is_symlink() and not base.exists():
        raise FileNotFoundError(f"{base} is a link to {os.readlink(base)}, which does not exist.")
    if base.exists() and not base.is_dir():
        raise NotADirectoryError(f"{base} is a file, but export needs a folder to hold the numbered versions.")
    if (base / "saved_model.pb").exists():
        raise ValueError(f"{base} is itself a SavedModel. Pass the folder that holds the numbered versions.")
    if os.name == "posix" and len(bytes(base.absolute())) + _LONGEST_PATH_INSIDE > os.pathconf("/", "PC_PATH_MAX"):
        raise OSError(errno.ENAMETOOLONG, f"The path of {base} is too long to hold a SavedModel's files")
    for folder in filter(Path.exists, (base, base / LEDGER)):
        atomic.drafts(folder).cleanup()


def publish(draft: Path, base: Path, compatible: bool, copy_of: int | None = None) -> Path:
    """Renames a whole version to a number that `base` has never had."""
    from tfagents_lite.serving import compatibility

    compatibility.check(draft, versions_in(base), refuse=compatible)
    for file in filter(Path.is_file, draft.rglob("*")):
        atomic.flush(file)
    ledger = base / LEDGER
    with suppress(FileExistsError):
        ledger.mkdir()
        with suppress(OSError):  # Whoever may add a version must be able to claim its number.
            shutil.copymode(base, ledger)
    number = 0
    while True:
        number = max(number, last_number(base)) + 1
        try:
            with (ledger / str(number)).open("x") as claim:
                claim.write("" if copy_of is None else str(copy_of))
            atomic.flush_folder(ledger)
            version = draft.rename(base / str(number))
        except OSError as error:  # Another export may have taken that number just now.
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
        else:
            atomic.flush_folder(base)
            return version


def rollback(directory: str | os.PathLike[str], to: int | None = None, *, compatible: bool = True) -> str:
    """Publishes a copy of an earlier version under the next number, and returns its path.

    Args:
        directory: the folder that was given to `agent.export`, or a run folder with `export/` in it.
        to: the version to go back to. By default it is the one before the newest, and a second rollback goes
            further back.
        compatible: False publishes a version even if it breaks the newest one's clients.
    """
    to, compatible = checks.optional(checks.integer(0))("to", to), checks.flag("compatible", compatible)
    base = find_base(Path(directory))
    found = versions_in(base)
    number = _earlier_version(base, sorted(found), to)
    check_writable(base)
    import_tensorflow()
    from tfagents_lite.serving.servable import Servable

    with atomic.drafts(base) as folder:
        draft = Path(shutil.copytree(found[number], Path(folder, "version")))
        try:
            Servable(draft, cpu_only=True)
        except Exception as error:  # A server would pass over it, and go on with the version that was to go.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise ValueError(f"Version {number} in {base} does not load ({cause}): choose another with --to.") from None
        return str(publish(draft, base, compatible, copy_of=_original_of(base, number)))


def _earlier_version(base: Path, numbers: list[int], to: int | None) -> int:
    listed = f"Its versions are {', '.join(map(str, numbers))}." if numbers else "It has no versions."
    if to is not None:
        if to not in numbers[:-1]:
            raise ValueError(f"{base} has no version {to} before its newest. {listed}")
        return to
    if len(numbers) < 2:
        raise ValueError(f"{base} has no earlier version to go back to. {listed}")
    # After a rollback, the version before the newest is the very one that was withdrawn.
    original = _original_of(base, numbers[-1])
    earlier = [number for number in numbers if number < original]
    if not earlier:
        raise ValueError(
            f"Version {numbers[-1]} in {base} is a rollback to {original}, and there is none before that: "
            f"choose one with --to. {listed}"
        )
    return earlier[-1]


def _original_of(base: Path, number: int) -> int:
    """The number under which a version was first published. Only a rollback's differs from its own."""
    try:
        return int((base / LEDGER / str(number)).read_text())
    except (FileNotFoundError, ValueError):
        return number


def _numbered(folder: Path) -> dict[int, Path]:
    return {int(path.name): path for path in folder.iterdir() if path.name.isascii() and path.name.isdigit()}
