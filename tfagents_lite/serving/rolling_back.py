"""Going back to an earlier version, by publishing it again."""

import os
import shutil
from pathlib import Path

from tfagents_lite import atomic, checks
from tfagents_lite.serving import versions
from tfagents_lite.startup import import_tensorflow


def rollback(directory: str | os.PathLike[str], to: int | None = None, *, compatible: bool = True) -> str:
    """Publishes a copy of an earlier version under the next number, and returns its path.

    Args:
        directory: the folder that was given to `agent.export`, or a run folder with `export/` in it.
        to: the version to go back to. By default it is the one before the newest, and a second rollback goes
            further back.
        compatible: False publishes a version even if it breaks the newest one's clients.
    """
    to, compatible = checks.optional(checks.integer(0))("to", to), checks.flag("compatible", compatible)
    base = versions.find_base(Path(directory))
    found = versions.versions_in(base)
    number = _choose(base, sorted(found), to)
    versions.check_writable(base)
    import_tensorflow()
    from tfagents_lite.serving import compatibility
    from tfagents_lite.serving.servable import Servable

    with atomic.drafts(base) as folder:
        draft = Path(shutil.copytree(found[number], Path(folder, "version")))
        try:
            Servable(draft, cpu_only=True)
        except Exception as error:  # A server would pass over it, and go on with the version that was to go.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise ValueError(f"Version {number} in {base} does not load ({cause}): choose another with --to.") from None
        compatibility.check(draft, base, refuse=compatible)
        return str(versions.publish(draft, base, copy_of=versions.original_of(base, number)))


def _choose(base: Path, numbers: list[int], to: int | None) -> int:
    listed = f"Its versions are {', '.join(map(str, numbers))}." if numbers else "It has no versions."
    if to is not None:
        if to not in numbers[:-1]:
            raise ValueError(f"{base} has no version {to} before its newest. {listed}")
        return to
    if len(numbers) < 2:
        raise ValueError(f"{base} has no earlier version to go back to. {listed}")
    # After a rollback, the version before the newest is the very one that was withdrawn.
    original = versions.original_of(base, numbers[-1])
    earlier = [number for number in numbers if number < original]
    if not earlier:
        raise ValueError(
            f"Version {numbers[-1]} in {base} is a rollback to {original}, and there is none before that: "
            f"choose one with --to. {listed}"
        )
    return earlier[-1]
