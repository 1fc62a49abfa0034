"""Some envs in a forked process. A fork needs no main guard, and sees every variable as the script has set it."""

import gc
import multiprocessing
import os
import pickle
import select
import signal
import time
import traceback
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

_BRIEFLY, _PATIENCE, _SECONDS_TO_CLOSE = 0.002, 60, 5
REMEDY = "Pass processes=1 to fit, to keep the envs in this process."


class Fork:
    """Calls the methods of its own copies of `envs`. Of a step's info, only the values of `keys` come back."""

    def __init__(self, envs: Sequence[gym.Env], keys: Collection[str], siblings: Sequence["Fork"]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        inherited, seed = (
            [x._pipe for x in (self, *siblings)],
            [*np.random.get_state(legacy=False)["state"]["key"][:4], len(siblings)],
        )
        self._process = context.Process(target=_serve, args=(far_end, inherited, envs, keys, seed))
        with warnings.catch_warnings():  # Python warns of threads, and the fork uses none of them.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()
        far_end.close()
        self._answers: list[Any] = []
        self._owes = False

    def send(self, calls: list[tuple[int, str, tuple[Any, ...], dict[str, Any]]]) -> None:
        """Each is an env's index, a method's name and its arguments. `take` gives their results in turn."""
        self._owes = True
        with suppress(BrokenPipeError):  # `take` reports it.
            self._pipe.send_bytes(pickle.dumps(calls))

    def take(self) -> Any:
        self.wait()
        if isinstance(answer := self._answers.pop(0), BaseException):
            raise answer
        return answer

    def call(self, index: int, method: str, *arguments: Any, **options: Any) -> Any:
        """Goes ahead of the results that are yet to be taken."""
        self.wait()
        waiting, self._answers = self._answers, []
        self.send([(index, method, arguments, options)])
        answer, self._answers = self.take(), waiting
        return answer

    def wait(self) -> None:
        if not self._owes:
            return
        if not (_arrives_soon(self._pipe) or self._pipe.poll(_PATIENCE)):
            warnings.warn(f"An env's process has not answered for a minute, and may be stuck. {REMEDY}", stacklevel=2)
        try:
            self._answers, self._owes = pickle.loads(self._pipe.recv_bytes()), False
        except (EOFError, ConnectionError):
            self._process.join(1)
            raise RuntimeError(f"An env's process died, with exit code {self._process.exitcode}. {REMEDY}") from None

    def close(self) -> None:
        """Its envs are closed there."""
        self._pipe.close()
        self._process.join(_SECONDS_TO_CLOSE)
        self._process.kill()
        self._process.join()


class RemoteEnv:
    """What a stepper asks of one env in a fork. Its `step` takes the result of a call that was sent earlier."""

    def __init__(self, fork: Fork, index: int, original: gym.Env) -> None:
        self.fork, self.index, self.original = fork, index, original
        self.has_wrapper_attr = original.has_wrapper_attr
        self.is_leaving = False

    def step(self, action: Any) -> Any:
        result = self.fork.take()
        return (*result[:3], True, *result[4:]) if self.is_leaving else result

    def reset(self, **options: Any) -> Any:
        return self.fork.call(self.index, "reset", **options)

    def get_wrapper_attr(self, name: str) -> Any:
        return lambda: self.fork.call(self.index, name)


def _arrives_soon(pipe: Any) -> bool:
    """Waits briefly without sleeping. Linux wakes a sleeper late, and often on the core of the busy sender."""
    watcher, until = select.poll(), time.perf_counter() + _BRIEFLY
    watcher.register(pipe, select.POLLIN)
    while not (ready := watcher.poll(0)) and time.perf_counter() < until:
        os.sched_yield()
    return bool(ready)


def _serve(pipe: Any, inherited: list[Any], envs: Sequence[gym.Env], keys: Collection[str], seed: list[int]) -> None:
    gc.freeze()  # Freeing the parent's garbage could wait on a lock of a thread that is not here.
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent decides when to stop. This ends with its pipe.
        signal.signal(number, lambda *_: None)
    for other in inherited:
        other.close()
    np.random.seed(seed)
    with suppress(EOFError, ConnectionError):
        while True:
            _arrives_soon(pipe)
            pipe.send_bytes(_answer(pickle.loads(pipe.recv_bytes()), envs, keys))
    for env in envs:
        env.close()


def _answer(calls: list[Any], envs: Sequence[gym.Env], keys: Collection[str]) -> bytes:
    answers = []
    try:
        for index, method, arguments, options in calls:
            result = envs[index].get_wrapper_attr(method)(*arguments, **options)
            if method in ("step", "reset") and isinstance(result, tuple) and isinstance(info := result[-1], dict):
                result = (*result[:-1], {key: value if key in keys else None for key, value in info.items()})
            answers.append(result)
        return pickle.dumps(answers)
    except BaseException as error:
        where = f"In an env's own process:\n{traceback.format_exc()}"
        error.add_note(where)
        with suppress(Exception):
            cloudpickle.loads(packed := cloudpickle.dumps([error]))
            return packed
        return pickle.dumps([RuntimeError(f"{where}{REMEDY}")])
