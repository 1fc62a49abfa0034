"""Episodes go on from one short `fit` to the next, but never in an env that has gone stale."""

import copy
import functools
import gc
import os
import zipfile

import gymnasium as gym
import keras
import numpy as np
import pytest
import simulators
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from scripted import quick_agent
from scripted_games import Turns

import tfagents_lite as rl

PAY = 1.0
pytestmark = pytest.mark.filterwarnings("ignore:No episode ended")


class Late(gym.Env):
    """An episode has 200 steps. In the last 50 it pays for the action that matches the cue."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.show(), {}

    def step(self, action):
        self.elapsed, reward = self.elapsed + 1, float(self.elapsed >= 150 and action == self.cue)
        return self.show(), reward, self.elapsed == 200, False, {}

    def show(self):
        self.cue = self.np_random.integers(2)
        return np.float32([self.cue, self.elapsed >= 150])


def test_a_hundred_short_fits_with_a_load_halfway_learn_what_comes_after_step_125(tmp_path):
    agent = rl.PPO(seed=0, hidden_units=(16,), rollout_steps=125, update_epochs=2, gamma=0.5, learning_rate=0.003)
    for index in range(100):
        if index == 50:
            agent.save(tmp_path / "agent.keras")
            agent = rl.load(tmp_path / "agent.keras")
        logs = agent.fit(Late, 1000, num_envs=8, verbose=0).history
    assert logs["episodes"] == [8 * (12_500 // 200)] and agent.evaluate(Late, 4, seed=0).mean == 50


class Ten(gym.Env):
    """Ten steps, each of which pays what `PAY * factor` was when the env was made."""

    observation_space, action_space, factor = Box(0, 10, (1,)), Discrete(2), 1.0

    def __init__(self, pay=None, log=None):
        self.pay, self.log = pay or PAY * self.factor, [] if log is None else log
        self.unseeded = np.random.default_rng().integers(2)

    def reset(self, *, seed=None, options=None):
        self.elapsed = 0
        return np.float32([0]), {}

    def step(self, action):
        assert self.elapsed < 10
        self.elapsed += 1
        self.log.append(self.elapsed)
        return np.float32([self.elapsed]), self.pay, self.elapsed == 10, False, {}


class Twelve(Ten):
    def step(self, action):
        self.elapsed += 1
        return np.float32([0]), 1.0, self.elapsed == 12, False, {}


class GraphTen(rl.envs.GraphEnv):
    observation_space, action_space, max_episode_steps, factor = Box(0, 10, (1,)), Discrete(2), 10, 1.0

    def __init__(self):
        self.config = {"payouts": np.ones(2, np.float32)}

    def reset(self, count, seed):
        return tf.zeros([count, 1])

    def step(self, state, action, seed):
        return state + 1, PAY * self.factor * tf.gather(self.config["payouts"], action), state[:, 0] < 0

    def observe(self, state):
        return state


def four_steps(agent, env, **options):
    """Four of each env. Returns how many episodes have ended so far."""
    is_object = isinstance(env, gym.Env | gym.vector.VectorEnv)
    count = getattr(env, "num_envs", 1) if is_object else 2
    return agent.fit(env, 4 * count, num_envs=count, verbose=0, **options).history["episodes"][-1]


def mean_return(agent):
    return agent.history.history["episode_return"][-1]


def saved_replay(agent, path):
    agent.save(path, replay=True)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".npy")}


def same(env):
    return lambda: env


KINDS = {
    "a class": lambda: same(Ten),
    "a new function each time": lambda: lambda: lambda: gym.wrappers.TimeLimit(Ten(), 50),
    "an id": lambda: same("Ten-v0"),
    "an in-graph env": lambda: same(GraphTen()),
    "a new in-graph env each time": lambda: GraphTen,
    "a sync vector env": lambda: same(SyncVectorEnv([Ten] * 2)),
    "an async vector env": lambda: same(AsyncVectorEnv([Ten] * 2)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_go_on_in(kind, monkeypatch):
    monkeypatch.setitem(gym.registry, "Ten-v0", gym.envs.registration.EnvSpec("Ten-v0", Ten))
    agent, get_env = quick_agent(), KINDS[kind]()
    assert [four_steps(agent, get_env()) for _ in range(5)] == [0, 0, 2, 2, 4] and mean_return(agent) == 10
    if isinstance(env := get_env(), gym.vector.VectorEnv):
        env.close()


def test_an_autoreset_that_is_pending_between_two_fits_is_made():
    agent, env = quick_agent(rollout_steps=5), gym.vector.VectorWrapper(AsyncVectorEnv([Ten, Twelve]))
    logs = [agent.fit(env, 10, verbose=0).history for _ in range(5)]
    env.close()
    assert logs[-1]["episodes"] == [4] and logs[-1]["episode_return"] == [11]


def test_a_game_goes_on_too():
    game = type("Long", (Turns,), {"order": "abc", "leaves_after": dict.fromkeys("abc", 30)})()
    agent = quick_agent()
    assert [agent.fit(game, 4, verbose=0).history["episodes"][-1] for _ in range(3)] == [0, 0, 1]


def test_short_fits_fill_a_replay_as_one_long_fit_does_and_the_agent_is_saved_and_copied(tmp_path):
    def make_agent():
        return rl.DQN(seed=0, hidden_units=(), rollout_steps=4, warmup_steps=1000, replay_capacity=64, run_eagerly=True)

    short, long, env = make_agent(), make_agent(), Ten()
    for _ in range(3):
        four_steps(short, env)
        assert not {"reset", "step"} & vars(env).keys()
        short.save(tmp_path / "agent.keras")
        short.evaluate(Ten, 1)
    long.fit(Ten(), 12, verbose=0)
    assert saved_replay(short, tmp_path / "short.keras") == saved_replay(long, tmp_path / "long.keras") != {}
    for other in (copy.deepcopy(short), rl.load(tmp_path / "agent.keras")):
        assert four_steps(other, Ten()) == 1


@pytest.mark.parametrize("change", ["global", "class attribute", "argument", "file"])
def test_a_changed_env_is_made_anew(change, monkeypatch, tmp_path):
    (path := tmp_path / "pay").write_text("0")
    agent, pay = quick_agent(), None
    for index in range(5):
        if index == 2:
            monkeypatch.setitem(globals(), "PAY", 5.0 if change == "global" else 1.0)
            monkeypatch.setattr(Ten, "factor", 5.0 if change == "class attribute" else 1.0)
            path.write_text("5" if change == "file" else "0")
            pay = 5.0 if change == "argument" else None
        four_steps(agent, lambda pay=pay: Ten(pay or float(path.read_text())))
    assert agent.history.history["episodes"] == [2] and mean_return(agent) == 50


def test_a_list_that_the_envs_write_to_may_be_emptied_but_a_new_one_gets_new_envs():
    agent, log = quick_agent(), []
    for _ in range(2):
        log.clear()
        four_steps(agent, lambda: Ten(log=log))
    assert log == [5, 5, 6, 6, 7, 7, 8, 8]
    log = []
    four_steps(agent, lambda: Ten(log=log))
    assert log == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(
    "use",
    [lambda agent, env: env.step(0), lambda agent, env: env.reset(), lambda agent, env: agent.evaluate(env, 1)],
    ids=["step", "reset", "evaluate"],
)
def test_an_env_that_the_user_has_played_starts_again(use):
    agent, env = quick_agent(), Ten()
    for _ in range(3):
        four_steps(agent, env)
        assert env.elapsed == 4
        use(agent, env)
    with pytest.warns(UserWarning, match="No episode has ended yet, and this fit starts new ones, because"):
        four_steps(agent, env)


@pytest.mark.filterwarnings("ignore:No episode has ended yet")
def test_fits_that_keep_starting_again_and_can_never_reach_the_time_limit_are_refused():
    agent, env = quick_agent(), gym.wrappers.TimeLimit(Ten(), 6)
    for _ in range(5):
        four_steps(agent, env)
        env.reset()
    with pytest.raises(ValueError, match="only their beginnings: give each fit at least 6 steps"):
        four_steps(agent, env)
    assert agent.env_steps == 20 and agent.fit(env, 6, verbose=0).history["episodes"][-1] == 1


def test_an_in_graph_env_is_traced_again_when_it_has_changed_and_only_then(monkeypatch):
    class Traced(GraphTen):
        def step(self, *arguments):
            traces.append(1)
            return super().step(*arguments)

    agent, env, traces, totals = quick_agent(run_eagerly=False, rollout_steps=10), Traced(), [], [0]

    def fit(**options):
        """The return of each epoch's one episode."""
        logs = agent.fit(env, 20, num_envs=1, epochs=2, verbose=0, **options).history
        totals.extend(np.round(np.multiply(logs["episode_return"], logs["episodes"])))
        return np.diff(totals)[-2:].tolist()

    assert fit() == [10, 10]
    traces.clear()
    assert fit() == [10, 10] and len(traces) == 1, "One step is traced to compare it, and the program is kept."
    env.config["payouts"][:] = 2
    assert fit() == [20, 20]
    monkeypatch.setattr(GraphTen, "factor", 3.0)
    double = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: monkeypatch.setitem(globals(), "PAY", 2.0))
    assert fit(callbacks=[double]) == [60, 120]


def test_a_view_of_an_in_graph_env_follows_it():
    view = rl.envs.GymnasiumView(GraphTen())
    assert rl.evaluate("random", view, 1).mean == 10
    view.env.factor = 2.0
    assert rl.evaluate("random", view, 1).mean == 20


class Long(simulators.Recorded):
    length = 1000


@pytest.mark.parametrize("end", ["another env", "a failure", "the agent's end"])
def test_one_fit_closes_its_envs_and_those_that_wait_in_a_loop_are_closed_at(end, tmp_path):
    def still_open():
        return sum(not path.read_text() for path in tmp_path.iterdir())

    agent, make = quick_agent(), functools.partial(Long, tmp_path)
    four_steps(agent, make)
    assert still_open() == 0
    for _ in range(3):
        four_steps(agent, make)
        assert still_open() == 2
    if end == "another env":
        four_steps(agent, simulators.Shop)
    elif end == "a failure":
        with pytest.raises(ZeroDivisionError):
            four_steps(agent, make, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=lambda _: 1 / 0)])
    else:
        del agent
        gc.collect()
    assert still_open() == 0 and [path.read_text() for path in tmp_path.iterdir()].count("12") == 2


def test_episodes_go_on_in_other_processes(monkeypatch):
    monkeypatch.setattr(simulators.Shop, "length", 10)
    agent = quick_agent()
    ended = [four_steps(agent, simulators.Shop, processes=2, info_metrics=["pid"]) for _ in range(4)]
    assert ended == [0, 0, 0, 2] and agent.history.history["pid"] != [os.getpid()]
    four_steps(agent, simulators.Shop)
