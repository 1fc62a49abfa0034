"""Features and rewards as they really come: with heavy tails, sentinels, glitches and large constants."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from cues import Cue, RareStreak, balance, hits, with_sentinel
from hypothesis import given, settings
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.learning.rewards.env_reward import constant_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def learnt(name, steps=10_000, **cue):
    agent = getattr(rl, name)(seed=0)
    agent.fit(lambda: Cue(**cue), steps, verbose=0)
    return agent


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize("show", [balance, with_sentinel])
def test_a_heavy_tail_or_a_sentinel_does_not_blind_a_feature(name, show, tmp_path):
    agent = learnt(name, 20_000, show=show)
    assert hits(agent, show) > 9
    random = np.random.default_rng(0)
    observations = np.float32([[show(cue % 2, random)] for cue in range(300)])
    served = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"](observation=observations)
    agent.save(tmp_path / "agent.keras")
    for actions in (served["action"], rl.load(tmp_path / "agent.keras").predict(observations)):
        np.testing.assert_array_equal(actions, agent.predict(observations))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(
    "cue",
    [
        {"pay": lambda hit, _, steps: -1e6 if steps == 50 else hit},
        {"pay": lambda hit, _, steps: 1e9 if steps == 1 else hit},
        {"pay": lambda hit, action, _: -1e4 if action == 2 else hit, "actions": 3},
        {"pay": lambda hit, *_: 1000 + hit},
    ],
    ids=["one huge cost", "a huge first reward", "a ruinous action", "a constant"],
)
def test_huge_rewards_do_not_drown_the_others(name, cue):
    assert hits(learnt(name, **cue), actions=cue.get("actions", 2)) == 10


@pytest.mark.parametrize(
    ("name", "steps"), [("A2C", 20_000), ("Rainbow", 5000), ("SAC", 3000), ("QRDQN", 5000), ("SyncDQN", 150_000)]
)
def test_other_agents_learn_through_all_of_them_at_once(name, steps):
    def pay(hit, _, steps):
        return -1e9 if steps == 50 else 1000 + hit

    actions = 0 if name == "SAC" else 2
    assert hits(learnt(name, steps, show=with_sentinel, pay=pay, actions=actions), with_sentinel, actions) > 9


@settings(max_examples=4)
@given(st.floats(-1000, 1000), st.floats(-6, 6), st.sampled_from([0, 1e5, -1e9]), st.floats(0, 1))
def test_a_rewards_offset_scale_tail_and_outliers_leave_the_policy_alone(offset, log_scale, outlier, tail):
    random = np.random.default_rng(0)

    def pay(hit, _, steps):
        return 10**log_scale * (offset + hit * random.lognormal(0, tail) + outlier * (steps == 30))

    assert hits(learnt("PPO", 8000, pay=pay)) == 10


class Quit(Cue):
    """A third action ends the episode."""

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, action == 2, truncated, info


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(("constant", "length"), [(1000, 10), (-1000, 1)])
def test_where_episodes_can_end_the_constant_goes_on_counting(name, constant, length):
    def make_env():
        return Quit(pay=lambda hit, *_: constant + hit, actions=3)

    agent = getattr(rl, name)(seed=0)
    agent.fit(make_env, 6000, verbose=0)
    assert agent.evaluate(make_env, 10, seed=0).lengths.tolist() == [length] * 10


def test_values_include_the_constant():
    agent = rl.DQN(seed=0, gamma=0.5, n_step=1)
    agent.fit(lambda: Cue(pay=lambda hit, *_: 1000 + hit), 6000, verbose=0)
    np.testing.assert_allclose(agent.estimates([1.0])["q_values"], [2001, 2002], atol=0.3)


def test_a_rare_ruin_is_still_avoided():
    """The second action pays more nearly always, and far less on average."""
    random = np.random.default_rng(0)
    agent = learnt("DQN", pay=lambda _, action, __: (-1000 if random.random() < 0.02 else 1) if action else 0.5)
    assert agent.predict(np.float32([[0], [1]])).tolist() == [0, 0]


@pytest.mark.parametrize(("name", "sign"), [("DQN", 1), ("QRDQN", -1)])
def test_a_gamble_is_judged_by_its_mean(name, sign):
    """One action pays 1, but -200 once in 50 times, or the same with the signs turned. The other pays nothing."""
    random, agent = np.random.default_rng(0), getattr(rl, name)(seed=0, gamma=0.0)
    warnings.filterwarnings("ignore", "The training return is no better")  # A few jackpots decide that.
    agent.fit(lambda: Cue(pay=lambda _, action, __: sign * action * (-200 if random.random() < 0.02 else 1)), 8000)
    assert agent.predict(np.float32([[0], [1]])).tolist() == [int(sign < 0)] * 2


@given(st.floats(-1e6, 1e6).filter(lambda x: abs(x) > 10), st.sampled_from([0.5, 0.99]))
def test_the_constant_is_found_only_where_no_ending_makes_it_matter(constant, gamma):
    rewards, going_on = constant + np.arange(100) % 2, np.full(100, 1 - gamma)
    assert abs(constant_in(rewards, going_on) * (1 - gamma) - constant) <= 1 + 1e-6
    assert constant_in(rewards, np.where(np.arange(100) % 10, going_on, 1)) == 0


def test_the_atoms_stretch_to_values_beyond_them():
    agent = rl.Rainbow(gamma=0.9, seed=0)
    agent.fit(RareStreak, 20_000, verbose=0)
    worse, better = agent.estimates([1.0])["q_values"]
    assert better == pytest.approx(20, abs=2) and better > worse


def test_a_log_may_have_them_too():
    def make_env():
        return Cue(with_sentinel, lambda hit, _, steps: -1e9 if steps == 50 else 1000 + hit)

    agent, random = rl.IQL(seed=0), np.random.default_rng(0)
    agent.fit(rl.Log.record(lambda _: random.integers(2), make_env(), episodes=200, seed=0), 2000, verbose=0)
    assert hits(agent, with_sentinel) > 9
