"""What a learner with memory or a bonus gets from a replay."""

import catalog
import internals
import numpy as np
import probes
import pytest
import tensorflow as tf

import tfagents_lite as rl

UNITS = 3


@pytest.fixture(scope="module")
def agent():
    """It has not learnt, so the stored states are those that its networks give."""
    memory = {"memory": "gru", "memory_units": UNITS, "sequence_steps": 6, "burn_in": 2, "batch_size": 120}
    fixed = {"warmup_steps": 10**6, "normalize_observations": False, "normalize_rewards": False}
    return catalog.fitted("DQN", lambda: probes.Counter(5), 64, n_step=3, gamma=0.5, **memory, **fixed)


def test_unrolling_a_replayed_sequence_gives_the_states_that_acting_had(agent):
    batch, torso = internals.replayed_batch(agent), agent.policy.torso
    assert batch.weight.shape == (6, 20) and batch.burn_in.reward.shape == (2, 20) and np.all(batch.valid)
    np.testing.assert_allclose(torso.encode(batch), rl.fold_batch(batch.successor.state), atol=1e-6)
    np.testing.assert_allclose(torso.encode_successors(batch), torso.step(rl.fold_batch(batch.successor))[0], atol=1e-6)


def test_the_burn_in_starts_from_the_stored_state_and_takes_no_gradient(agent):
    batch = internals.replayed_batch(agent)
    state, observation = batch.burn_in.state + 1, batch.burn_in.observation
    with tf.GradientTape() as tape:
        tape.watch(observation)
        changed = agent.policy.torso.encode(batch._replace(burn_in=batch.burn_in._replace(state=state)))
    assert tape.gradient(changed, observation) is None
    differs = np.abs(changed - agent.policy.torso.encode(batch)).max(axis=1)[:20] > 0
    assert differs[batch.inputs.elapsed[0] > 0].all() and not differs[batch.inputs.elapsed[0] == 0].any()


def test_each_row_of_a_sequence_gets_its_own_n_step_target(agent):
    batch = internals.replayed_batch(agent)
    targets = batch.targets(100 * rl.fold_batch(batch.successor.observation)[:, 1:]).numpy().reshape(6, 20)
    for row, column in np.ndindex(6, 20):
        episode, elapsed = batch.inputs.observation[row, column].numpy()
        steps = int(min(3, 5 - elapsed, 6 - row))
        bootstraps = elapsed + steps < 5 or episode % 2 == 1
        expected = sum(0.5**k * (elapsed + k + 1) for k in range(steps)) + bootstraps * 0.5**steps * 100 * (
            elapsed + steps
        )
        assert targets[row, column] == pytest.approx(expected)


def test_a_target_network_remembers_with_its_own_weights(agent):
    batch, learner = internals.replayed_batch(agent), internals.learner_of(agent)
    before, bias = learner.target_outputs(batch), learner.torso.memory.cell.bias
    bias.assign(bias + 1)
    after = learner.target_outputs(batch)
    bias.assign(bias - 1)
    np.testing.assert_array_equal(before, after)


class Counting(rl.RewardStream):
    """Pays the number of rollouts that it has seen."""

    def setup(self, env_spaces):
        self.rollouts = self.add_weight((), "zeros", trainable=False)

    def rewards(self, trajectory):
        self.rollouts.assign_add(1.0)
        return tf.zeros_like(trajectory.reward) + self.rollouts


def test_replayed_steps_are_scored_by_the_stream_as_it_is_now_which_scoring_leaves_unchanged():
    agent = catalog.fitted("DQN", probes.Counter, 32, intrinsic=Counting(episodic=False), n_step=1, batch_size=64)
    assert agent.settings.intrinsic.rollouts.numpy() == 4
    batch = internals.replayed_batch(agent).folded()
    assert set(batch.extras["reward_sum"].numpy()[:, 1]) == {5} and agent.settings.intrinsic.rollouts.numpy() == 4
    ended = batch.trajectory.terminated.numpy()
    np.testing.assert_allclose(batch.extras["discount"][ended], np.tile([0, 0.99], (ended.sum(), 1)))
    assert ended.any() and not batch.successor.elapsed[ended].numpy().any(), "the bonus goes on in the next episode"
