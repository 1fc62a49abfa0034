"""A connection to Ray for the length of one `fit`."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

from tfagents_lite import checks
from tfagents_lite.compiling import private

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, the second keeps every Ray process on loopback on any system."""


@contextmanager
def connected(workers: int) -> Iterator[ModuleType]:
    """Uses the Ray that is running in this process, joins `RAY_ADDRESS`, or starts a private one."""
    ray = checks.require("ray", "ray")
    if ray.is_initialized():
        yield ray
    elif os.environ.get("RAY_ADDRESS"):
        with ray.init(logging_level=logging.ERROR):
            yield ray
    else:
        with (
            mock.patch.dict(os.environ, _PRIVATE),
            private.ray_on_loopback() as loopback,
            ray.init(
                address="local",
                num_cpus=workers,
                num_gpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **loopback,
            ),
        ):
            yield ray
