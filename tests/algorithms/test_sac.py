import internals
import keras
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted
from gymnasium.spaces import Box, Dict, Discrete
from handmade import rollout_of
from probes import AnySpaces, Constant

import tfagents_lite as rl
from tfagents_lite.models import Squash

TORQUE = Box(-1, 1, (1,))
EVERY_BOUND = Box(np.float32([100, 0, -np.inf, -np.inf]), np.float32([200, np.inf, 0, np.inf]))


class Aim(rl.envs.GraphEnv):
    """One step, whose best action lies, on each open side, outside the range of the warm-up."""

    observation_space, action_space = TORQUE, EVERY_BOUND
    best, scale = np.float32([170, 3, -3, 2]), np.float32([50, 1, 1, 1])

    def reset(self, count, seed):
        return tf.zeros([count, 1])

    def step(self, state, action, seed):
        cost = tf.reduce_sum(tf.square((action - self.best) / self.scale), axis=1)
        return state, -cost, tf.ones_like(cost, tf.bool)

    def observe(self, state):
        return state


def ready(**arguments):
    """A learner that has taken no update, and a batch whose last transition terminates."""
    agent = fitted("SAC", lambda: AnySpaces(TORQUE, TORQUE), steps=2, normalize_rewards=False, **arguments)
    rollout = rollout_of(np.float32([[[0.1], [0.5], [-0.9]], [[-0.1], [-0.5], [0.9]]]))
    trajectory = rollout.trajectory._replace(action=tf.constant([[[0.3], [-1.0], [0.0]]]))
    sums = {"reward_sum": tf.constant([[[1.0], [2.0], [3.0]]]), "discount": tf.constant([[[0.9], [0.9], [0.0]]])}
    return internals.learner_of(agent), rl.Batch.of(trajectory, **sums)


def make_constant(critic, outputs):
    critic.layers[-1].set_weights([np.zeros(critic.layers[-1].kernel.shape), np.float32(outputs)])


def test_squashing_keeps_to_the_bounds_and_knows_its_slope():
    squash, raw = Squash(EVERY_BOUND), tf.constant([[-50.0] * 4, [-0.7] * 4, [1.2] * 4, [50.0] * 4])
    with tf.GradientTape() as tape:
        tape.watch(raw)
        squashed = squash.forward(raw)
    np.testing.assert_allclose(squashed.numpy()[[0, 3]], [[-1, -1, -49, -50], [1, 49, 1, 50]])
    np.testing.assert_allclose(np.exp(squash.log_slopes(raw)), tape.gradient(squashed, raw), atol=1e-6)
    assert np.isfinite(squash.log_slopes(raw)).all()


def test_log_probabilities_are_the_density_of_the_samples():
    policy, quantiles = ready()[0].policy, np.linspace(0.05, 0.95, 201, dtype=np.float32)[:, None]
    make_constant(policy.actor, [0.4, -0.5])
    actions, log_probs = policy.sample(tf.zeros([201, 1]), quantiles)
    density = np.gradient(quantiles[:, 0], actions[:, 0].numpy())
    np.testing.assert_allclose(np.exp(log_probs)[1:-1], density[1:-1], rtol=0.01)


def test_targets_take_the_lower_lagging_twin_and_count_entropy_once():
    (learner, batch), noise = ready(entropy_weight=0.5), tf.constant([[0.2], [0.5], [0.9]])
    policy = learner.policy
    make_constant(policy.critics.networks[0], [10, 7])
    make_constant(policy.critics.networks[1], [12, 6])
    learner.target.update()
    make_constant(policy.critics.networks[0], [-99, -99])
    log_probs = policy.sample(learner.torso.encode_successors(batch), noise)[1].numpy()
    expected = [
        [r + d * (10 - 0.5 * p), r + d * 6] for r, d, p in zip([1, 2, 3], [0.9, 0.9, 0], log_probs, strict=True)
    ]
    np.testing.assert_allclose(np.hstack(list(learner.targets(batch, noise).values())), expected, rtol=1e-6)


def test_tqc_drops_the_highest_quantiles_of_the_pool_and_climbs_the_mean_of_all():
    learner = internals.learner_of(fitted("TQC", lambda: Constant(TORQUE), steps=2, quantiles=3, dropped_quantiles=1))
    soft = tf.constant([[[7.0, 8.0, 9.0]], [[1.0, 2.0, 3.0]]])
    assert learner.target_value(soft).numpy().tolist() == [[1, 2, 3, 7]] and learner.actor_objective(soft).numpy() == [
        5
    ]
    with pytest.raises(ValueError, match="must be below"):
        rl.TQC(quantiles=2)


def test_the_actors_loss_moves_only_the_actor():
    learner, batch = ready(encoder=keras.layers.Dense(3), entropy_weight=0.5)
    batch, steps, (first, second) = learner.prepare(batch), batch.folded(), learner.policy.critics.networks
    second.set_weights(first.get_weights())
    already_right = learner.policy.critics.least(learner.torso.encode(batch), steps.action)
    before = {id(weight): weight.numpy() for weight in learner.trainable_weights}
    learner.update(batch.with_extras(soft_target=already_right[:, :1], target=already_right[:, 1:]))
    moved = {id(weight) for weight in learner.trainable_weights if (weight.numpy() != before[id(weight)]).any()}
    assert moved == {id(weight) for weight in learner.policy.actor.trainable_weights}


@pytest.mark.exhaustive
def test_it_finds_the_best_action_under_every_kind_of_bound_at_the_target_entropy():
    agent = rl.SAC(seed=0, hidden_units=(32, 32), learning_rate=5e-3, batch_size=64, target_entropy=-1.0)
    logs = agent.fit(Aim(), 8000, epochs=8, verbose=0).history
    np.testing.assert_allclose((agent.predict([0.0]) - Aim.best) / Aim.scale, 0, atol=0.25)
    assert logs["entropy"][-1] == pytest.approx(-1, abs=0.15)


@pytest.mark.exhaustive
def test_value_leaves_out_the_entropy():
    quick = {"hidden_units": (16,), "learning_rate": 5e-3, "batch_size": 32, "target_update_rate": 0.1}
    agent = rl.SAC(seed=0, gamma=0.9, entropy_weight=1.0, warmup_steps=100, **quick)
    logs = agent.fit(Constant(TORQUE), 2000, epochs=4, verbose=0).history
    assert agent.estimates([0.0])["value"] == pytest.approx(10, abs=0.3)
    assert -logs["policy_loss"][-1] == pytest.approx(10 * (1 + logs["entropy"][-1]), abs=0.5)
    assert logs["entropy"][-1] == pytest.approx(np.log(2), abs=0.05)  # That of a uniform action.


def test_several_boxes_are_one_action():
    actions = Dict(arm=Box(-2, 3, (2, 2)), grip=Box(0, 1, ()))
    agent = fitted("SAC", lambda: AnySpaces(TORQUE, actions), steps=20)
    assert actions.contains(agent.predict([0.0], deterministic=False))


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match=r"needs Box actions.*PPO.*DQN"):
        fitted("SAC", lambda: Constant(Discrete(2)))
    with pytest.raises(ValueError, match="one or the other"):
        rl.SAC(entropy_weight=0.1, target_entropy=-1)
    with pytest.raises(ValueError, match="needs hidden_units"):
        rl.SAC(hidden_units=())
