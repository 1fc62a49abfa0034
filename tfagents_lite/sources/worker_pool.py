"""Ray actors that all get the same orders, and are replaced when they or their hosts die."""

import collections
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from tfagents_lite.copies.child_process import GRACE
from tfagents_lite.copies.env_transfer import Original
from tfagents_lite.sources import ray_cluster
from tfagents_lite.sources.env_processes import Replay
from tfagents_lite.system import stopping

DEATHS_IN_A_ROW = 3
"""A worker that dies this often without finishing a rollout ends the run."""
_LOOK_EVERY = 3.0
"""Seconds between looks for a dead worker, while others are still at work."""
_INLINE_BYTES = 100_000
"""Ray sends smaller arguments with the call. Larger ones it would store anew for each worker."""


class WorkerPool:
    """`count` actors of the class `kind`. Each is made with what `arguments` returns."""

    def __init__(
        self, ray: ModuleType, kind: type, arguments: Callable[[], tuple[Any, ...]], count: int, original: Original
    ) -> None:
        self._ray, self._arguments, self.original = ray, arguments, original
        # A large answer stays on its host until it is read, and is lost with that host.
        self._deaths = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
        self._actor_type = ray.remote(runtime_env={"env_vars": ray_cluster.WORKER_VARIABLES})(kind)
        self._actors: dict[int, Any] = {}
        self._has_cpu: dict[int, bool] = {}
        for index in range(count):
            self._spawn(index)
        self.pending: dict[int, Any] = {}

    def order(self, weights: list[np.ndarray], env_steps: int) -> None:
        """Has each worker begin a rollout."""
        is_large = sum(array.nbytes for array in weights) > _INLINE_BYTES
        self._order = self._ray.put(weights) if is_large else weights, env_steps
        self.pending = {index: actor.collect.remote(*self._order) for index, actor in self._actors.items()}

    @stopping.stoppable
    def collect(self) -> tuple[list[Any], bool]:
        """One answer from each worker, and whether any was replaced, which starts its envs anew."""
        before = dict(self._actors)
        answers = self._answers(self.pending, "collect", self._order)
        return [answers[index] for index in before], any(self._actors[index] is not x for index, x in before.items())

    def replay(self, index: int, *arguments: Any) -> Replay:
        promise = self._actors[index].replay.remote(*arguments)
        played, records = self._answers({index: promise}, "replay", arguments)[index]
        self.original.take(records)
        return played

    @stopping.stoppable
    def take_changes(self) -> None:
        promises = {index: actor.changes.remote() for index, actor in self._actors.items()}
        while len(self._finished(promises)) < len(promises):
            pass
        self._take(list(promises.values()))

    def close(self, patience: float) -> None:
        """Waits `patience` seconds for envs to close, but only briefly for a rollout that nobody needs."""
        try:
            busy = self.pending and self._wait(list(self.pending.values()), GRACE)[1]
            closings = [actor.close.remote() for actor in self._actors.values()]
            self._take(self._wait(closings, GRACE if busy else patience)[0])
        finally:
            for actor in self._actors.values():
                self._ray.kill(actor)

    def _wait(self, promises: list[Any], seconds: float) -> tuple[list[Any], list[Any]]:
        """Those that are ready in that time, and the others."""
        return self._ray.wait(promises, num_returns=len(promises), timeout=seconds)

    def _finished(self, promises: dict[int, Any]) -> list[int]:
        """The workers whose call returns or fails within a short wait."""
        waiting = self._wait(list(promises.values()), _LOOK_EVERY)[1]
        late = [index for index, promise in promises.items() if promise in waiting]
        for index in late:
            # An answer that was lost with its connection is missed for minutes, unless something is sent on that.
            self._actors[index].__ray_ready__.remote()
        return [index for index in promises if index not in late]

    def _take(self, promises: list[Any]) -> None:
        for promise in promises:
            with suppress(*self._deaths):  # The next `collect` replaces it.
                self.original.take(self._ray.get(promise))

    def _answers(self, promises: dict[int, Any], method: str, arguments: tuple[Any, ...]) -> dict[int, Any]:
        """Takes each worker's call out of `promises` as it returns. If the worker dies, a new one gets the call."""
        answers, deaths = {}, collections.Counter[int]()

        def replace(index: int, has_cpu: bool = True) -> None:
            self._ray.kill(self._actors[index])
            promises[index] = getattr(self._spawn(index, has_cpu), method).remote(*arguments)

        while promises:
            for index in self._finished(promises):
                try:
                    answers[index] = self._ray.get(promises.pop(index))
                except self._deaths as error:
                    deaths[index] += 1
                    if deaths[index] == DEATHS_IN_A_ROW:
                        raise RuntimeError(f"Worker {index} died {DEATHS_IN_A_ROW} times in a row: {error}") from None
                    warnings.warn(f"Worker {index} died and is being replaced.", stacklevel=2)
                    replace(index)
            for index in deaths.keys() & promises.keys():
                if self._has_cpu[index] and sum(self._has_cpu.values()) > ray_cluster.count_cpus(self._ray):
                    warnings.warn(f"The cluster has no CPU left for worker {index}, so it shares one.", stacklevel=2)
                    replace(index, has_cpu=False)
        return answers

    def _spawn(self, index: int, has_cpu: bool = True) -> Any:
        options = {"num_cpus": 1} if has_cpu else {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        self._actors[index] = self._actor_type.options(**options).remote(*self._arguments())
        self._has_cpu[index] = has_cpu
        return self._actors[index]
