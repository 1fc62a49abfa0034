"""Host envs inside a TensorFlow graph: the graph calls Python, so Python never calls TensorFlow per step."""

import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.steppers import Stepper
from tfagents_lite.trajectory import Nest


class HostCalls:
    """Calls Python from a graph, on the thread that called the graph, as some envs need (OpenGL, SQLite).
    What Python raises is kept, so that users get their own exception back."""

    def __init__(self) -> None:
        self._failure: BaseException | None = None
        self._requests: queue.SimpleQueue[Any] | None = None

    def call(self, function: Callable[..., list[np.ndarray]], arguments: list[Any], specs: Nest) -> Nest:
        """`function` takes arrays and returns one for each leaf of `specs`."""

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
            outputs = tf.numpy_function(guarded, arguments, [spec.dtype for spec in flat_specs])
            outputs = tf.nest.flatten(outputs)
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


class HostBatch(HostCalls):
    """A `Stepper` as an `EnvBatch`."""

    in_graph = supports_xla = False

    def __init__(self, stepper: Stepper, masked: bool) -> None:
        super().__init__()
        self._stepper, self._seeded = stepper, False
        self.num_envs, self.env_spaces, self.lags = stepper.num_envs, stepper.env_spaces, stepper.lags
        self.key = ("host", self.num_envs, self.lags)
        mask = tf.TensorSpec([self.num_envs, spaces.mask_size(self.env_spaces.action)], tf.bool)
        self._view_specs = View(spaces.tensor_specs(self.env_spaces.observation, self.num_envs), mask if masked else ())
        self._nested = bool(spaces.leaves(self.env_spaces.observation)[0].path) or masked
        self._nested_action = bool(spaces.leaves(self.env_spaces.action)[0].path)

    def draw(self, steps: int, seed: tf.Tensor) -> Nest:
        return ()

    def reset(self, seed: tf.Tensor) -> tuple[Nest, View]:
        return (), self.call(self._reset, [seed], self._view_specs)

    def step(self, state: Nest, action: Nest, drawn: Nest, park: Any = False) -> tuple[Nest, Outcome]:
        flag = tf.TensorSpec([self.num_envs], tf.bool)
        specs = Outcome(tf.TensorSpec([self.num_envs]), flag, flag, self._view_specs, self._view_specs, flag)
        return (), self.call(self._step, [park, *tf.nest.flatten(action)], specs)

    def take_over(self, other: "HostBatch") -> None:
        self._stepper, self._seeded = other._stepper, False

    def close(self) -> None:
        self._stepper.close()

    def _reset(self, seed: np.ndarray) -> list[np.ndarray]:
        # Gymnasium envs are seeded once, and then follow their own generator.
        first_seed = None if self._seeded else int(np.random.default_rng(seed.view(np.uint32)).integers(2**30))
        self._seeded = True
        return self._flatten(self._stepper.reset(first_seed))

    def _step(self, park: np.ndarray, *actions: np.ndarray) -> list[np.ndarray]:
        # Copies, because TensorFlow reuses these buffers and envs may keep or change their action.
        copies = [action.copy() for action in actions]
        action = spaces.pack(self.env_spaces.action, copies) if self._nested_action else copies[0]
        reward, terminated, truncated, final, following, real = self._stepper.step(action, bool(park))
        return [reward, terminated, truncated, *self._flatten(final), *self._flatten(following), real]

    def _flatten(self, view: View) -> list[np.ndarray]:
        return tf.nest.flatten(view) if self._nested else [view.observation]
