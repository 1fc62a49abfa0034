"""Where tensors go, and how much memory is left there."""

import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import tensorflow as tf

from tfagents_lite.compiling import private

HOST = "/device:CPU:0"
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def current() -> str:
    """The device that TensorFlow now chooses: the first visible GPU, unless a `tf.device` scope says otherwise."""
    with tf.init_scope():
        return tf.add(1.0, [1.0]).device


def has_accelerator() -> bool:
    return not current().endswith(HOST)


def allows_xla() -> bool:
    """Apple's GPU has no XLA, and on other GPUs it is not deterministic."""
    return not has_accelerator() or not (platform.system() == "Darwin" or private.is_op_determinism_enabled())


def free_bytes(device: str = HOST) -> int:
    """On the host, the least that the machine, any container around this process, and `ulimit -v` have left."""
    if not device.endswith(HOST):
        return private.memory_limit(device) - tf.config.experimental.get_memory_info(device)["current"]
    return max(0, min(psutil.virtual_memory().available, *_left_in_control_groups(), *_left_of_address_space(), 2**63))


def _left_in_control_groups() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        files = ("memory.limit_in_bytes", "memory.usage_in_bytes") if controllers else ("memory.max", "memory.current")
        own = Path(path.lstrip("/"))
        for group in (_GROUPS / controllers / x for x in (own, *own.parents)):
            if (group / files[0]).exists() and (limit := (group / files[0]).read_text().strip()).isdigit():
                # Cached files count as used, but give way.
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = counts.get("total_inactive_file") or counts.get("inactive_file", 0)
                yield int(limit) - int((group / files[1]).read_text()) + int(cached)


def _left_of_address_space() -> Iterator[int]:
    process = psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield limit - process.memory_info().vms
