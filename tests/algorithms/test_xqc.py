import internals
import keras
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted
from gymnasium.spaces import Box
from handmade import rollout_of
from probes import AnySpaces, Constant

import tfagents_lite as rl
from tfagents_lite.models.normalized import BatchNorm

TORQUE = Box(-1, 1, (1,))


def make_env():
    return AnySpaces(TORQUE, TORQUE, 8, lambda action: float(action[0]))


def test_batch_norm_has_the_outputs_gradients_and_statistics_of_keras():
    random, ours, theirs = np.random.default_rng(0), BatchNorm(3, "ours"), keras.layers.BatchNormalization()
    features, slopes = tf.constant(random.normal(2, 3, (2, 16, 3)), tf.float32)
    theirs.build(features.shape)
    found, weights = [], list(random.uniform(0.5, 2, (4, 3)))
    for layer in (ours, theirs):
        layer.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(features)
            outputs = layer(features, training=True)
        gradients = tape.gradient(outputs, [features, *layer.trainable_weights], output_gradients=slopes)
        found.append([outputs, *gradients, *layer.get_weights(), layer(features, training=False)])
    for own, expected in zip(*found, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-4)


def test_the_target_is_the_lower_lagging_distribution_moved_by_the_reward_and_the_entropy():
    agent = fitted("XQC", make_env, steps=2, atoms=11, entropy_weight=0.25, normalize_rewards=False)
    learner, noise = internals.learner_of(agent), tf.constant([[0.2], [0.5], [0.9]])
    policy, rewards, discounts = learner.policy, np.float32([1, -2, 3]), np.float32([0.9, 0.9, 0])
    steps = rollout_of(np.float32([[[0.1], [0.5], [-0.9]], [[-0.1], [-0.5], [0.9]]])).trajectory
    sums = {"reward_sum": tf.constant(rewards[None, :, None]), "discount": tf.constant(discounts[None, :, None])}
    batch = rl.Batch.of(steps._replace(action=tf.zeros([1, 3, 1])), **sums)

    def make_certain(critic, atom):
        layer = policy.critics.networks[critic].layers[-1]
        layer.set_weights([np.zeros(layer.kernel.shape), 50.0 * (policy.support == atom)])

    policy.unit.assign(2.0)
    make_certain(0, 3)
    make_certain(1, 1)
    learner.target.update()
    make_certain(0, -4)
    log_probs = policy.sample(learner.torso.encode_successors(batch), noise)[1].numpy()
    wanted = (rewards + discounts * (2 * 1 - 0.25 * log_probs)) / 2
    shares = np.maximum(1 - np.abs(policy.support - wanted[:, None]), 0)  # The atoms are 1 apart.
    np.testing.assert_allclose(learner.targets(batch, noise)["soft_target"], shares, atol=1e-5)


def test_each_units_weights_keep_length_1():
    policy = fitted("XQC", make_env, learning_rate=0.1).policy
    for layer in (x for network in (policy.actor, *policy.critics.networks) for x in network.layers):
        np.testing.assert_allclose(np.linalg.norm(layer.kernel, axis=0), 1, atol=1e-5)


def test_unscaled_rewards_bound_the_atoms_too():
    agent = fitted("XQC", lambda: Constant(TORQUE), gamma=0.9, normalize_rewards=False)
    assert float(agent.built_learner.streams.all[0].largest_value(0.9)) == pytest.approx(10)


def test_the_unit_of_returns_is_forgotten_with_the_other_statistics():
    learner = fitted("XQC", make_env).built_learner
    count = float(learner.returns.moments.count)
    learner.least_spread.assign(8.0)
    learner.forget(count / 2)
    assert (float(learner.returns.moments.count), float(learner.least_spread)) == (count / 2, 4)


def test_a_value_beyond_the_first_atoms_is_reached():
    """The discounted sums of a constant reward hardly vary, so their standard deviation is far too small a unit."""
    sizes = {"hidden_units": (16,), "actor_units": (8,), "batch_size": 32, "gradient_steps": 1}
    agent = rl.XQC(seed=0, gamma=0.9, warmup_steps=100, learning_rate=5e-3, **sizes)
    logs = agent.fit(Constant(TORQUE), 4000, epochs=4, verbose=0).history
    assert agent.estimates([0.0])["value"] == pytest.approx(10, abs=0.5)
    assert -logs["policy_loss"][-1] * float(agent.policy.unit * agent.policy.value_scale) == pytest.approx(10, abs=1)
