"""`Live` with a journal. `act` and `observe` only write the file, and the learner only reads it."""

import math
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.core.propensities import log_bounds
from tfagents_lite.journal.form import Form
from tfagents_lite.journal.journal import Journal, Names
from tfagents_lite.journal.marks import Marks
from tfagents_lite.learning.exploration import PinkNoise
from tfagents_lite.logs.journals import read_decisions
from tfagents_lite.logs.log import Log
from tfagents_lite.reading.outcome import foreign_episode
from tfagents_lite.sources.live.background import NO_LOG, BackgroundLearner, needs_next_mask
from tfagents_lite.sources.live.backlog import Backlog, Internals, spans_of
from tfagents_lite.sources.live.latest import USUAL_BYTES, USUAL_STEPS
from tfagents_lite.sources.live.source import LiveSource
from tfagents_lite.sources.loop import Loop

_PAUSE = 0.25
"""The seconds between two looks at what others have written."""
_LATEST = """
    SELECT decision, 2 * length(inputs) FROM rewards JOIN decisions ON decision = id ORDER BY number DESC LIMIT ?"""


class JournaledLive(BackgroundLearner):
    """It has the methods of `Live`. It returns from its constructor once it has learnt from the journal's backlog.

    Args:
        marks: the agent's, which move with its weights.
    """

    _ledger: Backlog

    def __init__(
        self, journal: Journal, marks: Marks, source: LiveSource, loop: Loop, inference: Inference, *more: Any
    ) -> None:
        policy, learner = inference.policy, source.trainer.learner
        # A memory means something only to the networks that wrote it, and the seed tells one agent from another.
        owner = int(learner.context.key) if policy.state_size else None
        self._form = Form(
            policy.env_spaces,
            inference.columns,
            bool(policy.mask_size),
            journal.catalogue,
            internals=[type(learner).__name__, isinstance(source.collector, PinkNoise), policy.state_size, owner],
            memory=bool(policy.torso.memory),
            needs_next_mask=needs_next_mask(source),
        )
        self._journal, self._marks, self._form_id = journal, marks, journal.register(self._form)
        self._model = type(learner).__name__.removesuffix("Learner")
        self._log_bounds = log_bounds(policy.env_spaces.action)
        self._stop = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="tfagents_lite.journal", daemon=True)
        super().__init__(source, loop, inference, *more)
        try:
            self._ledger.announce()
            journal.settle_overdue()
            self._hand_over_due()
            self._due.join()
            self._raise_failure()
        except BaseException:
            self._ledger.stop_reading()
            self.close()
            raise
        self._ledger.has_begun = True
        self._follower.start()

    def act(
        self,
        observation: Any,
        episode: Hashable = None,
        action_mask: Any = None,
        *,
        ticket: Any = None,
        catalogue: Any = None,
    ) -> tuple[Any, Any]:
        """As `Live.act`. The decision is in the journal when it returns."""
        self._check_can_act(episode)
        names, arguments = self._journal.names(ticket, episode), (observation, action_mask, catalogue)
        # Retries are rare, and each call into SQLite hands Python's lock to the learner. So it looks for one last.
        try:
            action = self._decide(names, *arguments)
        except ValueError:
            if not (earlier := self._journal.earlier(names, *arguments)):  # Another policy may have answered it.
                raise
            return earlier.action, ticket
        if action:
            return self._form.answer(action, observation), names.ticket if ticket is None else ticket
        if earlier := self._journal.earlier(names, *arguments):
            return earlier.action, ticket
        return self.act(observation, episode, action_mask, ticket=ticket, catalogue=catalogue)  # It was just pruned.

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
        """As `Live.observe`, for any of the journal's tickets."""
        self._check_open()
        self._raise_failure()
        outcome = reward, next_observation, terminated, truncated, next_action_mask
        self._journal.observe(ticket, *outcome, next_catalogue=next_catalogue)
        self._hand_over_due()

    def to_log(self) -> Log:
        """The journal's latest observed steps."""
        with Journal(self._journal) as journal, journal.file.transaction(writes=False):  # `act` need not wait for it.
            if not (latest := journal.file.read(_LATEST, [self._log_capacity or USUAL_STEPS])):
                raise ValueError(NO_LOG)
            ids, sizes = np.transpose(latest)
            ids = ids if self._log_capacity else ids[np.cumsum(sizes) <= USUAL_BYTES]
            log = Log.trusted(*read_decisions(journal, np.sort(ids), journal.form(self._form_id)))
        self.on_log(log)
        return log

    @property
    def pending(self) -> int:
        """The journal's tickets that wait for `observe`."""
        return self._journal.pending

    def close(self) -> None:
        self._stop.set()
        if self._follower.is_alive():
            self._follower.join()
        try:
            super().close()
        finally:
            with suppress(OSError):  # Then `prune` only waits for this loop a while longer.
                self._ledger.withdraw()
            self._journal.close()

    def catch_up(self) -> None:
        with suppress(OSError):  # The agent may be saved to another disk than the one that is failing.
            self._hand_over_due()
        super().catch_up()

    def _open_ledger(self, max_pending: int, log_capacity: int | None) -> Backlog:
        self._log_capacity = log_capacity
        self._internals = Internals(self._inference.policy, self._explorer.first_carry)
        self._has_carry = bool(tf.nest.flatten(self._explorer.first_carry))
        return Backlog(self._journal, self._form_id, self._internals, self._marks, self._source, max_pending)

    def _decide(self, names: Names, observation: Any, action_mask: Any, catalogue: Any) -> str | None:
        """The action as it was written, or None if the ticket is taken."""
        request = self._form.read(observation, action_mask, catalogue)
        self._check_mask(request.legal)
        version, (steps, before) = self._learnt_steps, self._carry(names)
        actions, sample, *logs, carry = self._explorer.act(request.observation, request.legal, steps, before)
        log_propensity, log_sample_prob = (x.item() if self._explorer.knows_propensities else math.nan for x in logs)
        is_written = self._journal.decide(
            names,
            request,
            model=self._model,
            version=version,
            form=self._form_id,
            action=(action := self._form.pack_action(actions, request.offers)),
            propensity=math.exp(np.clip(log_propensity, *self._log_bounds)),  # SQLite keeps NaN as NULL.
            internals=self._internals.pack(before[0], carry, sample, log_sample_prob),
        )
        return action if is_written else None

    def _carry(self, names: Names) -> tuple[int, Any]:
        """The steps of the episode so far, and what the policy carries over from the last of them."""
        if not (self._has_carry and (last := self._journal.last_step(names))):
            return 0, self._explorer.first_carry
        if self._form.shares_internals(self._journal.form(last.form)):
            return last.step + 1, self._internals.unpack([last.internals])["carry"]
        if self._inference.policy.torso.memory:
            raise foreign_episode(names.episode)
        return 0, self._explorer.first_carry

    def _follow(self) -> None:
        """For the rewards that other processes write, and those that come by default."""
        while not self._stop.wait(_PAUSE) and not self._failure:
            try:
                with suppress(OSError):  # `act` reports a full disk, and this goes on once there is room.
                    self._journal.settle_overdue()
                    self._hand_over_due()
                    with self._handing_over:
                        self._ledger.announce()
            except Exception as error:
                self._failure = error

    def _give_up_held(self) -> None:
        """They stay unmarked, so the next loop takes them up."""

    def _hand_over_all(self) -> None:
        with suppress(OSError):  # What cannot be read now stays unmarked, for the next loop.
            self._journal.settle_overdue()
            self._ledger.look()
            while (due := self._take_due()) is not None:
                self._due.put(due)
        super()._hand_over_all()

    def _hand_over_due(self) -> None:
        with self._handing_over:
            if not self._closed:
                self._ledger.look()
        super()._hand_over_due()

    def _take_due(self) -> np.ndarray | None:
        while (due := super()._take_due()) is None and not self._failure and self._ledger.read_more():
            pass
        return due

    def _learn(self, records: np.ndarray) -> None:
        with self._updating:
            super()._learn(records)
            self._marks.add(self._journal.id, spans_of(records))
