"""Counts that cannot fit are refused by name, before anything is made."""

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box
from scripted import Scripted, quick_agent, quick_fit

import tfagents_lite as rl
from tfagents_lite.system import limits


@pytest.fixture
def one_gigabyte(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 10**9)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.parametrize(
    ("env", "name", "count"),
    [
        ("CartPole-v1", "num_envs", 10**9),
        ("CartPole-v1", "num_envs", 2 * 10**6),
        ("ALE/Pong-v5", "num_envs", 10**4),
        (Scripted, "num_envs", 10**5),
        (lambda: Scripted(Box(0, 1, (100, 100, 3))), "num_envs", 10**4),
        (Scripted, "workers", 10**6),
        (Scripted, "workers", 100),
        (Scripted, "validation_episodes", 10**9),
    ],
)
def test_fit_refuses_before_it_builds(one_gigabyte, env, name, count):
    agent = quick_agent()
    with pytest.raises(ValueError, match=f"^{name}.*{count:,}"):
        agent.fit(env, verbose=0, **{name: count})
    assert not agent.built


def test_too_many_episodes_are_refused():
    agent = quick_fit(Scripted())
    for verb in (agent.evaluate, lambda *arguments: rl.Log.record(agent, *arguments)):
        with pytest.raises(ValueError, match=r"^episodes can be at most"):
            verb(Scripted, 10**9)


def test_heavy_envs_are_refused_after_a_few_and_those_are_closed(one_gigabyte):
    made, closed = [], []

    def heavy():
        made.append(env := Scripted())
        env.table, env.close = np.ones(5_000_000), lambda: closed.append(env)
        return env

    with pytest.raises(ValueError, match=r"^num_envs=1,000 needs at least"):
        quick_agent().fit(heavy, num_envs=1000, verbose=0)
    assert len(closed) == len(made) <= 16


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux has cgroups.")
@pytest.mark.parametrize(("line", "controller"), [("0::/pod/own", ""), ("4:memory:/pod/own", "memory")])
def test_a_containers_limit_counts(monkeypatch, tmp_path, line, controller):
    limit, usage, cache = limits._CGROUP_FILES[controller]
    (group := tmp_path / controller / "pod").mkdir(parents=True)
    for name, text in [(limit, "5000"), (usage, "3000"), ("memory.stat", f"anon 7\n{cache} 500")]:
        (group / name).write_text(text)
    (tmp_path / "cgroup").write_text(line)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert limits.free_memory() == 2500
