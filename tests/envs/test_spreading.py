"""Envs stay in the process unless `processes` is given. Then they are the same there, or refused by name."""

import functools
import os
import socketserver
import subprocess
import sys
import threading
import time
import warnings

import gymnasium as gym
import keras
import numpy as np
import psutil
import pytest
import simulators
import tensorflow as tf
from scripted import quick_agent
from simulators import Recorded, Shop

from tfagents_lite.copies import child_process


def env_processes():
    return [x for x in psutil.Process().children() if "popen_loky" in " ".join(x.cmdline() if is_alive(x) else [])]


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    assert not env_processes()


def fit(env, steps=64, num_envs=4, processes=2, agent=None, **options):
    agent = agent or quick_agent(rollout_steps=min(steps // num_envs, 160))
    options = {"epochs": 1, "verbose": 0} | options
    return agent.fit(env, steps, num_envs=num_envs, processes=processes, **options).history


def test_a_slow_env_stays_here_and_one_line_suggests_processes(capsys):
    agent = quick_agent(rollout_steps=20)
    for _ in range(2):
        logs = agent.fit(simulators.Slow, 320, epochs=2, info_metrics=["pid"], verbose=2).history
        assert logs["pid"] == [os.getpid()] * 2
    assert capsys.readouterr().out.count("processes=") == 1


def test_other_processes_have_what_the_script_has_set_and_teach_the_same(monkeypatch):
    monkeypatch.setattr(simulators, "PRICE", 10.0)
    monkeypatch.setitem(simulators.CONFIG, "discount", 2.0)
    monkeypatch.setattr(Shop, "tax", 1.0)
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "simulators:Shop"))

    def make():
        return gym.make("Mine-v0", max_episode_steps=6)

    agents = [quick_agent(rollout_steps=20, action_mask=True) for _ in range(2)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        here, apart = (fit(make, 200, 5, n, x, info_metrics=["pid"]) for n, x in zip((1, 2), agents, strict=True))
    assert apart["episode_return"] == pytest.approx(7 * np.array(apart["episode_length"]))
    assert here["pid"] == [os.getpid()] != apart["pid"]
    tf.nest.map_structure(np.testing.assert_array_equal, *(agent.get_weights() for agent in agents))


def test_each_process_has_its_own_socket(monkeypatch):
    class Echo(socketserver.BaseRequestHandler):
        def handle(self):
            while message := self.request.recv(8):
                self.request.sendall(message)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setattr(simulators, "PORT", server.server_address[1])
        try:
            logs = fit(simulators.Client, 400)
        finally:
            simulators.connection().close()
            simulators.connection.cache_clear()
            server.shutdown()
    assert logs["episode_return"] == logs["episode_length"]


def test_what_is_appended_to_a_list_comes_back(monkeypatch):
    monkeypatch.setattr(simulators, "EVENTS", ["earlier"])
    fit(simulators.Eventful, 640)
    assert simulators.EVENTS[0] == "earlier" and len(simulators.EVENTS) == 5 and len(set(simulators.EVENTS)) == 3


def test_a_memmap_is_opened_again_and_not_copied(monkeypatch, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(100.0))
    monkeypatch.setattr(simulators, "TABLE", np.load(tmp_path / "table.npy", mmap_mode="r")[10::3])
    logs = fit(simulators.Mapped, num_envs=2, info_metrics=["is_mapped"])
    assert logs["is_mapped"] == [1] and logs["episode_return"] == pytest.approx(13 * np.array(logs["episode_length"]))


def test_an_env_that_ignores_its_seed_runs_and_its_processes_draw_other_numbers(monkeypatch):
    monkeypatch.setattr(simulators, "PRICE", 1000.0)
    monkeypatch.setattr(simulators, "DRAWN", [])
    assert fit(simulators.Unseeded, 64, num_envs=2)["episode_return"][0] > 100
    for drawn in zip(*simulators.DRAWN[-64:], strict=True):
        assert len(set(drawn)) == 64


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (simulators.FromIterator, r"one iterator, in simulators.scenarios\(\)"),
        (simulators.FromPile, "something that its copies share"),
        (simulators.Counted, "changes simulators.Counted.made"),
        (simulators.Hidden, "another observation at step 0"),
        (functools.partial(lambda _: Shop(), threading.Lock()), "cannot be pickled"),
    ],
)
def test_an_env_that_would_not_be_the_same_is_refused_before_training(env, message, monkeypatch):
    monkeypatch.setattr(simulators, "UNNAMED", 10.0)
    agent = quick_agent()
    with pytest.raises(ValueError, match=f"{message}.*leave processes"):
        fit(env, agent=agent)
    assert agent.env_steps == 0


def test_a_callback_that_changes_a_global_is_refused(monkeypatch):
    raise_price = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: monkeypatch.setattr(simulators, "PRICE", 2.0))
    with pytest.raises(ValueError, match=r"simulators\.PRICE changes"):
        fit(Shop, agent=quick_agent(), epochs=2, callbacks=[raise_price])


def test_a_slow_close_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(child_process, "GRACE", 0.1)
    fit(functools.partial(Recorded, tmp_path, closing=1.5), 320, 2)
    written = [path.read_text() for path in tmp_path.iterdir()]
    assert all(written) and written.count("160") == 2


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (functools.partial({}.pop, "arm"), KeyError, r"(?s)arm.*own process.*in step"),
        (functools.partial(os._exit, 3), RuntimeError, "died, with exit code 3"),
        (functools.partial(time.sleep, 1000), RuntimeError, "no answer for"),
    ],
)
def test_an_error_a_death_or_a_hang_there_is_raised_here(fault, kind, message, tmp_path, monkeypatch):
    def be_impatient(logs):
        monkeypatch.setattr(child_process, "PATIENCE", 2)
        monkeypatch.setattr(child_process, "GRACE", 1)

    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=be_impatient)]
    with pytest.raises(kind, match=message):
        fit(functools.partial(Recorded, tmp_path, fault), 320, 2, callbacks=callbacks)


@pytest.mark.parametrize("options", [{"env": Shop()}, {"env": "CartPole-v1"}, {"env": Shop, "workers": 1}])
def test_processes_are_refused_where_they_cannot_be_used(options):
    with pytest.raises(ValueError, match="processes above 1"):
        quick_agent().fit(**options, processes=2)


SCRIPT = """
import functools, os, sys, time
import gymnasium as gym, simulators, tfagents_lite as rl

print("began", flush=True)
BONUS, SEEN = 0, []

@functools.cache
def bonus():
    return BONUS

class Mine(simulators.Shop):
    def pay(self, action):
        SEEN.append(os.getpid())
        if os.path.exists(sys.argv[1]):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(1000)
        return bonus()

class Hang(rl.StopAtReturn):
    def on_epoch_end(self, epoch, logs):
        print(round(logs["episode_return"] / logs["episode_length"]), len(set(SEEN)), flush=True)
        open(sys.argv[1], "w").close()

BONUS = 3
gym.register("Mine-v0", "__main__:Mine")
agent = rl.A2C(run_eagerly=True, rollout_steps=16)
agent.fit("Mine-v0", 64, num_envs=2, processes=2, callbacks=[Hang(0)], verbose=0)
"""


def test_a_script_with_no_main_guard_runs_once_and_its_orphans_end_though_they_hang(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command, variables = [sys.executable, script, tmp_path / "hang"], {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as running:
        try:
            assert [running.stdout.readline() for _ in range(2)] == ["began\n", "3 3\n"]
            orphans = [psutil.Process(int(running.stdout.readline())) for _ in range(2)]
        finally:
            running.kill()
        assert running.stdout.read() == ""  # It returns once all that share the pipe have ended.
    assert not any(map(is_alive, psutil.wait_procs(orphans, timeout=1)[1]))
