"""Rewards in any units, and schedules that follow the budget."""

import catalog
import internals
import keras
import numpy as np
import probes
import pytest
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl

SPACE = Box(0, 1, (2,))


def paying(name, unit):
    def reward(action):
        return unit * (float(np.sum(action)) - 3)

    return lambda: probes.AnySpaces(SPACE, catalog.simple_actions(name), reward=reward)


@pytest.mark.parametrize(
    "name", [catalog.swept(x) for x in ("PPO", "TDL", "DQN", "Rainbow", "QUOTA", "SyncDQN", "SAC", "TD3", "TQC")]
)
def test_the_unit_of_rewards_changes_the_values_and_not_the_policy(name):
    tiny, huge = (catalog.fitted(name, paying(name, unit), 48) for unit in (1e-6, 1e6))
    for ours, theirs in zip(tiny.trainable_weights, huge.trainable_weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    values = [agent.estimates([0.2, 0.9])["value"] for agent in (tiny, huge)]
    assert values[1] == pytest.approx(1e12 * values[0], rel=1e-2)


@pytest.mark.parametrize("name", ["DQN", "QUOTA", "SAC", "TD3"])
def test_learnt_values_stay_the_same_in_the_envs_units_when_larger_rewards_come(name):
    agent = catalog.fitted(name, paying(name, 1), 32, learning_rate=0, normalize_observations=False)
    before, scale = agent.estimates([0.2, 0.9]), float(agent.policy.value_scale)
    agent.fit(paying(name, 100), 16, num_envs=2, verbose=0)
    assert float(agent.policy.value_scale) > 10 * scale
    for key, value in agent.estimates([0.2, 0.9]).items():
        np.testing.assert_allclose(value, before[key], rtol=1e-4, atol=1e-5)
    for original, lagging in internals.learner_of(agent).target.pairs():
        np.testing.assert_allclose(lagging, original, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("budget", "first", "last", "expected"),
    [
        (10_000, 0, 50, 10_000),
        (10_000, 10_000, 20_000, 20_000),
        (10_000, 10_000, 11_000, 100_000),
        (10_000, 0, 80_000, 80_000),
        (80_000, 70_100, 80_100, 80_000),
        (80_000, 84_000, 85_000, 168_000),
    ],
)
def test_a_budget_moves_only_for_a_fit_that_goes_past_it(budget, first, last, expected):
    assert rl.schedules.next_budget(budget, first, last) == expected


def test_a_schedule_is_spread_over_the_budget_and_goes_on_after_a_stop_and_a_load(tmp_path):
    exploration = rl.EpsilonGreedy(rl.schedules.OverBudget(1.0, 0.0, share=0.01))
    agent = catalog.small("DQN", probes.Constant, exploration=exploration, run_eagerly=True, rollout_steps=20)
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(agent, "stop_training", True))
    agent.fit(probes.Constant(), 20_000, callbacks=[stop], verbose=0)
    assert (agent.budget, float(agent.policy.epsilon)) == (20_000, pytest.approx(0.9))
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    loaded.fit(probes.Constant(), 20, verbose=0)
    assert (loaded.budget, float(loaded.policy.epsilon)) == (20_000, pytest.approx(0.8))


@pytest.mark.parametrize(
    ("features", "actions", "name", "short", "long"),
    [
        (8, Discrete(4), "rollout_size", 512, 2048),
        (3, Box(-1, 1, (1,)), "rollout_size", 1024, 4096),
        (24, Box(-1, 1, (4,)), "initial_std", 0.4, 0.8),
        (17, Box(-1, 1, (6,)), "initial_std", 0.4, 0.4),
    ],
)
def test_ppos_defaults_follow_the_budget(features, actions, name, short, long):
    def default(steps):
        agent = rl.PPO(run_eagerly=True)
        agent.online(Box(0, 1, (features,)), actions, steps=steps).close()
        return getattr(agent.settings, name)

    assert (default(100_000), default(500_000)) == (short, long)


@pytest.mark.parametrize(("joints", "is_pink"), [(4, True), (5, False)])
def test_sac_explores_a_body_of_many_joints_with_white_noise(joints, is_pink):
    agent = rl.SAC(run_eagerly=True, hidden_units=(4,), replay_capacity=2000)
    agent.online(Box(0, 1, (17,)), Box(-1, 1, (joints,))).close()
    assert agent.settings.correlated_noise == is_pink
