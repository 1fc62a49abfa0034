"""`online` with a journal: every reward is learnt from once, whoever wrote it and whenever the loop was restarted."""

import shutil
import time

import catalog
import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from journals import CHOICE, NUMBER, Writer, cells

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.sources.live.source import LiveSource


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decisions.db"


@pytest.fixture
def fed(monkeypatch):
    """The records that reach the learner, which then makes no update."""
    records, feed = [], LiveSource.feed
    monkeypatch.setattr(LiveSource, "feed", lambda self, new: (records.extend(new), feed(self, new)))
    internals.intercept_rollouts(monkeypatch, lambda policy, rollout, learn: None)
    return records


def rewards(fed):
    found = sorted(float(record["reward"]) for record in fed)
    fed.clear()
    return found


def eager(name="DQN", **arguments):
    return catalog.small(name, None, run_eagerly=True, **arguments)


def test_a_restart_takes_up_the_tickets_and_learns_what_the_saved_agent_has_not_seen(path, tmp_path, fed):
    agent = eager()
    with agent.online(NUMBER, CHOICE, journal=path, max_pending=2) as live:
        actions = [live.act([number], ticket=f"request {number}")[0] for number in range(40)]
        for number in range(20, 0, -1):
            live.observe(f"request {number}", number, terminated=True)
        agent.save(tmp_path / "agent.keras")
        assert rewards(fed) == list(range(1, 21))
        for number in range(21, 30):
            live.observe(f"request {number}", number, terminated=True)
    rl.Journal(path).observe("request 0", 0, terminated=True)
    fed.clear()
    agent = rl.load(tmp_path / "agent.keras")
    with agent.online(journal=path) as live:
        assert live.pending == 10 and live.expired == 0
        assert [live.act([number], ticket=f"request {number}")[0] for number in range(40)] == actions
        for number in range(25, 40):
            live.observe(f"request {number}", number, terminated=True)
    assert rewards(fed) == [0, *range(21, 40)] and agent.env_steps == 40
    assert live.to_log().actions.tolist() == actions and agent.has_learnt_from(rl.Log.from_journal(path))
    agent.online(journal=path).close()
    assert not fed and cells(path, "SELECT DISTINCT propensity FROM decisions") == [(pytest.approx(0.5),)]


def test_a_fit_on_a_part_of_the_journal_and_online_share_one_mark(path, fed):
    writer = Writer(path).play([None, *range(1, 10)])
    middle = time.time()
    writer.observe(writer.act([10])[1], 10, terminated=True)
    writer.observe(0, 0, terminated=True)
    agent, early = eager("CQL"), rl.Log.from_journal(path, until=middle)
    agent.fit(early, 1, epochs=1, verbose=0)
    assert agent.learnt_rows(early).all() and not agent.has_learnt_from(rl.Log.from_journal(path, since=middle))
    agent.online(journal=path).close()
    assert rewards(fed) == [10]
    writer.observe(writer.act([11])[1], 11, terminated=True)
    log = rl.Log.from_journal(path)
    for unseen in ([11], []):
        assert log.rewards[~agent.learnt_rows(log)].tolist() == unseen
        agent.fit(log, 1, epochs=1, verbose=0)


def test_rewards_of_other_writers_are_learnt_and_are_not_pruned_before_that(path, fed):
    agent, writer = eager("PPO"), Writer(path)
    with agent.online(NUMBER, CHOICE, journal=path) as live:
        writer.observe(writer.act([0], action=1, propensity=0.25)[1], 7, terminated=True)
        with pytest.warns(UserWarning, match="1 old decisions were kept"):
            assert writer.journal.prune(0) == 0
        writer.play(range(internals.rollout_size(live) - 1))
        while not agent.env_steps:  # With no call to the loop.
            time.sleep(0.01)
    assert (fed[0]["reward"], fed[0]["sample0"], np.exp(fed[0]["log_sample_prob"])) == (7, 1, pytest.approx(0.25))
    writer.observe(writer.act([0])[1], 7, terminated=True)
    assert writer.journal.prune(0) == len(rewards(fed)) + 1
    with pytest.warns(UserWarning, match="pruned before this agent had learnt"):
        agent.online(journal=path).close()


def test_rewards_that_follow_a_restored_backup_are_not_taken_for_learnt(path, tmp_path, fed):
    agent = eager()
    Writer(path).play([1]).journal.close()
    shutil.copy(path, tmp_path / "backup.db")
    with agent.online(NUMBER, CHOICE, journal=path) as live:
        live.observe(live.act([0])[1], 2, terminated=True)
    Writer(tmp_path / "backup.db").play([1, 3])
    agent.online(journal=tmp_path / "backup.db").close()
    assert rewards(fed) == [1, 2, 3]


def test_memory_and_masks_go_on_across_a_restart(path, fed):
    agent, masks = eager(memory="gru", memory_units=2, action_mask=True), np.eye(3, dtype=bool)
    for step in range(3):
        with agent.online(NUMBER, Discrete(3), journal=path, min_probability=[None, 0.1, None][step]) as live:
            action, ticket = live.act([step + 1], "visit", masks[step])
            with pytest.raises(ValueError, match="needs next_action_mask"):
                rl.Journal(path).observe(ticket, step, [step + 2], truncated=True)
            live.observe(ticket, step, [step + 2], terminated=step == 2)
        assert action == step and len(fed) == [0, 1, 3][step] and live.expired == 0
    steps = np.array(fed)
    assert steps["step"].tolist() == [0, 1, 2] and (steps["next_mask0"][:2] == masks[1:]).all()
    assert steps["next_state0"].all() and (steps["state0"] == [[0, 0], *steps["next_state0"][:2]]).all()
    with agent.online(journal=path) as live:
        first, _ = (live.act([1], "visit", masks[0])[1] for _ in range(2))
        with pytest.raises(ValueError, match="give each episode a new name"):
            live.observe(first, 0, terminated=True)
        live.observe(first, 0, [1])
        Writer(path, EnvSpaces(NUMBER, Discrete(3)), masked=True).act([1], "its", "other", action_mask=masks[0])
        with pytest.raises(ValueError, match="Another policy began the episode 'other'"):
            live.act([1], "other", masks[0])
        with pytest.warns(UserWarning, match="cannot learn from decision 6"):
            live.observe("its", 0, terminated=True)
    assert len(fed) == 4 and not fed[3]["state0"].any() and live.expired == 1


def test_a_held_step_is_learnt_once_its_next_act_comes(path, fed):
    with eager(action_mask=True).online(NUMBER, CHOICE, journal=path) as live:
        live.observe(live.act([1], "visit", [1, 1])[1], 5, [2])
        live.act([2], "visit", [0, 1])
    assert [record["next_mask0"].tolist() for record in fed] == [[False, True]]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_journal_gives_the_learner_and_the_log_what_memory_does(name, path, fed):
    found = []
    for journal in (None, path):
        with eager(name, **{"warmup_steps": 0} if name == "SAC" else {}).online(
            NUMBER, Box(-2, 2, (2,)), journal=journal
        ) as live:
            tickets = [live.act([step], step % 2)[1] for step in range(6)]
            for step in (5, 1, 0, 2, 4, 3):
                live.observe(tickets[step], step, [step + 2], truncated=step > 3)
        fields = ["observation0", "next_observation0", "sample0", "log_sample_prob", "step", "reward", "truncated"]
        found.append(([np.array(fed)[field] for field in fields], live.to_log().to_frame().to_numpy(float)))
        fed.clear()
    tf.nest.map_structure(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6), *found)


def test_it_warns_if_only_clicks_are_reported(path, fed):
    Writer(path).play([1, None, None] * 50)
    with pytest.warns(UserWarning, match="Every reward so far is 1"):
        eager().online(NUMBER, CHOICE, journal=path).close()
    eager().online(NUMBER, CHOICE, journal=rl.Journal(path, default_reward=0, default_after=0)).close()
    assert rewards(fed) == [0] * 100 + [1] * 100


def test_a_refused_journal_leaves_the_agent_usable_and_own_tickets_need_none(path, fed):
    agent = eager()
    Writer(path, EnvSpaces(NUMBER, Discrete(3)))
    with pytest.raises(ValueError, match="other spaces"):
        agent.online(NUMBER, CHOICE, journal=path)
    with agent.online() as live:
        first = [live.act([1], ticket=ticket) for ticket in ("007", 7, *"abcdef")]
        assert [live.act([1], ticket=ticket) for _, ticket in first] == first and live.pending == 8
        with pytest.raises(ValueError, match="'007' was already given"):
            live.act([2], ticket="007")
        live.observe("7", 1, terminated=True), live.observe("007", 2, terminated=True)
        with pytest.raises(ValueError, match="unknown"):
            live.observe("007", 2, terminated=True)
    assert live.to_log().rewards.tolist() == [2, 1]
