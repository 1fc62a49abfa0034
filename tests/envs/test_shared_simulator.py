"""One simulator serves for training and for scoring."""

import copy
import pickle
import threading
import time
import types

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from scripted import quick_agent

import tfagents_lite as rl


class Simulator(gym.Env):
    """Shows a number that is drawn for each episode, and the step. It refuses a step after the end."""

    observation_space, action_space = Box(0, 9, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn, self.elapsed = self.np_random.random(), 0
        return np.float32([self.drawn, 0]), {}

    def step(self, action):
        assert self.elapsed < 5, "The episode is over."
        self.elapsed += 1
        return np.float32([self.drawn, self.elapsed]), 1.0, self.elapsed == 5, False, {}


class Nested(gym.Env):
    """All its state is in one large object, which it changes in place."""

    observation_space, action_space = Simulator.observation_space, Simulator.action_space

    def __init__(self):
        self.inner = Simulator()
        self.inner.table = np.zeros(100_000)

    def reset(self, **options):
        return self.inner.reset(**options)

    def step(self, action):
        return self.inner.step(action)


class OnClass(Nested):
    """Its simulator is a class attribute."""

    inner = Simulator()

    def __init__(self):
        pass


def step_by_hand(agent, env):
    env.step(env.action_space.sample())


def play_by_hand(agent, env):
    (observation, _), over = env.reset(seed=0), False
    while not over:
        observation, _, over, _, _ = env.step(agent.predict(observation))


def evaluate(agent, env):
    agent.evaluate(env, 1, seed=0)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (Simulator, None),
        (Simulator, evaluate),
        (Simulator, play_by_hand),
        (Simulator, step_by_hand),
        (Nested, step_by_hand),
        (OnClass, step_by_hand),
        (lambda: gym.wrappers.TimeLimit(Simulator(), 9), lambda agent, env: step_by_hand(agent, env.unwrapped)),
        (lambda: SyncVectorEnv([Simulator]), step_by_hand),
        (lambda: AsyncVectorEnv([Simulator]), step_by_hand),
        (lambda: gym.Wrapper(Simulator()), lambda agent, env: evaluate(agent, gym.Wrapper(env.unwrapped))),
        (lambda: SyncVectorEnv([Simulator]), lambda agent, env: evaluate(agent, env.envs[0])),
        (lambda: AsyncVectorEnv([Simulator]), None),
        (lambda: AsyncVectorEnv([Simulator], shared_memory=False), evaluate),
    ],
)
def test_the_episode_under_way_is_cut_and_a_new_one_begins(make, use):
    seen = []

    class Recorder(rl.RewardStream):
        def rewards(self, trajectory):
            seen.extend(np.concatenate([trajectory.observation, trajectory.next_observation], -1)[:, 0])
            return 0 * trajectory.reward

    env, agent = make(), quick_agent(rollout_steps=7, intrinsic=Recorder())
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: use(agent, env))
    options = {"callbacks": [callback]} if use else {"validation_env": env, "validation_episodes": 1}
    logs = agent.fit(env, 21, epochs=3, verbose=0, **options).history
    env.close()
    drawn, elapsed, next_drawn, next_elapsed = np.transpose(seen)
    assert elapsed.tolist() == [0, 1, 2, 3, 4, 0, 1] * 3 and (next_elapsed == elapsed + 1).all()
    assert (drawn == next_drawn).all() and len(set(drawn)) == 6, "Training must not repeat episodes after scoring."
    assert logs["episode_return"] == [5] * 3 and logs["episodes"] == [1, 2, 3]


def test_a_compiled_replay_agent_validates_on_its_own_env():
    env, agent = Simulator(), rl.DQN(seed=0, hidden_units=(4,), warmup_steps=8, train_every=8, replay_capacity=64)
    logs = agent.fit(env, 32, epochs=4, validation_env=env, validation_episodes=1, verbose=0).history
    assert logs["val_episode_return"] == logs["episode_return"] == [5] * 4


def test_a_callback_may_play_on_copies_and_cuts_nothing():
    def play_on_copies(*_):
        for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
            play_by_hand(agent, other)
            assert other.elapsed == 5 != env.elapsed

    env, agent = Simulator(), quick_agent()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=play_on_copies)
    assert agent.fit(env, 12, epochs=3, callbacks=[callback], verbose=0).history["episodes"] == [0, 1, 2]
    assert not {"reset", "step"} & set(vars(env))


def episodes_with(env, **options):
    """Four steps in each epoch. No episode ends if they are cut in between."""
    return quick_agent().fit(env, 12, epochs=3, num_envs=1, verbose=0, **options).history["episodes"]


@pytest.mark.filterwarnings("ignore:No episode")
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
def test_no_method_is_replaced_and_any_hook_may_play(hook):
    def play(*_, **__):
        assert not {"reset", "step"} & set(vars(env))
        env.reset()

    env = Simulator()
    assert episodes_with(env, callbacks=[keras.callbacks.LambdaCallback(**{hook: play})]) == [0, 0, 0]


class Logged(Simulator):
    def __init__(self, stats):
        self.stats, self.log, self.difficulty = stats, [], 0

    def step(self, action):
        self.stats.steps += 1
        self.log.append(action)
        return super().step(action)


def test_a_changed_setting_an_emptied_log_and_what_the_validation_env_shares_cut_nothing():
    def tend(*_):
        env.difficulty += 1
        env.log.clear()

    env = Logged(stats := types.SimpleNamespace(steps=0))
    callback = keras.callbacks.LambdaCallback(on_epoch_end=tend)
    assert episodes_with(env, callbacks=[callback], validation_env=Logged(stats), validation_episodes=1) == [0, 1, 2]


def test_a_reading_that_a_thread_keeps_writing_cuts_nothing():
    def read_sensor():
        while not done.wait(0.001):
            env.reading = time.perf_counter()

    env, done = Simulator(), threading.Event()
    threading.Thread(target=read_sensor).start()
    try:
        pause = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.01))
        assert episodes_with(env, callbacks=[pause]) == [0, 1, 2]
    finally:
        done.set()
