"""The journal by itself: what it keeps, what it refuses, and the logs that are read from it."""

import dataclasses
import datetime
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from journals import CHOICE, NUMBER, Writer, cells

import tfagents_lite as rl
from tfagents_lite.core.column import Column
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.journal.file import FORMAT_VERSION
from tfagents_lite.journal.marks import END, Marks

TESTS = Path(__file__).parents[1]
WRITER = """
import itertools, sys
sys.modules.update(tensorflow=None, pandas=None)
from journals import Writer
print(flush=True), input()
writer = Writer(sys.argv[1])
for number in itertools.count():
    writer.act([number], ticket := f"{sys.argv[2]} {number}")
    print("act", ticket, flush=True)
    writer.observe(ticket, number, terminated=True)
    print("observe", ticket, flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's 100%? #1.db"


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock on by some seconds."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def test_writers_that_create_the_file_at_once_and_are_killed_lose_nothing(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options = pipes | {"env": os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name], **options) for name in "abc"]
    try:
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            print(file=writer.stdin, flush=True)
        lines = [writer.stdout.readline() for writer in writers for _ in range(100)]
        assert len(rl.Log.from_journal(path, pending="drop")) >= 150
        assert {x.stat().st_mode & 0o777 for x in path.parent.iterdir()} == {0o600}
        assert len(list(path.parent.iterdir())) == 3
    finally:
        for writer in writers:
            writer.kill()
    lines += [line for writer in writers for line in writer.stdout]
    assert [writer.wait() for writer in writers] == [-signal.SIGKILL] * 3
    kept = dict(cells(path, "SELECT ticket, reward FROM decisions LEFT JOIN rewards ON decision = id"))
    for verb, name, number in (line.split() for line in lines if line.endswith("\n")):
        assert kept[f"{name} {number}"] == int(number) or verb == "act"
    assert rl.Journal(path).pending == list(kept.values()).count(None) <= 3
    assert cells(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_forked_child_writes_on_after_its_parent_has_closed(path):
    writer, context = Writer(path), multiprocessing.get_context("fork")
    closed = context.Event()
    child = context.Process(target=lambda: (closed.wait(), writer.play([1, 2])))
    child.start()
    writer.act([9], "parent")
    writer.journal.close()
    closed.set()
    child.join()
    assert cells(path, "SELECT ticket FROM decisions ORDER BY id") == [("parent",), ("0",), ("1",)]


def test_a_full_disk_is_named_and_the_call_can_be_made_again(path):
    writer = Writer(path, EnvSpaces(Box(0, 1, (5000,)), CHOICE))
    writer.act(big := np.zeros(5000), "first")
    writer.journal.file.read("PRAGMA max_page_count = 1")
    calls = [lambda: writer.act(big, "second"), lambda: writer.observe("first", 1.0, big)]
    for call in calls:
        with pytest.raises(OSError, match=r"disk of the journal .* is full.*can be made again"):
            call()
    assert cells(path, "SELECT count(*), (SELECT count(*) FROM rewards) FROM decisions") == [(1, 0)]
    writer.journal.file.read("PRAGMA max_page_count = 1000000")
    for call in calls:
        call()
    assert writer.journal.pending == 1 and rl.Log.from_journal(path).rewards.tolist() == [1.0]


def test_of_threads_that_race_for_a_ticket_all_get_one_action_and_one_reward_counts(path):
    writers = [Writer(path) for _ in range(4)]

    def race(which):
        actions = [writers[which].act([number], number, action=which % 2)[0] for number in range(50)]
        for number in range(50):
            writers[which].observe(number, 0.1, terminated=True)
        return actions

    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(race, range(4)))
    assert actions == [rl.Log.from_journal(path).actions.tolist()] * 4
    numbers = cells(path, "SELECT previous, number FROM rewards ORDER BY number")
    assert [previous for previous, _ in numbers] == [0, *(number for _, number in numbers[:-1])]


def test_tickets_stay_text_and_a_conflict_is_refused_by_name(path):
    writer, tickets = Writer(path), ["007", 7, "7.0", "'; DROP TABLE rewards; --", "a\0b", "a", "é"]
    for number, ticket in enumerate(tickets):
        writer.act([number], ticket)
        rl.Journal(path).observe(str(ticket), number, [1.0])
    assert rl.Log.from_journal(path).rewards.tolist() == list(range(7))
    writer.observe(7, np.float32(1), [1.0])
    for arguments, message in [
        ((7, 2.0, [1.0]), "ticket 7 has already been observed, with the reward 1, so it cannot take 2"),
        ((7, 1.0, [2.0]), "another ending or next observation"),
        (("07", 1.0, [1.0]), "'07' is unknown"),
        (("x" * 257, 1.0, [1.0]), "from 1 to 256 characters"),
        ((7, np.nan, [1.0]), "reward"),
        ((7, 1.0), "needs next_observation"),
    ]:
        with pytest.raises(ValueError, match=message):
            writer.observe(*arguments)
    with pytest.raises(TypeError, match="ticket must be text"):
        writer.observe(7.0, 1.0, [1.0])
    for other in ({"observation": [5]}, {"observation": [1], "episode": "other"}):
        with pytest.raises(ValueError, match="'7' was already given"):
            writer.act(ticket=7, **other)


def test_files_that_are_no_journal_of_these_spaces_are_refused_and_left_alone(path, tmp_path):
    Writer(path).journal.close()
    for other, message in [
        ({"env_spaces": EnvSpaces(NUMBER, Discrete(3))}, "action.n is 3, not 2"),
        ({"env_spaces": EnvSpaces(Box(0, 1, (1,), np.float64), CHOICE)}, "dtypes differ"),
        ({"masked": True}, "no action masks"),
    ]:
        with pytest.raises(ValueError, match=f"is for other spaces: .*{message}"):
            Writer(path, **other)
    cells(path, "PRAGMA user_version = 2")
    cells(tmp_path / "shop.db", "CREATE TABLE orders (id)")
    (tmp_path / "log.csv").write_text("a,b\n" * 100)
    for name, message in [(path.name, "format version 2"), ("shop.db", "not a journal"), ("log.csv", "not a journal")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=message):
            rl.Journal(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(FileNotFoundError):
        rl.Log.from_journal(tmp_path / "missing.db")
    writer = Writer(tmp_path / "missing.db")
    os.remove(writer.journal)
    with pytest.raises(FileNotFoundError, match="moved or deleted"):
        writer.act([1])


def test_silence_counts_as_the_default_reward_and_a_later_one_is_refused(path, wait):
    writer = Writer(rl.Journal(path, default_reward=-1, default_after=datetime.timedelta(hours=1)))
    writer.act([1], "first", "visit"), writer.act([2], "second", "visit"), writer.act([3], "alone")
    wait(3000)
    writer.act([4], "recent")
    wait(601)
    for _ in ("before the default is written", "and after"):
        with pytest.raises(ValueError, match=r"'alone' comes too late.*default reward, -1"):
            writer.observe("alone", 5.0, terminated=True)
        log = rl.Log.from_journal(path)
    writer.observe("alone", -1, terminated=True)
    assert log.rewards.tolist() == [-1] * 3 and log.terminated.tolist() == [False, True, True]
    assert log.next_observations[0] == 2 and log.episodes.tolist() == [0, 0, 1] and writer.journal.pending == 1
    rl.Journal(path, default_reward=0, default_after=np.inf)
    wait(1e6)
    assert writer.journal.pending == 1 == writer.journal.settle(0.5, older_than=60)
    with pytest.raises(ValueError, match="go together"):
        rl.Journal(path, default_reward=0)


def test_pruning_keeps_pending_tickets_and_parts_go_by_the_decisions_time(path, wait):
    writer = Writer(path).play([1, None, 2] + [0] * 1500)
    wait(100)
    middle = time.time()
    writer.observe(writer.act([9])[1], 9, terminated=True)
    assert rl.Log.from_journal(path, since=datetime.datetime.fromtimestamp(middle - 1)).rewards.tolist() == [9]
    assert len(rl.Log.from_journal(path, until=middle)) == 1502 == writer.journal.prune(older_than=50)
    writer.observe(1, 3, terminated=True)
    assert rl.Log.from_journal(path).rewards.tolist() == [3, 9]
    with pytest.raises(ValueError, match="or was pruned"):
        writer.observe(0, 1, terminated=True)


def late_clicks(path, wait, click_delay, other_delay, count=600):
    """A delay is in requests, and with None that kind of reward never comes."""
    writer, random, due = Writer(path), np.random.default_rng(0), {}
    for number, click in enumerate(random.random(count) < 0.3):
        writer.act([number], number)
        if (delay := click_delay if click else other_delay) is not None:
            due.setdefault(number + random.integers(delay // 2, delay + 1), []).append((number, click))
        for answer in due.get(number, ()):
            wait(1)
            writer.observe(*answer, terminated=True)
        wait(1)
    return writer.journal


def test_a_tail_of_pending_tickets_needs_no_argument(path, wait, recwarn):
    pending, log = late_clicks(path, wait, 100, 100).pending, rl.Log.from_journal(path)
    assert len(log) == 600 - pending < 550 and log.dropped is None and not recwarn
    assert (np.diff(log.observations[:, 0]) > 0).all() and (np.diff(log.times) > 0).all()


def test_where_clicks_come_sooner_the_log_ends_before_the_first_pending_ticket(path, wait):
    late_clicks(path, wait, 2, 100)
    with pytest.warns(UserWarning, match="Some rewards come sooner"):
        log = rl.Log.from_journal(path)
    assert log.observations[:, 0].tolist() == list(range(len(log))) and len(log) >= 500


def test_clicks_alone_are_refused(path, wait):
    journal = late_clicks(path, wait, 2, None)
    with pytest.raises(ValueError, match=r"no reward is 0.*default_reward=0"):
        rl.Log.from_journal(path)
    assert rl.Log.from_journal(path, pending="drop").rewards.mean() == 1
    journal.settle(0, older_than=10)
    assert rl.Log.from_journal(path, until=time.time() - 10).rewards.mean() == pytest.approx(0.3, abs=0.06)


def test_a_few_lost_rewards_widen_an_estimate_and_many_are_refused(path, tmp_path):
    Writer(path).play([None, 0, 1, 0, 0, 1, 1, 0, 1, 0] * 20)
    assert rl.Log.from_journal(path).dropped.unrewarded == pytest.approx(0.1)
    Writer(tmp_path / "half.db").play([None, 0, None, 1] * 50)
    with pytest.raises(ValueError, match="50% of the journal's older decisions have no reward"):
        rl.Log.from_journal(tmp_path / "half.db")


def test_versions_that_number_their_labels_differently_make_one_log(path):
    first = Columns([Column("shop", ["007", "7"]), Column("items", [0, 1])], [Column("offer", ["a", "b"])], "episode")
    state = [Column("shop", ["7", "new"], fallback="new"), Column("items", whole=True, high=5)]
    second = dataclasses.replace(first, state=state, action=[Column("offer", ["c", "a"])])
    rows = [(first, "007", 1, 1), (first, "7", 0, 0), (second, "7", 4, 0), (second, "unheard of", 2.5, 1)]
    for columns, shop, items, action in rows:
        writer = Writer(path, columns=columns)
        writer.observe(writer.act({"Shop": shop, "items": items}, action=action)[1], 1, terminated=True)
    frame = rl.Log.from_journal(path).to_frame()
    assert frame["shop"].tolist() == ["007", "7", "7", "unheard of"] and frame["items"].tolist() == [1, 0, 4, 2.5]
    assert frame["offer"].tolist() == list("baca") and frame["propensity"].tolist() == [0.5] * 4
    with pytest.raises(ValueError, match="its state columns are"):
        Writer(path, columns=dataclasses.replace(first, state=first.state[:1]))


def test_lists_masks_and_interleaved_episodes_come_back_as_they_went_in(path):
    space = Dict(hour=Discrete(24), jobs=Sequence(Box(0, 9, (2,)), stack=True))
    writer = Writer(path, EnvSpaces(space, Discrete(12)), masked=True)
    seen = [{"hour": hour, "jobs": np.full((hour % 3, 2), hour, np.float32)} for hour in range(6)]
    for hour in range(4):
        writer.act(seen[hour], hour, ("customer", hour % 2), action=hour, action_mask=np.arange(12) == hour)
    for hour in (3, 0, 2, 1):
        writer.observe(hour, hour, seen[hour + 2], terminated=hour == 2, truncated=hour == 3)
    log = rl.Log.from_journal(path)
    assert log.observations["hour"].tolist() == log.actions.tolist() == log.times.tolist() == [0, 2, 1, 3]
    assert log.episodes.tolist() == [0, 0, 1, 1] and log.batch("masks").argmax(1).tolist() == [0, 2, 1, 3]
    assert log.batch("next_masks").argmax(1)[::2].tolist() == [2, 3]
    assert [x.tolist() for x in log.next_observations["jobs"]] == [seen[i]["jobs"].tolist() for i in (2, 4, 3, 5)]


def test_marks_agree_with_a_set():
    marks, known, random = Marks(), set(), np.random.default_rng(0)
    every = np.stack([np.arange(60), np.arange(1, 61)], axis=1)
    for _ in range(12):
        marks.add("journal", every[chosen := random.integers(60, size=5)])
        known |= set(chosen + 1)
        assert set(every[marks.cover("journal", every), 1]) == known
        unknown = {n for after, last in marks.gaps("journal") for n in range(after + 1, min(last, 60) + 1)}
        assert unknown == set(range(1, 61)) - known
    marks.add("journal", every)
    assert marks.gaps("journal") == [[60, END]] and not marks.cover("another", every).any()


def test_the_pinned_journals_open_whole(tmp_path):
    """The fixtures are never written again: a new format gets new ones."""
    folder = shutil.copytree(TESTS / "fixtures" / f"journal-{FORMAT_VERSION}", tmp_path / "copy")
    for path in (folder / "arrays.db", folder / "catalogue.db"):
        expected = json.loads(path.with_suffix(".json").read_text())
        assert rl.Journal(path).pending == 1
        rl.Journal(path).observe("007", 0.5, terminated=True)
        assert json.loads(rl.Log.from_journal(path).to_frame().to_json(orient="records")) == expected
