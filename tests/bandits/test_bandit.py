import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence

import tfagents_lite as rl
from tfagents_lite.learning.bandit import prior, ridge


class OneStep(gym.Env):
    """`means(context, step)` gives each arm's expected reward."""

    def __init__(self, means, size=2, noise=0.1):
        self.observation_space = Box(-9, 9, (size,))
        self.action_space = Discrete(len(means(np.zeros(size), 0)))
        self.means, self.noise, self.regrets = means, noise, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = np.float32(self.np_random.normal(size=self.observation_space.shape))
        return self.context, {}

    def step(self, action):
        means = np.asarray(self.means(self.context, len(self.regrets)))
        self.regrets.append(means.max() - means[action])
        return self.context, means[action] + self.noise * self.np_random.normal(), True, False, {}


def linear(context, step=0):
    return np.array([context[0], -context[0], context[1]])


def logged(count, seed=0, means=linear, noise=0.5, centre=0.0):
    random = np.random.default_rng(seed)
    contexts, actions = np.float32(centre + random.normal(size=(count, 2))), random.integers(3, size=count)
    return contexts, actions, means(contexts.T)[actions, np.arange(count)] + noise * random.normal(size=count)


def log_of(contexts, actions, rewards):
    spaces = {"observation_space": Box(-9, 9, (2,)), "action_space": Discrete(3)}
    return rl.Log.from_arrays(contexts, actions, rewards=rewards, **spaces)


def fitted(*logs, **arguments):
    agent = rl.Bandit(seed=0, **{"hidden_units": (), "run_eagerly": True} | arguments)
    for log in logs:
        agent.fit(log, 1, verbose=0)
    return agent


def evidence_count(agent):
    return agent.built_learner.evidence.total.numpy()[:, 0, 0].sum()


PROBES = logged(200, seed=9)[0]


def test_each_reward_moves_the_posterior_as_solving_anew_would():
    agent = fitted(log_of(*logged(1000)))
    policy, evidence = agent.policy, agent.built_learner.evidence
    before, centre = policy.mean.numpy(), float(policy.centre)
    penalties = prior.penalties(evidence.total.numpy(), policy.blocks(), evidence.strengths.numpy())
    agent.fit(OneStep(lambda x, _: linear(x) + 1), 20, verbose=0)
    assert int(evidence.refitted_at) == 1000 and evidence_count(agent) == 1020
    mean, root = ridge.solve(ridge.centred(evidence.total.numpy(), centre), penalties)
    assert np.abs(mean - before).max() > 0.01
    np.testing.assert_allclose(policy.mean.numpy(), mean, atol=1e-5)
    np.testing.assert_allclose(*(x.swapaxes(1, 2) @ x for x in (policy.root.numpy(), root)), atol=1e-7)


def test_it_learns_what_no_linear_model_can():
    def regret(**arguments):
        env = OneStep(lambda x, _: [0.0, np.sign(x[0] * x[1])])
        rl.Bandit(seed=0, **arguments).fit(env, 800, verbose=0)
        return np.mean(env.regrets[-300:])

    assert regret() < regret(hidden_units=()) / 2


def test_it_follows_a_change_unless_it_may_not_forget():
    def late_regret(**arguments):
        env = OneStep(lambda x, step: linear(x) * (1 if step < 600 else -1), noise=0.5)
        rl.Bandit(seed=0, hidden_units=(), **arguments).fit(env, 900, verbose=0)
        return np.mean(env.regrets[-100:])

    assert late_regret() < 0.1 and late_regret(forgetting=0.02) < 0.2 and late_regret(forgetting=0) > 0.5


@pytest.mark.parametrize("order", ["day", None])
def test_a_change_within_a_log_is_followed_only_if_its_order_is_known(order):
    pandas = pytest.importorskip("pandas")
    contexts, actions, rewards = logged(3000)
    rewards[2100:] *= -1
    frame = pandas.DataFrame({"x": contexts[:, 0], "y": contexts[:, 1], "arm": np.array(list("abc"))[actions]})
    frame = frame.assign(reward=rewards, day=range(3000)).sample(frac=1, random_state=0)
    agent = fitted(rl.Log.from_frame(frame, state=["x", "y"], action="arm", reward="reward", order=order))
    assert agent.predict({"x": 2.0, "y": 0.0}) == {"arm": "b" if order else "a"}


def test_rows_of_one_day_that_are_sorted_by_outcome_are_no_change():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": 0.5, "arm": ["a", "b"] * 1500, "click": np.arange(3000) < 600, "day": "2025-03-01"})
    agent = fitted(rl.Log.from_frame(frame, state="x", action="arm", reward="click", order="day"))
    assert evidence_count(agent) == 3000


def test_older_rewards_do_not_overrule_newer_ones_and_late_zeros_erase_nothing(tmp_path):
    path, random, spaces = tmp_path / "decisions.db", np.random.default_rng(0), (Box(0, 1, (1,)), Discrete(2))
    writer = rl.Bandit(seed=0, hidden_units=())
    with writer.online(*spaces, journal=path, min_probability=0.5) as live, rl.Journal(path) as journal:
        for best in (0, 1):
            since = time.time()
            for _ in range(700):
                action, ticket = live.act([0.5])
                if random.random() < (0.6 if action == best else 0.1):
                    live.observe(ticket, 1.0, terminated=True)
            journal.settle(0, older_than=0)
    assert writer.estimates([0.5])["q_values"].min() > 0.05
    agent = fitted(rl.Log.from_journal(path, since=since))
    agent.online(journal=path).close()
    np.testing.assert_allclose(agent.estimates([0.5])["q_values"], [0.1, 0.6], atol=0.1)
    assert agent.learnt_rows(rl.Log.from_journal(path)).all()


def test_a_withdrawn_item_does_not_come_back_from_the_journal_and_a_dropped_floor_is_named(tmp_path):
    pandas = pytest.importorskip("pandas")
    items = pandas.DataFrame({"sku": list("abc"), "price": [1.5, 2.5, 3.5]})
    frame = pandas.DataFrame({"hour": np.linspace(0, 23, 30), "sku": list("abc") * 10, "sales": [1, 2, 3] * 10})
    agent = fitted(rl.Log.from_frame(frame, state="hour", action="sku", reward="sales", catalogue=items))
    with agent.online(journal=tmp_path / "decisions.db") as live:
        for catalogue in (items, items[:2]):
            live.observe(live.act({"hour": 9.5}, catalogue=catalogue)[1], 2.5, terminated=True)
    assert agent.predict({"hour": 9.5}) == {"sku": "c"}
    agent.export(tmp_path / "served", min_probability=0.1)
    agent.fit(rl.Log.from_journal(tmp_path / "decisions.db"), 1, verbose=0)
    assert agent.predict({"hour": 9.5}) == {"sku": "b"}
    with pytest.warns(UserWarning, match="the new one has no floor"):
        agent.export(tmp_path / "served")


def test_units_and_a_glitch_change_no_choice():
    contexts, actions, rewards = logged(1000)
    glitched = np.where(np.arange(1000) == 500, 1e9, rewards)
    usual = fitted(log_of(contexts, actions, rewards)).estimates(PROBES)
    for scale, offset in [(1e-9, 0), (1e6, -1e8)]:
        found = fitted(log_of(contexts, actions, scale * rewards + offset)).estimates(PROBES)
        np.testing.assert_allclose(found["probabilities"], usual["probabilities"], atol=2e-3)
        np.testing.assert_allclose((found["q_values"] - offset) / scale, usual["q_values"], atol=2e-3)
    chosen = fitted(log_of(contexts, actions, glitched)).predict(PROBES)
    assert np.mean(linear(PROBES.T).max(0) - linear(PROBES.T)[chosen, np.arange(200)]) < 0.03


def test_no_reward_is_lost_or_counted_twice(tmp_path):
    first, second = logged(1500), logged(1500, seed=1, centre=2.0)
    together = fitted(log_of(*map(np.concatenate, zip(first, second, strict=True))))
    fitted(log_of(*first)).save(tmp_path / "agent.keras")
    reloaded = rl.load(tmp_path / "agent.keras")
    for rows in (first, second, second):
        reloaded.fit(log_of(*rows), 1, verbose=0)
    for agent in (reloaded, fitted(log_of(*first), log_of(*second), replay_capacity=400)):
        assert evidence_count(agent) == pytest.approx(3000, rel=1e-3)
        for name in ("q_values", "uncertainty"):
            np.testing.assert_allclose(agent.estimates(PROBES)[name], together.estimates(PROBES)[name], atol=0.02)


def test_a_log_that_has_grown_counts_once_and_any_other_overlap_is_refused():
    rows = logged(900)
    agent = fitted(*(log_of(*(x[:count] for x in rows)) for count in (300, 600)))
    assert evidence_count(agent) == 600
    with pytest.raises(ValueError, match="would count them twice"):
        agent.fit(log_of(*(x[300:] for x in rows)))
    agent.fit(log_of(*(x[600:] for x in rows)), 1, verbose=0)
    assert evidence_count(agent) == 900


def test_two_logs_with_the_same_actions_and_clicks_both_count():
    actions, clicks = np.arange(30) % 3, np.arange(30) % 2
    assert evidence_count(fitted(*(log_of(logged(30, seed)[0], actions, clicks) for seed in (0, 1)))) == 60


@pytest.mark.parametrize("journal", [None, "decisions.db"])
def test_online_it_learns_from_each_reward_once_and_does_not_wait_for_late_ones(journal, tmp_path):
    agent = rl.Bandit(seed=0, hidden_units=())
    with agent.online(Box(-9, 9, (2,)), Discrete(3), journal=journal and tmp_path / journal) as live:
        late = [live.act(context)[1] for context in PROBES[:5]]
        for count, context in enumerate(logged(700)[0], 1):
            action, ticket = live.act(context)
            live.observe(ticket, linear(context)[action], terminated=True)
            assert count > 20 or evidence_count(agent) == count
        agent.save(tmp_path / "agent.keras")
        live.observe(late[0], 0.0, terminated=True)
    assert agent.built_learner.evidence.latest_surprises()[:3, -1].tolist() == [-704, 1, 1]
    assert evidence_count(rl.load(tmp_path / "agent.keras")) == 700 and evidence_count(agent) == 701
    assert np.mean(agent.predict(PROBES) == linear(PROBES.T).argmax(0)) > 0.95


def test_what_the_network_learnt_outlasts_its_rows(tmp_path):
    def curved(x, _=0):
        return np.array([0 * x[0], np.abs(x[0]) - 0.8, np.abs(x[1]) - 0.8])

    agent = rl.Bandit(seed=0)
    agent.fit(log_of(*logged(2000, means=curved, noise=0.2)), 500, epochs=2, verbose=0)
    agent.save(tmp_path / "agent.keras")
    agent, env = rl.load(tmp_path / "agent.keras"), OneStep(curved)
    agent.fit(env, 800, verbose=0)
    assert int(agent.built_learner.evidence.trained_until) > 2000 and evidence_count(agent) == pytest.approx(
        2800, abs=1
    )
    assert max(np.mean(env.regrets[:400]), np.mean(env.regrets[-200:])) < 0.03  # Random choice loses 0.4.


def test_an_interrupted_refit_leaves_the_policy_as_it_was(monkeypatch):
    agent = fitted(log := log_of(*logged(300)), hidden_units=(8,))
    before = agent.get_weights()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tfagents_lite.learning.bandit.prior.likeliest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(log, 3, epochs=1, verbose=0)
    assert all(map(np.array_equal, before, agent.get_weights()))


def test_an_interrupted_log_counts_once_at_the_second_try(monkeypatch):
    agent, log = fitted(log_of(*logged(300))), log_of(*logged(200, seed=1))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tfagents_lite.learning.bandit.prior.likeliest", interrupt)
        agent.fit(log, 1, verbose=0)
    agent.fit(log, 1, verbose=0)
    assert evidence_count(agent) == 500


@pytest.mark.parametrize("own_rows", [300, 600])
def test_loaded_weights_are_not_rebuilt_from_the_rows_of_others(own_rows, tmp_path):
    fitted(log_of(*logged(300))).save(tmp_path / "good.keras")
    agent = fitted(log_of(*logged(own_rows, seed=1, means=lambda x: -linear(x))))
    agent.load_weights(tmp_path / "good.keras")
    agent.fit(log_of(*logged(20, seed=2)), 1, verbose=0)
    assert np.mean(agent.predict(PROBES) == linear(PROBES.T).argmax(0)) > 0.9


def paying(best, arms="ab", count=600):
    frame = pytest.importorskip("pandas").DataFrame({"x": 0.5, "arm": list(arms) * (count // len(arms))})
    return frame.assign(reward=(frame["arm"] == best) * 1.0)


def test_history_does_not_overrule_what_was_learnt_online():
    agent, roles = rl.Bandit(seed=0, hidden_units=()), {"state": "x", "action": "arm", "reward": "reward"}
    agent.fit(rl.Log.from_frame(paying("b", count=10), **roles), 1, verbose=0)
    with agent.online(min_probability=0.3) as live:
        for _ in range(320):
            action, ticket = live.act({"x": 0.5})
            live.observe(ticket, float(action["arm"] == "b"), terminated=True)
    agent.fit(rl.Log.from_frame(paying("a").assign(day="2020-01-01"), order="day", **roles), 1, verbose=0)
    assert agent.predict({"x": 0.5}) == {"arm": "b"}


def test_older_rewards_with_a_withdrawn_label_are_not_taken_for_the_newest(tmp_path):
    path, roles = tmp_path / "decisions.db", {"state": "x", "action": "arm", "reward": "reward"}
    for best, arms, count in [("a", "abc", 300), ("b", "ab", 100)]:
        since, writer = time.time(), fitted(rl.Log.from_frame(paying(best, arms, 6), **roles))
        writer.trainable = False
        with warnings.catch_warnings(action="ignore"), writer.online(journal=path, min_probability=0.3) as live:
            for _ in range(count):
                action, ticket = live.act({"x": 0.5})
                live.observe(ticket, float(action["arm"] == best), terminated=True)
    agent = fitted(rl.Log.from_journal(path, since=since))
    with pytest.warns(UserWarning, match="from before this agent's latest log are left out"):
        agent.online(journal=path).close()
    np.testing.assert_allclose(agent.estimates({"x": 0.5})["q_values"], [0, 1], atol=0.1)


class Window(gym.Env):
    """Shows two of up to six items. Each pays its feature times the visitor's, and one is out of stock."""

    action_space = MultiDiscrete([6, 6])

    def __init__(self, as_rows):
        items = Box(-9, 9, (6, 1)) if as_rows else Sequence(Box(-9, 9, (1,)), stack=True)
        self.observation_space, self.as_rows = Dict(visitor=Box(-9, 9, (1,)), items=items), as_rows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = 6 if self.as_rows else self.np_random.integers(4, 7)
        visitor, items = (np.float32(self.np_random.normal(size=shape)) for shape in (1, (count, 1)))
        self.seen, self.legal = {"visitor": visitor, "items": items}, np.arange(count) != 1
        return self.seen, {"action_mask": self.legal}

    def step(self, action):
        assert action[0] != action[1] and self.legal[action].all()
        reward = self.seen["items"][action, 0].sum() * self.seen["visitor"][0]
        return self.seen, reward, True, False, {"action_mask": self.legal}


@pytest.mark.parametrize("as_rows", [False, True])
def test_slates_from_an_env_or_a_log_and_their_propensities(as_rows, tmp_path):
    arguments = {"seed": 0, "candidates": "items", "action_mask": True, "hidden_units": (), "exploration_scale": 5.0}
    agent, copier = rl.Bandit(**arguments), rl.Bandit(**arguments, run_eagerly=True)
    agent.fit(Window(as_rows), 100, verbose=0)
    copier.fit(rl.Log.record(agent, Window(as_rows), 60, deterministic=False), 1, verbose=0)
    seen = {"visitor": [-1.0], "items": np.float32([[0.5], [-3], [-1], [2], [-2], [0]])}
    for taught in (agent, copier):
        assert taught.predict(seen, action_mask=np.arange(6) != 1).tolist() == [4, 2]
        assert taught.estimates(seen, action_mask=np.arange(6) != 1)["value"] == pytest.approx(3, abs=0.5)

    sample = (model := tf.saved_model.load(agent.export(tmp_path))).signatures["sample"]  # noqa: F841
    count, items = 20_000, np.float32([[0.1], [9], [0], [0.2]])
    answer = sample(
        observation_visitor=tf.ones([count, 1]),
        observation_items=np.tile(items, (count, 1, 1)),
        length_items=tf.fill([count], 4),
        action_mask=np.tile((np.arange(4) != 1)[:, None], (count, 1, 2)),
    )
    slates, firsts, counts = np.unique(answer["action"], axis=0, return_index=True, return_counts=True)
    chances = answer["propensity"].numpy()[firsts]
    assert len(slates) > 2 and chances.sum() == pytest.approx(1, abs=1e-3) and not (slates == 1).any()
    assert (np.abs(counts / count - chances) <= 4 * np.sqrt(chances / count)).all()


class Neighbour(gym.Env):
    """The node that node 0 points to pays. Only the edge says which that is."""

    observation_space, action_space = Graph(Box(0, 1, (1,)), Discrete(1)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = self.np_random.integers(1, 4)
        self.seen = GraphInstance(np.zeros((4, 1), np.float32), np.zeros(1, int), np.array([[0, self.right]]))
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.right), True, False, {}


def test_the_edges_of_a_graph_count():
    agent = rl.Bandit(seed=0, candidates=True, run_eagerly=True)
    agent.fit(rl.Log.record(lambda _, turns=iter(range(60)): next(turns) % 4, Neighbour, 60), 1, verbose=0)  # noqa: B008
    assert agent.evaluate(Neighbour, 10).mean == 1
    with pytest.raises(ValueError, match="would ignore the edges"):
        rl.Bandit(candidates=True, item_units=()).fit(Neighbour)


def test_it_says_that_it_ignores_the_future_only_where_there_is_one():
    with pytest.warns(UserWarning, match="ignores the future"):
        rl.Bandit(hidden_units=(), run_eagerly=True).fit("CartPole-v1", 3, verbose=0)
    contexts, actions, rewards = logged(20)
    log = rl.Log.from_arrays(contexts, actions, rewards=rewards, episodes=np.arange(20) // 5)
    with pytest.warns(UserWarning, match="ignores the future"):
        fitted(log)
    with warnings.catch_warnings(action="error"):
        fitted(log_of(contexts, actions, rewards)).fit(OneStep(linear), 3, verbose=0)


def test_it_is_suggested_for_one_step():
    assert rl.check_env(OneStep(linear)).suggestion == "rl.Bandit()"
    with pytest.warns(UserWarning, match="rl.Bandit usually learns that better than IQL"):
        rl.IQL(run_eagerly=True).fit(log_of(*logged(20)), 1, verbose=0)


def test_refusals():
    with pytest.raises(ValueError, match=r"pass forgetting=0\.001"):
        rl.Bandit(forgetting=0.999)
    with pytest.raises(ValueError, match="cannot take gamma"):
        rl.Bandit(gamma=0.9)
    with pytest.raises(ValueError, match="2,001 features and 3 arms: give it hidden_units"):
        rl.Bandit(hidden_units=()).fit(OneStep(linear, size=2000))
    with pytest.raises(ValueError, match="one Discrete action"):
        rl.Bandit().fit("Pendulum-v1")
