"""Mistakes get one clear sentence. These checks are shared by all agents, so one agent shows them."""

import json
import zipfile

import gymnasium as gym
import keras
import numpy as np
import pytest
from catalog import fitted, small
from gymnasium.spaces import Dict, Discrete, Text
from gymnasium.vector import SyncVectorEnv
from probes import AnySpaces, Constant, Counter, Masked, time_limited

import tfagents_lite as rl


@pytest.fixture(scope="module")
def agent():
    return fitted("A2C", Counter, hidden_units=(), run_eagerly=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rat": 0.1}, "no argument 'learning_rat'. Did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma must be a finite number from 0 to 1"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"rollout_steps": 0}, "rollout_steps must be a whole number of at least 1"),
        ({"hidden_units": 64}, "hidden_units must be a list"),
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"action_mask": "yes"}, "True or False"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"learning_rate": lambda steps: 0.1}, "could not be saved"),
        ({"previous_action_reward": True}, 'memory="lstm"'),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.PPO(**arguments)


class OldStep(Constant):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class OldReset(Constant):
    def reset(self, *, seed=None, options=None):
        return np.zeros(1)


class WrongShape(Constant):
    def step(self, action):
        return np.zeros(3), 0.0, False, False, {}


class OutOfRange(Constant):
    observation_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 2, {}


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "no env 'CartPol-v1'.*CartPole"),
        (42, {}, "env must be a Gymnasium id"),
        (lambda: None, {}, "env must be a Gymnasium id"),
        (Constant(), {"num_envs": 4}, "holds 1"),
        (lambda env=Constant(): env, {}, "same env twice"),  # noqa: B008
        (Constant, {"steps": 0}, "steps must be"),
        (Constant, {"callbacks": [print]}, "a Keras callback"),
        (Constant, {"validation_env": Counter}, "observation space is"),
        (Constant(), {"workers": 2}, "pass an id or a function"),
        (Constant, {"workers": 2, "num_envs": 3}, "does not divide"),
        (AnySpaces(Dict(goal=Text(5)), Discrete(2)), {}, r"observation\['goal'\] is a Text.*FilterObservation"),
        (OldStep, {}, "4 values, as in the old Gym API"),
        (OldReset, {}, r"must return \(observation, info\)"),
        (WrongShape, {}, r"shape \(3,\), but its observation_space says \(1,\)"),
        (OutOfRange, {}, "is 2, outside Discrete"),
        (lambda: Constant(reward=np.inf), {}, "reward of env 0 at step 1 is not finite"),
        (lambda: Constant(reward=[1, 2]), {}, "must be one number"),
    ],
)
def test_bad_fits(env, options, message):
    agent = rl.A2C(run_eagerly=True)
    with pytest.raises((TypeError, ValueError), match=message):
        agent.fit(env, verbose=0, **{"steps": 64, **options})  # Few steps, in case one is not refused.
    assert agent.env_steps == 0


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Constant, "no action_masks"),
        (SyncVectorEnv([Constant]), "no action_masks"),
        ("CartPole-v1", "no action_mask method"),
        ("Pendulum-v1", "needs Discrete"),
        (lambda: Masked(legal=0), "action_mask of env 0 at step 0 allows no action"),
    ],
)
def test_bad_masks(env, message):
    with pytest.raises(ValueError, match=message):
        rl.A2C(action_mask=True, run_eagerly=True).fit(env, verbose=0)


@pytest.mark.parametrize("verb", ["predict", "estimates", "evaluate", "export"])
def test_verbs_before_fit(verb):
    with pytest.raises(ValueError, match=f"Call fit before {verb}"):
        getattr(rl.PPO(), verb)("x")


@pytest.mark.parametrize("verb", ["fit", "evaluate"])
def test_another_space_is_refused_and_its_envs_closed(agent, verb):
    made = []
    with pytest.raises(ValueError, match="this agent was built for"):
        getattr(agent, verb)(lambda: made.append(Constant()) or made[-1])
    assert made and all(env.closed for env in made)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(3), r"shape \(3,\), but must have \(2,\)"),
        ([0, np.nan], "not finite"),
        ("text", "not numbers"),
        ((np.zeros(2), {}), r"observation, info = env.reset\(\)"),
    ],
)
def test_bad_observations(agent, observation, message):
    with pytest.raises(ValueError, match=message):
        agent.predict(observation)


def test_a_failure_closes_our_envs_but_not_the_users():
    made, agent = [], small("A2C", Constant, run_eagerly=True)
    with pytest.raises(ValueError):
        agent.fit(lambda: made.append(OldStep()) or made[-1], verbose=0)
    own = Constant()
    agent.fit(own, 16, verbose=0)
    assert all(env.closed for env in made) and not own.closed and agent.env_steps == 16


def test_evaluation_is_capped_and_says_so():
    agent = fitted("A2C", time_limited)
    with pytest.warns(UserWarning, match="2 of 2 episodes were cut at max_steps=7"):
        result = agent.evaluate(Constant, 2, max_steps=7)
    assert result.capped == 2 and result.lengths.tolist() == [7, 7]


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_evaluation_gives_each_env_the_same_quota(agent, mode):
    env = SyncVectorEnv([lambda: Counter(1), lambda: Counter(100)], autoreset_mode=mode)
    result = agent.evaluate(env, 6)
    assert result.lengths.tolist() == [1, 100] * 3 and result.mean == (1 + 5050) / 2


def test_damaged_foreign_and_newer_files(agent, tmp_path):
    path = tmp_path / "agent.keras"
    agent.save(path)
    (tmp_path / "cut.keras").write_bytes(path.read_bytes()[:5000])
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save(tmp_path / "foreign.keras")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "newer.keras", "w") as new:
        description = json.loads(old.read("config.json"))
        description["config"]["format_version"] += 1
        new.writestr("config.json", json.dumps(description))
    for name, message in [("cut", "cut off"), ("foreign", "not a tfagents_lite agent"), ("newer", "upgrade")]:
        with pytest.raises(ValueError, match=message):
            rl.load(tmp_path / f"{name}.keras")
    with pytest.raises(FileNotFoundError):
        rl.load(tmp_path / "missing.keras")


@pytest.mark.parametrize("kind", [rl.PPO, rl.RANDAL, rl.GAIL])
def test_an_env_in_the_constructor_is_sent_to_fit(kind):
    with pytest.raises(TypeError, match="the env goes to fit"):
        kind("MlpPolicy", "CartPole-v1")


def test_a_newcomers_slips_get_a_way_forward(tmp_path):
    space = gym.spaces.Dict(stock=gym.spaces.Discrete(3))
    encoder = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: 2 * x)])
    agent, with_code = (rl.A2C(rollout_steps=2, run_eagerly=True, encoder=x) for x in (None, encoder))
    env = AnySpaces(space, gym.spaces.Discrete(2))
    agent.fit(env, 2, verbose=0)
    with_code.fit(Constant(), 2, verbose=0)
    with_code.save(tmp_path / "code.keras")
    for slip, message in [
        (lambda: rl.PPO(lr=0.1), "It takes seed, gamma, learning_rate"),
        (lambda: rl.PPO().fit("Shop-v0"), "write module:Shop-v0"),
        (lambda: rl.PPO().load_weights("x.weights.h5"), "rl.load"),
        (lambda: agent({"stock": 1}), "agent.predict"),
        (lambda: agent.predict([{"stock": 1}] * 2), "a leading axis on each array"),
        (lambda: agent.fit(env, validation_env="CartPole-v1"), "The validation env's observation space"),
        (lambda: rl.load(tmp_path / "code.keras"), "holds Python code"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            slip()
