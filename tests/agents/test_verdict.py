"""What `fit` says at its end."""

import warnings

import catalog
import numpy as np
import probes
import pytest

import tfagents_lite as rl
from tfagents_lite.agents.verdict import judge_returns


@pytest.mark.parametrize(
    ("knots", "from_scratch", "words"),
    [
        ([0, 0, 0, 0], True, "no better"),
        ([0, 10, 10, 2, 2], True, "collapsed"),
        ([10, 10, 1, 1], False, "collapsed"),
        ([0, 10, 10, 8], True, None),
        ([10, 10, 10], False, None),
    ],
)
def test_curves_are_judged_beyond_their_noise(knots, from_scratch, words):
    curve = np.interp(np.linspace(0, len(knots) - 1, 2000), np.arange(len(knots)), knots)
    verdicts = [judge_returns(np.random.default_rng(x).normal(curve, 2), from_scratch) for x in range(40)]
    assert np.mean([words in (verdict or "") if words else verdict is None for verdict in verdicts]) >= 0.95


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


def test_no_episode_and_a_long_warm_up_are_named():
    (sentence,) = said(
        catalog.small("PPO", None, run_eagerly=True, rollout_steps=64, batch_size=512), probes.Constant, 512
    )
    assert "No episode finished" in sentence and "TimeLimit" in sentence
    (sentence,) = said(rl.DQN(run_eagerly=True, rollout_steps=64), probes.Counter, 512)
    assert "warm-up" in sentence and "warmup_steps" in sentence
