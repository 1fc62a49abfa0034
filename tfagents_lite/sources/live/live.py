"""`Live`: act now, and observe later. Its tickets and episodes are in memory."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.logs.log import Log
from tfagents_lite.reading.outcome import NEEDS_NEXT_MASK, as_text, read_outcome, reused_episode, taken_ticket
from tfagents_lite.reading.reader import ArgumentReader
from tfagents_lite.sources.live.background import NO_LOG, BackgroundLearner, needs_next_mask
from tfagents_lite.sources.live.ledger import Ledger
from tfagents_lite.sources.live.source import LiveSource
from tfagents_lite.sources.loop import Loop


class _Episode(NamedTuple):
    number: int
    steps: int
    carry: Nest
    last: np.ndarray | None
    """The record of its latest step."""


class Live(BackgroundLearner):
    """What `agent.online` returns. Every method may be called from any thread."""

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
        self._layout, self._max_episodes = source.layout, max_pending
        # Not the agent's own reader, which takes any number of rows: a step is stored in the shapes of training.
        self._reader = ArgumentReader(inference.policy.env_spaces, bool(inference.policy.mask_size))
        self._awaits_masks = needs_next_mask(source)
        self._episodes: OrderedDict[Hashable, _Episode] = OrderedDict()
        self._names: dict[int, Hashable] = {}
        self._numbers = itertools.count()
        super().__init__(source, loop, inference, updating, on_close, max_pending, log_capacity)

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

    def _give_up_held(self) -> str | None:
        for record in list(self._ledger.held.values()):
            self._ledger.give_up(record)
        if self._ledger.without_mask <= 0.1 * self._ledger.observed:
            return None
        return (
            "Many steps were not learnt from, as their episode's next act never came to show its action_mask; "
            "live.expired counts them. Pass next_action_mask to observe."
        )

    def _open_ledger(self, max_pending: int, log_capacity: int | None) -> Ledger:
        return Ledger(self._layout, self._source.rollout_size, max_pending, log_capacity)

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
