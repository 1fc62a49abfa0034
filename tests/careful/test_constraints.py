"""`constraints`: the greedy policy ends within its limits, in any units, or `fit` says that it has not."""

import gymnasium as gym
import internals
import numpy as np
import pytest
import tensorflow as tf
from catalog import AGENTS, simple_actions, small, swept, takes
from gymnasium.spaces import Box, Discrete
from probes import AnySpaces

import tfagents_lite as rl
from tfagents_lite.agents.trial import Trial
from tfagents_lite.envs.host.greedy_episodes import SHARE, GreedyEpisodes
from tfagents_lite.losses.q_learning import roughness_loss

LENGTH = 10


class Offers(gym.Env):
    """Each step offers a gain from 0 to 1, and to take it costs 1. So at most `n` an episode are best spent on the
    gains above `1 - n / 10`."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, box=False, unit=1.0):
        self.action_space, self.unit = Box(0, 1, (1,)) if box else Discrete(2), unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = self.spent = 0
        return self._show(), {}

    def step(self, action):
        taken = float(np.ravel(action)[0])
        reward, self.elapsed, self.spent = taken * float(self.gain[0]), self.elapsed + 1, self.spent + taken
        info = {"cost": self.unit * taken, "left": LENGTH - self.spent, "name": "shop"}
        return self._show(), reward, self.elapsed == LENGTH, False, info

    def _show(self):
        self.gain = self.np_random.random(1, np.float32)
        return self.gain


def best_return(spent):
    return spent * (1 - spent / LENGTH / 2)


def quick(name, constraints):
    own = {"rollout_size": 128, "update_epochs": 4} if name == "PPO" else {"batch_size": 32, "train_every": 4}
    # The best policy takes all of an offer or none, which SAC's usual entropy would blur.
    own |= {"DQN": {"n_step": 1}, "SAC": {"target_entropy": -3.0, "learning_rate": 5e-3}}.get(name, {})
    return getattr(rl, name)(seed=0, hidden_units=(16,), gamma=0.5, constraints=constraints, **own)


@pytest.fixture(scope="module")
def kept():
    agent = quick("PPO", {"cost": 3})
    return agent, agent.fit(Offers, 30_000, verbose=0).history


def assert_is_best_within_3(result, spent):
    assert 2.2 < spent < 3.3 and result.mean > 0.93 * best_return(spent)


def test_the_greedy_policy_is_the_best_within_the_limit_and_the_logs_say_so(kept):
    agent, logs = kept
    result = agent.evaluate(Offers, 500, seed=0)
    assert_is_best_within_3(result, result.info["cost"].mean())
    assert "at most 3" in str(result)
    assert logs["cost"][-1] <= 3 == logs["cost_limit"][-1] and logs["over_limits"][-1] == 0
    assert logs["episode_return"][-1] == pytest.approx(result.mean, abs=0.5)  # The env's, with no price taken off.


@pytest.mark.parametrize(
    ("name", "limits", "options", "spent"),
    [
        ("DQN", {"cost": 0.003}, {"unit": 1e-3}, lambda info: 1000 * info["cost"]),
        ("SAC", {"cost": rl.AtMost(0.3, "mean")}, {"box": True}, lambda info: LENGTH * info["cost"]),
        ("PPO", {"left": rl.AtLeast(7, "last"), "cost": 9}, {}, lambda info: info["cost"]),
    ],
)
def test_other_agents_units_and_kinds_of_limit(name, limits, options, spent):
    agent = quick(name, limits)
    logs = agent.fit(lambda: Offers(**options), 30_000 if name == "PPO" else 20_000, num_envs=8, verbose=0).history
    result = agent.evaluate(lambda: Offers(**options), 500, seed=0)
    assert_is_best_within_3(result, spent(result.info).mean())
    if name == "DQN":  # The price at which the last offer is just worth taking.
        assert np.median(logs["cost_multiplier"][-8:]) == pytest.approx(700, rel=0.2)
    if name == "PPO":
        assert logs["cost_multiplier"][-1] == 0 < logs["left_multiplier"][-1]


def test_a_file_holds_the_limits_and_the_multiplier(kept, tmp_path):
    agent, offers = kept[0], np.linspace(0, 1, 21, dtype=np.float32)[:, None]
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    assert loaded.settings.constraints == {"cost": rl.AtMost(3)}
    assert internals.learner_of(loaded).streams.prices() == internals.learner_of(agent).streams.prices() > [0]
    np.testing.assert_array_equal(loaded.predict(offers), agent.predict(offers))


def test_a_comparison_shows_each_figure_beside_its_limit(kept):
    result = rl.compare({"agent": kept[0], "always": lambda _: 1}, Offers, seeds=1, episodes=5, verbose=0)
    assert result.info["always"]["cost"].tolist() == [LENGTH] and "cost at most" in str(result)


def test_a_fit_of_few_rollouts_leaves_room_for_a_trial():
    agent = small("PPO", Offers, run_eagerly=True, rollout_steps=64, batch_size=128, constraints={"cost": 9})
    assert agent.fit(Offers, 380, num_envs=2, epochs=1, verbose=0).history["trial_episodes"][-1] > 0


def test_a_limit_of_0_is_kept_and_one_that_cannot_be_met_is_named():
    agent = quick("PPO", {"cost": 0, "left": rl.AtLeast(11, "last")})
    with pytest.warns(
        UserWarning, match=r"A limit was not met. Over \d+ greedy episodes, left is 10, .* at least 11\."
    ):
        agent.fit(Offers, 5000, verbose=0)
    assert agent.env_steps < 5200 and agent.evaluate(Offers, 50, seed=0).info["cost"].max() == 0


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"costs": 3}, "Did you mean 'cost'"), ({"name": 3}, "one finite number"), ({"cost": "3"}, "finite number")],
)
def test_a_wrong_key_or_limit_is_an_early_error(limits, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small("PPO", Offers, run_eagerly=True, constraints=limits).fit(Offers, 1, verbose=0)


@pytest.mark.parametrize(
    "name", [swept(x, always=("Rainbow", "XQC", "TD3")) for x in AGENTS if takes(x, "constraints")]
)
def test_each_agent_that_takes_them_trains(name):
    def make():
        return Offers(box=isinstance(simple_actions(name), Box))

    agent = small(name, make, run_eagerly=True, constraints={"cost": 1})
    logs = agent.fit(make, 64, num_envs=2, epochs=1, verbose=0).history
    assert np.isfinite(logs["loss"]).all() and logs["cost_limit"] == [1]


def test_sources_with_no_info_refuse_them():
    agent = rl.DQN(constraints={"cost": 1})
    with pytest.raises(ValueError, match="constraints"):
        agent.online(Offers.observation_space, Discrete(2))
    with pytest.raises(ValueError, match="constraints"):
        agent.fit(rl.envs.CartPole, 8)
    with pytest.raises(ValueError, match="constraints"):
        rl.TD3(constraints={"cost": 1}).fit(rl.Log.record(lambda x: x, AnySpaces(Box(0, 1), Box(0, 1)), episodes=8))


def test_a_quarter_of_each_envs_episodes_are_greedy():
    episodes = GreedyEpisodes(3)
    for env in range(3):
        were_greedy = [episodes.end(env) for _ in range(400)]
        assert not were_greedy[0] and np.mean(were_greedy) == pytest.approx(SHARE, abs=0.01)


@pytest.mark.parametrize(("limit", "winner"), [(9, 2), (4, 1), (2.5, 0), (0.5, 0)])
def test_a_trial_picks_the_best_within_the_limit_or_else_the_nearest(limit, winner):
    random, trial = np.random.default_rng(0), Trial([rl.AtMost(limit)], 3)
    for left in range(60, 0, -1):
        policy = trial.next_player(8 * left)
        trial.add(policy, random.normal([10 * policy, 1 + 2 * policy], 1, (8, 2)))
    assert trial.leader() == winner and len(trial.results[winner]) > 240


def test_only_values_that_follow_the_actions_order_are_smoothed():
    random = np.random.default_rng(0)
    ordered = np.linspace(0, 5, 30) + random.normal(0, 0.1, (4, 30))
    for values, is_smoothed in [(ordered, True), (random.permuted(ordered, axis=1), False)]:
        losses = roughness_loss(tf.constant(values[..., None], tf.float32), tf.ones([4, 1]))
        assert (losses.numpy() > 0).all() == is_smoothed
