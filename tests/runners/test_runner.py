import threading

import gymnasium as gym
import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from probes import AnySpaces, Counter, Masked

import tfagents_lite as rl
from tfagents_lite.runners.episodes import WINDOW, EpisodeWindow

LENGTHS = (2, 3, 5)
COUNTERS = [lambda length=length: Counter(length) for length in LENGTHS]


def runner_for(env, num_envs=None, agent=None, steps=12):
    return internals.started_runner(agent or rl.A2C(seed=0), env, num_envs, steps)


def assert_counts(trajectory, column, length, first=0):
    episode, elapsed = np.divmod(first + np.arange(trajectory.reward.shape[0]), length)
    np.testing.assert_array_equal(trajectory.observation[:, column], np.stack([episode, elapsed], 1))
    np.testing.assert_array_equal(trajectory.next_observation[:, column], np.stack([episode, elapsed + 1], 1))
    np.testing.assert_array_equal(trajectory.reward[:, column], elapsed + 1)
    np.testing.assert_array_equal(trajectory.inputs.elapsed[:, column], elapsed)
    np.testing.assert_array_equal(trajectory.inputs.reward[:, column], elapsed)
    np.testing.assert_array_equal(trajectory.terminated[:, column], (elapsed == length - 1) & (episode % 2 == 0))
    np.testing.assert_array_equal(trajectory.ended[:-1, column], (elapsed == length - 1)[:-1])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_all_autoreset_modes_give_the_same_transitions(kind, mode):
    env = kind(COUNTERS, autoreset_mode=mode)
    runner = runner_for(env)
    for first in (0, 12):
        trajectory = runner.collect().trajectory
        for column, length in enumerate(LENGTHS):
            assert_counts(trajectory, column, length, first)
    assert runner.context.env_steps == 72 and runner.episodes.count == 12 + 8 + 4
    assert not env.closed
    env.close()


@pytest.mark.parametrize("compiled", [False, True])
def test_reset_steps_of_an_env_that_cannot_be_reset_by_mask_reach_nothing(compiled):
    runner = runner_for(gym.vector.VectorWrapper(SyncVectorEnv(COUNTERS)))
    trajectory = (tf.function(runner.collect, autograph=False) if compiled else runner.collect)().trajectory
    for column, length in enumerate(LENGTHS):
        assert_counts(trajectory, column, length)
    # The first env needs 17 steps for its 12; by then the others have made 13 and 15, and are cut.
    assert runner.context.env_steps == 12 + 13 + 15 and trajectory.truncated[-1, 1:].numpy().all()


def test_make_vec_cartpole_has_no_reset_rows():
    runner = runner_for(gym.make_vec("CartPole-v1", 4), steps=60)
    trajectory = runner.collect().trajectory
    assert trajectory.terminated.numpy().any() and (trajectory.reward.numpy() == 1).all()


class GraphCounter(rl.envs.GraphEnv):
    observation_space, action_space, max_episode_steps = Box(0, 9, (1,)), Discrete(2), 3

    def __init__(self, poisoned_at=-1):
        self.poisoned_at = poisoned_at

    def reset(self, count, seed):
        return tf.zeros([count], tf.int32)

    def step(self, state, action, seed):
        poisoned = (state + 1 == self.poisoned_at) & (tf.range(state.shape[0]) == 2)
        return state + 1, tf.where(poisoned, np.inf, 1.0), tf.zeros_like(state, tf.bool)

    def observe(self, state):
        return state[:, None]


def test_an_in_graph_env_is_limited_and_reset():
    trajectory = runner_for(GraphCounter(), 2, steps=5).collect().trajectory
    assert trajectory.observation[:, 1, 0].numpy().tolist() == [0, 1, 2, 0, 1]
    assert trajectory.next_observation[:, 1, 0].numpy().tolist() == [1, 2, 3, 1, 2]
    assert trajectory.truncated[:, 1].numpy().tolist() == [False, False, True, False, False]


def test_a_bad_value_inside_xla_is_named_and_not_learnt_from():
    agent = rl.A2C(hidden_units=(), rollout_steps=1)
    with pytest.raises(ValueError, match="reward of env 2 at step 3 is not finite"):
        agent.fit(GraphCounter(poisoned_at=3), 400, num_envs=4, epochs=1, verbose=0)
    assert int(agent.optimizer.iterations.numpy()) == 2
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())


@pytest.mark.parametrize("vector", [False, True])
def test_monte_carlo_gets_whole_episodes_long_and_short(vector):
    makers = iter(COUNTERS)
    env = SyncVectorEnv(COUNTERS) if vector else lambda: next(makers)()
    runner = runner_for(env, 3, rl.A2C(returns="monte_carlo"), steps=4)
    trajectory = runner.collect().trajectory
    assert trajectory.reward[:, 0].numpy().tolist() == [1, 2] * 2 + [1, 2, 3] * 2 + [1, 2, 3, 4, 5]
    assert trajectory.ended.numpy().sum() == 5 and trajectory.ended[-1, 0]
    assert runner.context.env_steps == (18 if vector else 15)


@pytest.mark.parametrize("returns", ["gae", "n_step", "td", "q", "monte_carlo"])
def test_each_a2c_return_matches_a_plain_loop(returns):
    gamma, agent = 0.9, rl.A2C(seed=0, gamma=0.9, gae_lambda=0.7, returns=returns, normalize_rewards=False)
    rollout = runner_for(Counter, 2, agent, steps=8).collect()
    learner, trajectory = internals.learner_of(agent), rollout.trajectory
    batch = learner.prepare(learner.receive(rollout))
    rewards, terminated, ended = (x[:, 0].numpy() for x in (trajectory.reward, trajectory.terminated, trajectory.ended))
    values = agent.estimates(trajectory.observation[:, 0])["value"]
    next_values = agent.estimates(trajectory.next_observation[:, 0])["value"] * ~terminated
    errors, expected = rewards + gamma * next_values - values, []
    for t in range(len(rewards)):
        last = next((u for u in range(t, len(rewards)) if ended[u]), len(rewards) - 1)
        to_the_end = sum(gamma ** (u - t) * rewards[u] for u in range(t, last + 1))
        to_the_end += gamma ** (last + 1 - t) * next_values[last] - values[t]
        gae = sum((gamma * 0.7) ** (u - t) * errors[u] for u in range(t, last + 1))
        expected.append({"gae": gae, "td": errors[t], "q": errors[t] + values[t]}.get(returns, to_the_end))
    np.testing.assert_allclose(learner.policy_weights(batch)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["info", "method", "observation"])
def test_masks_survive_partial_resets(source, mode):
    env = SyncVectorEnv([lambda n=n: Masked(source, length=n) for n in LENGTHS], autoreset_mode=mode)
    trajectory = runner_for(env, agent=rl.A2C(action_mask=True)).collect().trajectory
    assert (trajectory.inputs.action_mask.numpy().sum(-1) == 2).all()


def test_the_window_holds_the_latest_episodes():
    window, returns = EpisodeWindow(), tf.range(3 * WINDOW + 10, dtype=tf.float64)
    assert np.isnan(window.logs()["episode_return"])
    for part in (returns[:7], returns[7:]):
        window.record(part % 2 == 0, part, tf.ones_like(part))
    assert window.logs()["episode_return"] == returns.numpy()[::2][-WINDOW:].mean()


@pytest.mark.parametrize("observations", [Box(0, 1, (2,)), Box(0, 1, (5, 5, 1))], ids=["vector", "image"])
def test_compiled_loops_step_envs_on_the_calling_thread_and_pass_on_their_errors(observations):
    threads = []

    def reward(action):
        threads.append(threading.get_ident())
        return 1 / (10 - len(threads))

    with pytest.raises(ZeroDivisionError) as raised:
        rl.A2C(hidden_units=(), rollout_steps=4).fit(AnySpaces(observations, Discrete(2), reward=reward), verbose=0)
    assert set(threads) == {threading.get_ident()} and raised.traceback[-1].name == "reward"


def test_atari_gives_stacked_frames_and_raw_scores():
    agent = rl.PPO(seed=0, rollout_steps=4, update_epochs=1)
    agent.fit("ALE/Asterix-v5", 8, num_envs=2, verbose=0)
    assert agent.settings.clip_rewards and agent.policy.env_spaces.observation.shape == (4, 84, 84)
    result = agent.evaluate("ALE/Asterix-v5", 2, seed=0, deterministic=False)
    assert result.mean >= 50 and (result.returns % 50 == 0).all()  # Its smallest reward is 50.


def test_the_training_loop_is_traced_once():
    class Counting(rl.RewardStream):
        traces = 0

        def rewards(self, trajectory):
            Counting.traces += 1
            self.context.log(own=1.0)
            return trajectory.reward

    agent = rl.A2C(hidden_units=(), intrinsic=Counting())
    assert agent.fit("CartPole-v1", 256, epochs=1, verbose=0).history["own"] == [1] and Counting.traces == 1
