"""A loop that the user owns."""

import threading
from concurrent.futures import ThreadPoolExecutor

import catalog
import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from tables import BEST_OFFER, OFFER_ROLES, offers

import tfagents_lite as rl
from tfagents_lite.runners.returns import with_advantages

NUMBER = Box(0, 1e6, (1,))


def eager(name="PPO", action_space=None, online=None, **arguments):
    agent = catalog.small(name, None, run_eagerly=True, **arguments)
    return agent, agent.online(NUMBER, action_space or catalog.simple_actions(name), **online or {})


@pytest.fixture
def rollouts(monkeypatch):
    seen = []
    internals.intercept_rollouts(monkeypatch, lambda policy, rollout, learn: seen.append(rollout))
    return seen


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_it_learns_to_wait_for_a_reward_from_late_shuffled_answers_on_several_threads(name):
    """A cue is worth matching only for what the next step then pays. With 8, an untrained agent is not lucky."""
    agent = getattr(rl, name)(seed=0, hidden_units=(16,), learning_rate=0.01, gamma=0.9)

    def customers(seed):
        random, answers = np.random.default_rng(seed), []
        for number in range(500):
            cue = random.integers(8)
            action, first = live.act(cue, episode=(seed, number))
            outcome = 8 + int((np.sum(action) > 0) == cue % 2)
            second = live.act(outcome, episode=(seed, number))[1]
            answers += [(first, 0.0, outcome), (second, 100.0 * (outcome == 9), None, True)]
            while len(answers) > (60 if number < 499 else 0):
                live.observe(*answers.pop(random.integers(len(answers))))

    with agent.online(Discrete(10), catalog.simple_actions(name)) as live, ThreadPoolExecutor(3) as pool:
        list(pool.map(customers, range(3)))
    assert [np.sum(agent.predict(cue)) > 0 for cue in range(8)] == [False, True] * 4
    log = live.to_log()
    assert agent.env_steps == len(log) == 3000 and log.episodes[-1] == 1499 and live.pending == live.expired == 0


def test_each_step_reaches_the_learner_once_and_traces_never_join_two_episodes(rollouts):
    _, live = eager(memory="gru", memory_units=2, rollout_steps=4)
    random, answers, steps = np.random.default_rng(0), [], np.zeros(5, int)
    for _ in range(384):
        who = random.integers(5)
        here, steps[who] = 1000.0 * who + steps[who], steps[who] + 1
        ticket = live.act([here], episode=(who, here // 7))[1]
        answers.append((ticket, here, [here + 1], here % 7 == 6))
        if len(answers) > 20:
            live.observe(*answers.pop(random.integers(len(answers))))
    for answer in answers:
        live.observe(*answer)
    live.close()
    assert len({float(x) for rollout in rollouts for x in np.ravel(rollout.trajectory.reward)}) == 384
    for rollout in rollouts:
        rows = tf.nest.map_structure(np.asarray, rollout.trajectory)
        np.testing.assert_array_equal(rows.observation[..., 0], rows.reward)
        np.testing.assert_array_equal(rows.terminated, rows.reward % 7 == 6)
        follows = (np.diff(rows.reward, axis=0) == 1) & ~rows.terminated[:-1]
        assert (follows == ~rows.ended[:-1]).all() and rows.ended[-1].all()
        assert (follows == (np.diff(rows.inputs.elapsed, axis=0) == 1)).all()
        np.testing.assert_array_equal(rows.successor.state[:-1][follows], rows.inputs.state[1:][follows])
        assert not rows.inputs.state[rows.inputs.elapsed == 0].any()
    assert np.mean([np.mean(x.trajectory.truncated) for x in rollouts]) < 0.45


def test_steps_of_an_older_policy_are_corrected_as_in_v_trace(rollouts):
    agent, live = eager(normalize_rewards=False, rollout_steps=4, gamma=0.9)
    for step in range(32):
        live.observe(live.act([step])[1], step % 3, [step + 1])
    live.close()
    learner = internals.learner_of(agent)
    older = np.log(np.float32([[0.9], [0.3], [0.8], [0.6]])) + np.zeros((4, 8), np.float32)
    batch = learner.receive(rollouts[0]._replace(log_propensity=tf.constant(older)))
    extras = with_advantages(batch, agent.policy, learner.streams, 0.8).extras
    values = agent.estimates(np.arange(5.0)[:, None])["value"]
    taken = np.asarray(batch.action)[:, 0]
    chances = agent.estimates(np.arange(4.0)[:, None])["probabilities"][np.arange(4), taken]
    ratios, later = np.minimum(chances / np.exp(older[:, 0]), 1), 0.0
    np.testing.assert_array_equal(extras["log_prob"], older)
    for step in reversed(range(4)):
        later = ratios[step] * (step % 3 + 0.9 * values[step + 1] - values[step] + 0.9 * 0.8 * later)
        assert float((extras["importance"] * extras["advantage"])[step, 0]) == pytest.approx(later, abs=1e-4)
        assert float(extras["target"][step, 0, 0]) == pytest.approx(values[step] + later, abs=1e-4)


@pytest.mark.parametrize(("name", "warmup"), [("PPO", {}), ("DQN", {"warmup_steps": 0}), ("DQN", {})])
def test_propensities_are_how_often_each_legal_action_is_taken(name, warmup, rollouts):
    exploration = {"exploration": rl.EpsilonGreedy(0.3)} if name == "DQN" else {}
    _, live = eager(name, Discrete(4, start=1), action_mask=True, **exploration | warmup)
    for _ in range(600):
        live.observe(live.act([1.0], action_mask=[1, 0, 1, 1])[1], 0.0, None, True)
    live.close()
    frame = live.to_log().to_frame()
    assert set(frame.action) == {1, 3, 4}
    np.testing.assert_allclose(frame.propensity, frame.action.map(frame.action.value_counts() / 600), atol=0.06)


def test_a_replayed_step_gets_the_mask_of_the_next_act(rollouts):
    _, live = eager("DQN", Discrete(3), action_mask=True)
    for step, customer in np.ndindex(2, 300):
        ticket = live.act([step], customer, np.arange(3) != step)[1]
        live.observe(ticket, 0.0, [step + 1], next_action_mask=[1, 1, 0] if step and customer % 2 else None)
    with pytest.warns(UserWarning, match="not learnt from.*next_action_mask"):
        live.close()
    assert live.expired == 150 and len(rollouts) == -(-450 // internals.rollout_size(live))
    for rows in (rollout.trajectory for rollout in rollouts):
        np.testing.assert_array_equal(rows.successor.action_mask, rows.next_observation != np.arange(3))


@pytest.mark.parametrize(("episode", "truncated"), [(None, False), ("one", True)])
def test_a_next_mask_that_no_act_can_show_is_asked_for(episode, truncated, rollouts):
    _, live = eager("DQN", Discrete(3), action_mask=True)
    with live:
        ticket = live.act([0.0], episode, [1, 1, 0])[1]
        with pytest.raises(ValueError, match="needs next_action_mask"):
            live.observe(ticket, 0.0, [1.0], truncated=truncated)
        live.observe(ticket, 0.0, [1.0], truncated=truncated, next_action_mask=[0, 1, 0])
    assert np.all(rollouts[0].trajectory.successor.action_mask == np.array([False, True, False]))


def test_a_memory_that_was_carried_past_an_ending_is_refused(rollouts):
    _, live = eager(memory="gru", memory_units=2)
    first, _ = (live.act([0.0], "one")[1] for _ in range(2))
    with live, pytest.raises(ValueError, match="give each episode a new name"):
        live.observe(first, 0.0, terminated=True)


def play_cues(live, requests, random, first_reward=None, sentinels=0.0):
    """Episodes of ten steps, each of which pays 1 for the action that it shows."""
    cues = random.integers(2, size=requests + 1)
    shown = np.where(random.random(requests + 1) < sentinels, 1e9, cues)[:, None]
    for step in range(requests):
        action, ticket = live.act(shown[step], episode=step // 10)
        reward = first_reward if first_reward and step == 0 else float(action == cues[step])
        live.observe(ticket, reward, shown[step + 1], terminated=step % 10 == 9)


def assert_knows_the_cues(agent):
    assert agent.predict([[0], [1]]).tolist() == [0, 1]
    estimates = agent.estimates([[0], [1]])
    if "probabilities" in estimates:
        assert np.diag(estimates["probabilities"]).min() > 0.9


@pytest.mark.parametrize("name", ["PPO", pytest.param("DQN", marks=pytest.mark.exhaustive)])
def test_twelve_short_loops_with_a_save_and_a_load_after_each_learn(name, tmp_path):
    agent, random = getattr(rl, name)(seed=0), np.random.default_rng(0)
    for _ in range(12):
        with agent.online(NUMBER, Discrete(2)) as live:
            play_cues(live, 500, random)
        agent.save(tmp_path / "agent.keras")
        agent = rl.load(tmp_path / "agent.keras")
    assert agent.env_steps == 6000
    assert_knows_the_cues(agent)


@pytest.mark.parametrize("outlier", [{"first_reward": 1e9}, {"sentinels": 0.01}], ids=["reward", "feature"])
@pytest.mark.parametrize("name", ["PPO", pytest.param("DQN", marks=pytest.mark.exhaustive)])
def test_it_learns_through_an_outlier(name, outlier):
    agent = getattr(rl, name)(seed=0)
    with agent.online(NUMBER, Discrete(2)) as live:
        play_cues(live, 9000, np.random.default_rng(0), **outlier)
    assert_knows_the_cues(agent)


@pytest.mark.parametrize("name", [catalog.swept(name) for name in catalog.AGENTS if name not in ("TDL", "GAIL")])
def test_a_loop_shorter_than_a_rollout_is_learnt_from_though_the_replay_was_not_saved(name, tmp_path):
    replay = {"warmup_steps": 800, "replay_capacity": 1024}
    agent, live = eager(name, **replay if catalog.takes(name, "warmup_steps") else {})
    internals.learner_of(agent).context.env_steps.assign(1000)
    live.close()
    agent.save(tmp_path / "agent.keras")
    agent = rl.load(tmp_path / "agent.keras")
    learnt = [agent.policy.mean] if name == "Bandit" else agent.policy.trainable_weights  # Its network trains later.
    before = [weight.numpy() for weight in learnt]
    with agent.online() as live:
        for step in range(7):
            live.observe(live.act([step], "one")[1], step % 2, [step + 1])
    assert agent.env_steps == 1007
    assert any((old != new.numpy()).any() for old, new in zip(before, learnt, strict=True))


def test_a_short_rollout_is_filled_up_with_earlier_steps_and_learnt_at_its_share_of_the_rate():
    rates, rewards = [], []

    class Noting(rl.PPO.learner):
        def loss(self, batch):
            rates.append(float(self.optimizer.learning_rate))
            rewards.append(np.ravel(batch.trajectory.reward))
            return super().loss(batch)

    class NotingPPO(rl.PPO):
        learner = Noting

    one_step = {"rollout_steps": 2, "batch_size": 16, "update_epochs": 1}
    agent = NotingPPO(seed=0, run_eagerly=True, learning_rate=0.5, learning_rate_factor=1.0, **one_step)
    with agent.online(NUMBER, Discrete(2)) as live:
        for number in range(20):
            live.observe(live.act([0.0])[1], number, terminated=True)
    assert rates == [0.5, 0.125] and sorted(rewards[1]) == list(range(4, 20))
    assert agent.env_steps == 20 and float(agent.optimizer.learning_rate) == 0.5


def test_a_save_in_an_open_loop_has_learnt_from_all_but_a_tenth_of_its_steps(tmp_path):
    agent, live = eager(rollout_steps=4)
    with live:
        for requests, learnt in [(20, 20), (1, 20), (2, 23)]:
            for _ in range(requests):
                live.observe(live.act([0.0])[1], 1.0, terminated=True)
            agent.save(tmp_path / "agent.keras")
            assert rl.load(tmp_path / "agent.keras").env_steps == learnt


def test_tickets_are_bounded_and_checked_and_a_refused_answer_can_be_given_again():
    agent, live = eager(online={"max_pending": 3, "log_capacity": 2})
    with pytest.warns(UserWarning, match="max_pending=3"):
        tickets = [live.act([float(x)], episode=x)[1] for x in range(5)]
    assert (live.pending, live.expired) == (3, 2)
    for arguments, message in [((np.nan, [0.0]), "not finite"), ((1.0, [0.0, 0.0]), "shape"), ((1.0,), "next_obs")]:
        with pytest.raises(ValueError, match=message):
            live.observe(tickets[2], *arguments)
    for ticket in tickets[2:]:
        live.observe(ticket, 1.0, [0.0])
    for ticket, message in [(tickets[0], "expired"), (tickets[4], "already been observed"), (7, "unknown")]:
        with pytest.raises(ValueError, match=message):
            live.observe(ticket, 1.0, [0.0])
    with pytest.raises(ValueError, match="learning online"):
        agent.fit("CartPole-v1")
    live.close()
    assert live.to_log().observations.tolist() == [[3], [4]]
    with pytest.raises(ValueError, match="closed"):
        live.act([0.0])


def test_act_answers_during_an_update_and_a_failed_one_is_raised(monkeypatch):
    started, may_end = threading.Event(), threading.Event()

    def stall(policy, rollout, learn):
        started.set()
        may_end.wait(60)
        raise FloatingPointError("diverged")

    internals.intercept_rollouts(monkeypatch, stall)
    agent, live = eager(rollout_steps=1)
    for _ in range(8):
        live.observe(live.act([0.0])[1], 1.0, None, True)
    assert started.wait(60) and live.act([0.0])[0] in (0, 1)
    may_end.set()
    with pytest.raises(FloatingPointError):
        live.close()
    agent.online().close()  # It would be refused if the first loop were still open.


def test_an_agent_from_a_table_goes_on_in_its_columns(tmp_path):
    agent = rl.IQL(seed=0, run_eagerly=True, hidden_units=(4,))
    agent.fit(rl.Log.from_frame(offers(30), **OFFER_ROLES), 1, verbose=0)
    with agent.online(start_from=False) as live:
        action, ticket = live.act({"region": "north", "spend": 3})
        live.observe(ticket, 5.0, terminated=True)
        agent.save(tmp_path / "agent.keras")
    (row,) = live.to_log().to_frame().to_dict("records")
    assert action["offer"] in {*BEST_OFFER.values(), "none"} and 0 < row["propensity"] < 1
    assert row.items() >= {"region": "north", "profit": 5.0, **action}.items()


@pytest.mark.parametrize("name", ["SyncDQN", *map(catalog.swept, ["A2C", "QUOTA", "Rainbow", "TD3", "RANDAL"])])
def test_other_agents_update_too(name):
    agent, live = eager(name, **{"replay_capacity": 1024, "rollout_steps": 2} if name == "SyncDQN" else {})
    with live:
        for step in range(internals.rollout_size(live) * 2):
            live.observe(live.act([step % 5], step // 5)[1], 1.0, [step % 5 + 1], truncated=step % 5 == 4)
    assert int(agent.optimizer.iterations) and all(np.isfinite(x).all() for x in agent.get_weights())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("TDL", {}, "use rl.PPO"),
        ("PPO", {"memory": "gru", "previous_action_reward": True}, "previous_action_reward"),
        ("DQN", {"exploration": rl.ParameterNoise()}, "ParameterNoise"),
    ],
)
def test_what_cannot_learn_online_is_refused_by_name(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        eager(name, **arguments)
