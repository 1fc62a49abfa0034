"""`Journal`: writes decisions and rewards. Most writes are one statement, and so hold no lock while Python runs."""

import datetime
import json
import math
import os
import secrets
import time
import warnings
from typing import Any, NamedTuple, Self

import numpy as np

from tfagents_lite import checks
from tfagents_lite.journal.file import File
from tfagents_lite.journal.form import Form, Items, Request
from tfagents_lite.journal.marks import END
from tfagents_lite.reading.outcome import NEEDS_NEXT_MASK, as_text, read_outcome, reused_episode, taken_ticket

SILENCE = 3600.0
"""The seconds after which a loop that has given no sign of life counts as closed."""
_AT_ONCE = 1000
"""Rows in one transaction of a long job, so that `act` gets its turns."""

NEXT_STEP = "n.id = (SELECT min(id) FROM decisions WHERE episode = d.episode AND id > d.id) AND n.follows = d.id"
"""Joins a decision `d` to the next one of its episode, `n`."""
_LAST_STEP = """
    SELECT id, first, step, form, model, version, internals FROM decisions d
    WHERE id = (SELECT max(id) FROM decisions WHERE episode = :episode)
    AND NOT EXISTS (SELECT 1 FROM rewards WHERE decision = d.id AND (terminated OR truncated))"""
_EARLIER = """
    SELECT form, version, action, inputs, mask, CASE WHEN named THEN episode END FROM decisions WHERE ticket = ?"""
_HAS_CATALOGUE = "(:catalogue IS NULL OR EXISTS (SELECT 1 FROM catalogues WHERE hash = :catalogue))"
_DECIDE = f"""
    INSERT INTO decisions (ticket, time, model, version, form, episode, named, step, first, follows,
        action, propensity, catalogue, mask, internals, inputs)
    SELECT :ticket, :time, :model, :version, :form, :episode, :named, coalesce(last.step + 1, 0),
        coalesce(last.first, last.id), last.id, :action, :propensity, :catalogue, :mask, :internals, :inputs
    FROM (SELECT 1) LEFT JOIN ({_LAST_STEP}) last WHERE {_HAS_CATALOGUE} ON CONFLICT (ticket) DO NOTHING"""
# A reward's number is its time in microseconds. So one that is written after a backup was restored, or after a power
# cut, does not get the number of a lost one, which an agent may have marked as learnt.
_REWARD = """
    INSERT INTO rewards (number, previous, decision, time, reward, is_default, terminated, truncated,
        next_catalogue, next_mask, next_inputs)
    SELECT max(seq + 1, CAST(:time * 1e6 AS INTEGER)), seq, d.id, :time, :reward, {}
    WHERE d.id = :id AND name = 'rewards' AND NOT EXISTS (SELECT 1 FROM rewards WHERE decision = d.id)"""
_OBSERVE = _REWARD.format(
    f"0, :terminated, :truncated, :catalogue, :mask, :inputs FROM sqlite_sequence JOIN decisions d ON {_HAS_CATALOGUE}"
)
_DEFAULT = _REWARD.format(
    f"""1, n.id IS NULL, 0, n.catalogue, n.mask, n.inputs
    FROM sqlite_sequence, decisions d LEFT JOIN decisions n ON d.named AND {NEXT_STEP}"""
)
_FIND = f"""
    SELECT d.id, d.form, d.catalogue, d.episode, d.named, EXISTS (SELECT 1 FROM decisions n WHERE {NEXT_STEP}),
        default_reward, d.time + default_after, is_default, reward, terminated, truncated, next_mask, next_inputs
    FROM journal, decisions d LEFT JOIN rewards ON decision = d.id WHERE ticket = ?"""
_PRUNABLE = """
    SELECT d.id, number > coalesce((SELECT min(learnt) FROM loops WHERE time > :alive), :end), catalogue, next_catalogue
    FROM decisions d JOIN rewards ON decision = d.id
    WHERE d.id > :after AND d.id <= :after + :count AND d.time <= :before"""
_FORGET_CATALOGUES = """
    DELETE FROM catalogues WHERE hash IN (SELECT value FROM json_each(?))
    AND NOT EXISTS (SELECT 1 FROM decisions WHERE catalogue = hash)
    AND NOT EXISTS (SELECT 1 FROM rewards WHERE next_catalogue = hash)"""


class Names(NamedTuple):
    ticket: str
    episode: str
    named: bool


class Earlier(NamedTuple):
    action: Any
    version: int | None


class LastStep(NamedTuple):
    step: int
    form: int
    model: str
    version: int | None
    internals: bytes | None


class Journal:
    """A file of decisions and their rewards, which any number of threads and processes may share.

    Args:
        path: it is made if it does not exist.
        default_reward: what a ticket earns that has no answer after `default_after`. Both are kept in the file, and
            so hold for all who use it, until they are given again.
        default_after: seconds, or a `timedelta`. Infinity takes the rule back.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, default_reward: float | None = None, default_after: Any = None
    ) -> None:
        if (default_reward is None) != (default_after is None):
            raise ValueError("default_reward and default_after go together: what silence is worth, and after how long.")
        rule = default_after is not None and (
            _reward("default_reward", default_reward),
            _age(default_after, "default_after"),
        )
        self.file = File(path)
        self.id: str = self.file.read("SELECT id FROM journal")[0][0]
        self._forms: dict[int, Form] = {}
        self._unnamed = secrets.token_hex(8)
        """In the place of a name: this writer's steps that have none may follow each other."""
        if rule:
            self.file.write("UPDATE journal SET default_reward = ?, default_after = ?", rule)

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
        """Writes what an action led to, as `online` does. The same again is harmless, and anything else is refused."""
        if not (found := self.file.read(_FIND, [as_text("ticket", ticket)])):
            raise ValueError(f"The ticket {ticket!r} is unknown to the journal {self.file.path}, or was pruned.")
        decision, form_id, catalogue, episode, named, has_next, *answer = found[0]
        default, deadline, is_default, earned, *sequel = answer
        form, now = self.form(form_id), time.time()
        arguments = reward, next_observation, terminated, truncated, next_action_mask
        if next_observation is None:
            seen, offers, items = None, None, None
        elif catalogue and form.columns and next_catalogue is None:
            seen, offers = form.columns.observe(next_observation, form.stored_offer(catalogue)[0])
            items = Items(catalogue, "")  # The journal has its text.
        else:
            seen, offers, items = form.observe(next_observation, next_catalogue)
        reward, terminated, truncated, successor = read_outcome(
            form.reader, reward, seen, terminated, truncated, next_action_mask
        )
        mask = form.pack_mask(successor.get("next_mask", ()))
        inputs = form.pack_inputs(next_observation, successor["next_observation"], offers, items) if successor else None
        if is_default or (earned is None and deadline is not None and deadline <= now):
            if np.float32(reward) != np.float32(default := earned if is_default else default):
                raise ValueError(
                    f"The reward {reward:g} for the ticket {ticket!r} comes too late: the ticket counts as the default "
                    f"reward, {default:g}. If this happens often, give rl.Journal a longer default_after."
                )
        elif earned is not None:
            problem = f"The ticket {ticket!r} has already been observed, with the reward {earned:g}"
            if np.float32(reward) != np.float32(earned):
                raise ValueError(f"{problem}, so it cannot take {reward:g}.")
            if not (terminated and sequel[0]) and sequel != [terminated, truncated, mask, inputs]:
                raise ValueError(f"{problem}, but with another ending or next observation.")
        if earned is not None:
            return
        if form.traits.get("needs_next_mask") and mask is None and not terminated and (truncated or not named):
            raise ValueError(NEEDS_NEXT_MASK)
        if form.traits.get("memory") and has_next and (terminated or truncated):
            raise reused_episode(episode)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        if not self._insert(_OBSERVE, outcome | {"id": decision, "mask": mask, "inputs": inputs}, items):
            self.observe(ticket, *arguments, next_catalogue=next_catalogue)  # Another writer was quicker, so compare.

    @property
    def pending(self) -> int:
        """The tickets that wait for `observe`."""
        return self.file.read(
            "SELECT count(*) FROM pending, journal WHERE time > ? - coalesce(default_after, 9e999)", [time.time()]
        )[0][0]

    def settle(self, reward: float, older_than: Any) -> int:
        """Gives this reward to each pending ticket of that age, in seconds or as a `timedelta`. Returns how many."""
        reward, before, settled = _reward("reward", reward), time.time() - _age(older_than), 0
        while overdue := self.file.read("SELECT decision FROM pending WHERE time <= ? LIMIT ?", [before, _AT_ONCE]):
            with self.file.transaction():
                values = {"time": time.time(), "reward": reward}
                settled += sum(self.file.write(_DEFAULT, values | {"id": decision}) for (decision,) in overdue)
            _let_others_write(len(overdue) == _AT_ONCE)
        return settled

    def prune(self, older_than: Any) -> int:
        """Deletes the answered decisions of that age, in seconds or as a `timedelta`. Returns how many.

        Pending tickets stay, and so do rewards that an open loop has yet to learn.
        """
        file, now = self.file, time.time()
        values = {"before": now - _age(older_than), "alive": now - SILENCE, "end": END, "count": _AT_ONCE}
        self.settle_overdue()
        last, pruned, kept = file.read("SELECT max(id) FROM decisions WHERE time <= :before", values)[0][0], 0, 0
        after = 0
        while last and (
            first := file.read("SELECT min(id) FROM decisions WHERE id > ? AND id <= ?", [after, last])[0][0]
        ):
            with file.transaction():
                found = file.read(_PRUNABLE, values | {"after": first - 1})
                ids = [json.dumps([decision for decision, is_needed, *_ in found if not is_needed])]
                file.write("DELETE FROM rewards WHERE decision IN (SELECT value FROM json_each(?))", ids)
                pruned += file.write("DELETE FROM decisions WHERE id IN (SELECT value FROM json_each(?))", ids)
                file.write(_FORGET_CATALOGUES, [json.dumps([name for row in found for name in row[2:] if name])])
            after, kept = first - 1 + _AT_ONCE, kept + sum(is_needed for _, is_needed, *_ in found)
            _let_others_write(after < last)
        if kept:
            warnings.warn(
                f"{kept:,} old decisions were kept, as an open loop has yet to learn from them.", stacklevel=2
            )
        return pruned

    def close(self) -> None:
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __fspath__(self) -> str:
        """So that it can stand wherever its path can."""
        return str(self.file.path)

    # What `online`, `Client` and `Log` ask of a journal

    def register(self, form: Form) -> int:
        """The id under which a policy writes its decisions. It refuses one of other spaces."""
        text = json.dumps(form.to_json(), sort_keys=True)
        with self.file.transaction():
            first = self.file.read("SELECT min(id) FROM forms")[0][0]
            if first and (found := self.form(first).difference(form)):
                raise ValueError(f"The journal {self.file.path} is for other spaces: {found}. Start a new journal.")
            self.file.write("INSERT INTO forms (description) VALUES (?) ON CONFLICT DO NOTHING", [text])
            return self.file.read("SELECT id FROM forms WHERE description = ?", [text])[0][0]

    def form(self, form_id: int) -> Form:
        if form_id not in self._forms:
            text = self.file.read("SELECT description FROM forms WHERE id = ?", [form_id])[0][0]
            self._forms[form_id] = Form.from_json(json.loads(text), self.catalogue)
        return self._forms[form_id]

    def catalogue(self, hash: str) -> str:
        for (text,) in self.file.read("SELECT items FROM catalogues WHERE hash = ?", [hash]):
            return text
        raise ValueError("Its catalogue has been pruned.")

    def names(self, ticket: Any, episode: Any) -> Names:
        # Tickets that begin with the time are neighbours in their index, so a large file is as quick as a small one.
        text = f"{time.time_ns() // 1000:x}-{secrets.token_hex(6)}" if ticket is None else as_text("ticket", ticket)
        return Names(text, self._unnamed if episode is None else as_text("episode", episode), episode is not None)

    def earlier(self, names: Names, given: Any, action_mask: Any, catalogue: Any) -> Earlier | None:
        """What a retried request was answered before. It is read as it was then, whatever has been released since."""
        for form_id, version, action, *known in self.file.read(_EARLIER, [names.ticket]):
            request = (form := self.form(form_id)).read(given, action_mask, catalogue)
            if known != [request.inputs, request.mask, names.episode if names.named else None]:
                raise taken_ticket(names.ticket)
            return Earlier(form.answer(action, given), version)
        return None

    def last_step(self, names: Names) -> LastStep | None:
        """Of an episode that is under way."""
        return next((LastStep(*row[2:]) for row in self.file.read(_LAST_STEP, {"episode": names.episode})), None)

    def decide(self, names: Names, request: Request, **decision: Any) -> bool:
        """Writes a decision. Returns False if another writer has taken its ticket."""
        values = names._asdict() | decision | {"inputs": request.inputs, "mask": request.mask}
        return self._insert(_DECIDE, values, request.items)

    def has_rewards_before(self, moment: float, spans: list[list[int]]) -> bool:
        """Whether a reward in one of these spans is for a decision from before that time."""
        query = (
            "SELECT 1 FROM rewards JOIN decisions d ON d.id = decision WHERE number > ? AND number <= ? AND d.time < ?"
        )
        return any(self.file.read(f"{query} LIMIT 1", [*span, moment]) for span in spans)

    def settle_overdue(self) -> None:
        reward, seconds = self.file.read("SELECT default_reward, default_after FROM journal")[0]
        if seconds is not None:
            self.settle(reward, seconds)

    def _insert(self, sql: str, values: dict[str, Any], items: Items | None) -> bool:
        """Writes a row, unless another writer has, together with the catalogue that it names."""
        values |= {"time": time.time(), "catalogue": items and items.hash}
        if (is_written := bool(self.file.write(sql, values))) or not items:
            return is_written
        with self.file.transaction():  # The catalogue is new, most likely.
            self.file.write("INSERT INTO catalogues VALUES (?, ?) ON CONFLICT DO NOTHING", items)
            if not (is_written := bool(self.file.write(sql, values))):
                self.file.write(_FORGET_CATALOGUES, [json.dumps([items.hash])])
        return is_written


_reward = checks.number(-3e38, 3e38)


def _age(value: Any, name: str = "older_than") -> float:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    return math.inf if seconds == math.inf else checks.number(0)(f"{name}, in seconds or as a timedelta,", seconds)


def _let_others_write(has_more: bool) -> None:
    if has_more:
        time.sleep(0.002)
