"""`Live`: act now, and observe later."""

import atexit
import itertools
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs.log import Log
from tfagents_lite.reading.outcome import (
    NEEDS_EPISODE,
    NEEDS_NEXT_MASK,
    as_text,
    read_outcome,
    reused_episode,
    taken_ticket,
)
from tfagents_lite.reading.reader import ArgumentReader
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


class _Episode(NamedTuple):
    number: int
    steps: int
    carry: Nest
    last: np.ndarray | None
    """The record of its latest step."""


class Live:
    """What `agent.online` returns. Every method may be called from any thread.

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
        self._source, self._loop, self._layout = source, loop, source.layout
        self._inference, self._updating, self._on_close = inference, updating, on_close
        # Not the agent's own reader, which takes any number of rows: a step is stored in the shapes of training.
        self._reader = ArgumentReader(inference.policy.env_spaces, bool(inference.policy.mask_size))
        self._device, self._max_episodes = source.trainer.context.key.device, max_pending
        # Taken now, since reading it later would wait for an update.
        self._untrained = source.trainer.learner.ever_legal.untrained()
        self._loop.start(0)
        self._loop.compile()
        self._explorer = Explorer(source.collector, inference.generator, source.trainer.teacher)
        self._awaits_masks = needs_next_mask(source)
        self._ledger = self._open_ledger(max_pending, log_capacity)
        self._episodes: OrderedDict[Hashable, _Episode] = OrderedDict()
        self._names: dict[int, Hashable] = {}
        self._numbers, self._closed = itertools.count(), False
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

    def act(
        self,
        observation: Any,
        episode: Hashable = None,
        action_mask: Any = None,
        *,
        ticket: Any = None,
        catalogue: Any = None,
    ) -> tuple[Any, Any]:
        """An exploring action, and the ticket for `observe`. It never waits for an update.

        Args:
            observation: one, as the env would give it; or a row, for an agent that learnt from a table.
            episode: a name that the steps of one episode share, such as a customer's id.
            action_mask: for an agent with `action_mask=True`.
            ticket: one of your own, such as a request's id. The same request again gets the same action.
            catalogue: the items to choose among, as in `predict`.
        """
        name = None if ticket is None else as_text("ticket", ticket)
        self._check_can_act(episode)
        inference = self._inference
        if catalogue is not None and inference.columns and inference.columns.catalogue:
            catalogue = inference.columns.catalogue.read(catalogue)  # The caller may change its table afterwards.
        seen, offers = inference.observe(observation, catalogue)
        arrays, _ = self._reader.observations(seen, only_one=True)
        seen, mask = self._reader.observation(arrays), self._reader.masks(arrays, action_mask, needed=True)
        self._check_mask(mask)
        known = self._episodes.get(episode) or _Episode(next(self._numbers), 0, self._explorer.first_carry, None)
        acted = self._explorer.act(seen, mask, known.steps, known.carry)
        (actions, sample, log_propensity, log_sample_prob, carry), record = acted, self._layout.blank(1)
        self._layout.put(record, observation=seen, mask=mask, sample=sample)
        self._layout.put(record, state=known.carry[0], next_state=carry[0])
        if offers:
            record["offer"], record["catalogue"] = offers[0], catalogue
        if self._explorer.knows_propensities:
            record["log_propensity"], record["log_sample_prob"] = log_propensity, log_sample_prob
        with self._lock:
            if name in self._ledger.own:
                return inference.answer(self._repeat(ticket, record, episode), observation, True, offers), ticket
            known = self._episodes.pop(episode, known)
            record["episode"], record["step"], record["named"] = known.number, known.steps, episode is not None
            if known.last is not None and episode is not None and self._reader.asks_for_masks:
                self._give_next_mask(known.last, seen, mask)
            self._episodes[episode] = _Episode(known.number, known.steps + 1, carry, record)
            self._names[known.number] = episode
            if len(self._episodes) > self._max_episodes:
                _, oldest = self._episodes.popitem(last=False)
                self._names.pop(oldest.number, None)
                self._ledger.give_up(oldest.last)  # type: ignore[arg-type]
            issued = self._ledger.issue(record, name)
        return inference.answer(actions, observation, True, offers), issued if ticket is None else ticket

    def observe(
        self,
        ticket: Any,
        reward: float,
        next_observation: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        next_action_mask: Any = None,
        *,
        next_catalogue: Any = None,
    ) -> None:
        """Gives what an action led to. It waits while the learner is behind. A refused call can be made again.

        `next_observation` may be None where `terminated` is True. With `action_mask=True`, an agent with a replay or
        `candidates` needs `next_action_mask` where no later `act` shows it: for a step that is truncated, or has no
        `episode`. `next_catalogue` is that of `next_observation`, if it is not the step's own.
        """
        self._check_open()
        self._raise_failure()
        if next_observation is not None:
            if next_catalogue is None and self._layout.has_offers:
                with self._lock:
                    next_catalogue = self._ledger.find(ticket)["catalogue"][0]
            next_observation = self._inference.observe(next_observation, next_catalogue)[0]
        arguments = reward, next_observation, terminated, truncated, next_action_mask
        reward, terminated, truncated, successor = read_outcome(self._reader, *arguments)
        with self._lock:
            record = self._ledger.find(ticket)
            if terminated or truncated:
                self._check_was_last(record)
            hold = self._awaits_masks and not terminated and next_action_mask is None and self._waits(record, truncated)
            self._put_successor(record, successor, terminated)
            record["reward"], record["terminated"], record["truncated"] = reward, terminated, truncated
            self._ledger.settle(record, hold)
            if terminated or truncated:
                self._end_episode(record)
        self._hand_over_due()

    def to_log(self) -> Log:
        """The latest observed steps, with their propensities unless a policy of your own gives none."""
        with self._lock:
            records = self._ledger.latest.records()
        if not len(records):
            raise ValueError(NO_LOG)
        log = self._layout.log(records, self._inference.columns, self._explorer.knows_propensities)
        self.on_log(log)
        return log

    @property
    def pending(self) -> int:
        """The tickets that wait for `observe`."""
        return len(self._ledger.pending)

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

    def __enter__(self) -> "Live":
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

    def _give_up_held(self) -> str | None:
        for record in list(self._ledger.held.values()):
            self._ledger.give_up(record)
        if self._ledger.without_mask <= 0.1 * self._ledger.observed:
            return None
        return (
            "Many steps were not learnt from, as their episode's next act never came to show its action_mask; "
            "live.expired counts them. Pass next_action_mask to observe."
        )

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

    def _open_ledger(self, max_pending: int, log_capacity: int | None) -> Ledger:
        return Ledger(self._layout, self._source.rollout_size, max_pending, log_capacity)

    def _check_can_act(self, episode: Hashable) -> None:
        self._check_open()
        if episode is None and self._inference.policy.torso.memory:
            raise ValueError(NEEDS_EPISODE)

    def _check_mask(self, mask: Any) -> None:
        if self._inference.ever_legal and self._untrained is not None:
            self._inference.ever_legal.check(mask, self._untrained)

    def _repeat(self, ticket: Any, record: np.ndarray, episode: Hashable) -> Nest:
        """The actions that a pending ticket got, if `record` is the same request."""
        earlier, get = self._ledger.find(ticket), self._layout.get
        now, then = (tf.nest.flatten([get(x, "observation"), get(x, "mask")]) for x in (record, earlier))
        is_same = all(map(np.array_equal, now, then)) and not (
            self._layout.has_offers and record["offer"] != earlier["offer"]
        )
        if not is_same or self._names.get(int(earlier["episode"][0]), episode) != episode:
            raise taken_ticket(ticket)
        return tf.nest.map_structure(np.asarray, self._inference.policy.codec.to_env(get(earlier, "sample")))

    def _put_successor(self, record: np.ndarray, successor: dict[str, Any], terminated: bool) -> None:
        awaits_candidates = self._awaits_masks and self._reader.candidates
        if awaits_candidates and "next_mask" not in successor and self._has_next_mask(record):
            if not terminated:
                return  # The next `act` has come first, and its mask fits only its own list.
            self._layout.put(record, next_mask=False)
        self._layout.put(record, **successor or {"next_observation": self._layout.get(record, "observation")})
        if not successor:
            self._layout.empty_lists(record, "next_")

    def _has_next_mask(self, record: np.ndarray) -> bool:
        return bool(self._layout.get(record, "next_mask").any())

    def _give_next_mask(self, record: np.ndarray, observation: Nest, mask: Any) -> None:
        """Candidates may have come and gone since `observe`, so their mask brings its own observation."""
        if not self._has_next_mask(record):
            with_list = {"next_observation": observation} if self._reader.candidates else {}
            self._ledger.complete(record, next_mask=mask, **with_list)

    def _waits(self, record: np.ndarray, truncated: bool) -> bool:
        """Whether its episode's next `act` is yet to bring the mask, without which the target would be wrong."""
        if not truncated and self._has_next_mask(record):
            return False
        if truncated or not record["named"][0] or int(record["episode"][0]) not in self._names:
            raise ValueError(NEEDS_NEXT_MASK)
        return True

    def _check_was_last(self, record: np.ndarray) -> None:
        number = int(record["episode"][0])
        if not self._inference.policy.torso.memory or number not in self._names:
            return
        if self._episodes[name := self._names[number]].last is not record:
            raise reused_episode(name)

    def _end_episode(self, record: np.ndarray) -> None:
        number = int(record["episode"][0])
        if number in self._names and self._episodes[self._names[number]].last is record:
            del self._episodes[self._names.pop(number)]

    def _take_due(self) -> np.ndarray | None:
        with self._lock:
            return self._ledger.take_due()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This online loop is closed: call agent.online() for a new one.")

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
