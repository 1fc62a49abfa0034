"""Rollouts on a real local Ray. Each worker imports TensorFlow, so these tests are few."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import internals
import keras
import numpy as np
import psutil
import pytest
import simulators
from list_envs import Queue

import tfagents_lite as rl
from tfagents_lite.sources import ray_cluster


@pytest.fixture(autouse=True)
def nothing_is_left_running(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    before = set(psutil.Process().children(recursive=True))
    yield
    _, alive = psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def make_bandit_type():
    """A local class, so that Ray sends it whole, as it does one from a user's script."""

    class Bandit(gym.Env):
        observation_space, action_space = gym.spaces.Box(1000, 1001, (1,)), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.elapsed = 0
            return np.float32([1000]), {}

        def step(self, action):
            self.elapsed += 1
            return np.float32([1001]), float(action), self.elapsed == 2, False, {}

    return Bandit


def test_a_recurrent_agent_with_rnd_learns_on_loopback_and_survives_a_killed_worker(monkeypatch):
    class Priced(make_bandit_type()):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * (simulators.PRICE - 9), *rest

    monkeypatch.setattr(simulators, "PRICE", 10.0)  # A worker that only imported the module would have 1.

    class Doubled(keras.layers.Layer):
        def call(self, observation):
            return 2 * observation

    addresses = set()

    def kill_a_worker(epoch, logs):
        if epoch == 1:
            children = psutil.Process().children(recursive=True)
            addresses.update(x.laddr.ip for child in children for x in child.net_connections() if x.status == "LISTEN")
            assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children)
            worker = next(child for child in children if "ray::Worker" in " ".join(child.cmdline()))
            assert worker.nice() == psutil.Process().nice()
            os.kill(worker.pid, signal.SIGKILL)

    parts = {"memory": "lstm", "memory_units": 8, "intrinsic": rl.RND(warmup_steps=0), "encoder": Doubled()}
    agent = rl.A2C(seed=0, hidden_units=(), learning_rate=0.02, rollout_steps=8, **parts)
    killer = keras.callbacks.LambdaCallback(on_epoch_end=kill_a_worker)
    with pytest.warns(UserWarning, match="died and is being replaced"):
        logs = agent.fit(Priced, 3200, num_envs=4, epochs=4, workers=2, callbacks=[killer], verbose=0).history
    assert logs["env_steps"][-1] == 3200 and logs["episodes"][-1] == 1600 and logs["episode_return"][-1] > 1.8
    assert agent.policy.trunk.preprocessor.moments[0].mean.numpy() == pytest.approx(1000.5)
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_workers_envs_are_held_to_the_rules_of_candidates():
    class NeverEnds(Queue):
        """Its masks are as long as its list, and forbid the first job while there are others."""

        steps = 0

        def action_masks(self):
            return np.arange(len(self.jobs)) >= min(1, len(self.jobs) - 1)

        def step(self, place):
            assert self.action_masks()[place]
            self.steps += 1
            observation, reward, ends, *rest = super().step(place)
            # Later than the replay, so that it happens on the worker.
            return observation, reward, ends and self.steps < 150, *rest

    agent = rl.A2C(run_eagerly=True, candidates="jobs", action_mask=True, item_units=(4,), rollout_steps=64)
    with pytest.raises(ValueError, match=r"observation\['jobs'\].* is empty"):
        agent.fit(NeverEnds, 1000, num_envs=1, workers=1, verbose=0)
    assert agent.env_steps == 128 and int(agent.optimizer.iterations) == 2


@pytest.mark.exhaustive
def test_a_replay_agent_with_every_part_learns_from_a_worker():
    exploration = rl.EpsilonGreedy(rl.schedules.Linear(1, 0, 400))
    parts = {"memory": "gru", "memory_units": 4, "intrinsic": rl.RND(0.001, warmup_steps=0)}
    parts["auxiliary"] = [rl.RewardPrediction()]
    agent = rl.DQN(seed=0, hidden_units=(8,), learning_rate=0.01, warmup_steps=100, exploration=exploration, **parts)
    logs = agent.fit(make_bandit_type(), 1000, epochs=5, workers=1, verbose=0).history
    assert logs["episode_return"][0] < 1.5 and logs["episode_return"][-1] == 2


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Most of the env's rewards")
def test_games_info_metrics_and_hindsight_work_on_workers():
    make_goals = runpy.run_path(str(Path(__file__).parents[1] / "goal_line.py"))["Line"]
    with ray_cluster.connected(1):
        logs = rl.PPO(run_eagerly=True, rollout_size=64).fit("classic/tictactoe-v3", 512, workers=1, verbose=0).history
        assert np.isfinite([logs["episode_return"][-1], logs["self_play_return"][-1]]).all()
        agent = rl.DQN(run_eagerly=True, hindsight="future", warmup_steps=500, rollout_steps=8)
        logs = agent.fit(make_goals, 520, workers=1, info_metrics={"is_success": "sum"}, verbose=0).history
    assert logs["success_rate"][-1] == logs["is_success"][-1] == 0
    assert (internals.replayed_batch(agent).inputs.observation["desired_goal"].numpy() > 0).any()


@pytest.mark.exhaustive
def test_an_env_that_fails_ends_the_run_with_its_own_traceback():
    class Broken(make_bandit_type()):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps > 150:  # Later than the replay, so that it happens on the worker.
                raise KeyError("the arm fell off")
            return super().step(action)

    with pytest.raises(KeyError, match=r"(?s)in step.*the arm fell off"):
        rl.A2C(run_eagerly=True).fit(Broken, workers=1, verbose=0)


@pytest.mark.exhaustive
def test_the_command_line_joins_the_ray_at_ray_address_and_leaves_it_running(tmp_path):
    command = [sys.executable, "-m", "tfagents_lite", "train", "tdl", "Pendulum-v1", "--steps", "400"]
    command += ["--num-envs", "2", "--workers", "1", "--out", tmp_path, "--set", "rollout_steps=8", "update_epochs=1"]
    with ray_cluster.connected(1) as ray:
        # The child also inherits the settings that keep Ray on loopback.
        variables = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        subprocess.run(command, env=variables, check=True, timeout=300)
        (actor,) = ray._private.state.actors().values()
        assert (actor["ActorClassName"], actor["State"]) == ("Worker", "DEAD")
    assert rl.load(tmp_path / "agent.keras").env_steps == 400
