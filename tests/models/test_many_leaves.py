"""Many small leaves share their ops and their statistics. Nothing that a user can see depends on that."""

from pathlib import Path
from unittest import mock

import gymnasium as gym
import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.models import preprocessing
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.saving.tensor_names import Names

KINDS = [
    Box(-5, 5, ()),
    Box(0, 1, (2, 3)),
    Box(1e9, 1e9 + 9, (2,), np.float64),
    Box(0, 99, (1,), np.int32),
    Discrete(3, start=-1),
    Box(-9, 9, (2,), np.int64),
    Box(0, 200, (3,), np.uint8),
    Box(0, 1, (2,), bool),
    MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [2, 3]]),
    MultiBinary(2),
]
MIXED = Dict({f"x{index}": kind for index, kind in enumerate(KINDS[:8])} | {"rest": Tuple(KINDS[8:])})


def leaf_by_leaf():
    return mock.patch.object(preprocessing, "MANY_LEAVES", 10**6)


class Drawn(gym.Env):
    action_space = Discrete(2)

    def __init__(self, space=MIXED):
        self.observation_space, self._drawn = space, draws(space, 7)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._drawn[0], {}

    def step(self, action):
        self._steps += 1
        return self._drawn[self._steps], float(action == self._steps % 2), False, self._steps == 6, {}


def draws(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def saved_tensors(agent):
    return {name: x.numpy() for name, x in Names(internals.learner_of(agent)).variables.items()}


def assert_alike(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-5, err_msg=name)


@settings(max_examples=10)
@given(st.lists(st.sampled_from(KINDS), min_size=5, max_size=8), st.booleans(), st.booleans())
def test_the_features_are_those_of_each_leaf_alone(kinds, normalize, with_goal):
    space = Dict({f"x{i}": kind for i, kind in enumerate(kinds)} | ({"achieved_goal": KINDS[1]} if with_goal else {}))
    joint = Trunk(space, DefaultEncoder(space), normalize)
    with leaf_by_leaf():
        plain = Trunk(space, DefaultEncoder(space), normalize)
    batch = tf.nest.map_structure(tf.constant, draws(batch_space(space, 6), 1)[0])
    for trunk in (joint, plain):
        trunk.preprocessor.update(batch)
    assert joint.preprocessor.joint and not plain.preprocessor.joint
    np.testing.assert_allclose(joint.encode(batch), plain.encode(batch), atol=1e-6)
    assert_alike(joint.preprocessor.convert(batch), plain.preprocessor.convert(batch))


def small_dqn():
    return rl.DQN(seed=0, hidden_units=(4,), warmup_steps=8, batch_size=4, n_step=2, run_eagerly=True)


def small_ppo():
    return rl.PPO(seed=0, hidden_units=(4,), rollout_steps=8, update_epochs=1, run_eagerly=True)


@pytest.mark.parametrize("make", [pytest.param(small_ppo, marks=pytest.mark.exhaustive), small_dqn])
def test_an_agent_learns_the_same_and_its_file_opens_in_the_other_form(make, tmp_path):
    def train(agent):
        agent.fit(Drawn, 16, num_envs=2, epochs=1, verbose=0)
        return agent

    (joint := train(make())).save(tmp_path / "joint.keras", replay=True)
    with leaf_by_leaf():
        (plain := train(make())).save(tmp_path / "plain.keras", replay=True)
        from_joint = train(rl.load(tmp_path / "joint.keras"))
    assert joint.policy.torso.joiner and not plain.policy.torso.joiner
    assert_alike(saved_tensors(joint), saved_tensors(plain))
    assert_alike(saved_tensors(train(rl.load(tmp_path / "plain.keras"))), saved_tensors(from_joint))


def test_a_users_stream_still_gets_the_envs_own_structure():
    class Reader(rl.RewardStream):
        def rewards(self, trajectory):
            assert isinstance(trajectory.observation, dict)
            return trajectory.next_observation["x0"]

    agent = rl.A2C(seed=0, hidden_units=(), rollout_steps=4, intrinsic=Reader(), run_eagerly=True)
    assert np.isfinite(agent.fit(Drawn(), 4, verbose=0).history["loss"]).all()


def test_an_outlier_changes_the_scale_of_its_own_feature_alone():
    space = Dict({f"x{index}": Box(0, 1, (2,)) for index in range(5)})
    preprocessor, batch = preprocessing.Preprocessor(space, normalize=True), draws(batch_space(space, 200), 1)[0]
    batch["x3"][7, 1] = 1e6
    preprocessor.adapt(batch)
    given = {name: np.delete(x, 7, axis=0) for name, x in preprocessor.convert(batch).items()}
    spreads = np.concatenate([x.std(axis=0) for x in given.values()])
    np.testing.assert_allclose(np.delete(spreads, 7), 1, atol=0.02)
    assert spreads[7] > 0.5
    assert np.corrcoef(given["x3"][:, 1], np.delete(batch["x3"][:, 1], 7))[0, 1] > 0.95


@pytest.mark.exhaustive
def test_the_exports_act_as_the_agent_does(tmp_path):
    space = Dict({f"x{index}": kind for index, kind in enumerate([*KINDS[:2], *KINDS[3:6], Box(0, 1, (2,), float)])})
    agent = rl.PPO(seed=0, hidden_units=(4,), rollout_steps=8, update_epochs=1)
    agent.fit(Drawn(space), 8, verbose=0)
    batch = draws(batch_space(space, 5), 1)[0]
    served = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"]
    answer = served(**{name: tf.constant(batch[name[-2:]]) for name in served.structured_input_signature[1]})
    np.testing.assert_allclose(answer["value"], agent.estimates(batch)["value"], atol=1e-5)
    assert agent.export(tmp_path, "litert")


def test_format_1_loads_into_shared_statistics():
    path = Path(__file__).parents[1] / "fixtures" / "format-1" / "pinned" / "ppo-pictures.keras"
    with mock.patch.object(preprocessing, "MANY_LEAVES", 2):
        joint = rl.load(path)
    assert joint.policy.trunk.preprocessor.joint
    assert_alike(saved_tensors(joint), saved_tensors(rl.load(path)))
