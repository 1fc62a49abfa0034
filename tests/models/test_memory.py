import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box
from handmade import learner_of, rollout_of

import tfagents_lite as rl
from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import fold_batch
from tfagents_lite.learning.minibatches import for_each_minibatch

UNITS = 4


@pytest.fixture(scope="module")
def acted():
    """A policy and its second rollout, whose episodes have unequal lengths and cross the rollout's start."""
    env = rl.envs.PixelGrid(2, 3)
    agent = rl.PPO(seed=0, memory="lstm", memory_units=UNITS, previous_action_reward=True, rollout_steps=6)
    runner = internals.started_runner(agent, env, 8, 6)
    runner.collect()
    trajectory = runner.collect().trajectory
    starts = trajectory.inputs.elapsed.numpy() == 0
    assert not starts[0].all() and starts[1:].any() and not starts[1:].all(1).any()
    return agent.policy, trajectory, starts


def test_training_unrolls_to_the_states_that_acting_had(acted):
    policy, trajectory, _ = acted
    acting = fold_batch(trajectory.successor.state)[:, :UNITS]
    np.testing.assert_allclose(policy.unroll(trajectory.inputs), acting, atol=1e-6)


def test_state_action_and_reward_carry_on_and_are_cleared_for_each_env_alone(acted):
    _, trajectory, starts = acted
    state, goes_on = trajectory.inputs.state.numpy(), ~starts[1:]
    assert not state[starts].any() and not trajectory.inputs.reward.numpy()[starts].any()
    np.testing.assert_array_equal(state[1:][goes_on], trajectory.successor.state[:-1].numpy()[goes_on])
    np.testing.assert_array_equal(state[1:, :, 2 * UNITS :][goes_on], np.eye(4)[trajectory.action[:-1]][goes_on])


def test_gradients_reach_back_to_the_start_of_the_episode_and_no_further():
    policy = learner_of(rl.PPO(seed=0, memory="lstm"), Box(-1, 1, (1,))).policy
    observation, elapsed = tf.ones([5, 1, 1]), tf.constant([3, 4, 0, 1, 2])[:, None]
    inputs = tf.nest.map_structure(lambda x: x[:, None], policy.zero_inputs(5))
    with tf.GradientTape() as tape:
        tape.watch(observation)
        last = policy.unroll(inputs._replace(observation=observation, elapsed=elapsed))[-1]
    assert (tape.gradient(last, observation).numpy().ravel() != 0).tolist() == [False, False, True, True, True]


def test_a_step_is_kerass_lstm_on_features_action_and_reward(acted):
    memory, random = acted[0].torso.memory, np.random.default_rng(0)
    features = random.normal(size=(3, acted[0].trunk.size)).astype(np.float32)
    state = random.normal(size=(3, memory.state_size)).astype(np.float32)
    inputs = acted[0].zero_inputs(3)._replace(state=tf.constant(state), reward=tf.constant([-1.0, 0.0, 100.0]))
    hidden, cell, action = np.split(state, [UNITS, 2 * UNITS], axis=1)
    squashed = np.float32([[-np.log(2)], [0], [np.log(101)]])
    _, expected = memory.cell(np.hstack([features, action, squashed]), [hidden, cell])
    np.testing.assert_allclose(memory.step(features, inputs)[1], np.hstack(expected), atol=1e-5)


@pytest.mark.parametrize(("envs", "batch_size", "shape"), [(4, 16, (8, 2)), (4, 8, (8, 1)), (1, 2, (2, 1))])
def test_minibatches_hold_consecutive_steps_and_cover_the_rollout(envs, batch_size, shape):
    batch, seen = rl.Batch.of(rollout_of(np.arange(9.0)[:, None] + 8 * np.arange(envs)).trajectory), []

    def update(minibatch):
        seen.append(minibatch.inputs.observation.numpy())

    for_each_minibatch(batch, update, Context(0), epochs=1, batch_size=batch_size, sequences=True)
    assert all(x.shape == shape and (np.diff(x, axis=0) == 1).all() for x in seen)
    assert sorted(np.ravel(seen)) == list(range(8 * envs))


def test_previous_action_and_reward_need_memory():
    with pytest.raises(ValueError, match="lstm"):
        rl.PPO(previous_action_reward=True)
