"""The thread that learns from a live loop's answered steps, wherever its tickets are kept."""

import abc
import atexit
import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.logs.log import Log
from tfagents_lite.reading.outcome import NEEDS_EPISODE
from tfagents_lite.sources.live.ledger import Ledger
from tfagents_lite.sources.live.source import Explorer, LiveSource
from tfagents_lite.sources.loop import Loop, diverged

_MOST_UNSAVED = 0.1
"""The share of a loop's steps that may still wait for an update when the agent is saved."""
_STEPS_FOR_EACH_LATE = 300
"""A prompt learner may be behind by a step for so many that it has learnt from. So at first `observe` waits for it."""
_LONGEST_REST_MS = 10
NO_LOG = "No step has been observed yet, so there is no log."


def needs_next_mask(source: LiveSource) -> bool:
    """Whether it waits for the mask of the step after, which comes with `observe` or the episode's next `act`.

    A replayed step needs that. So does any step with candidates, since the critic sees which of them are legal.
    """
    learner = source.trainer.learner
    env_spaces = learner.env_spaces
    asks_for_masks = bool(learner.policy.mask_size) and not env_spaces.mask_in_observation
    return asks_for_masks and bool(env_spaces.picks or not learner.on_policy) and not source.is_prompt


class BackgroundLearner(abc.ABC):
    """Hands a ledger's due steps to the learner's thread. A subclass fills the ledger, through `act` and `observe`.

    Args:
        updating: is held through each update, so that a save does not catch half of one.
        on_close: is told of any problem that is worth a warning.
    """

    def __init__(
        self,
        source: LiveSource,
        loop: Loop,
        inference: Inference,
        updating: threading.RLock,
        on_close: Callable[[str | None], None],
        max_pending: int,
        log_capacity: int | None,
    ) -> None:
        self._source, self._loop = source, loop
        self._inference, self._updating, self._on_close = inference, updating, on_close
        self._device = source.trainer.context.key.device
        # Taken now, since reading it later would wait for an update.
        self._untrained = source.trainer.learner.ever_legal.untrained()
        self._loop.start(0)
        self._loop.compile()
        self._explorer = Explorer(source.collector, inference.generator, source.trainer.teacher)
        self._ledger = self._open_ledger(max_pending, log_capacity)
        self._closed = False
        self._lock, self._handing_over = threading.Lock(), threading.Lock()
        # A short queue: the longer it is, the older the policy whose steps it holds.
        self._due: queue.Queue[np.ndarray | None] = queue.Queue(maxsize=1)
        self._failure: Exception | None = None
        self.on_log: Callable[[Log], None] = lambda log: None
        """Is shown what `to_log` gives, so that the agent knows those rows again."""
        self._learnt_steps = int(source.trainer.context.env_steps.numpy())
        self._thread = threading.Thread(target=self._learn_in_background, name="tfagents_lite.online", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python must not shut TensorFlow down under a running update.

    @property
    def expired(self) -> int:
        """The tickets that were given up, since `max_pending` later ones were waiting too, or no next mask came."""
        return self._ledger.expired + self._ledger.without_mask

    def close(self) -> None:
        """Learns from every step that has been observed. `to_log` goes on working."""
        with self._handing_over:
            if self._closed:
                return
            self._closed = True
            atexit.unregister(self.close)
            try:
                self._hand_over_all()
                self._due.put(None)
                self._thread.join()
                self._raise_failure()
            finally:
                with self._updating, tf.device(self._device):
                    self._source.finish()
                self._on_close(self._give_up_held())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def catch_up(self) -> None:
        """Before a save. Frequent saves of a long loop leave its rollouts whole."""
        with self._handing_over:
            if self._closed:
                return
            if self._source.is_prompt or self._ledger.ready > _MOST_UNSAVED * self._ledger.observed:
                self._hand_over_all()
            self._due.join()

    @abc.abstractmethod
    def _open_ledger(self, max_pending: int, log_capacity: int | None) -> Ledger:
        """Is called once the explorer exists, and before the thread starts."""

    @abc.abstractmethod
    def _give_up_held(self) -> str | None:
        """At the close, for the steps that still wait for a mask. Returns any problem that is worth a warning."""

    def _learn_in_background(self) -> None:
        """After an error it drops the rest, and keeps the error."""
        while (records := self._due.get()) is not None:
            try:
                if self._failure is None:
                    self._learn(records)
                    if self._source.is_prompt:
                        self._take_leftovers()
            except Exception as error:
                self._failure = error
            finally:
                self._due.task_done()

    def _learn(self, records: np.ndarray) -> None:
        with self._updating, tf.device(self._device):
            self._source.feed(records)
            if not self._loop.run(until_steps=2**62, max_rounds=1):
                raise diverged(int(self._source.trainer.context.env_steps))
            self._explorer.refresh()
            self._learnt_steps = int(self._source.trainer.context.env_steps.numpy())

    def _hand_over_all(self) -> None:
        self._hand_over_ready()

    def _hand_over_ready(self) -> None:
        with self._lock:
            batches = self._ledger.take_all()
        for records in batches:
            self._due.put(records)

    def _hand_over_due(self) -> None:
        with self._handing_over:
            while not self._closed and (due := self._take_due()) is not None:
                self._due.put(due)
            if self._closed or not self._source.is_prompt:
                return
            may_be_late = self._learnt_steps // _STEPS_FOR_EACH_LATE
            if not self._due.full() or self._ledger.ready > may_be_late:
                self._hand_over_ready()
            if not may_be_late:
                self._due.join()

    def _take_leftovers(self) -> None:
        """For a prompt learner: the steps that were answered while it was busy. It must not wait for itself."""
        # It lets a few gather first, since a learner that never rests takes Python's lock from `act`.
        time.sleep(min(self._learnt_steps // _STEPS_FOR_EACH_LATE, _LONGEST_REST_MS) / 1000)
        if self._handing_over.acquire(blocking=False):
            with self._lock:
                if self._ledger.ready and not self._due.full():
                    self._due.put(self._ledger.take_some())
            self._handing_over.release()

    def _check_can_act(self, episode: Hashable) -> None:
        self._check_open()
        if episode is None and self._inference.policy.torso.memory:
            raise ValueError(NEEDS_EPISODE)

    def _check_mask(self, mask: Any) -> None:
        if self._inference.ever_legal and self._untrained is not None:
            self._inference.ever_legal.check(mask, self._untrained)

    def _take_due(self) -> np.ndarray | None:
        with self._lock:
            return self._ledger.take_due()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This online loop is closed: call agent.online() for a new one.")

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
