"""Envs in other processes, which give the outcomes that they would give in this one."""

import functools
import itertools
import os
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite import spaces
from tfagents_lite.copies.child import Child
from tfagents_lite.copies.parcel import NotTheSameError, Original, Share
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.steppers import EnvList
from tfagents_lite.reading.members import remote_method


def start_children(count: int, slowest: float, cleanup: ExitStack) -> list[Child]:
    # Each process has a core, so a library's threads would only be in each other's way.
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    children = []
    for _ in range(count):
        children.append(Child(Share, variables, slowest))
        cleanup.callback(children[-1].close)
    for child in children:  # So that all end at the same time.
        cleanup.callback(child.hang_up)
    return children


class SpreadEnvs(EnvList):
    """`count` envs like `sample`, shared among `children` that have unpacked the original's parcel."""

    def __init__(self, sample: gym.Env, count: int, masked: bool, original: Original, children: list[Child]) -> None:
        super().__init__([sample] * count, masked, owned=False)
        self._original = original
        shares = np.array_split(np.arange(count), len(children))
        self._shares = {child: share.tolist() for child, share in zip(children, shares, strict=True)}
        self._results = [_Results() for _ in range(count)]
        self._envs = self._results  # type: ignore[assignment]
        self._has_failed = False
        self.cleanup = ExitStack()
        """Runs once the envs are closed."""

    def make(self, seeds: Sequence[int | None]) -> None:
        """`seeds` has one for each process, as `Share.seed` takes it."""
        self._ask("seed", {child: [seed] for child, seed in zip(self._shares, seeds, strict=True)})
        for made in self._one_by_one("make"):
            try:
                self._own_spaces.check_matches(spaces.EnvSpaces(*made), "There it", "here it is")
            except ValueError as error:
                raise NotTheSameError(f"it is another env in a new process. {error}") from None

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        actions = self._unbatch(action)
        own = {child: {i: actions[i] for i in share if i not in self._over} for child, share in self._shares.items()}
        self._take(self._ask("step", {child: [x, hold_after_end] for child, x in own.items()}))
        return super().step(action, hold_after_end)

    def method(self, name: str) -> Callable[..., Any] | None:
        return remote_method(functools.partial(next(iter(self._shares)).call, "run_on_first"), name)

    def begin_epoch(self) -> None:
        self._original.check_unchanged()

    def end_epoch(self) -> None:
        for records in self._ask("changes", {child: [] for child in self._shares}):
            self._original.take(records)

    def pause(self) -> None:
        self.end_epoch()

    @property
    def owned(self) -> list[Any]:
        return self._results

    def close(self) -> None:
        with self.cleanup:
            super().close()
            # After a failure, the envs are closed as their processes end.
            if not self._has_failed:
                self._one_by_one("close_one")
                self.end_epoch()
            self._shares = {}

    def _reset(self, seed: int | None) -> View:
        self._take(self._ask("reset", {child: [seed] for child in self._shares}))
        return super()._reset(seed)

    def _one_by_one(self, method: str) -> list[Any]:
        """A call for each env, so that each has the whole of a process's time to answer."""
        answers = []
        for indices in itertools.zip_longest(*self._shares.values()):
            pairs = zip(self._shares, indices, strict=True)
            answers += self._ask(method, {child: [index] for child, index in pairs if index is not None})
        return answers

    def _ask(self, method: str, arguments: dict[Child, list[Any]]) -> list[Any]:
        self._has_failed = True
        for child, own in arguments.items():
            child.send(method, *own)
        answers = [child.receive() for child in arguments]
        self._has_failed = False
        return answers

    def _take(self, answers: list[dict[int, list[bytes]]]) -> None:
        for answer in answers:
            for index, results in answer.items():
                self._results[index].waiting = deque(results)


class _Results:
    """Stands in for one env, whose process has already made the calls."""

    waiting: deque[bytes]

    def step(self, *_: Any, **__: Any) -> Any:
        return pickle.loads(self.waiting.popleft())

    reset = step

    def has_wrapper_attr(self, name: str) -> bool:
        return False
