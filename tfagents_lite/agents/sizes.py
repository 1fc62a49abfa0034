"""Refuses sizes that cannot fit in memory, before TensorFlow aborts on them or the system ends the process.

The estimates are low, so that nothing is refused that could have run.
"""

import itertools
import math
from typing import Any

from tfagents_lite import spaces
from tfagents_lite.compiling import devices
from tfagents_lite.learning.settings import ReplaySettings
from tfagents_lite.spaces import EnvSpaces

_BYTES_PER_WEIGHT = 4 * 6
"""With its gradient, two optimiser slots, and the backups that undo a diverged call."""


def check(settings: Any, env_spaces: EnvSpaces, num_envs: int = 1) -> None:
    leaves = [leaf.space for leaf in spaces.leaves(env_spaces.observation)]
    observed = sum(math.prod(space.shape) * space.dtype.itemsize for space in leaves)
    inputs = 1 if settings.encoder or any(map(spaces.image_axes, leaves)) else observed // 8 + 1
    memory_units = settings.memory_units if isinstance(settings.memory, str) else 0
    # A step's observation and successor, its flags and counts, and what the networks make of it.
    step = 2 * observed + 64 + 4 * (sum(settings.hidden_units) + 4 * memory_units)
    rows = (settings.rollout_steps or 1) * num_envs
    needs = {
        "hidden_units": _dense_bytes(inputs, *settings.hidden_units),
        "discriminator_units": _dense_bytes(inputs, *getattr(settings, "discriminator_units", ())),
        "memory_units": _dense_bytes(memory_units, 3 * memory_units),
        "rollout_steps": (settings.rollout_steps or 0) * num_envs * step,
        "update_epochs": getattr(settings, "update_epochs", 0) * rows * 12,
        "batch_size": settings.batch_size * step if isinstance(settings, ReplaySettings) else 0,
        "auxiliary": sum(task.batch_size * step for task in settings.auxiliary),
    }
    name, free = max(needs, key=needs.__getitem__), devices.free_bytes(devices.current())
    if needs[name] > free:
        given = "The batch_size of the auxiliary tasks" if name == "auxiliary" else f"{name}={getattr(settings, name)}"
        envs = f" with {num_envs} envs" if name == "rollout_steps" else ""
        raise ValueError(
            f"{given}{envs} needs at least {needs[name] / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB is free."
        )


def _dense_bytes(*sizes: int) -> int:
    return _BYTES_PER_WEIGHT * sum(before * after for before, after in itertools.pairwise(sizes))
