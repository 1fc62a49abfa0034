"""Refuses counts that the machine cannot hold, before it runs out of memory."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tfagents_lite import checks

MOST_ENVS = 2**22
MOST_HOST_ENVS = 2**16
"""Copies in one process are stepped in turn, so more of them bring no more speed."""
MOST_EPISODES = 10**7
MOST_WORKERS = 4096

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For versions 2 and 1: the limit, the usage, and the part of it that is cache which can be dropped."""


def at_most(most: int, name: str, count: int) -> int:
    if count > most:
        raise ValueError(f"{name} can be at most {most:,}, not {count:,}.")
    return count


def num_envs(name: str, value: Any) -> int:
    return at_most(MOST_ENVS, name, checks.integer()(name, value))


def episodes(name: str, value: Any) -> int:
    return at_most(MOST_EPISODES, name, checks.integer()(name, value))


def workers(name: str, value: Any) -> int:
    return at_most(MOST_WORKERS, name, checks.integer(0)(name, value))


def check_room(name: str, count: int, bytes_each: float, made: int = 0) -> None:
    """Refuses the argument `name` if `count` things, of which some are `made` already, cannot fit in memory."""
    needed, free = count * bytes_each, free_memory() + made * bytes_each
    if needed > free:
        raise ValueError(
            f"{name}={count:,} needs at least {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free."
        )


def check_copies(count: int, bytes_each: float) -> None:
    """For envs that are to be made in this process."""
    if count > MOST_HOST_ENVS:
        raise ValueError(
            f"num_envs={count:,} is more than the {MOST_HOST_ENVS:,} Gymnasium envs that one process steps: "
            "use fewer, or an in-graph env."
        )
    check_room("num_envs", count, bytes_each)


def while_they_fit(name: str, count: int) -> Iterator[int]:
    """`range(1, count)` for a loop that makes copies. It refuses once the first few show that not all will fit."""
    process, earlier = psutil.Process(), 0.0
    used = process.memory_info().rss
    for index in range(1, count):
        if index > 1 and index.bit_count() == 1:
            before, used = used, process.memory_info().rss
            each = (used - before) / (index // 2)
            # The lesser of two measurements, so that something allocated once is not taken for the rule.
            check_room(name, count, max(0, min(each, earlier)), made=index)
            earlier = each
        yield index


def free_memory() -> int:
    """The bytes that this process can still take, within its container's limit and its own."""
    rooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            rooms.append(cap - process.memory_info().vms)
        rooms += _rooms_in_cgroups()
    return max(0, min(rooms))


def _rooms_in_cgroups() -> Iterator[int]:
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _CGROUP_FILES:
                continue
            limit, usage, cache = _CGROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # A group with no limit has no file, or "max" in it.
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield room + int(statistics.get(cache, 0))
