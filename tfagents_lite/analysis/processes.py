"""Runs jobs on all cores, so that one which crashes its process costs no other."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import cloudpickle
import loky

from tfagents_lite import limits
from tfagents_lite.startup import import_tensorflow

_BYTES_PER_PROCESS = 1.5e9
# Sums depend on the number of threads, so with one a seed gives the same result on any number of cores.
_VARIABLES = {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}


def in_processes(jobs: Sequence[bytes]) -> Iterator[tuple[int, Any]]:
    """Each job is a pickled function. Yields its index, and its result or the exception of its process."""
    count = max(1, min(len(jobs), loky.cpu_count(), int(limits.free_memory() / _BYTES_PER_PROCESS)))
    pools, idle = [_pool() for _ in range(count)], queue.SimpleQueue[int]()
    for place in range(count):
        idle.put(place)

    def run(index: int) -> tuple[int, Any]:
        place = idle.get()
        try:
            return index, pools[place].submit(_call, jobs[index]).result()
        except Exception as error:
            pools[place].shutdown(kill_workers=True)
            pools[place] = _pool()
            return index, error
        finally:
            idle.put(place)

    threads = ThreadPoolExecutor(count)
    try:
        for finished in as_completed([threads.submit(run, index) for index in range(len(jobs))]):
            yield finished.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _pool() -> Any:
    """Unlike multiprocessing, loky does not run the user's script again, which may have no main guard."""
    return loky.ProcessPoolExecutor(1, env=_VARIABLES)


def _call(job: bytes) -> Any:
    import_tensorflow()
    function: Callable[[], Any] = cloudpickle.loads(job)
    return function()
