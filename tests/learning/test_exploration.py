"""Epsilon-greedy, the warm-up, parameter noise and QUOTA's options."""

import catalog
import internals
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.models.q_networks import epsilon_greedy

MANY = 4000


def uniform(*shape, seed=0):
    return tf.random.stateless_uniform(shape, [seed, 0])


def shares(choices, count):
    return np.bincount(np.asarray(choices, int), minlength=count) / len(choices)


def batch_of(inputs, **extras):
    flags = tf.zeros_like(inputs.reward, tf.bool)
    steps = rl.Trajectory(inputs, inputs.elapsed, inputs.reward, flags, flags, inputs)
    return rl.Batch.of(rl.unfold_batch(steps, 1)).with_extras(**extras)


def unlearnt(name, **arguments):
    return catalog.fitted(name, lambda: probes.Constant(Discrete(3)), 1, 1, normalize_rewards=False, **arguments)


def test_each_env_tosses_its_own_coin_for_a_uniform_legal_action():
    scores, mask = tf.tile([[1.0, 2.0, 1000.0, 0.0]], [MANY, 1]), tf.tile([[True, True, False, True]], [MANY, 1])
    assert shares(epsilon_greedy(scores, mask, uniform(MANY, 5), 0.3), 4) == pytest.approx([0.1, 0.8, 0, 0.1], abs=0.02)
    assert shares(epsilon_greedy(scores, mask, None, 0.3), 4).tolist() == [0, 1, 0, 0]


@pytest.mark.filterwarnings("ignore:.*were a warm-up")
def test_the_warm_up_is_uniform_whatever_epsilon_is_and_then_ends():
    taken = []

    def make_env():
        return probes.AnySpaces(Box(0, 1, (1,)), Discrete(3), reward=lambda action: taken.append(action) or 0.0)

    options = {"exploration": rl.EpsilonGreedy(0), "learning_rate": 0, "train_every": 1000, "replay_capacity": MANY}
    agent = catalog.fitted("DQN", make_env, MANY, 200, warmup_steps=MANY, dueling=False, **options)
    assert shares(taken, 3) == pytest.approx([1 / 3] * 3, abs=0.03)
    agent.policy.head[-1].bias.assign([0.0, 1000.0, 0.0])
    taken.clear()
    agent.fit(make_env, 200, num_envs=200, verbose=0)
    assert shares(taken, 3).tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["DQN", "QUOTA", "SyncDQN"])
def test_one_legal_action_of_1400_is_always_found(name):
    def make_env():
        return probes.Masked(actions=1400, legal=1)

    agent = catalog.fitted(name, make_env, 40, 4, action_mask=True, exploration=rl.ParameterNoise())
    assert 0 < agent.history.history["loss"][0] < 100


def test_noisy_layers_perturb_each_row_by_their_learnt_scale_and_never_the_greedy_action():
    agent = unlearnt("DQN", noisy=True, hidden_units=(), dueling=False)
    policy = agent.policy
    policy.sigmas[0].bias.assign([0.0, 2.0, 0.0])
    q_values = policy.step(policy.zero_inputs(MANY), uniform(MANY, policy.noise_size)).estimates["q_values"]
    assert np.std(q_values, axis=0) == pytest.approx([0, 2 * (2 / np.pi) ** 0.25, 0], abs=0.05)
    assert not agent.estimates([0.0])["q_values"].any()


def test_correlated_noise_is_uniform_in_each_step_drifts_and_starts_anew_with_an_episode():
    agent = catalog.fitted("TD3", lambda: probes.Constant(Box(-1, 1, (1,))), 1, 1)
    policy = internals.trainer_of(agent).start(MANY, 1)  # Still warming up, so an action shows the noise.

    def act(step, elapsed):
        inputs = policy.zero_inputs(MANY)._replace(elapsed=tf.fill([MANY], elapsed))
        return policy.step(inputs, uniform(MANY, policy.noise_size, seed=step)).action.numpy()[:, 0]

    actions = np.array([act(step, step % 9) for step in range(10)])
    assert np.quantile(actions[8], [0.1, 0.5, 0.75]) == pytest.approx([-0.8, 0, 0.5], abs=0.05)
    assert np.corrcoef(actions)[0, [1, 8, 9]] == pytest.approx([0.61, 0.29, 0], abs=0.05)


def test_parameter_noise_is_drawn_for_each_env_and_episode_and_spares_the_clean_weights():
    agent = unlearnt("DQN", exploration=rl.ParameterNoise(initial_scale=1.0))
    clean, policy = agent.get_weights(), internals.learner_of(agent).collector(60)

    def act(elapsed, seed):
        inputs = policy.zero_inputs(60)._replace(elapsed=tf.constant(elapsed, tf.int32))
        decision = policy.step(inputs, uniform(60, policy.noise_size, seed=seed))
        q_values = decision.estimates["q_values"].numpy()
        assert (decision.action == q_values.argmax(axis=1)).numpy().all()  # No epsilon on top.
        return q_values

    first, second, third = act([0] * 60, 0), act([1] * 60, 1), act([0, 2] * 30, 2)
    assert len(np.unique(first[:, 0])) == 60
    np.testing.assert_array_equal(second, first)
    np.testing.assert_array_equal(third[1::2], first[1::2])
    assert (third[::2] != first[::2]).all()
    for before, after in zip(clean, agent.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(("scale", "epsilon", "adapted"), [(0.001, 0.1, 0.00105), (5, 1e-4, 5 / 1.05), (10, 1, 10)])
def test_the_noise_scale_moves_towards_the_kl_of_epsilon_within_bounds(scale, epsilon, adapted):
    learner = internals.learner_of(unlearnt("DQN", exploration=rl.ParameterNoise(epsilon, scale), action_mask=False))
    # With one legal action the KL is 0 however large the noise.
    mask = tf.constant([[True, False, False]]) if scale == 10 else ()
    inputs = learner.policy.zero_inputs(1)._replace(action_mask=mask)
    learner.optimizer.iterations.assign(1)
    learner.settings.exploration.adapt(learner, batch_of(inputs))
    assert float(learner.policy.noise_scale) == pytest.approx(adapted)


@pytest.fixture(scope="module")
def quota():
    """Action 0 is safe, action 1 risky and action 2 poor. The optimistic option has the higher value."""
    table = {"hidden_units": (), "dueling": False, "quantiles": 4, "options": 2, "termination_probability": 0.25}
    agent = unlearnt("QUOTA", exploration=rl.EpsilonGreedy(0), option_epsilon=0.4, **table)
    agent.policy.head[0].bias.assign([0, 0, 0, 0, -9, -3, -1, 5, -5, -5, -5, -5, 1, 3])
    return agent


@pytest.mark.parametrize(("held", "optimistic"), [(0, 0.8), (1, 0.25 * 0.8), (2, 0.75 + 0.25 * 0.8)])
def test_an_option_is_drawn_at_the_start_and_then_with_the_termination_probability(quota, held, optimistic):
    policy = quota.policy
    inputs = policy.zero_inputs(MANY)._replace(state=tf.tile([[float(held), 1.0]], [MANY, 1]))
    decision = policy.step(inputs, uniform(MANY, policy.noise_size))
    assert shares(decision.action, 3) == pytest.approx([1 - optimistic, optimistic, 0], abs=0.025)
    np.testing.assert_array_equal(policy.option_in(decision.state), decision.action)


def test_a_greedy_actor_keeps_its_option_for_the_mean_duration_or_until_a_reset(quota):
    bias, actor = quota.policy.head[0].bias, quota.actor()
    original = bias.numpy()
    assert actor([0.0]) == 1
    bias.assign([*original[:-2], 3, 1])
    kept = [actor([0.0]) for _ in range(4)]
    bias.assign(original)
    actor.reset()
    assert (kept, actor([0.0])) == ([1, 1, 1, 0], 1)


def test_the_option_target_mixes_going_on_with_the_best_option(quota):
    learner = internals.learner_of(quota)
    inputs = learner.policy.zero_inputs(2)._replace(state=tf.constant([[1.0, 1.0], [2.0, 1.0]]))
    batch = batch_of(inputs, state=inputs.state, reward_sum=tf.ones([2, 1]), discount=tf.constant([[0.5], [0.0]]))
    outputs = learner.policy.outputs(learner.policy.features(inputs))
    targets = learner.targets(batch, 10 * outputs)
    assert targets["option_target"].numpy()[:, 0] == pytest.approx([1 + 0.5 * (0.25 * 30 + 0.75 * 10), 1])
    steps = batch.with_extras(**targets).folded()
    of_options = learner.step_losses(outputs, steps) - rl.QRDQN.learner.step_losses(learner, outputs, steps)
    assert of_options.numpy() == pytest.approx([(8.5 - 1) ** 2 / 2, (1 - 3) ** 2 / 2])
