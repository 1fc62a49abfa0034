"""Rules, random play and the figures in an env's info."""

import catalog
import gymnasium as gym
import numpy as np
import probes
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tfagents_lite as rl

HOW = {"up": "last", "down": "max", "lost": "sum", "stock": "mean"}
FIGURES = {"up": 3, "down": -1, "lost": 4, "stock": 20, "success_rate": 1}


class Reporting(probes.Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"up": self.elapsed, "down": -self.elapsed, "stock": np.float32(10 * self.elapsed), "note": "fine"}
        return *outcome, info | {"is_success": self.elapsed == 3} | ({"lost": 4} if self.elapsed == 2 else {})


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_info_is_summed_up_for_each_episode_in_fit_validation_and_evaluate(mode, capsys):
    def make_env():
        return SyncVectorEnv([Reporting] * 2, autoreset_mode=mode) if mode else Reporting()

    agent = catalog.small("PPO", Reporting, run_eagerly=True, rollout_steps=4)
    logs = agent.fit(make_env, 8, validation_env=make_env, validation_episodes=3, info_metrics=HOW, verbose=2).history
    for name, value in FIGURES.items():
        assert logs[name] == logs[f"val_{name}"] == [value]
    assert "success_rate 1, up 3, down -1, lost 4, stock 20" in capsys.readouterr().out
    result = agent.evaluate(make_env, 3, info_metrics=HOW)
    assert {name: x.tolist() for name, x in result.info.items()} == {name: [x] * 3 for name, x in FIGURES.items()}
    assert "stock" not in agent.fit(make_env, 8, verbose=0).history


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["stok"], "'stok'.*Did you mean 'stock'"),
        (["note"], r"info\['note'\] must be one number"),
        ({"up": "median"}, "must be one of"),
        (["loss"], "use already"),
    ],
)
def test_a_bad_key_is_an_error_before_any_update(metrics, message):
    agent = catalog.small("PPO", Reporting, run_eagerly=True)
    with pytest.raises(ValueError, match=message):
        agent.fit(Reporting, 64, info_metrics=metrics, verbose=0)
    assert agent.env_steps == 0


def test_a_rule_scores_as_in_a_plain_loop_on_the_episodes_that_an_agent_gets():
    def lean(observation):
        return observation[2] > 0

    env, expected = gym.make("CartPole-v1"), []
    for seed in range(5, 17):
        observation, over = env.reset(seed=seed)[0], False
        expected.append(0)
        while not over:
            observation, _, over, *_ = env.step(int(lean(observation)))
            expected[-1] += 1
    assert rl.evaluate(lean, "CartPole-v1", 12, seed=5).returns.tolist() == expected
    agent = catalog.fitted("PPO", lambda: gym.make("CartPole-v1"))
    as_agent, as_rule = (rl.evaluate(x, "CartPole-v1", 12, seed=5).returns for x in (agent, agent.predict))
    np.testing.assert_array_equal(as_agent, as_rule)


def test_random_play_keeps_to_spaces_and_masks_and_repeats_for_a_seed():
    actions = Dict(a=Discrete(3, start=-1), b=MultiDiscrete([2, 3]), c=MultiBinary(2), d=Box(-np.inf, 3, (2,)))
    actions["e"] = Box(0, 1, (), np.int64)
    env = probes.AnySpaces(Discrete(2), actions, reward=lambda action: float(action["a"] + action["e"]))
    first, second = (rl.evaluate("random", env, 200, seed=0) for _ in range(2))
    assert first.returns.tolist() == second.returns.tolist() and first.mean == pytest.approx(2, abs=0.4)
    for source in ("info", "method", "observation"):
        assert rl.evaluate("random", probes.Masked(source), 20, seed=0).mean == pytest.approx(4 / 6, abs=0.5)


@pytest.mark.parametrize("answer", [2, 0.5, None, "left", [0, 1]])
def test_a_rules_impossible_action_is_named(answer):
    with pytest.raises(ValueError, match=r"The policy gave .* not in Discrete\(2\)"):
        rl.evaluate(lambda _: answer, "CartPole-v1")
