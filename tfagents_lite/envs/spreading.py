"""Moves some envs of a batch to other processes, once they have proved slow, and safe to move."""

import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite import spaces
from tfagents_lite.envs.batch import Outcome
from tfagents_lite.envs.forked import REMEDY, Fork, RemoteEnv
from tfagents_lite.envs.info_metrics import UNASKED
from tfagents_lite.envs.outside_state import OutsideState
from tfagents_lite.envs.steppers import EnvList

CAN_FORK = sys.platform == "linux"
SLOW = 3e-4
"""CPU seconds for a step of one env, from which on a round trip to a process pays."""
BYTES_PER_SECOND = 1e8
"""An observation must take less time to send than to compute."""
TIMED_STEPS, MOST_WATCHED_STEPS = 8, 256
MOST_PROCESSES = 16


class SpreadEnvs(EnvList):
    """The products of a factory. It gives the outcomes that `EnvList` gives, wherever they are stepped.

    The first envs always stay here, where they show what the others do.
    """

    def __init__(self, envs: Sequence[gym.Env], masked: bool, make: Callable[[], Any]) -> None:
        super().__init__(envs, masked, owned=True)
        self._make, self._forks = make, list[Fork]()
        self._judge: Generator[None, Outcome, None] | None = None
        self._costs: list[np.ndarray] = []
        self._outside: OutsideState | None = None

    def spread(self, processes: int) -> None:
        """Over so many processes, counting this one."""
        keys = {*self.tally.names, *UNASKED, spaces.MASK_KEY}
        for share in np.array_split(np.arange(self.num_envs), min(processes, self.num_envs))[1:]:
            self._forks.append(fork := Fork([self._envs[index] for index in share], keys, self._forks))
            for place, index in enumerate(share):
                self._envs[index] = RemoteEnv(fork, place, self._envs[index])  # type: ignore[call-overload]
        self._owned = [env for env in self._envs if not isinstance(env, RemoteEnv)]

    def spread_if_safe(self) -> None:
        # A pool's process has siblings on the other cores. A renderer's context does not survive a fork.
        if CAN_FORK and self.num_envs > 1 and not (multiprocessing.parent_process() or self._envs[0].render_mode):
            self._judge = self._measure_and_watch()
            next(self._judge)

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        if self._forks:
            self._send(self._unbatch(action))
        if not self._judge:
            return super().step(action, hold_after_end)
        started = _usage() if len(self._costs) < TIMED_STEPS else None
        outcome = super().step(action, hold_after_end)
        if started is not None:
            self._costs.append((_usage() - started) / self.num_envs)
        try:
            self._judge.send(outcome)
        except StopIteration:
            self._judge = None
        return outcome

    def close(self) -> None:
        while self._forks:
            self._forks.pop().close()
        super().close()
        self._judge = None
        self._notice_changes()

    def _send(self, actions: Sequence[Any]) -> None:
        calls: dict[Fork, list[Any]] = {}
        for index, env in enumerate(self._envs):
            if isinstance(env, RemoteEnv) and index not in self._over:
                calls.setdefault(env.fork, []).append((env.index, "step", (actions[index],), {}))
        for fork, own in calls.items():
            fork.send(own)

    def _reset_one(self, index: int, seed: int | None) -> None:
        if isinstance(env := self._envs[index], RemoteEnv) and env.is_leaving:
            self._envs[index] = env.original
            self._owned.append(env.original)
        super()._reset_one(index, seed)

    def _measure_and_watch(self) -> Generator[None, Outcome, None]:
        """Each `yield` waits for a step."""
        while len(self._costs) < TIMED_STEPS:
            yield
        seconds, waits = np.median(self._costs, axis=0)
        least = max(SLOW, spaces.bytes_of(self.env_spaces.observation) / BYTES_PER_SECOND)
        if seconds < least or waits > 0.5:  # An env that waits is talking to something outside.
            return
        import loky

        outside = OutsideState(self._make, self._envs[-1])
        if (processes := min(loky.cpu_count(), MOST_PROCESSES)) == 1 or not outside.is_known:
            return
        for _ in range(MOST_WATCHED_STEPS):  # Much happens only as an episode ends.
            outcome = yield
            if (outcome.terminated | outcome.truncated).any():
                break
        if outside.has_changed():
            return
        self.spread(processes)
        self._outside = outside
        while self._outside:
            yield
            if outside.is_worth_a_look():
                self._notice_changes()

    def _notice_changes(self) -> None:
        if self._outside and self._outside.has_changed():
            self._outside = None
            for env in self._envs:
                if isinstance(env, RemoteEnv):
                    env.is_leaving = True
            warnings.warn(
                "The env uses variables outside itself, which changed after some of its copies had moved to other "
                f"processes. Those start again here, and what they wrote to such variables is lost. {REMEDY}",
                stacklevel=2,
            )


def _usage() -> np.ndarray:
    """This thread's CPU seconds, and how often it has waited."""
    import resource

    return np.array([time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw])
