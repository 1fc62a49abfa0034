"""A journal as a live loop's ledger: it reads the rewards that the agent has not learnt from, whoever wrote them."""

import secrets
import time
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.journal import steps as stored
from tfagents_lite.journal.form import Form
from tfagents_lite.journal.journal import SILENCE, Journal
from tfagents_lite.journal.marks import END, Marks
from tfagents_lite.models.policy import Policy
from tfagents_lite.sources.live.ledger import Ledger
from tfagents_lite.sources.live.source import LiveSource

_AT_ONCE = 256
_ENOUGH_TO_TELL = 50
"""So many rewards that are all the same, and not 0, suggest that only successes are reported."""
_UNANSWERED = """
    SELECT 1 FROM decisions d WHERE id > ? AND id < ? AND NOT EXISTS (SELECT 1 FROM rewards WHERE decision = d.id)
    LIMIT 1"""


class Internals:
    """What only the agent that acted knows of a decision: its memory before and after, its sample, and its noise."""

    def __init__(self, policy: Policy, first_carry: Any) -> None:
        parts = {"state": first_carry[0], "carry": first_carry, "sample": policy.codec.sample_specs(1)}
        self._parts = parts | {"log_sample_prob": np.zeros(1, np.float32)}
        leaves = tf.nest.flatten(self._parts)
        self._record = np.dtype([("", tf.as_dtype(x.dtype).as_numpy_dtype, tuple(x.shape[1:])) for x in leaves])

    def pack(self, state: Any, carry: Any, sample: Any, log_sample_prob: Any) -> bytes:
        parts = {"state": state, "carry": carry, "sample": sample, "log_sample_prob": np.float32(log_sample_prob)}
        return b"".join(leaf.tobytes() for leaf in tf.nest.flatten(parts))

    def unpack(self, cells: list[Any]) -> dict[str, Any]:
        records = np.frombuffer(b"".join(cells), self._record)
        return tf.nest.pack_sequence_as(self._parts, [records[name].copy() for name in self._record.names or ()])


class Backlog(Ledger):
    """Pending tickets are only in the file. A step is in memory from when its reward is read until its update.

    Args:
        max_held: the most answered steps that may wait for the next mask.
    """

    def __init__(
        self,
        journal: Journal,
        form_id: int,
        internals: Internals,
        marks: Marks,
        source: LiveSource,
        max_held: int,
    ) -> None:
        super().__init__(source.layout, source.rollout_size, max_held, 1)
        self._journal, self._file, self._internals, self._marks = journal, journal.file, internals, marks
        self._learner = source.trainer.learner
        self._form: Form = journal.form(form_id)
        self._unread = marks.gaps(journal.id)
        self._frontier = self._last_reward = 0
        self._last_decision = self._file.read("SELECT coalesce(max(id), 0) FROM decisions")[0][0]
        self._id, self._announced = secrets.token_hex(8), (-1, 0.0)
        self._first_rewards: list[float] = []
        self.has_begun = self._unread != [[0, END]]
        """An agent that is new to a journal does not miss what was pruned before it came."""

    def look(self) -> None:
        """Notes what has been written since. `read_more` stops there, however fast others write."""
        self._last_reward = self._file.read("SELECT seq FROM sqlite_sequence WHERE name = 'rewards'")[0][0]
        if self._form.traits["needs_next_mask"]:
            for decision, follows in self._file.read(
                "SELECT id, follows FROM decisions WHERE id > ?", [self._last_decision]
            ):
                if follows in self.held and (steps := stored.select(self._file, "d.id = ?", [follows])):
                    del self.held[follows]
                    self._take(steps)
                self._last_decision = decision

    def read_more(self) -> bool:
        """Returns False if there was nothing."""
        after, until = self._unread[0]
        if after >= (until := min(until, self._last_reward)):
            return False
        steps = stored.select(
            self._file, "number > ? AND number <= ? ORDER BY number LIMIT ?", [after, until, _AT_ONCE]
        )
        reached = steps[-1].number if len(steps) == _AT_ONCE else until
        # First, so that an interruption leaves steps for the next loop, and never has them read twice.
        self._unread[0][0] = reached
        if reached == self._unread[0][1] != END:
            del self._unread[0]
        ends, starts = [after, *(x.number for x in steps)], [*(x.previous for x in steps), reached]
        if pruned := [(end, start) for end, start in zip(ends, starts, strict=True) if end < start]:
            self._pass_over_pruned(pruned)
        if steps:
            self._take(steps)
            self.observed += len(steps)
            self._check_for_silence(steps)
        return True

    def stop_reading(self) -> None:
        self._unread = [[END, END]]

    def announce(self) -> None:
        """Tells `prune` how far this loop has come, and that it is alive."""
        learnt = min([self._unread[0][0], *(int(record["previous"][0]) for _, record in self._answered)])
        if learnt != self._announced[0] or abs(time.time() - self._announced[1]) > SILENCE / 60:
            self._file.write("REPLACE INTO loops VALUES (?, ?, ?)", [self._id, learnt, now := time.time()])
            self._announced = learnt, now

    def withdraw(self) -> None:
        self._file.write("DELETE FROM loops WHERE id = ? OR time < ?", [self._id, time.time() - SILENCE])

    def _has_gaps(self) -> bool:
        oldest = self._answered[0][0]
        first, end = max(self._frontier, oldest - self._batch_size), oldest + self._batch_size
        is_held = self.held and any(ticket in self.held for ticket in range(first + 1, end))
        return bool(is_held or self._file.read(_UNANSWERED, [first, end]))

    def _take(self, steps: list[stored.Step]) -> None:
        try:
            records = self._records(steps)
        except (TypeError, ValueError) as error:
            for step in steps if len(steps) > 1 else ():
                self._take([step])
            if len(steps) == 1:
                self._pass_over(steps[0], str(error))
            return
        for index, step in enumerate(steps):
            is_known = step.terminated or step.next_mask or step.later_mask
            if is_known or not self._form.traits["needs_next_mask"]:
                self._make_ready(step.id, records[index : index + 1])
            elif step.truncated or not step.named:
                self._pass_over(step, "Its reward came without next_action_mask.")
            else:
                self.held[step.id] = records[index : index + 1].copy()
                self._layout.empty_lists(self.held[step.id])  # It will be read again.
        while len(self.held) > self._max_pending:
            self.give_up(oldest := next(iter(self.held.values())))
            self._marks.add(self._journal.id, spans_of(oldest))

    def _records(self, steps: list[stored.Step]) -> np.ndarray:
        layout, batches = self._layout, stored.unpack(steps, self._form)
        records = layout.blank(len(steps))
        layout.put(records, observation=batches["observations"], next_observation=batches["next_observations"])
        layout.put(records, mask=batches.get("masks"), next_mask=batches.get("next_masks"))
        for field in ("previous", "step", "named", "reward", "terminated", "truncated"):
            records[field] = [getattr(x, field) for x in steps]
        records["ticket"], records["episode"], records["arrival"] = np.transpose(
            [(x.id, x.first, x.number) for x in steps]
        )
        own_forms = {x for x in {x.form for x in steps} if self._form.shares_internals(self._journal.form(x))}
        is_own = np.array([x.form in own_forms for x in steps])
        if not is_own.all():
            self._fill_from_actions(records, batches)
        if is_own.any():
            own, part = self._internals.unpack([x.internals for x in steps if x.form in own_forms]), records[is_own]
            layout.put(part, state=own["state"], next_state=own["carry"][0], sample=own["sample"])
            part["log_sample_prob"] = own["log_sample_prob"]
            records[is_own] = part
        if self._learner.on_policy and np.isnan(records["log_sample_prob"]).any():
            raise ValueError("It has no propensity, which an on-policy agent needs.")
        return records

    def _fill_from_actions(self, records: np.ndarray, batches: dict[str, Any]) -> None:
        """For the decisions of a `Client`, or of another agent."""
        policy = self._learner.policy
        if policy.state_size:
            raise ValueError("Another policy made it, so this agent's memory of that step is not known.")
        if self._learner.on_policy and policy.codec.continuous_size:
            raise ValueError("Another policy made it, and an on-policy agent needs a Box action from before clipping.")
        sample = policy.codec.from_env(batches["actions"])
        self._layout.put(records, sample=tf.nest.map_structure(np.asarray, sample))
        records["log_sample_prob"] = np.log(batches["propensities"])

    def _pass_over(self, step: stored.Step, reason: str) -> None:
        self._marks.add(self._journal.id, (step.previous, step.number))
        self.expired += 1
        if self.expired == 1:
            warnings.warn(
                f"This agent cannot learn from decision {step.id} of its journal. {reason} live.expired counts such "
                "decisions. They stay in the journal, for rl.Log.from_journal.",
                stacklevel=2,
            )

    def _pass_over_pruned(self, spans: list[tuple[int, int]]) -> None:
        self._marks.add(self._journal.id, spans)
        if self.has_begun and spans[-1][0]:
            warnings.warn(
                "Some of the journal's rewards were pruned before this agent had learnt from them. Save the agent "
                "more often, or prune only older decisions.",
                stacklevel=2,
            )

    def _check_for_silence(self, steps: list[stored.Step]) -> None:
        if len(rewards := self._first_rewards) >= _ENOUGH_TO_TELL:
            return
        rewards += [x.reward for x in steps]
        if len(rewards) >= _ENOUGH_TO_TELL and len(set(rewards)) == 1 and rewards[0]:
            has_default = self._file.read("SELECT default_after < 9e999 FROM journal")[0][0]
            if not has_default and self._journal.pending > len(rewards):
                warnings.warn(
                    f"Every reward so far is {rewards[0]:g}, and most tickets are pending, which teach nothing. If "
                    "silence means no reward, say so: rl.Journal(path, default_reward=0, default_after=seconds).",
                    stacklevel=2,
                )


def spans_of(records: np.ndarray) -> np.ndarray:
    """Of their rewards, for `Marks`."""
    return np.stack([records["previous"], records["arrival"]], axis=1)
