"""`Live`: act now, and observe later."""

import atexit
import itertools
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs.log import Log
from tfagents_lite.reading.reader import ArgumentReader
from tfagents_lite.sources.live.ledger import Ledger
from tfagents_lite.sources.live.source import Explorer, LiveSource
from tfagents_lite.sources.loop import Loop, diverged

_MOST_UNSAVED = 0.1
"""The share of a loop's steps that may still wait for an update when the agent is saved."""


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
        self._explorer = Explorer(source.collector, inference.generator)
        # A replayed step needs the mask of the step after it, which comes with `observe` or the episode's next `act`.
        # So does any step with candidates, since the critic sees which of them are legal.
        needs_next_mask = self._reader.candidates is not None or not source.trainer.learner.on_policy
        self._awaits_masks = self._reader.asks_for_masks and needs_next_mask
        self._ledger = Ledger(self._layout, source.rollout_size, max_pending, log_capacity)
        self._episodes: OrderedDict[Hashable, _Episode] = OrderedDict()
        self._names: dict[int, Hashable] = {}
        self._numbers, self._closed = itertools.count(), False
        self._lock, self._handing_over = threading.Lock(), threading.Lock()
        # A short queue: the longer it is, the older the policy whose steps it holds.
        self._due: queue.Queue[np.ndarray | None] = queue.Queue(maxsize=1)
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._learn_in_background, name="tfagents_lite.online", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python must not shut TensorFlow down under a running update.

    def act(self, observation: Any, episode: Hashable = None, action_mask: Any = None) -> tuple[Any, int]:
        """An exploring action, and the ticket for `observe`. It never waits for an update.

        Args:
            observation: one, as the env would give it; or a row, for an agent that learnt from a table.
            episode: a name that the steps of one episode share, such as a customer's id.
            action_mask: for an agent with `action_mask=True`.
        """
        self._check_open()
        inference = self._inference
        if episode is None and inference.policy.torso.memory:
            raise ValueError("This agent has memory, so act needs episode=..., with a new name for each episode.")
        arrays, _ = self._reader.observations(inference.observation_of(observation), only_one=True)
        seen, mask = self._reader.observation(arrays), self._reader.masks(arrays, action_mask, needed=True)
        if inference.ever_legal and self._untrained is not None:
            inference.ever_legal.check(mask, self._untrained)
        known = self._episodes.get(episode) or _Episode(next(self._numbers), 0, self._explorer.first_carry, None)
        acted = self._explorer.act(seen, mask, known.steps, known.carry)
        (actions, sample, log_propensity, log_sample_prob, carry), record = acted, self._layout.blank(1)
        self._layout.put(record, observation=seen, mask=mask, sample=sample)
        self._layout.put(record, state=known.carry[0], next_state=carry[0])
        if self._explorer.knows_propensities:
            record["log_propensity"], record["log_sample_prob"] = log_propensity, log_sample_prob
        with self._lock:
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
            ticket = self._ledger.issue(record)
        return inference.answer(actions, observation, single=True), ticket

    def observe(
        self,
        ticket: int,
        reward: float,
        next_observation: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        next_action_mask: Any = None,
    ) -> None:
        """Gives what an action led to. It waits while the learner is behind. A refused call can be made again.

        `next_observation` may be None where `terminated` is True. With `action_mask=True`, an agent with a replay or
        `candidates` needs `next_action_mask` where no later `act` shows it: for a step that is truncated, or has no
        `episode`.
        """
        self._check_open()
        self._raise_failure()
        reader = self._reader
        reward = reader.protocol.reward(reward, None)
        reader.protocol.listed_rewards([reward])
        terminated = reader.protocol.flag("terminated", terminated, None)
        truncated = reader.protocol.flag("truncated", truncated, None)
        successor = self._read_successor(next_observation, next_action_mask, terminated, truncated)
        with self._lock:
            record = self._ledger.find(ticket)
            if terminated or truncated:
                self._check_was_last(record)
            hold = self._awaits_masks and not terminated and next_action_mask is None and self._waits(record, truncated)
            self._put_successor(record, successor, terminated)
            record["reward"], record["terminated"], record["truncated"] = reward, terminated, truncated
            self._ledger.settle(ticket, hold)
            if terminated or truncated:
                self._end_episode(record)
        with self._handing_over:
            while not self._closed and (due := self._take_due()) is not None:
                self._due.put(due)

    def to_log(self) -> Log:
        """The latest observed steps, with their propensities unless a policy of your own gives none."""
        with self._lock:
            records = self._ledger.latest.records()
        if not len(records):
            raise ValueError("No step has been observed yet, so there is no log.")
        return self._layout.log(records, self._inference.columns, self._explorer.knows_propensities)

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
            if self._ledger.ready > _MOST_UNSAVED * self._ledger.observed:
                self._hand_over_all()
            self._due.join()

    def _learn_in_background(self) -> None:
        """After an error it drops the rest, and keeps the error."""
        while (records := self._due.get()) is not None:
            try:
                if self._failure is None:
                    self._learn(records)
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
        with self._lock:
            batches = self._ledger.take_all()
        for records in batches:
            self._due.put(records)

    def _read_successor(self, observation: Any, mask: Any, terminated: bool, truncated: bool) -> dict[str, Any]:
        if observation is None and not terminated:
            raise ValueError("observe needs next_observation, unless the step ended its episode: terminated=True.")
        if observation is None:
            return {}
        reader, over = self._reader, [0] if terminated or truncated else []
        arrays, _ = reader.observations(self._inference.observation_of(observation), only_one=True, over=over)
        successor = {"next_observation": reader.observation(arrays)}
        if mask is not None and truncated and reader.candidates and reader.mask_size:  # Its list may be empty.
            successor["next_mask"] = reader.legal_actions(arrays, reader.candidates.one_for_each(mask, 1), over)
        elif mask is not None and not terminated:
            successor["next_mask"] = reader.masks(arrays, mask, needed=True)
        elif reader.mask_size and not reader.asks_for_masks:
            successor["next_mask"] = reader.legal_actions(arrays, None, over=[0])
        return successor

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
            raise ValueError(
                "observe needs next_action_mask here. This agent learns from the legal actions after each step, "
                "and only a later act with the same episode=... could show which are legal."
            )
        return True

    def _check_was_last(self, record: np.ndarray) -> None:
        number = int(record["episode"][0])
        if not self._inference.policy.torso.memory or number not in self._names:
            return
        if self._episodes[name := self._names[number]].last is not record:
            raise ValueError(
                f"This step ends the episode {name!r}, but act has been called with that name since, and so with the "
                "memory of the old episode: give each episode a new name."
            )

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
