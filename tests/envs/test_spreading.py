"""Slow envs move to other processes only where nothing that a user can see changes."""

import functools
import itertools
import os
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing

import gymnasium as gym
import keras
import loky
import numpy as np
import psutil
import pytest
import tensorflow as tf
from scripted import quick_agent

from tfagents_lite.envs import spreading
from tfagents_lite.envs.opening import open_stepper

pytestmark = pytest.mark.skipif(not spreading.CAN_FORK, reason="It forks, which is done on Linux alone.")
SCORES = []


@pytest.fixture(autouse=True)
def two_cores_and_no_child_left(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(spreading.multiprocessing, "parent_process", lambda: None)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


class Slow(gym.Env):
    """It computes for a millisecond, and calls `hook` with itself. Its info says where it ran."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2,)), gym.spaces.Discrete(3)

    def __init__(self, hook=None, length=10):
        self.hook, self.length, self.steps = hook, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        self.elapsed, self.steps = self.elapsed + 1, self.steps + 1
        if self.hook:
            self.hook(self)
        observation, ends = self.np_random.random(2, np.float32), self.elapsed >= self.length + action
        return observation, float(action), ends, False, {"pid": os.getpid(), "unsendable": lambda: None}

    def action_masks(self):
        return np.arange(3) != self.elapsed % 3


def play(make, steps=30, processes=None, masked=False):
    """The outcomes, and the processes in which episodes ended."""
    with closing(open_stepper(make, 4, None, masked)) as envs:
        envs.tally.track({"pid": "last"})
        envs.spread(processes) if processes else envs.spread_if_safe()
        envs.reset(0)
        outcomes = [envs.step((np.arange(4) + step) % 3) for step in range(steps)]
        return outcomes, {int(figures["pid"]) for figures in envs.tally.latest}


@pytest.mark.parametrize(("processes", "used"), [(None, 2), (3, 3), (9, 4)])
def test_a_slow_env_moves_and_gives_the_same_outcomes(processes, used):
    outcomes, places = play(Slow, processes=processes, masked=True)
    assert len(places) == used and os.getpid() in places
    tf.nest.map_structure(np.testing.assert_array_equal, outcomes, play(Slow, processes=1, masked=True)[0])


class Quick(Slow):
    def step(self, action):
        return self.np_random.random(2, np.float32), 0.0, True, False, {"pid": os.getpid()}


class Counted(Slow):
    resets = 0

    def reset(self, **options):
        Counted.resets += 1
        return super().reset(**options)


def holding(make_value):
    def make():
        env = Slow()
        env.held = make_value()
        return env

    return make


def keeping():
    made = []
    return lambda: made.append(Slow()) or made[-1]


STAYERS = {
    "quick": lambda: Quick,
    "waits": lambda: functools.partial(Slow, lambda env: time.sleep(1e-4)),
    "holds a lock": lambda: holding(threading.Lock),
    "holds a tensor": lambda: holding(lambda: tf.constant(1)),
    "writes to a global at its end": lambda: lambda: Slow(lambda env: env.elapsed >= 10 and SCORES.append(1)),
    "counts in its class": lambda: Counted,
    "shares an iterator": lambda: lambda rows=iter(range(10**6)): Slow(lambda env: next(rows)),  # noqa: B008
    "draws from the global generator": lambda: lambda: Slow(lambda env: np.random.random()),
    "is kept by its maker": keeping,
}


@pytest.mark.parametrize("kind", STAYERS)
def test_an_env_stays_if_it(kind):
    assert play(STAYERS[kind]())[1] == {os.getpid()}


def test_envs_come_back_with_a_warning_if_one_reaches_outside_late(monkeypatch):
    monkeypatch.setattr(spreading.OutsideState, "is_worth_a_look", lambda self: True)
    seen = []
    with pytest.warns(UserWarning, match="variables outside itself.*processes=1"):
        outcomes, places = play(lambda: Slow(lambda env: env.steps == 15 and seen.append(1)), 45)
    assert places == {os.getpid()}
    assert [x.truncated.tolist() for x in outcomes if x.truncated.any()] == [[False, False, True, True]]


def test_an_envs_error_or_death_in_its_process_is_raised_here():
    def elsewhere(fail, home=os.getpid()):  # noqa: B008
        return lambda: Slow(lambda env: os.getpid() != home and fail())

    with pytest.raises(KeyError, match=r"(?s)arm.*own process.*in step"):
        play(elsewhere(lambda: {}["arm"]), processes=2)
    with pytest.raises(RuntimeError, match="died, with exit code 3"):
        play(elsewhere(lambda: os._exit(3)), processes=2)


def test_each_env_is_closed_once_where_it_ran(tmp_path):
    class Closing(Slow):
        def close(self, numbers=itertools.count()):  # noqa: B008
            (tmp_path / f"{os.getpid()}-{next(numbers)}").write_text(str(self.steps))

    play(Closing, 12, processes=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["12"] * 4


def test_fit_spreads_unless_it_has_a_users_callback_and_learns_the_same(tmp_path):
    def fit(**options):
        agent = quick_agent(rollout_steps=20)
        with warnings.catch_warnings(action="error", category=UserWarning):
            logs = agent.fit(Slow, 80, num_envs=2, epochs=1, info_metrics=["pid"], verbose=0, **options).history
        return agent.get_weights(), logs["pid"] == [os.getpid()]

    spread, kept = (
        fit(callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "a.keras")], validation_env=Slow),
        fit(callbacks=[keras.callbacks.LambdaCallback()]),
    )
    assert kept[1] and not spread[1]
    tf.nest.map_structure(np.testing.assert_array_equal, spread[0], kept[0])


@pytest.mark.parametrize("options", [{"env": Slow()}, {"env": "CartPole-v1"}, {"env": Slow, "workers": 1}])
def test_processes_are_refused_where_they_cannot_be_used(options):
    with pytest.raises(ValueError, match="processes above 1"):
        quick_agent().fit(**options, processes=2)


@pytest.mark.exhaustive
def test_a_script_with_no_main_guard_runs_once(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import loky, os, tfagents_lite as rl\nfrom test_spreading import Slow\nprint('began')\n"
        "logs = rl.PPO().fit(lambda: Slow(), 1024, info_metrics=['pid'], verbose=0).history\n"
        "print(logs['pid'][-1] != os.getpid() or loky.cpu_count() == 1)\n"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], env=variables, check=True, capture_output=True, text=True)
    assert done.stdout.split() == ["began", "True"]
