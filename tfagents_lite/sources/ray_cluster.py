"""A connection to Ray for the length of one `fit` or `compare`."""

import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from tfagents_lite import checks
from tfagents_lite.system import limits, private

WORKER_VARIABLES = {
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "KERAS_BACKEND": "tensorflow",
}
"""A worker has one core and no GPU. Ray would let it see the GPUs, and TensorFlow would claim all their memory."""

BYTES_PER_WORKER = 400_000_000
"""What TensorFlow takes in each process, beside the libraries that they share."""

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}
"""Despite its name, the second keeps every Ray process on loopback on any system.

Without the third, workers have a low priority, and all but stop while other programs keep the cores busy.
"""


def is_given() -> bool:
    """Whether the user has a Ray of their own, in this process or at `RAY_ADDRESS`."""
    ray = sys.modules.get("ray")
    return bool((ray and ray.is_initialized()) or os.environ.get("RAY_ADDRESS"))


def count_cpus(ray: ModuleType) -> float:
    """On the hosts that are alive, whether in use or not."""
    return ray.cluster_resources().get("CPU", 0)


def check_room(workers: int) -> None:
    """Refuses more workers than this machine can hold, if they are to run on it."""
    if not is_given():
        limits.check_room("workers", workers, BYTES_PER_WORKER)


@contextmanager
def connected(workers: int) -> Iterator[ModuleType]:
    """Uses the Ray that is running in this process, joins `RAY_ADDRESS`, or starts a private one."""
    ray = checks.require("ray", "ray")
    if ray.is_initialized():
        _warn_of_too_few_cpus(ray, workers)
        yield ray
    elif os.environ.get("RAY_ADDRESS"):
        with ray.init(logging_level=logging.ERROR, log_to_driver=False):
            _warn_of_too_few_cpus(ray, workers)
            yield ray
    else:
        with _environment(_PRIVATE), private.ray_on_loopback() as loopback:
            _start(ray, workers, loopback)
            try:
                yield ray
            finally:
                ray.shutdown()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Ray's processes inherit these. Afterwards all is as before, which also undoes what Ray itself has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _start(ray: ModuleType, workers: int, loopback: dict[str, Any]) -> None:
    """Tries twice, since a start can time out on a machine that is new or busy."""
    for last in (False, True):
        others = set(psutil.Process().children())
        try:
            ray.init(
                address="local",
                num_cpus=workers,
                num_gpus=0,
                resources={"TPU": 0},
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **loopback,
            )
            return
        except BaseException as error:
            _clean_up(ray, others)
            if not isinstance(error, Exception):
                raise
            if last:
                reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
                raise RuntimeError(f"Ray failed to start twice ({reason}): its logs are in {_logs()}.") from error


def _clean_up(ray: ModuleType, others: set[psutil.Process]) -> None:
    """`ray.shutdown` knows nothing of the processes of a start that did not finish."""
    with suppress(Exception):
        ray.shutdown()
    package, started = str(Path(ray.__path__[0])), []
    for child in set(psutil.Process().children()) - others:
        with suppress(psutil.Error):
            if any(word.startswith(package + os.sep) for word in _command_of(child)):  # Not another thread's child.
                started += [child, *child.children(recursive=True)]
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, timeout=5)


def _command_of(process: psutil.Process) -> list[str]:
    """A process that has only just been started shows none, or still that of its parent."""
    for _ in range(50):
        if (command := process.cmdline()) and command != psutil.Process().cmdline():
            break
        time.sleep(0.02)
    return command


def _logs() -> Path:
    """Those of this process's latest session, or else the folder of all sessions."""
    system = {"linux": os.environ.get("TMPDIR", "/tmp"), "darwin": "/tmp"}.get(sys.platform, tempfile.gettempdir())
    root = Path(os.environ.get("RAY_TMPDIR", system), "ray")
    return max(root.glob(f"session_*_{os.getpid()}/logs"), default=root)


def _warn_of_too_few_cpus(ray: ModuleType, workers: int) -> None:
    """Not a refusal, since a cluster may grow on demand."""
    if workers > (cpus := count_cpus(ray)):
        warnings.warn(
            f"workers={workers} needs as many CPUs, and this Ray cluster has {cpus:g}: fit waits until it has more.",
            stacklevel=2,
        )
