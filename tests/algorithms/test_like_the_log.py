"""A policy from a log takes only actions like the logged ones, and waits for rewards that come late."""

import catalog
import numpy as np
import pandas as pd
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box

import tfagents_lite as rl
from tfagents_lite.logs.transitions import Transitions, hidden_delay

ROLES = {"state": "x", "action": "a", "reward": "r"}
STATES = np.linspace(-1, 1, 200, dtype=np.float32)


def fit(name, log, updates=500, **arguments):
    agent = getattr(rl, name)(seed=0, hidden_units=(16,), batch_size=128, learning_rate=0.01, **arguments)
    agent.fit(log, updates, epochs=1, verbose=0)
    return agent


def swerves(left=0.5, rows=2000):
    """Steering near -1 or 1. Both earn the same."""
    random = np.random.default_rng(0)
    steering = np.where(random.random(rows) < left, -1, 1) + random.normal(0, 0.04, rows)
    return pd.DataFrame({"x": random.uniform(-1, 1, rows), "a": steering, "r": -np.square(np.abs(steering) - 1)})


@pytest.mark.parametrize("name", ["IQL", "BC", "TD3", "CQL"])
def test_two_good_ways_are_not_averaged(name, tmp_path):
    fit(name, rl.Log.from_frame(swerves(), **ROLES)).save(tmp_path / "agent.keras")
    agent = rl.load(tmp_path / "agent.keras")
    answers = [agent.predict({"x": STATES}, deterministic=greedy)["a"] for greedy in (True, False)]
    if name == "IQL":
        model = tf.saved_model.load(agent.export(tmp_path / "model"))
        answers += [model.signatures[name](x=tf.constant(STATES))["a"] for name in ("serving_default", "sample")]
    np.testing.assert_allclose(np.abs(answers), 1, atol=0.2)


@pytest.mark.parametrize("name", ["IQL", *map(catalog.swept, ["TD3", "CQL"])])
def test_the_better_way_is_taken_though_it_is_rarer_and_only_where_the_log_took_it(name):
    frame = swerves(left=0.7)
    frame = frame.assign(a=frame.a - np.sign(frame.a) * (frame.x < 0)).assign(r=lambda rows: rows.a.round())
    steering = fit(name, rl.Log.from_frame(frame, **ROLES), 1000).predict({"x": STATES})["a"]
    np.testing.assert_allclose(steering[abs(STATES) > 0.2], STATES[abs(STATES) > 0.2] > 0, atol=0.2)


def test_labels_come_only_in_logged_combinations_in_every_format(tmp_path):
    # The commonest of each column, taken apart, make a coupon by phone.
    pairs = [("advice", "phone")] * 4 + [("coupon", "app")] * 3 + [("coupon", "post")] * 3
    frame = pd.DataFrame(pairs * 100, columns=["a", "b"]).assign(x=np.linspace(-1, 1, 1000), amount=STATES.repeat(5))
    agent = fit("BC", rl.Log.from_frame(frame, state="x", action=["a", "b", "amount"]))
    answers = agent.predict({"x": STATES})
    assert set(zip(answers["a"], answers["b"], strict=True)) <= set(pairs)
    # An export is refused unless the file acts as the agent does.
    agent.export(tmp_path / "policy.tflite", format="litert")
    agent.export(tmp_path / "policy.onnx", format="onnx")


@pytest.mark.parametrize(("name", "options"), [("TD3", {}), ("BC", {"rollout_size": 4, "update_epochs": 1})])
def test_in_an_env_the_policy_is_free_to_leave_the_log(name, options):
    env = probes.Constant(Box(-1, 1, (1,)))
    log = rl.Log.from_arrays(np.zeros((9, 1)), np.zeros((9, 1)), rewards=np.arange(9), action_space=env.action_space)
    agent, observation = fit(name, log, 1, run_eagerly=True, action_modes=1, **options), np.zeros(1)
    agent.policy.actor.layers[-1].bias.assign([5.0])
    agent.policy.modes.starts.assign([[-0.5]])
    assert agent.predict(observation) == pytest.approx(-0.5, abs=0.1)
    agent.fit(env, 4, num_envs=1, epochs=1, start_from=False, verbose=0)
    assert agent.predict(observation) == pytest.approx(1, abs=0.1)


def test_td3_follows_its_critic_no_further_than_the_logs_noise():
    random = np.random.default_rng(0)
    x, noise = random.uniform(-1, 1, 2000), random.normal(0, 0.05, 2000)
    frame = pd.DataFrame({"x": x, "a": x + noise, "r": noise, "day": np.arange(2000) // 20})
    agent = fit("TD3", rl.Log.from_frame(frame, episode="day", terminated=False, **ROLES), 1000, gamma=0.5)
    shifts = agent.predict({"x": STATES})["a"] - STATES
    assert shifts.mean() > 0.02 and shifts.max() < 0.2


def calls(delay, shown=False, days=40, episodes=100):
    """A call costs 1 and later earns three times the customer's interest. Half of a good rule's actions are random."""
    random = np.random.default_rng(0)
    x = random.random((episodes, days))
    a = np.where(random.random(x.shape) < 0.5, x > 1 / 3, random.random(x.shape) < 0.5)
    due = {f"due_{lag}": np.pad(3 * x * a, [(0, 0), (lag, 0)])[:, :days] for lag in range(delay + 1)}
    columns = due | {"x": x, "a": np.where(a, "call", "wait"), "r": due[f"due_{delay}"] - a}
    frame = pd.DataFrame({name: cells.ravel() for name, cells in columns.items()}).assign(id=np.arange(x.size) // days)
    state = ["x", *list(due)[1:]] if shown else "x"
    return rl.Log.from_frame(frame, **ROLES | {"state": state}, episode="id", terminated=False)


@pytest.mark.parametrize(("delay", "shown", "found"), [(0, False, 0), (1, False, 1), (15, False, 15), (6, True, 0)])
def test_a_delay_is_found_unless_the_state_shows_what_is_due(delay, shown, found):
    log = calls(delay, shown)
    assert hidden_delay(Transitions.of(log, log.env_spaces), 20) == found


@pytest.mark.parametrize("name", ["CQL", catalog.swept("IQL")])
def test_a_cost_is_paid_for_a_reward_that_comes_many_steps_later(name):
    agent = fit(name, calls(9), 1000)
    assert agent.predict({"x": [0.05, 0.6, 0.9]})["a"].tolist() == ["wait", "call", "call"]
