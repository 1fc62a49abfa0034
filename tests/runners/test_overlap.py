"""Workers collect during the update. Here they run in this process, behind the few calls of Ray's that are used."""

import contextlib
from types import SimpleNamespace

import internals
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box
from scripted import Scripted

import tfagents_lite as rl
from tfagents_lite.sources import ray_cluster


@pytest.fixture
def events(monkeypatch):
    """Each rollout that is ordered, as "order", and each that is learnt from, with its log-ratios to the policy."""
    seen = []

    def actor(kind, *arguments):
        worker = kind(*arguments)
        collect = SimpleNamespace(remote=lambda *order: seen.append("order") or worker.collect(*order))
        others = {name: SimpleNamespace(remote=getattr(worker, name)) for name in ("replay", "changes", "close")}
        return SimpleNamespace(collect=collect, **others)

    def remote(**_):
        return lambda kind: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda *x: actor(kind, *x)))

    def note(policy, rollout, learn):
        steps = rl.fold_batch(rollout.trajectory)
        if tf.is_tensor(rollout.log_propensity):
            now = policy.distribution(policy.features(steps.inputs), steps.inputs).log_prob(steps.action)
            seen.append(float(np.abs(now - rl.fold_batch(rollout.log_propensity)).max()))
        else:
            seen.append("learn")
        learn()

    ray = SimpleNamespace(remote=remote, get=lambda x: x, wait=lambda x, **_: (x, []), kill=lambda _: None)
    ray.exceptions = SimpleNamespace(RayActorError=SystemError, OutOfMemoryError=MemoryError, ObjectLostError=EOFError)
    monkeypatch.setattr(ray_cluster, "connected", lambda _: contextlib.nullcontext(ray))
    internals.intercept_rollouts(monkeypatch, note)
    return seen


def fit(kind, env=Scripted, **arguments):
    agent = kind(seed=0, hidden_units=(), rollout_steps=4, run_eagerly=True, **arguments)
    agent.fit(env, 12, num_envs=1, workers=1, epochs=3, verbose=0)
    assert agent.env_steps == 12


def test_an_actor_critic_is_told_how_the_older_policy_acted_and_no_rollout_is_left_over(events):
    fit(rl.A2C, learning_rate=0.1, normalize_observations=False)
    assert [x == "order" for x in events] == [True, True, False, True, False, False]
    fresh, *lagged = (x for x in events if x != "order")
    assert fresh < 1e-6 and min(lagged) > 1e-3


def test_a_replay_agent_overlaps_too(events):
    fit(rl.DQN)
    assert events == ["order", "order", "learn", "order", "learn", "learn"]


def test_an_agent_that_needs_its_own_policys_steps_takes_turns(events):
    fit(rl.TDL, lambda: Scripted(action_space=Box(-1, 1, (1,))), update_epochs=1)
    assert events == ["order", "learn"] * 3
