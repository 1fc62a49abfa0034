"""Runs jobs on all cores or on a Ray cluster, so that one which crashes its process costs no other.

A new process imports this module first, so it must not import TensorFlow: `import_tensorflow` does that quietly.
"""

import pickle
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import loky

from tfagents_lite.copies.child_process import Child
from tfagents_lite.copies.user_modules import UserModules
from tfagents_lite.system import limits
from tfagents_lite.system.startup import import_tensorflow

_BYTES_PER_PROCESS = 1.5e9
# Sums depend on the number of threads, so with one a seed gives the same result on any number of cores.
_VARIABLES = {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}


def in_processes(function: bytes, jobs: Sequence[Any]) -> Generator[tuple[int, Any], None, None]:
    """Calls a pickled function, which each process loads once, with each job. Yields the job's index, and its result
    or the exception of its process."""
    count = max(1, min(len(jobs), loky.cpu_count(), int(limits.free_memory() / _BYTES_PER_PROCESS)))
    waiting, idle = list(enumerate(jobs)), list[Child]()
    running: dict[Future[Any], tuple[int, Child]] = {}
    with ThreadPoolExecutor(count) as threads, ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < count:
                if not idle:
                    idle.append(Child(_Caller, _VARIABLES))
                    cleanup.callback(idle[0].kill)
                (index, job), child = waiting.pop(0), idle.pop()
                running[threads.submit(child.call, "call", function, job)] = index, child
            for finished in wait(running, return_when=FIRST_COMPLETED).done:
                index, child = running.pop(finished)
                if child.is_ready:
                    idle.append(child)
                yield index, finished.exception() or finished.result()


def on_cluster(function: bytes, jobs: Sequence[Any]) -> Generator[tuple[int, Any], None, None]:
    """The same on the user's Ray, with a CPU and a new process for each job. Ray repeats a job whose host dies."""
    from tfagents_lite.sources import ray_cluster  # Late, because it imports TensorFlow.

    with ray_cluster.connected(1) as ray:
        variables = ray_cluster.WORKER_VARIABLES | _VARIABLES
        task = ray.remote(num_cpus=1, max_calls=1, runtime_env={"env_vars": variables})(_call_on_host)
        shared = ray.put(UserModules()), ray.put(function)
        running = {task.remote(*shared, job): index for index, job in enumerate(jobs)}
        try:
            while running:
                (finished,), _ = ray.wait(list(running))
                try:
                    result = ray.get(finished)
                except ray.exceptions.RayTaskError as error:
                    result = error.cause
                except ray.exceptions.RayError as error:
                    result = error
                yield running.pop(finished), result
        finally:
            for promise in running:
                ray.cancel(promise, force=True)


def _call_on_host(modules: UserModules, function: bytes, job: Any) -> Any:
    modules.install()
    return _Caller().call(function, job)


class _Caller:
    _function: Any = None

    def call(self, function: bytes, job: Any) -> Any:
        import_tensorflow()
        self._function = self._function or pickle.loads(function)
        return self._function(job)

    def close(self) -> None:
        pass
