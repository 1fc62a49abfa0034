"""Host envs inside a TensorFlow graph: the graph calls Python, so Python never calls TensorFlow per step."""

import functools
import itertools
import queue
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import devices
from tfagents_lite.compiling.joining import Joiner
from tfagents_lite.compiling.packing import Packing, Tables
from tfagents_lite.copies.outside_use import FIRST_STEPS
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import EnvBatch, Outcome, View
from tfagents_lite.envs.host.info_metrics import LOST_LIFE
from tfagents_lite.envs.host.steppers import Stepper
from tfagents_lite.system import private, stopping

TRAINING_SEEDS = 2**30
"""Training seeds its first env below this."""

_CALLEES: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()
_FIRST_NUMBERS = itertools.count(0, 2**20)


def _dispatch(number: np.ndarray, *arrays: np.ndarray) -> Any:
    return _CALLEES[int(number)](*arrays)


_TOKEN = private.python_token(_dispatch)
"""All graphs name this one function, and read the callee's number from a variable. So equal agents share a graph."""


class HostCalls:
    """Calls Python from a graph, on the thread that called the graph, as some envs need (OpenGL, SQLite).
    What Python raises is kept, so that users get their own exception back."""

    def __init__(self) -> None:
        self._failure: BaseException | None = None
        self._requests: queue.SimpleQueue[Any] | None = None
        self._callees: list[Callable[..., Any]] = []
        self._first_number = next(_FIRST_NUMBERS)
        with tf.device(devices.HOST):
            self._first_variable = tf.Variable(self._first_number, dtype=tf.int64, trainable=False)

    def call(self, function: Callable[..., list[np.ndarray]], arguments: list[Any], specs: Nest) -> Nest:
        """`function` takes arrays and returns one for each leaf of `specs`."""
        function = stopping.stoppable(function)

        def guarded(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                return function(*arrays) if self._requests is None else self._ask(self._requests, function, arrays)
            except BaseException as error:
                self._failure = error
                raise StopIteration from None  # The one error that ends the graph without being logged.

        flat_specs = tf.nest.flatten(specs)
        if tf.executing_eagerly():
            outputs = [tf.constant(x) for x in function(*(np.array(argument) for argument in arguments))]
        else:
            _CALLEES[self._first_number + len(self._callees)] = guarded
            with tf.device(devices.HOST):
                inputs = [self._first_variable + len(self._callees), *arguments]
            self._callees.append(guarded)
            outputs = tf.raw_ops.PyFunc(input=inputs, token=_TOKEN, Tout=[spec.dtype for spec in flat_specs])
        for output, spec in zip(outputs, flat_specs, strict=True):
            output.set_shape(spec.shape)
        return tf.nest.pack_sequence_as(specs, outputs)

    def serve(self, run_graph: Callable[[], Nest]) -> Nest:
        """Runs a graph whose ops use TensorFlow's threads, and answers its calls on this one."""
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests = requests
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run_graph)
            running.add_done_callback(lambda _: requests.put(None))
            try:
                for function, arrays, answer in iter(requests.get, None):
                    answer.put(function(*arrays))
            except BaseException as error:
                self._failure = error
        self._requests = None
        return running.result()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _ask(self, requests: queue.SimpleQueue[Any], function: Any, arrays: Any) -> list[np.ndarray]:
        answer: queue.SimpleQueue[list[np.ndarray]] = queue.SimpleQueue()
        requests.put((function, arrays, answer))
        while self._failure is None:
            with suppress(queue.Empty):
                return answer.get(timeout=0.05)
        raise self._failure


class HostBatch(HostCalls, EnvBatch):
    """A `Stepper` as an `EnvBatch`."""

    in_graph = supports_xla = False

    def __init__(
        self, stepper: Stepper, info_metrics: dict[str, str] | None = None, info_keys: Sequence[str] = ()
    ) -> None:
        super().__init__()
        stepper.tally.track(info_metrics or {}, info_keys)
        stepper.tally.finished = []
        self._use(stepper)
        self.num_envs, self.env_spaces, self.lags = stepper.num_envs, stepper.env_spaces, stepper.lags
        self.key = ("host", self.num_envs, self.lags, stepper.columns_per_env, self.env_spaces.game)
        self._nested, self._masked = bool(spaces.leaves(self.env_spaces.observation)[0].path), stepper.masked
        self._nested_action = bool(spaces.leaves(self.env_spaces.action)[0].path)
        self.lay_out(None)

    def lay_out(self, joiner: Joiner | None) -> None:
        """With a joiner, observations are joined before they leave Python. Call it before tracing."""
        self._joiner = joiner
        mask = tf.TensorSpec([spaces.mask_size(self.env_spaces.action)], tf.bool) if self._masked else ()
        observation = spaces.map_leaves(
            lambda x: tf.TensorSpec(x.space.shape, x.space.dtype), self.env_spaces.observation
        )
        view, flag = View(joiner.specs() if joiner else observation, mask), tf.TensorSpec([], tf.bool)
        # Each array that leaves Python costs about as much as a step of CartPole.
        extras = {key: tf.TensorSpec([]) for key in self.stepper.tally.of_last_step}
        outcome = Outcome(tf.TensorSpec([]), flag, flag, view, view, flag, extras=extras or ())
        self._packing = Packing(outcome, {"bool": "float32"}, largest_shared=1024)
        self._specs = self._packing.table_specs(self.num_envs)

    def reset(self, seed: tf.Tensor) -> tuple[Nest, Tables]:
        return (), self.call(self._reset, [seed], self._specs)

    def step(self, state: Nest, action: Nest, drawn: Nest, hold_after_end: Any = None) -> tuple[Nest, Tables]:
        actions = tf.nest.flatten(action)
        if hold_after_end is None:
            return (), self.call(functools.partial(self._step, False), actions, self._specs)
        return (), self.call(self._step, [hold_after_end, *actions], self._specs)

    def unpack(self, packed: Tables) -> Outcome:
        return self._packing.unpack(packed)

    def method(self, name: str) -> Any:
        return self.stepper.method(name)

    def take_over(self, other: "HostBatch") -> None:
        if LOST_LIFE in self.stepper.tally.of_last_step:
            other.stepper.tally.watch_lives()
        self._use(other.stepper)

    def begin_epoch(self) -> bool:
        self.stepper.begin_epoch()
        return False

    @property
    def seconds_per_step(self) -> float:
        """Of one env, by the clock. It is 0 until enough steps have been timed."""
        return statistics.median(self._seconds) / self.num_envs if len(self._seconds) == FIRST_STEPS else 0.0

    @property
    def disturbed(self) -> bool:
        return self.stepper.watch.has_been_used()

    def in_use(self) -> AbstractContextManager[None]:
        return self.stepper.watch.in_use()

    def close(self) -> None:
        self.stepper.close()

    def _use(self, stepper: Stepper) -> None:
        self.stepper, self._seeded = stepper, False
        self._seconds: list[float] = []
        self._step_envs: Callable[[Any, bool], Outcome] = self._first_step

    def _first_step(self, action: Any, hold_after_end: bool) -> Outcome:
        """The first steps are timed and watched. Later ones go straight to the stepper."""
        started = time.perf_counter()
        outcome = self.stepper.step(action, hold_after_end)
        self._seconds.append(time.perf_counter() - started)
        self.stepper.watch.after_step()
        if len(self._seconds) == FIRST_STEPS:
            self._step_envs = self.stepper.step
            while checks := self.stepper.checks_after_first_steps:
                checks.pop()()
        return outcome

    def _reset(self, seed: np.ndarray) -> list[np.ndarray]:
        # Gymnasium envs are seeded once, and then follow their own generator. They get a new seed after other use,
        # since validation always gives them the same one, and training would then repeat its episodes.
        fresh = self.stepper.watch.noticed or not self._seeded
        first_seed = int(np.random.default_rng(seed.view(np.uint32)).integers(TRAINING_SEEDS)) if fresh else None
        self._seeded, self.stepper.watch.noticed = True, False
        no, zero = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, np.float32)
        return self._pack(Outcome.of_reset(self.stepper.reset(first_seed), no, zero))

    def _step(self, hold_after_end: Any, *actions: np.ndarray) -> list[np.ndarray]:
        # Copies, because TensorFlow reuses these buffers and envs may keep or change their action.
        copies = [action.copy() for action in actions]
        action = spaces.pack(self.env_spaces.action, copies) if self._nested_action else copies[0]
        return self._pack(self._step_envs(action, bool(hold_after_end)))

    def _pack(self, outcome: Outcome) -> list[np.ndarray]:
        if joiner := self._joiner:
            final = following = outcome.final._replace(observation=joiner.join_arrays(outcome.final.observation))
            if outcome.next is not outcome.final:
                following = outcome.next._replace(observation=joiner.join_arrays(outcome.next.observation))
            outcome = outcome._replace(final=final, next=following)
        if extras := self.stepper.tally.of_last_step:
            outcome = outcome._replace(extras={key: values.copy() for key, values in extras.items()})
        if self._nested or extras:
            return self._packing.pack_arrays(tf.nest.flatten(outcome))
        views = (*outcome.final, *outcome.next) if self._masked else (outcome.final[0], outcome.next[0])
        return self._packing.pack_arrays([*outcome[:3], *views, outcome.real])
