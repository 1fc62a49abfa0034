"""What `fit` says at its end."""

import warnings

import catalog
import gymnasium as gym
import numpy as np
import probes
import pytest

import tfagents_lite as rl
from tfagents_lite.agents.diagnostics import judge_returns


@pytest.mark.parametrize(
    ("knots", "from_scratch", "words"),
    [
        ([0, 0, 0, 0], True, "no better"),
        ([0, 10, 10, 2, 2], True, "fell"),
        ([10, 10, 1, 1], False, "fell"),
        ([0, 10, 10, 8], True, None),
        ([10, 10, 10], False, None),
    ],
)
def test_curves_are_judged_beyond_their_noise(knots, from_scratch, words):
    curve = np.interp(np.linspace(0, len(knots) - 1, 2000), np.arange(len(knots)), knots)
    verdicts = [judge_returns(np.random.default_rng(x).normal(curve, 2), from_scratch) for x in range(400)]
    assert np.mean([words in (verdict or "") if words else verdict is None for verdict in verdicts]) >= 0.95


def test_an_outlier_or_too_few_telling_episodes_raise_no_alarm():
    random = np.random.default_rng(0)
    learning = random.normal(np.linspace(5, 10, 1000), 1)
    for outlier in (-1e6, 1e9):
        assert judge_returns(np.r_[outlier, learning], True) is None
    rare = (random.random(2000) < 0.02) * np.linspace(15, 20, 2000)
    assert judge_returns(rare, True) is None
    assert "no better" in judge_returns(np.full(30, -200.0), True)


def said(agent, env, steps, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agent.fit(env, steps, verbose=0, **options)
    return [str(x.message) for x in caught if x.category is UserWarning]


@pytest.mark.exhaustive
def test_a_fit_that_learns_says_nothing_and_one_that_does_not_says_so_once():
    assert said(rl.PPO(seed=0), "CartPole-v1", 8000) == []
    (sentence,) = said(rl.PPO(seed=0, gamma=0, entropy_weight=10), "CartPole-v1", 8000)
    assert "no better than at the start" in sentence and "RND" in sentence


class Pick(gym.Env):
    """One step, in which one action of six pays."""

    observation_space, action_space = gym.spaces.Discrete(6), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(6))
        return self.cue, {}

    def step(self, action):
        return self.cue, float(action == self.cue), True, False, {}


def test_one_step_episodes_and_one_large_rollout_raise_no_alarm():
    assert said(rl.PPO(seed=0), Pick, 6000) == said(rl.DQN(seed=0), Pick, 6000) == []
    assert said(rl.PPO(seed=0, rollout_steps=1024, update_epochs=1), Pick, 8192) == []


def test_no_episode_and_a_long_warm_up_are_named():
    (sentence,) = said(
        catalog.small("PPO", None, run_eagerly=True, rollout_steps=64, batch_size=512), probes.Constant, 512
    )
    assert "No episode finished" in sentence and "TimeLimit" in sentence
    (sentence,) = said(rl.DQN(run_eagerly=True, rollout_steps=64), probes.Counter, 512)
    assert "warm-up" in sentence and "warmup_steps" in sentence
