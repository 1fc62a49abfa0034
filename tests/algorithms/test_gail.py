import json
import zipfile

import catalog
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from internals import learner_of, trainer_of
from probes import AnySpaces, Constant, Masked, time_limited

import tfagents_lite as rl
from tfagents_lite.algorithms.gail_learners import RARE, Endings
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.log_models import early_stopping
from tfagents_lite.models.mixture import LEAST_STD

TINY = {"seed": 0, "run_eagerly": True, "hidden_units": (8,), "discriminator_units": (8,), "update_epochs": 1}
TINY |= {"rollout_steps": 4, "discriminator_epochs": 1}


class Door(rl.envs.GraphEnv):
    """Action 1 ends the episode."""

    observation_space, action_space, max_episode_steps = Box(0, 1, (1,)), Discrete(2), 20

    def reset(self, count, seed):
        return tf.zeros([count, 1])

    def step(self, state, action, seed):
        return state, tf.ones_like(state[:, 0]), action == 1

    def observe(self, state):
        return state


@pytest.mark.parametrize(("ends", "worth"), [(True, 1), (False, -1)])
def test_an_ending_is_sought_or_avoided_as_the_expert_does(ends, worth):
    """The discriminator is held still, so that only the worth of an ending can move the policy."""
    log = rl.Log.record(lambda _: int(ends), rl.envs.GymnasiumView(Door()), 2)
    agent = rl.GAIL(demonstrations=log, discriminator_learning_rate=0, **TINY | {"learning_rate": 0.1})
    env_spaces = EnvSpaces(Door.observation_space, Door.action_space, Door.max_episode_steps)
    agent.build_from_config(env_spaces.to_json() | {"from_log": False})
    for weight in learner_of(agent).streams.all[0].network.weights:
        weight.assign(weight * 0)
    agent.fit(Door(), 6 * 64 * 4, num_envs=64, epochs=1, verbose=0)
    assert worth * (agent.estimates([0.0])["probabilities"][1] - 0.5) > 0.15


def test_the_absorbing_reward_is_the_log_ratio_of_the_rates_of_endings():
    terminated = tf.constant([[True, False], [False, False]])
    assert Endings().reward(terminated, 0.5).numpy() == pytest.approx(np.log((0.5 + RARE) / (0.25 + RARE)))
    assert Endings().reward(tf.zeros_like(terminated), 0.0).numpy() == 0


@pytest.mark.exhaustive
def test_it_imitates_against_the_envs_reward():
    def make_env():
        return AnySpaces(Discrete(2), Discrete(2), reward=float)

    log = rl.Log.record(lambda observation: 1 - observation, make_env, 20, seed=0)
    agent = rl.GAIL(demonstrations=log, seed=0, rollout_steps=32, update_epochs=2, gamma=0.5, batch_size=64)
    agent.fit(make_env, 4000, verbose=0)
    assert (agent.estimates([0, 1])["probabilities"][[0, 1], [1, 0]] > 0.85).all()


def test_the_envs_reward_reaches_only_the_logs():
    class Spy(rl.RewardStream):
        def rewards(self, trajectory):
            return trajectory.reward + trajectory.inputs.reward + trajectory.successor.reward

    def fit(reward):
        extras = {"intrinsic": Spy(), "auxiliary": [rl.ValueReplay()], "rollout_steps": 8}
        return catalog.fitted("GAIL", lambda: time_limited(reward=reward), 16, **extras)

    first, second = fit(1.0), fit(-7.0)
    assert [agent.history.history["episode_return"] for agent in (first, second)] == [[5], [-35]]
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A generated log. A gift makes the tier "top", and `balance` is far from 0 and moves little."""
    random, shape = np.random.default_rng(0), (300, 6)
    gift = random.random(shape) < 0.8
    first = np.zeros((300, 1), bool)
    frame = {
        "Customer": np.repeat(np.arange(300), 6),
        "tier": np.where(np.hstack([first, gift[:, :-1]]), "top", "low").ravel(),
        "app": (random.random(shape) < 0.95).ravel() * 1,
        "week": np.tile(np.arange(6), 300),
        "balance": (random.normal(5000, 500, (300, 1)) + random.normal(2, 3, shape).cumsum(axis=1)).ravel(),
        "offer": np.where(gift, "gift", "none").ravel(),
    }
    pd.DataFrame(frame).to_csv(path := tmp_path_factory.mktemp("log") / "generated.csv", index=False)
    log = rl.Log.from_csv(path, state=list(frame)[1:5], action="offer", episode="Customer")
    agent = rl.GAIL(demonstrations=log, seed=0, hidden_units=(32,))
    agent.fit(steps=4096, verbose=0)
    return agent


def test_generated_episodes_follow_the_log_in_its_own_terms(shop):
    frame = shop.generate(2000, seed=0).to_frame()
    assert list(frame) == ["Customer", "tier", "app", "week", "balance", "offer"]
    tier, app, week, balance, offer = (frame[name].to_numpy().reshape(2000, 6) for name in list(frame)[1:])
    assert (week == np.arange(6)).all() and week.dtype == np.int64
    assert (tier[:, 0] == "low").all()  # Start states come from first rows alone.
    assert (offer == "gift").mean() == pytest.approx(0.8, abs=0.04)
    assert ((tier[:, 1:] == "top") == (offer[:, :-1] == "gift")).mean() > 0.98
    assert app.mean() == pytest.approx(0.95, abs=0.02)  # A tanh before the sigmoid could not pass 0.73.
    assert (np.diff(balance).mean(), np.diff(balance).std()) == pytest.approx((2, 3), abs=0.3)


@pytest.mark.exhaustive
def test_another_agent_learns_in_the_simulator(shop):
    log = shop.demonstrations
    low = log.labels["tier"].index("low")
    simulator = shop.simulator(reward=lambda state, action, after: after["tier"] == low, horizon=4)
    agent = rl.PPO(seed=0, rollout_steps=32)
    history = agent.fit(simulator, 3000, verbose=0).history
    assert history["episode_length"][-1] == 4 and history["episode_return"][-1] > 3.5
    row = {"tier": "low", "app": 1, "week": 0, "balance": 5000}
    assert log.decode(agent.predict(log.encode(row))) == {"offer": "none"}
    assert log.decode(shop.predict(log.encode(row))) == {"offer": "gift"}
    assert rl.Log.record(agent, simulator, 1, seed=0).to_frame()["offer"].tolist() == ["none"] * 4


@pytest.mark.exhaustive
def test_a_loaded_agent_has_its_log_labels_and_scaling(shop, tmp_path):
    shop.save(tmp_path / "agent.keras", replay=True)
    with zipfile.ZipFile(tmp_path / "agent.keras") as archive:
        assert len(json.dumps(json.loads(archive.read("config.json")))) < 8000
    loaded = rl.load(tmp_path / "agent.keras")
    pd.testing.assert_frame_equal(loaded.demonstrations.to_frame(), shop.demonstrations.to_frame())
    pd.testing.assert_frame_equal(loaded.generate(5, seed=1).to_frame(), shop.generate(5, seed=1).to_frame())
    assert loaded.simulator(lambda state, *_: state["balance"]).max_episode_steps == 6


def test_the_export_is_the_plain_policy(shop, tmp_path):
    served = tf.saved_model.load(shop.export(tmp_path)).signatures["serving_default"]
    states = {name: values[:20] for name, values in shop.demonstrations.observations.items()}
    outputs = served(**{f"observation_{name}": tf.constant(values) for name, values in states.items()})
    np.testing.assert_allclose(outputs["probabilities"], shop.estimates(states)["probabilities"], atol=1e-6)
    np.testing.assert_array_equal(outputs["action"], shop.predict(states))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda state, action, after: after["spend"], "KeyError: 'spend'"),
        (lambda state, action, after: np.sqrt(after["balance"]), "in TensorFlow ops"),
        (lambda state, action, after: after["balance"][:, None], r"gave shape \(3, 1\)"),
    ],
)
def test_a_bad_reward_is_refused_at_once(shop, reward, message):
    with pytest.raises(ValueError, match=message):
        shop.simulator(reward)


def mixed_agent(**arguments):
    choices = Tuple([Discrete(3, start=-1), MultiBinary(2), MultiDiscrete([2, 3])])
    state = Dict(choices=choices, real=Box(-1, 1, (2, 2), np.float64), count=Box(0, 9, (), np.int32))
    env = AnySpaces(state, Tuple([Discrete(2, start=4), MultiBinary(2), Box(100, 200, (1,))]))
    env.action_space.seed(0)
    log = rl.Log.record(lambda _: env.action_space.sample(), env, 5, seed=0)
    return rl.GAIL(demonstrations=log, warm_start=False, **TINY | arguments)


def fit_briefly(agent):
    return agent.fit(steps=16, num_envs=4, verbose=0).history


@pytest.mark.exhaustive
def test_one_ratio_trains_both_models_on_any_mix_of_parts():
    agent = mixed_agent()
    assert fit_briefly(agent)["kl"] == [pytest.approx(0, abs=1e-8)]
    learner, simulator = learner_of(agent), agent.simulator(lambda state, *_: state["count"])
    trained = [*learner.policy.trainable_weights, *learner.transitions.trainable_weights]
    before, copied = [weight.numpy() for weight in trained], simulator._transitions.get_weights()
    fit_briefly(agent)
    assert not any(np.array_equal(old, weight.numpy()) for old, weight in zip(before, trained, strict=True))
    assert all(map(np.array_equal, copied, simulator._transitions.get_weights()))

    generated = agent.generate(3, seed=0)
    for space, batch in [
        (simulator.observation_space, generated.next_observations),
        (simulator.action_space, generated.actions),
    ]:
        assert gym.vector.utils.batch_space(space, 12).contains(batch)


def test_the_warm_start_fits_a_deterministic_log_and_leaves_room_to_explore(monkeypatch):
    monkeypatch.setattr(early_stopping, "FIRST_RATE", 0.5)
    monkeypatch.setattr(early_stopping, "UPDATES_PER_ROUND", 15)
    monkeypatch.setattr(early_stopping, "MOST_ROUNDS", 1)
    log = rl.Log.from_arrays(np.arange(8.0), np.full(8, 3.0), next_observations=np.arange(1.0, 9))
    agent = rl.GAIL(demonstrations=log, **TINY)
    assert np.isfinite(fit_briefly(agent)["loss"]).all()
    assert agent.policy.log_std.numpy().min() > np.log(LEAST_STD) - 0.01
    generated = agent.generate(1)
    assert generated.observations.tolist() == list(range(8)) and (generated.actions == 3).all()


@pytest.mark.exhaustive
def test_the_discriminator_sees_the_next_state():
    log = rl.Log.from_arrays([0] * 8, [0] * 8, next_observations=[1] * 8)
    arguments = {"warm_start": False, "learning_rate": 0.05, "discriminator_learning_rate": 0.05}
    agent = rl.GAIL(demonstrations=log, **TINY | arguments | {"rollout_steps": 1, "discriminator_epochs": 2})
    agent.fit(steps=64 * 10, num_envs=64, epochs=1, verbose=0)
    assert agent.generate(200, seed=0).next_observations.mean() > 0.9


@pytest.mark.parametrize("env", [None, Door()])
def test_a_loaded_agent_goes_on_exactly_as_the_saved_one(env, tmp_path):
    log = rl.Log.from_arrays([[0.0], [0.5], [1.0], [0.2]], [0, 1, 0, 1], episodes=[0, 0, 0, 1])
    agent = rl.GAIL(demonstrations=log, warm_start=False, normalize_rewards=False, **TINY)
    agent.fit(env, 16, num_envs=4, verbose=0)
    agent.save(tmp_path / "agent.keras")
    with pytest.raises(ValueError, match="demonstrations=log"):
        rl.load(tmp_path / "agent.keras").fit(env)
    loaded = rl.load(tmp_path / "agent.keras", demonstrations=log)
    for each in (agent, loaded):
        each.fit(env, 16, num_envs=4, verbose=0)
    assert loaded.env_steps == 32
    for ours, theirs in zip(agent.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ValueError, match="can only go on so"):
        loaded.fit(Door() if env is None else None)


def test_a_worker_can_collect_without_the_demonstrations():
    agent = catalog.fitted("GAIL", Masked, 16, action_mask=True, memory="lstm", rollout_steps=4)
    worker = rl.GAIL.from_config(json.loads(json.dumps(agent.get_config())))
    worker.build_from_config(agent.get_build_config())
    collector = trainer_of(worker).start(2, 8)
    assert [x.shape for x in collector.weights] == [x.shape for x in agent.policy.weights]


def test_what_cannot_work_is_refused():
    pairs = rl.Log.from_arrays([[0.0], [1.0]], [0, 1])
    with pytest.raises(TypeError, match="needs demonstrations"):
        rl.GAIL()
    with pytest.raises(TypeError, match="from_csv"):
        rl.GAIL(demonstrations="log.csv")
    with pytest.raises(ValueError, match="would show the env's reward"):
        rl.GAIL(demonstrations=pairs, memory="lstm", previous_action_reward=True)
    with pytest.raises(ValueError, match="what each step led to"):
        rl.GAIL(demonstrations=pairs).fit()
    with pytest.raises(ValueError, match="only one row"):
        rl.GAIL(demonstrations=rl.Log.from_arrays([0, 1], [0, 1], episodes=[0, 1])).fit()
    with pytest.raises(ValueError, match="cannot use memory"):
        rl.GAIL(demonstrations=pairs, memory="lstm").fit()
    with pytest.raises(ValueError, match="leave workers out"):
        rl.GAIL(demonstrations=pairs).fit(workers=2)
    with pytest.raises(ValueError, match="needs a transition model"):
        rl.GAIL(demonstrations=pairs).simulator(lambda *_: 0)
    with pytest.raises(ValueError, match="rows were not saved"):
        rl.GAIL.from_config(rl.GAIL(demonstrations=pairs).get_config()).fit(Constant())
