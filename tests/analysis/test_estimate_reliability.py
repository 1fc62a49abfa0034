"""What a log never shows widens an estimate's interval, or clears `reliable`."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import tfagents_lite as rl

ROLES = {"state": "x", "action": "action", "reward": "reward"}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("tfagents_lite.log_models.ensemble.ROUNDS", 10)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def coin_tosses(random, episodes, length):
    """A state that means nothing yet, and an action of 0 or 1."""
    who, step = np.indices((episodes, length)).reshape(2, -1)
    x, action, noise = random.random(len(who)), random.integers(2, size=len(who)), random.normal(0, 0.3, len(who))
    return pd.DataFrame({"who": who, "step": step, "x": x, "action": action, "noise": noise})


def assert_holds(policy, log, truth, width):
    found = rl.estimate_value(policy, log)
    assert found.reliable and found.low <= truth <= found.high < found.low + width


def assert_doubted(policy, log, problem):
    with pytest.warns(UserWarning, match=f"cannot tell.*{problem}"):
        assert not rl.estimate_value(policy, log).reliable


def test_a_fixed_rule_says_nothing_of_the_applicants_whom_it_never_approved(random):
    frame = coin_tosses(random, 4000, 1).eval("action = 1 * (x < 0.92)").eval("reward = action * (5 + noise)")
    log = rl.Log.from_frame(frame, **ROLES)
    assert_doubted(lambda row: 1, log, r"supports its action in only 9[12]")
    assert_holds(lambda row: int(row["x"] < 0.92), log, 4.6, 0.2)


def test_a_small_exception_to_a_random_rule_is_found_whatever_else_the_policy_does_there(random):
    frame = coin_tosses(random, 8000, 1).eval("action = action * (abs(x - 0.6) > 0.006)").eval("reward = 5 * action")
    log = rl.Log.from_frame(frame, **ROLES)
    for policy in (lambda row: 1, "random"):
        assert_doubted(policy, log, "never shows it in a group of rows that is marked by .*x")
    assert_holds(lambda row: int(row["x"] < 0.5), log, 2.5, 0.4)


def test_an_exception_by_a_sum_of_many_columns_is_found(random):
    states = random.normal(size=(6000, 6))
    actions = random.integers(2, size=6000) * (states.sum(axis=1) < 5)
    log = rl.Log.from_arrays(states, actions, rewards=5 * actions + random.normal(size=6000))
    assert_doubted(lambda _: 1, log, "marked by a weighted sum")
    assert_holds(lambda _: 0, log, 0, 0.2)


def test_an_action_between_the_logged_ones_is_not_covered(random):
    frame = coin_tosses(random, 3000, 1).eval("action = 2 * action - 1 + noise / 3").eval("reward = 5 + action + x")
    log = rl.Log.from_frame(frame, **ROLES)
    assert_doubted(lambda row: 0.0, log, "supports its action in only 0%")
    assert_holds(lambda row: 1.0, log, 6.5, 0.2)


def test_a_narrow_gap_counts_though_the_policy_seldom_enters_it(random):
    frame = coin_tosses(random, 3000, 1)
    frame["action"] = (2 * frame.action - 1) * random.uniform(0.1, 1.2, len(frame))
    log = rl.Log.from_frame(frame.eval("reward = 5 + action + noise"), **ROLES)
    assert_doubted(lambda row: 0.0 if row["x"] > 0.98 else 0.7, log, "supports its action in only 9")
    assert_holds(lambda row: 0.7, log, 5.7, 0.3)


def test_a_policy_that_drives_the_state_past_all_logged_ones_is_doubted(random):
    frame = coin_tosses(random, 200, 25).eval("push = 2 * action - 1 + noise / 3").eval("reward = 1 + action")
    frame["x"] = frame.groupby("who").push.cumsum() - frame.push
    log = rl.Log.from_frame(frame, **ROLES, episode="who", terminated=False)
    assert_doubted(lambda row: 1, log, "would leave the log's data")


def test_episodes_that_end_on_time_with_no_clock_are_played_to_their_end(random):
    frame = coin_tosses(random, 500, 10).eval("reward = 10 + action + noise")
    assert_holds(lambda row: 1, rl.Log.from_frame(frame, **ROLES, episode="who", terminated=True), 110, 3)


def test_a_late_effect_that_the_state_hides_is_doubted(random):
    frame = coin_tosses(random, 500, 6)
    frame["reward"] = 10 - frame.action + 3 * frame.groupby("who").action.shift(fill_value=0) + frame.noise
    log = rl.Log.from_frame(frame, **ROLES, episode="who", terminated=False)
    assert_doubted(lambda row: 1, log, "depends on earlier actions")


def test_simulated_episodes_have_masks(random):
    """The action that pays 3 is legal half of the time."""
    masks = random.random((4000, 3)) < [1, 1, 0.5]
    actions, states = (random.random(masks.shape) * masks).argmax(axis=1), random.random((4000, 1))
    episodes, rewards = np.arange(4000) // 5, 3.0 * (actions == 2)
    log = rl.Log.from_arrays(states, actions, rewards=rewards, action_masks=masks, episodes=episodes)
    assert_holds("random", log, 5 * 0.5, 1)
    assert_doubted(lambda _: 2, log, "supports its action in only [45]")
    agent = rl.IQL(seed=0, hidden_units=(8,), learning_rate=0.01)
    agent.fit(log, 300, verbose=0)
    assert_holds(agent, log, 5 * 3 * np.mean(agent.predict(states, action_mask=masks) == 2), 3)


def test_propensities_that_are_right_only_on_average_are_doubted(random):
    frame = coin_tosses(random, 2500, 2).assign(chance=0.5)
    frame["action"] = 1 * (random.random(len(frame)) < np.where(frame.x > 0.5, 0.6, 0.4))
    frame = frame.eval("reward = 10 * x + action + noise")
    log = rl.Log.from_frame(frame, **ROLES, episode="who", terminated=False, propensity="chance")
    assert_doubted(lambda row: 1, log, "in place of 1 in a group of rows")


@pytest.mark.parametrize("named", [False, True])
def test_the_interleaved_episodes_of_a_live_loop_need_names(random, named):
    """Five cues make an episode, and matching one pays 1."""
    cues = random.integers(2, size=(50, 6, 3))
    with rl.PPO(seed=0, hidden_units=(8,)).online(gym.spaces.Discrete(2), gym.spaces.Discrete(2)) as live:
        for batch, step, seat in np.ndindex(50, 5, 3):
            cue, following = cues[batch, step : step + 2, seat]
            action, ticket = live.act(cue, episode=(batch, seat) if named else None)
            live.observe(ticket, float(action == cue), following, terminated=step == 4)
    if named:
        assert_holds(lambda cue: cue, live.to_log(), 5, 1)
    else:
        assert_doubted(lambda cue: cue, live.to_log(), "episodes are unknown")


def test_an_effect_that_flips_is_doubted_and_its_latest_rows_are_not(random):
    frame = coin_tosses(random, 3000, 1).eval("reward = 10 + action * (2 - 4 * (who >= 1500)) + noise")
    assert_doubted(lambda row: 1, rl.Log.from_frame(frame, **ROLES, order="who"), "drifts")
    assert_holds(lambda row: 1, rl.Log.from_frame(frame[1500:], **ROLES, order="who"), 8, 0.3)


def test_dropped_rows_widen_the_interval_and_many_clear_the_flag(random):
    """An empty reward is a sale that was not made."""
    frame = coin_tosses(random, 3000, 1).assign(reward=10 + random.normal(0, 0.01, 3000))

    def without(column, share):
        emptied = frame.assign(**{column: frame[column].mask(frame.who < share * len(frame))})
        return rl.Log.from_frame(emptied, **ROLES, missing="drop")

    assert_holds(lambda row: 1, without("reward", 0.005), 9.951, 0.15)
    assert_doubted(lambda row: 1, without("reward", 0.03), "3.0% of its rows were dropped for an empty reward")
    assert_doubted(lambda row: 1, without("x", 0.1), "10.0% of its rows were dropped for an empty cell")


@pytest.mark.parametrize("action", ["action", "action + noise / 9"])
def test_rewards_that_one_action_lacks_more_often_are_refused(random, action):
    frame = coin_tosses(random, 2000, 1).eval("reward = 10 + 10 * action + noise")
    frame["reward"] = frame.reward.where(random.random(len(frame)) < 0.6 - 0.5 * frame.action)
    frame["action"] = frame.eval(action)
    with pytest.raises(ValueError, match=r"missing=\{'reward': 0\} if .* nothing was earned.*drop"):
        rl.Log.from_frame(frame, **ROLES)
    log = rl.Log.from_frame(frame, **ROLES, missing="drop")
    problem = r"empty in [89]\d.\d% of the rows where 'action' is .*missing=\{'reward': 0\}"
    with pytest.raises(ValueError, match=problem):
        rl.IQL().fit(log)
    assert rl.Log.from_config(log.get_config()).dropped == log.in_columns(log.columns).dropped == log.dropped
    if action == "action":
        assert_doubted(lambda row: 1, log, problem)
