"""Rules, random play and the figures in an env's info."""

import catalog
import gymnasium as gym
import numpy as np
import probes
import pytest
from cli_runs import cli
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation
from scripted import quick_agent, quick_fit

import tfagents_lite as rl
from tfagents_lite.envs.opening import first_seed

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
    for seed in range(first_seed(5), first_seed(5) + 12):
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


class Lottery(gym.Env):
    """One step, which shows and pays a number that is drawn for the episode."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn = self.np_random.random(1, np.float32)
        return self.drawn, {}

    def step(self, action):
        return self.drawn, float(self.drawn[0]), True, False, {}


def test_neighbouring_seeds_share_no_episode_and_one_seed_gives_all_policies_the_same():
    agent, seen = quick_fit(Lottery), set()
    for seed in (0, 1, 2, 10, 2**32 - 1):
        returns = agent.evaluate(Lottery, 13, seed=seed).returns.tolist()
        for policy in ("random", lambda _: 0):
            assert rl.evaluate(policy, Lottery, 13, seed=seed).returns.tolist() == returns
        assert agent.evaluate(SyncVectorEnv([Lottery] * 3), 13, seed=seed).returns.tolist() == returns
        assert rl.Log.record(agent, Lottery, 13, seed=seed).rewards.tolist() == returns
        seen.update(returns)
    compared = rl.compare({"a": "random", "b": agent}, Lottery, seeds=3, episodes=1, verbose=False).returns
    assert compared["a"].tolist() == compared["b"].tolist()
    assert len(seen | set(compared["a"])) == 5 * 13 + 3


class Endless(gym.Env):
    observation_space, action_space = Discrete(2), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -1.0, False, False, {}


def limited(steps=60):
    return gym.wrappers.TimeLimit(Endless(), steps)


def test_a_year_of_quarter_hours_is_scored_whole():
    assert rl.evaluate("random", limited(35_040), 1).mean == -35_040


def test_only_an_env_that_declares_no_limit_is_capped(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("tfagents_lite.envs.host.steppers.USUAL_CAP", 50)
    agent = quick_agent()
    logs = agent.fit(limited, 4, num_envs=1, validation_env=limited, validation_episodes=1, verbose=0).history
    assert logs["val_episode_return"] == [-60] and agent.evaluate(limited, 1).mean == -60
    assert len(rl.Log.record(agent, limited, 1)) == 60
    assert rl.compare({"a": agent}, limited, seeds=1, episodes=1, verbose=False).returns["a"] == [-60]
    agent.save(tmp_path / "agent.keras")
    assert cli("evaluate", tmp_path / "agent.keras", "test_evaluate:limited", "--episodes", 1) == 0
    assert "return -60.00" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="cut at max_steps=50.*TimeLimit"):
        assert agent.evaluate(Endless, 1).mean == -50


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TimeLimit(NormalizeObservation(Lottery()), 5),
        lambda: SyncVectorEnv([lambda: NormalizeObservation(Lottery())]),
        lambda: AsyncVectorEnv([lambda: NormalizeObservation(Lottery())]),
        lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Lottery])),
    ],
)
def test_running_statistics_in_a_wrapper_are_refused_before_the_first_step(make):
    agent = quick_fit(Lottery)
    steps = agent.env_steps
    for verb in (agent.fit, agent.evaluate, lambda env: rl.Log.record(agent, env)):
        with pytest.raises(ValueError, match=r"NormalizeObservation.*by itself"):
            verb(make)
    with pytest.raises(ValueError, match="The validation env is wrapped"):
        agent.fit(Lottery, validation_env=make)
    assert agent.env_steps == steps and 0 < rl.evaluate("random", make, 2).mean < 1


class Centred(gym.ObservationWrapper):
    """It subtracts a moving mean, which with no `rate` is that of all that it has seen."""

    def __init__(self, rate=None, noise=0.0):
        super().__init__(Lottery())
        self.rate, self.noise, self.mean, self.count = rate, noise, 0.0, 0

    def observation(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) * (1 / self.count if self.rate is None else self.rate)
        return observation - self.mean + self.noise * np.random.default_rng().random()


@pytest.mark.parametrize("rate", [None, 0.001])
def test_running_statistics_in_a_wrapper_of_ones_own_are_found_on_copies(rate):
    with pytest.raises(ValueError, match=r"wrapped in Centred.*by itself"):
        quick_fit(env := Centred(rate))
    assert env.count == 0


class Normalised(gym.Wrapper):
    def __init__(self, forgets=False):
        super().__init__(Lottery())
        self.forgets, self.total, self.count = forgets, 0.0, 0

    def reset(self, **options):
        if self.forgets:
            self.total, self.count = 0.0, 0
        return self.env.reset(**options)

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count, *rest


def test_running_statistics_in_a_plain_wrapper_are_refused_unless_each_reset_clears_them():
    with pytest.raises(ValueError, match=r"wrapped in Normalised.*by itself"):
        quick_fit(env := Normalised())
    assert env.count == 0 and quick_fit(Normalised(forgets=True)).env_steps == 4


def test_rewards_on_a_running_scale_are_no_score():
    agent = quick_fit(env := gym.wrappers.NormalizeReward(Lottery()))
    for verb in (agent.evaluate, lambda env: agent.fit(Lottery, validation_env=env)):
        with pytest.raises(ValueError, match=r"NormalizeReward.*without it"):
            verb(env)


class Backtest(Lottery):
    """Each reset begins the next day, which pays its number."""

    day = -1

    def reset(self, **options):
        self.day += 1
        return super().reset(**options)

    def step(self, action):
        return super().step(action)[0], float(self.day), True, False, {}


def test_an_env_that_goes_through_its_days_is_scored_on_each():
    assert quick_fit(Lottery).evaluate(Backtest, 20).returns.tolist() == list(range(20))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Centred(rate=0),
        lambda: Centred(rate=0.1),
        lambda: Centred(rate=0, noise=0.1),
        lambda: AsyncVectorEnv([lambda: gym.wrappers.NormalizeReward(Lottery())]),
    ],
    ids=["a count", "a filter", "noise", "statistics of rewards"],
)
def test_other_state_in_a_wrapper_is_taken(make):
    assert quick_agent().fit(make, 4, num_envs=1, verbose=0).history["episodes"] == [4]


def test_frozen_statistics_are_a_wrapper_like_any_other():
    env = NormalizeObservation(Lottery())
    assert any("NormalizeObservation" in problem for problem in rl.check_env(env).problems)
    env.update_running_mean = False
    assert quick_fit(env).env_steps == 4
