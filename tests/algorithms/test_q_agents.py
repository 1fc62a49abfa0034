"""The Q-learning agents against exact answers."""

import functools

import catalog
import gymnasium as gym
import internals
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.schedules import Linear

Q_AGENTS = ["DQN", "QRDQN", "QUOTA", "SyncDQN"]
TABLE = {"hidden_units": (), "dueling": False, "normalize_rewards": False}


class TwoRooms(rl.envs.GraphEnv):
    """Room 0 pays 1 for ever, under a time limit. Room 1 pays once, uniformly from -10 to 10."""

    observation_space, action_space, max_episode_steps = Discrete(2), Discrete(2), 5

    def reset(self, count, seed):
        return tf.random.stateless_uniform([count], seed, 0, 2, tf.int32)

    def step(self, state, action, seed):
        return state, tf.where(state == 0, 1.0, tf.random.stateless_uniform(state.shape, seed, -10, 10)), state == 1

    def observe(self, state):
        return state


@functools.cache
def in_two_rooms(name, **arguments):
    rates = {"learning_rate": Linear(0.1, 0, 40_000), "target_update_every": 100}
    agent = getattr(rl, name)(seed=0, gamma=0.9, exploration=rl.EpsilonGreedy(1.0), **rates, **TABLE, **arguments)
    agent.fit(TwoRooms(), 40_000, num_envs=4, epochs=1, verbose=0)
    return agent


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("DQN", {"prioritized": True, "target_update_rate": 0.5}),
        ("QRDQN", {}),
        ("QUOTA", {}),
        ("SyncDQN", {}),
        ("SyncDQN", {"replay_capacity": 5000}),
    ],
)
@pytest.mark.exhaustive
def test_a_time_limit_is_not_an_ending(name, arguments):
    estimates = in_two_rooms(name, **arguments).estimates(0)
    assert estimates["q_values"] == pytest.approx([10, 10], abs=0.3)
    assert estimates.get("option_values", 10) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("name", ["QRDQN", catalog.swept("QUOTA")])
def test_the_quantiles_of_a_known_distribution_come_out_in_order(name):
    quantiles = in_two_rooms(name).estimates(1)["quantiles"]
    levels = (np.arange(quantiles.shape[1]) + 0.5) / quantiles.shape[1]
    assert (np.diff(quantiles) > 0).all()
    assert quantiles == pytest.approx(np.tile(20 * levels - 10, (2, 1)), abs=1)


class Corridor(gym.Env):
    """States 0 to 4, paying the number of the state reached. Even episodes terminate, odd ones are cut.

    Action 2 is never legal.
    """

    observation_space, action_space, episode = Discrete(10), Discrete(3), -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.place = self.episode + 1, 0
        return self._show()

    def step(self, action):
        assert action != 2
        self.place += 1
        observation, info = self._show()
        over, odd = self.place == 4, self.episode % 2 == 1
        return observation, float(self.place), over and not odd, over and odd, info

    def _show(self):
        return self.place + 5 * (self.episode % 2), {"action_mask": np.array([1, 1, 0], np.int8)}


def set_table(agent, q_values):
    """Gives every state these Q-values, plus the state's number."""
    policy = agent.policy
    kernel = np.zeros(policy.head[0].kernel.shape)
    row = np.repeat(q_values, policy.quantile_count)
    kernel[:, : len(row)] = row + np.arange(len(kernel))[:, None]
    policy.head[0].kernel.assign(kernel)


def lagged_outputs(learner):
    with learner.target.applied():
        return outputs(learner)


def outputs(learner):
    return learner.policy.outputs(learner.policy.features(learner.policy.zero_inputs(1))).numpy()


def spy(monkeypatch, holder, method):
    calls, original = [], getattr(holder, method)
    monkeypatch.setattr(holder, method, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("name", Q_AGENTS)
def test_n_step_double_q_targets_on_set_tables(name, double, monkeypatch):
    synchronous = {"rollout_steps": 8, "td_lambda": 1, "replay_capacity": 0}
    arguments = synchronous if name == "SyncDQN" else {"n_step": 3, "train_every": 8, "batch_size": 128}
    fixed = {"learning_rate": 0, "target_update_every": 10**6, "warmup_steps": 0, "action_mask": True}
    agent = catalog.fitted(name, Corridor, 8, 1, gamma=0.5, double=double, **fixed, **TABLE, **arguments)
    set_table(agent, [20, 10, 1000])
    internals.learner_of(agent).target.update()
    set_table(agent, [1, 2, 1000])
    calls = spy(monkeypatch, internals.learner_of(agent), "loss")
    agent.fit(Corridor, 8, num_envs=1, epochs=1, verbose=0)

    def expected(state):
        steps = min(4 if name == "SyncDQN" else 3, 4 - state % 5)
        rewards = sum(0.5**k * (state % 5 + k + 1) for k in range(steps))
        return rewards + 0.5**steps * (state + steps != 4) * ((10 if double else 20) + state + steps)

    steps = calls[0][0].folded()
    states, targets = steps.inputs.observation.numpy(), steps.extras["target"][:, 0]
    assert set(states) == {0, 1, 2, 3, 5, 6, 7, 8}
    np.testing.assert_allclose(targets, [[expected(state)] * targets.shape[1] for state in states], rtol=1e-6)


@pytest.mark.parametrize("num_envs", [1, 3, 8])
@pytest.mark.parametrize("rollouts", [1, 24])
def test_counts_are_env_steps_whatever_the_envs_and_rollouts(num_envs, rollouts):
    counts = {"warmup_steps": 13, "train_every": 6, "gradient_steps": 2}
    steps = max(1, 24 // rollouts // num_envs)
    agent = catalog.fitted("DQN", probes.Constant, 24, num_envs, rollout_steps=steps, **counts, **TABLE)
    assert int(agent.optimizer.iterations) == 2 * len([18, 24])


@pytest.mark.parametrize(
    ("env", "steps", "train_every", "rollout_size"),
    [
        (probes.Constant, 1000, 1, 16),
        (probes.Constant, 1000, 8, 64),
        (probes.Constant, 1000, 100, 100),
        (probes.Constant, 999, 8, 8),
        ("CartPole-v1", 1000, 8, 8),
    ],
)
def test_only_long_fits_on_the_host_group_their_updates(env, steps, train_every, rollout_size):
    agent = rl.DQN(train_every=train_every, run_eagerly=True, hidden_units=())
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(agent, "stop_training", True))
    agent.fit(env, steps, num_envs=2, callbacks=[stop], verbose=0)
    assert agent.env_steps == rollout_size


@pytest.mark.parametrize(("rate", "share"), [(1.0, 1.0), (0.5, 0.75)])
def test_the_target_moves_once_for_each_period_that_passed(rate, share):
    settings = {"target_update_every": 6, "target_update_rate": rate, "warmup_steps": 100, "rollout_steps": 1}
    agent = catalog.fitted("DQN", probes.Constant, 4, 4, **settings, **TABLE)
    learner = internals.learner_of(agent)
    learner.policy.head[0].bias.assign([1.0, 1.0])
    agent.fit(probes.Constant, 1, num_envs=1, verbose=0)
    assert lagged_outputs(learner).tolist() == [[0, 0]]
    agent.fit(probes.Constant, 8, num_envs=8, verbose=0)
    assert lagged_outputs(learner).tolist() == [[share, share]]


def test_a_users_encoder_lags_in_the_target_network_too():
    encoder = keras.Sequential([keras.layers.Dense(3), keras.layers.Lambda(lambda x: 2 * x)])
    agent = catalog.fitted("DQN", probes.Counter, 4, encoder=encoder)
    before = outputs(internals.learner_of(agent))
    encoder.layers[0].bias.assign([1.0, 2.0, 3.0])
    np.testing.assert_array_equal(lagged_outputs(internals.learner_of(agent)), before)
    assert not np.allclose(outputs(internals.learner_of(agent)), before)


def test_pqn_has_layer_norms_and_no_target_network():
    agent = catalog.fitted("SyncDQN", probes.Counter, 32, layer_norm=True, target_update_every=None, replay_capacity=0)
    assert internals.learner_of(agent).target is None
    assert np.abs(agent.policy.norms[0].gain - 1).max() > 0


def test_the_default_annealing_scales_the_step_and_leaves_the_rate_to_callbacks():
    once = {"warmup_steps": 0, "train_every": 1, "n_step": 1, **TABLE}
    assert catalog.fitted("DQN", probes.Constant, 1, 1, learning_rate=0.1).settings.learning_rate_factor == 1
    agent = catalog.fitted("DQN", probes.Constant, 1, 1, **once)
    assert isinstance(agent.settings.learning_rate_factor, rl.schedules.OverBudget)
    agent = catalog.small("DQN", probes.Constant, learning_rate_factor=0.25, run_eagerly=True, **once)
    agent.fit(probes.Constant(), 1, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.5)], verbose=0)
    assert float(agent.optimizer.learning_rate) == 0.5
    assert agent.estimates([0.0])["value"] == pytest.approx(0.5 * 0.25, rel=1e-2)  # Adam's first step is its rate.


def test_the_replay_keeps_raw_rewards_which_are_clipped_only_on_request():
    for clip, learnt in [(False, 7), (True, 1)]:
        options = {"clip_rewards": clip, "normalize_rewards": False}
        agent = catalog.fitted("DQN", lambda: probes.time_limited(2, reward=7.0), 4, **options)
        assert internals.replay_of(agent).read(tf.constant([0], tf.int64)).reward == 7
        assert (internals.replayed_batch(agent).extras["rewards"].numpy() == learnt).all()
        assert agent.history.history["episode_return"] == [14]


def test_replay_is_saved_on_request_and_otherwise_refilled_before_learning(tmp_path):
    exploration = rl.EpsilonGreedy(Linear(1, 0, 56))
    agent = catalog.fitted("DQN", probes.Counter, 20, prioritized=True, train_every=4, exploration=exploration)
    updates = int(agent.optimizer.iterations)
    for replay, more_updates, size in [(True, 2, 28), (False, 0, 8)]:
        agent.save(tmp_path / "agent.keras", replay=replay)
        loaded = rl.load(tmp_path / "agent.keras")
        loaded.fit(probes.Counter, 8, num_envs=4, epochs=1, verbose=0)
        assert int(loaded.optimizer.iterations) == updates + more_updates
        assert int(internals.replay_of(loaded).size) == size
        assert float(loaded.policy.epsilon) == 0.5


@pytest.mark.parametrize("name", Q_AGENTS)
def test_other_action_spaces_are_refused_with_agents_that_take_them(name):
    for actions, able in [(Box(-1, 1, (1,)), "use SAC, PPO"), (MultiDiscrete([2, 2]), "use PPO")]:
        with pytest.raises(ValueError, match=able):
            getattr(rl, name)().fit(probes.Constant(actions), 10)


def test_a_replay_that_cannot_fit_is_refused_before_the_first_step():
    env = probes.Constant()
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GB"):
        rl.DQN(replay_capacity=10**13).fit(env, 10)
    assert env.steps == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.QUOTA(quantiles=10, options=3), "must divide"),
        (lambda: rl.SyncDQN(prioritized=True), "replay_capacity"),
        (lambda: rl.SyncDQN(replay_capacity=5).fit(probes.Constant(), 10), "one rollout"),
        (lambda: rl.Rainbow(normalize_rewards=False), "typical reward"),
        (lambda: rl.DQN(noisy=True, exploration=rl.ParameterNoise()), "one of them"),
        (lambda: rl.DQN(exploration=0.1), "EpsilonGreedy"),
        (lambda: rl.DQN(target_update_rate=0), "above 0"),
        (lambda: rl.EpsilonGreedy(1.5), "epsilon"),
        (lambda: rl.ParameterNoise(lambda steps: 0.1), "could not be saved"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(("shape", "expected"), [((4,), 5), ((10, 10, 4), 2), ((84, 84, 1), 3)])
def test_rainbows_returns_are_shorter_on_images(shape, expected):
    env_spaces = EnvSpaces(Box(0, 255, shape, np.uint8), Discrete(2))
    assert internals.build(rl.Rainbow(replay_capacity=2000), env_spaces).settings.n_step == expected


def test_rainbows_returns_are_one_step_long_in_board_games():
    assert catalog.fitted("Rainbow", "classic/tictactoe-v3", 2, action_mask=True).settings.n_step == 1
