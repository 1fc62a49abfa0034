"""That A2C and PPO learn, and that each option does what it says."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from probes import AnySpaces, Constant, time_limited

import tfagents_lite as rl


class Delayed(gym.Env):
    """The first action is paid one step later, if it matched the cue."""

    observation_space, action_space = Discrete(4), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        if self.state < 2:
            self.state = 2 + int(action == self.state)
            return self.state, 0.0, False, False, {}
        return self.state, float(self.state == 3), True, False, {}


@pytest.mark.parametrize(
    "returns", ["monte_carlo", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gae", "n_step", "td", "q"))]
)
def test_each_a2c_return_learns_a_delayed_reward(returns):
    agent = rl.A2C(seed=0, returns=returns, hidden_units=(), learning_rate=0.03, rollout_steps=8, gamma=0.9)
    agent.fit(Delayed, 10_000, epochs=1, verbose=0)
    assert agent.evaluate(Delayed, 50, seed=0, deterministic=False).mean > 0.85
    np.testing.assert_allclose(agent.estimates(np.arange(4))["value"], [0.9, 0.9, 0, 1], atol=0.2)


@pytest.mark.exhaustive
def test_ppo_learns_cartpole_on_the_twin(capsys):
    agent = rl.PPO(seed=1)
    agent.fit("CartPole-v1", 40_000)
    assert "in-graph twin" in capsys.readouterr().out
    assert agent.evaluate("CartPole-v1", seed=0).mean > 300


@pytest.mark.exhaustive
def test_the_same_seed_gives_the_same_weights_whatever_the_epochs():
    first, second = (rl.A2C(seed=1, hidden_units=()) for _ in range(2))
    first.fit("CartPole-v1", 5000, verbose=0)
    second.fit("CartPole-v1", 5000, epochs=3, verbose=0)
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.exhaustive
def test_ppo_learns_every_part_of_a_mixed_action():
    actions = Dict(
        pair=Tuple([Discrete(3, start=-1), Box(100, 200, (1,))]), bits=MultiBinary(2), dials=MultiDiscrete([2, 3])
    )

    def reward(action):
        discrete = int(action["pair"][0] == -1) + (action["bits"] == [1, 0]).sum() + (action["dials"] == [1, 2]).sum()
        return discrete - abs(action["pair"][1][0] - 175) / 25

    agent = rl.PPO(seed=0, hidden_units=(), learning_rate=0.01, rollout_steps=32)
    agent.fit(lambda: AnySpaces(Discrete(1), actions, 1, reward), 5000, epochs=1, verbose=0)
    assert reward(agent.predict(0)) > 4.75


@pytest.mark.parametrize("append_time", [True, False])
@pytest.mark.exhaustive
def test_only_a_critic_that_sees_the_time_explains_a_fixed_horizon(append_time):
    options = {"gamma": 1.0, "gae_lambda": 1.0, "rollout_steps": 50, "hidden_units": (), "learning_rate": 0.01}
    agent = rl.PPO(seed=0, append_time=append_time, **options)
    logs = agent.fit(lambda: time_limited(50), 12_000, epochs=4, verbose=0).history
    assert logs["explained_variance"][-1] == pytest.approx(float(append_time), abs=0.02)
    if append_time:
        assert agent.estimates([0.0])["value"] == pytest.approx(50, abs=2)
        with pytest.raises(ValueError, match="time limit is 9"):
            agent.fit(time_limited(9))


def test_append_time_needs_a_limit():
    with pytest.raises(ValueError, match="TimeLimit"):
        rl.PPO(append_time=True).fit(Constant)


def paying_for_action_0():
    return AnySpaces(Box(1000, 1001, (2,)), Discrete(2), 1, lambda action: float(action == 0))


def one_update(**arguments):
    agent = rl.PPO(seed=0, hidden_units=(), rollout_steps=32, batch_size=32, run_eagerly=True, **arguments)
    return agent, agent.fit(paying_for_action_0(), 32, verbose=0).history


def test_the_ratio_is_1_before_the_first_step():
    _, logs = one_update(update_epochs=1)
    assert logs["kl"] == pytest.approx([0], abs=1e-7) and logs["clip_fraction"] == [0]


def test_clipping_and_target_kl_hold_an_update_back():
    options = {"update_epochs": 12, "learning_rate": 0.003}
    free, clipped = (one_update(clip_ratio=ratio, **options)[1]["kl"][0] for ratio in (100, 0.05))
    assert clipped < free / 2
    assert int(one_update(target_kl=1e-4, **options)[0].optimizer.iterations.numpy()) == 2


def test_normalisation_learns_the_statistics_after_the_update():
    agent, _ = one_update(update_epochs=1)
    np.testing.assert_allclose(agent.policy.trunk.preprocessor.moments[0].mean.numpy(), 1000.5, atol=0.2)


@pytest.mark.parametrize(("clip_rewards", "value"), [(True, 1), (False, 50)])
def test_values_are_in_reward_units_after_clipping(clip_rewards, value):
    agent = rl.A2C(seed=0, gamma=0.0, clip_rewards=clip_rewards, hidden_units=(), learning_rate=0.02, rollout_steps=4)
    agent.fit(lambda: time_limited(reward=50.0), 6000, epochs=1, verbose=0)
    assert agent.estimates([0.0])["value"] == pytest.approx(value, rel=0.05)


def test_an_own_encoder_is_trained_and_saved(tmp_path):
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
    encoder = keras.Model(inputs, keras.layers.Dense(5)(keras.layers.Concatenate()(list(inputs.values()))))
    before, space = encoder.get_weights()[0], Dict(b=Discrete(3), a=Box(0, 1, (2,)))
    agent = rl.A2C(encoder=encoder, rollout_steps=4, run_eagerly=True)
    agent.fit(AnySpaces(space, Discrete(2)), 8, verbose=0)
    assert not np.allclose(before, encoder.get_weights()[0])
    agent.save(tmp_path / "agent.keras")
    observation = space.sample()
    assert rl.load(tmp_path / "agent.keras").estimates(observation)["value"] == agent.estimates(observation)["value"]


def test_an_encoder_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match=r"encoder 'pictures' must take .* \(1,\)"):
        rl.PPO(encoder=keras.layers.Conv2D(1, 3, name="pictures")).fit(Constant)
