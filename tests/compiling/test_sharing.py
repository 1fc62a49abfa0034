import sys

import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from scripted import Scripted

import tfagents_lite as rl
from tfagents_lite.compiling import graph, shared_programs
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.learning.minimizer import state_of


def counting_up(variable, other, step=1.0, swapped=False):
    def count():
        first, second = variable.read_value(), other.read_value()
        graph.repeat(3, lambda _: variable.assign_add(step))
        return second - first if swapped else first - second

    return count


def shared_name(function):
    return shared_programs.register(tf.function(function, autograph=False).get_concrete_function())[-1].signature.name


def test_only_equal_programs_share_a_name_and_each_keeps_its_own_variables():
    options = [{}, {}, {"step": 2.0}, {"swapped": True}]
    variables = [tf.Variable(10.0 * index) for index in range(4)]
    functions = [counting_up(x, tf.Variable(1.0), **chosen) for x, chosen in zip(variables, options, strict=True)]
    names = list(map(shared_name, functions))
    assert names[0] == names[1] and len(set(names)) == 3
    assert [float(tf.function(graph.fuse(x), autograph=False)()) for x in functions] == [-1, 9, 19, -29]
    assert [float(x) for x in variables] == [3, 13, 26, 33]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this limit.")
def test_a_second_agent_of_a_kind_needs_no_new_program_and_learns_from_its_own_seed(monkeypatch, tmp_path):
    def weights(seed, **arguments):
        agent = rl.A2C(seed=seed, hidden_units=(), **arguments)
        agent.fit("CartPole-v1", 256, verbose=0)
        return np.concatenate([x.ravel() for x in agent.get_weights()])

    first = weights(0)
    (tmp_path / "limit").write_text("1")
    monkeypatch.setattr(shared_programs, "_MAPPING_LIMIT", tmp_path / "limit")
    assert (weights(1) != first).any() and (weights(0) == first).all()
    with pytest.raises(MemoryError, match="in a new process"):
        weights(0, rollout_steps=5)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this limit.")
def test_other_numbers_need_no_new_program_and_take_effect(monkeypatch, tmp_path):
    def weights(**arguments):
        agent = rl.PPO(seed=0, hidden_units=(), rollout_steps=16, learning_rate=0.03, **arguments)
        agent.fit("CartPole-v1", 256, verbose=0)
        return np.concatenate([x.ravel() for x in agent.policy.actor.get_weights()])

    first = weights()
    (tmp_path / "limit").write_text("1")
    monkeypatch.setattr(shared_programs, "_MAPPING_LIMIT", tmp_path / "limit")
    for change in ({"gamma": 0.5}, {"clip_ratio": 0.01}, {"entropy_weight": 1}):
        assert (weights(**change) != first).any()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this limit.")
def test_agents_on_host_envs_share_their_whole_graph_and_each_steps_its_own_env(monkeypatch, tmp_path):
    def episode_return(agent, reward):
        return agent.fit(Scripted(reward=reward), 600, epochs=1, verbose=0).history["episode_return"]

    first, second = (rl.A2C(seed=seed, hidden_units=()) for seed in range(2))
    assert episode_return(first, 1.0) == [3]
    (tmp_path / "limit").write_text("1")
    monkeypatch.setattr(shared_programs, "_MAPPING_LIMIT", tmp_path / "limit")
    assert episode_return(second, 2.0) == [6] and episode_return(first, 3.0) == [9]


def test_a_second_agent_gives_its_variables_no_new_names_which_tensorflow_would_keep():
    def names():
        agent = rl.DQN(memory="lstm", intrinsic=rl.RND())
        internals.build(agent, EnvSpaces(Box(-1, 1, (3,)), Discrete(2)))
        return [variable.name for variable in state_of(internals.learner_of(agent))]

    first = names()
    assert any("momentum" in name for name in first) and names() == first
