"""`start_from`: the rule acts first, the agent leaves it by the returns, and all of it is saved and exported."""

import gymnasium as gym
import internals
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from catalog import AGENTS, simple_actions, small, swept
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from list_envs import Shelf
from probes import AnySpaces, Masked

import tfagents_lite as rl
from tfagents_lite.learning.guidance import leash
from tfagents_lite.learning.guidance.teacher import Teacher

SEEN = Box(-1, 1, (1,))
STATES = np.linspace(-0.9, 0.9, 7, dtype=np.float32)[:, None]


class Dial(gym.Env):
    """Pays most for an action of half the observation plus `shift`, and notes each step."""

    observation_space, action_space = SEEN, Box(-1, 1, (1,))

    def __init__(self, length=8):
        self.shift, self.length, self.steps = 0.3, length, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self._show(), {}

    def step(self, action):
        self.steps.append((self.seen[0], action[0]))
        self.elapsed += 1
        miss = abs(action[0] - self.seen[0] / 2 - self.shift)
        return self._show(), 1 - miss, self.elapsed == self.length, False, {"size": float(action[0])}

    def _show(self):
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen

    def distances(self):
        """Of each action from that of `half`."""
        seen, actions = np.array(self.steps).T
        return np.abs(actions - seen / 2)


def half(observation):
    return observation / 2


def freedom_of(agent):
    return internals.learner_of(agent).leash.freedom


def set_freedom(agent, freedom):
    internals.learner_of(agent).guide.freedom.assign(freedom)


@pytest.fixture
def brief_cloning(monkeypatch):
    monkeypatch.setattr("tfagents_lite.learning.guidance.teacher._UPDATES", 1)
    monkeypatch.setattr("tfagents_lite.learning.guidance.cloning._MOST_UPDATES_IN_A_CALL", 1)
    monkeypatch.setattr("tfagents_lite.agents.starting.LOG_UPDATES", (1, 1))


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A file of an agent that has some freedom, and the env that it learnt in."""
    agent, env = rl.SAC(seed=0, hidden_units=(16,), batch_size=32, gradient_steps=1), Dial()
    agent.fit(env, 800, start_from=half, verbose=0)
    agent.save(path := tmp_path_factory.mktemp("started") / "agent.keras", replay=True)
    return agent, env, path


def test_the_rule_acts_alone_at_first_and_then_the_agent_stays_near_it(started):
    agent, env, _ = started
    distances = env.distances()
    assert distances[: leash.LEAST_STEPS].max() < 1e-6
    assert 0.1 < distances[leash.LEAST_STEPS :][: leash.STEPS_APART].max() < 2 * leash.FIRST_FREEDOM + 0.03
    assert agent.history.history["freedom"][0] == 0 < agent.history.history["freedom"][-1] == freedom_of(agent) < 1


def test_a_file_and_an_export_act_as_the_agent_does_with_no_rule(started, tmp_path):
    agent, _, path = started
    loaded, served = rl.load(path), tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"]
    np.testing.assert_allclose(loaded.predict(STATES), agent.predict(STATES), atol=1e-6)
    np.testing.assert_allclose(served(observation=STATES)["action"], agent.predict(STATES), atol=1e-5)
    assert freedom_of(loaded) == freedom_of(agent)
    set_freedom(loaded, 0.0)
    np.testing.assert_allclose(loaded.predict(STATES), half(STATES), atol=0.02)


def test_the_same_rule_goes_on_from_its_freedom_and_another_starts_again(started):
    agent, env = rl.load(started[2]), Dial()
    agent.fit(env, 128, start_from=lambda x: half(x), verbose=0)
    assert freedom_of(agent) >= freedom_of(started[0]) * 0.5 > 0
    agent.fit(env, 192, start_from=lambda x: -x, keep="last", verbose=0)
    seen, actions = np.array(env.steps[-64:]).T
    assert freedom_of(agent) == 0 and np.allclose(actions, -seen, atol=1e-6)
    np.testing.assert_allclose(agent.predict(STATES), -STATES, atol=0.05)


class Threshold:
    """Stands in for a `Cloning`. It learns the least state in which the answer is 1."""

    edge = np.inf

    def notice(self, examples):
        pass

    def fit(self, examples, updates):
        self.edge = examples.observation[examples.action == 1].min()

    def agreement(self, examples):
        return np.mean((examples.observation >= self.edge) == examples.action)


@pytest.mark.parametrize(("edge", "starts_again"), [(0.8, True), (0.1, False)])
def test_a_corrected_rule_replaces_the_earlier_one(started, edge, starts_again):
    agent, clone, random = rl.load(started[2]), Threshold(), np.random.default_rng(0)
    teacher = Teacher(internals.learner_of(agent).leash, clone)
    for rule, answers in [(lambda x, _: x > 0, 10_000), (lambda x, _: x > edge, 1100)]:
        set_freedom(agent, 0.3)
        teacher.ask(rule, rule)
        for states in random.uniform(-1, 1, (answers // 100, 100)):
            teacher.answer(states, ())
            teacher.teach()
    assert clone.edge == pytest.approx(edge, abs=0.02) and (freedom_of(agent) == 0) == starts_again


@pytest.mark.usefixtures("brief_cloning")
def test_a_copy_of_a_log_is_made_again_after_ctrl_c_and_its_inputs_then_stay_as_they_are(monkeypatch):
    seen = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    seen[7] = 9999
    log, agent, fits = rl.Log.from_arrays(seen, np.clip(seen, -1, 1)), small("TD3", Dial, train_every=256), []

    def fit(cloning, *_):
        if not fits:
            fits.append(None)
            raise KeyboardInterrupt
        fits.append(internals.learner_of(agent).guide.clone.get_weights())

    monkeypatch.setattr("tfagents_lite.learning.guidance.cloning.Cloning.fit", fit)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(Dial(), 600, start_from=log, verbose=0)
    agent.fit(Dial(), 600, start_from=log, verbose=0)
    np.testing.assert_equal(internals.learner_of(agent).guide.clone.get_weights(), fits[1])


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_it_leaves_a_poor_rule_behind(name):
    arguments = {"rollout_size": 64, "batch_size": 64} if name == "PPO" else {"batch_size": 32, "gradient_steps": 1}
    agent = getattr(rl, name)(seed=0, hidden_units=(16,), gamma=0.0, learning_rate=3e-3, **arguments)
    agent.fit(Dial(), 8000 if name == "PPO" else 4000, start_from=lambda _: np.float32([-1]), verbose=0)
    assert freedom_of(agent) == 1
    assert np.abs(agent.predict(STATES) - half(STATES) - 0.3).mean() < 0.1


def test_it_steps_back_when_returns_fall(started):
    agent, env = rl.load(started[2], learning_rate=0.0), Dial()
    set_freedom(agent, 1.0)
    agent.policy.actor.layers[-1].bias.assign([-3.0, -3.0])
    agent.fit(env, 400, keep="last", verbose=0)
    assert env.distances()[:64].mean() > 0.8 and env.distances()[-32:].max() < 0.3


def test_choices_are_the_rules_until_the_agent_has_earned_them_all():
    def make():
        return AnySpaces(SEEN, Discrete(3), 8, lambda action: float(action == 2))

    agent = rl.DQN(seed=0, hidden_units=(16,), gamma=0.0, warmup_steps=100)
    with pytest.warns(UserWarning, match="still give the actions that it started from"):
        agent.fit(make, 500, num_envs=1, start_from=lambda x: int(x[0] > 0), verbose=0)
    assert agent.predict(STATES[[0, -1]]).tolist() == [0, 1]
    agent.fit(make, 2500, num_envs=1, verbose=0)
    assert freedom_of(agent) == 1 and (agent.predict(STATES) == 2).all()


@pytest.mark.parametrize("source", [swept("arrays"), "table", "agent"])
def test_a_log_or_an_agent_is_copied(source, started):
    given = rl.Log.record(half, Dial(), episodes=20, seed=0)
    wanted = half(STATES)
    if source == "table":
        frame = pd.DataFrame({"seen": given.observations[:, 0], "set": given.actions[:, 0], "pay": given.rewards})
        given = rl.Log.from_frame(frame, state="seen", action="set", reward="pay")
    if source == "agent":
        given, wanted = started[0], started[0].predict(STATES)
    agent = small("TD3", Dial, train_every=32)
    agent.fit(Dial(), 128, start_from=given, verbose=0)
    np.testing.assert_allclose(agent.predict(STATES), wanted, atol=0.05)


@pytest.mark.usefixtures("brief_cloning")
def test_a_table_with_its_columns_in_another_order_is_refused():
    def make():
        return AnySpaces(Box(np.float32([0, 20, 0]), np.float32([1, 25, 1])), Discrete(2), 8)

    seen = rl.Log.record(lambda _: 0, make(), episodes=8, seed=0).observations
    frame = pd.DataFrame(seen, columns=["wind", "air", "sun"]).assign(on=[0, 1] * 32, pay=0.0)

    def fit(*state):
        log = rl.Log.from_frame(frame, state=list(state), action="on", reward="pay")
        small("PPO", make, run_eagerly=True).fit(make, 64, num_envs=2, start_from=log, verbose=0)

    fit("wind", "air", "sun")
    with pytest.raises(ValueError, match=r"columns in the order \[[23], 1, [23]\]"):
        fit("air", "wind", "sun")


def test_after_a_log_the_agent_is_its_own_guide_unless_it_is_let_go(tmp_path):
    log, agent = rl.Log.record(half, Dial(), episodes=4, seed=0), small("TD3", Dial, run_eagerly=True)
    agent.fit(log, 2, verbose=0)
    before = agent.predict(STATES)
    agent.save(tmp_path / "agent.keras")
    agent = rl.load(tmp_path / "agent.keras", log=log, learning_rate=0.1)
    agent.fit(env := Dial(), 24, verbose=0)
    seen, actions = np.float32(env.steps).T
    np.testing.assert_allclose(agent.predict(STATES), before, atol=1e-6)
    np.testing.assert_allclose(agent.predict(seen[:, None])[:, 0], actions, atol=1e-6)
    agent.fit(env, 8, start_from=False, verbose=0)
    assert np.abs(agent.predict(STATES) - before).max() > 0.01


def test_online_starts_from_the_rule_and_earns_freedom():
    agent, env = small("TD3", Dial, train_every=16), Dial()
    with agent.online(env.observation_space, env.action_space, start_from=half) as live:
        for episode in range(50):
            (observation, _), over = env.reset(seed=episode), False
            while not over:
                action, ticket = live.act(observation, episode=episode)
                observation, reward, over, _, _ = env.step(action)
                live.observe(ticket, reward, observation, terminated=over)
            live.catch_up()
    assert env.distances()[: leash.LEAST_STEPS].max() < 1e-6 < env.distances()[-64:].max() < 0.4
    assert np.abs(agent.predict(STATES) - half(STATES)).max() < 2 * freedom_of(agent) + 0.03


def test_a_limit_that_the_rule_breaks_does_not_hold_the_agent_to_it():
    """The rule is the best with no limit, so by the return alone the agent would never be let go."""
    agent = rl.SAC(seed=0, hidden_units=(16,), batch_size=32, gradient_steps=1, gamma=0.0, constraints={"size": -2})
    agent.fit(Dial(), 4000, start_from=lambda x: half(x) + 0.3, verbose=0)
    assert -4 < agent.evaluate(Dial(), 100, seed=0).info["size"].mean() < -1.6


OTHER_TASKS = {
    "masks": (lambda: Masked("observation"), lambda x: int(x["action_mask"].argmax()), {"action_mask": True}),
    "candidates": (lambda: Shelf(4), lambda x: 0, {"candidates": "items", "item_units": (4,)}),
    "parts": (
        lambda: AnySpaces(
            Dict(dict.fromkeys("abcdefghijklmnopqrst", SEEN)), Dict(on=MultiBinary(2), set=Box(0, np.inf, (1,)))
        ),
        lambda x: {"on": np.int8([1, 0]), "set": np.abs(x["t"])},
        {},
    ),
    "memory": (Dial, half, {"memory": "gru", "memory_units": 4}),
    "in-graph": (rl.envs.CartPole, lambda x: int(x[2] > 0), {}),
}


def fit_with_freedom(agent, env, rule):
    agent.fit(env, 32, num_envs=2, start_from=rule, epochs=1, verbose=0)
    set_freedom(agent, 0.5)
    assert np.isfinite(agent.fit(env, 32, num_envs=2, epochs=1, verbose=0).history["loss"]).all()
    assert int(agent.optimizer.iterations) and agent.evaluate(env, 1, max_steps=500).returns.size == 1


@pytest.mark.usefixtures("brief_cloning")
@pytest.mark.parametrize("task", OTHER_TASKS)
def test_other_tasks(task):
    make, rule, arguments = OTHER_TASKS[task]
    fit_with_freedom(small("PPO", make, run_eagerly=True, **arguments), make, rule)


@pytest.mark.usefixtures("brief_cloning")
@pytest.mark.parametrize("name", [swept(name, always=("A2C", "Rainbow", "IQL", "XQC", "TDL")) for name in AGENTS])
def test_each_agent_takes_it_or_refuses_it_by_name(name):
    def make():
        return gym.wrappers.TimeLimit(AnySpaces(SEEN, simple_actions(name), 8), 8)

    agent, action = small(name, make, run_eagerly=True), simple_actions(name).sample()
    if name in ("TDL", "GAIL", "Bandit"):
        with pytest.raises(ValueError, match=f"{name} cannot take start_from"):
            agent.fit(make, 32, start_from=lambda _: action)
    else:
        fit_with_freedom(agent, make, lambda _: action)


def broken(observation):
    raise KeyError("setpoint")


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (Dial, {"start_from": "rule"}, TypeError, "must be a function"),
        (Dial, {"start_from": rl.SAC()}, (ValueError, RuntimeError), "start_from"),
        (Dial, {"start_from": half, "workers": 1}, ValueError, "must be a log"),
        (Dial, {"start_from": broken}, KeyError, "setpoint"),
        (Dial, {"start_from": lambda _: np.float32([np.nan])}, ValueError, "start_from rule"),
        (Dial, {"start_from": lambda _: [0.0, 0.0]}, ValueError, "start_from rule"),
        (lambda: Masked(legal=1), {"start_from": lambda _: 0}, ValueError, "the action mask forbids"),
        (rl.Log.record(half, Dial(), episodes=2, seed=0), {"start_from": half}, ValueError, "a log has no steps"),
    ],
)
def test_what_cannot_be_followed_is_refused(make, options, error, message):
    with pytest.raises(error, match=message):
        small("IQL", None, run_eagerly=True, action_mask="mask" in message).fit(make, 16, verbose=0, **options)


@pytest.mark.parametrize(
    ("score", "low", "high"),
    [(-100, 0.401, 0.45), (-103, 0.4, 0.4), (-106, 0.35, 0.399), (-130, 0.2, 0.2), (-70, 0.6, 0.6)],
)
def test_freedom_follows_the_gap_in_any_units(score, low, high):
    for unit in (1e-4, 1, 1e6):
        found = leash.next_freedom(0.4, np.array([unit * score]), -100 * unit, 2 * unit, 16, blends=True)
        assert low - 1e-9 <= found <= high + 1e-9


def test_a_loss_within_the_noise_takes_freedom_from_choices_but_not_from_numbers_near_the_guide():
    def after(freedom, blends):
        return leash.next_freedom(freedom, np.array([-107.0]), -100, 10, 25, blends)

    assert after(0.1, blends=False) < 0.1 < after(0.1, blends=True) and after(0.4, blends=True) < 0.4


def test_later_returns_raise_the_guides_spread_only_as_far_as_its_record_allows():
    found = [leash.likely_std(1, count, [0, swing] * 4) for count, swing in [(4, 0), (4, 2), (4, 50), (601, 50)]]
    assert found == [1, 2, 3, 1.01]


def test_an_env_with_no_episodes_is_judged_in_stretches(monkeypatch):
    monkeypatch.setattr(leash, "LONGEST_EPISODE", 100)
    agent = small("TD3", Dial, train_every=32)
    with pytest.warns(UserWarning, match="No episode finished"):
        agent.fit(Dial(length=None), 800, start_from=half, verbose=0)
    assert freedom_of(agent) > 0


@pytest.mark.usefixtures("brief_cloning")
def test_the_scales_and_the_replay_forget_a_ruinous_rule():
    class Ruinous(AnySpaces):
        """Action 0 costs a thousand times as much, and shows."""

        def step(self, action):
            observation, _, *rest = super().step(action)
            size = 1.0 if action or self.total > 1200 else 1000.0
            self.total += 1
            return np.float32(size * observation), -size, *rest

        total = 0

    agent = rl.DQN(seed=0, hidden_units=(4,), gamma=0.0, warmup_steps=100, prioritized=True, batch_size=16)
    agent.fit(Ruinous(Box(-1, 1, (1,)), Discrete(2), 4), 4000, start_from=lambda _: 0, keep="last", verbose=0)
    assert freedom_of(agent) == 1
    # With all steps counted, both would be in the hundreds.
    assert agent.policy.trunk.preprocessor.moments[0].std() < 30 and agent.policy.value_scale.numpy() < 30
    learner = internals.learner_of(agent)
    assert np.min(internals.replayed_batch(agent).keys) >= learner.leash.left_at.numpy() - 100 > 0
