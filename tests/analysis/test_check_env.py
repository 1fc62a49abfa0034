"""Seeded faults are found, and sound envs pass."""

import gymnasium as gym
import numpy as np
import probes
import pytest
from goal_line import Line
from gymnasium.spaces import Box

import tfagents_lite as rl
from tfagents_lite.analysis import env_check


class Cart(gym.Env):
    """Sound, but for its one `fault`."""

    observation_space, action_space = Box(-10, 10, (3,)), Box(-1, 1, (2,))

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if self.fault == "fixed seed" else seed)
        self.random = np.random.default_rng() if self.fault == "own generator" else self.np_random
        self.place, self.steps = self.random.uniform(-1, 1, 3), 0
        return np.float32(self.place), {}

    def step(self, action):
        used = {"ignored actions": [0, 0], "ignored part": [1, 0]}.get(self.fault, 1)
        self.place = (self.place + np.append(action * used, self.random.normal())).clip(-5, 5)
        self.steps += 1
        reward = -np.abs(self.place).sum()
        rewards = {"no reward": 0.0, "constant reward": 1.0, "offset": 1e6 + reward}
        rewards["NaN reward"] = np.nan if self.steps == 9 else reward
        shown = np.float32(self.place * (3 if self.fault == "out of bounds" and self.steps > 5 else 1))
        if self.fault == "raises" and self.steps == 15:
            raise ZeroDivisionError("division by zero")
        outcome = shown, rewards.get(self.fault, reward), False, self.steps == 20 and self.fault != "endless", {}
        return outcome[1:] if self.fault == "old API" else outcome


def stuck_sensor():
    return gym.wrappers.TransformObservation(Cart(), lambda x: x * np.float32([1, 0, 1]), Cart.observation_space)


FAULTS = {
    "no reward": "No reward came",
    "constant reward": "reward never varies",
    "offset": "subtract the constant",
    "NaN reward": "not finite",
    "endless": "No episode ended",
    "out of bounds": "outside its bounds of -10 to 10",
    "own generator": "ignores its seed",
    "fixed seed": "Gymnasium's checker",
    "ignored actions": "The actions have no effect",
    "ignored part": "action[1] has no effect",
    "raises": "ZeroDivisionError",
    "old API": "returned 4 values",
    "stuck sensor": "observation[1] is constant",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault, monkeypatch):
    monkeypatch.setattr(env_check, "STEPS", 50)
    report = rl.check_env(stuck_sensor if fault == "stuck sensor" else Cart(fault))
    assert any(FAULTS[fault] in problem for problem in report.problems) and len(report.problems) <= 2, report


STANDARD = ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "Pendulum-v1", "MountainCarContinuous-v0"]
STANDARD += ["FrozenLake-v1", "Blackjack-v1", "Taxi-v4", "CliffWalking-v1"]


@pytest.mark.parametrize("env", [*STANDARD, Cart, probes.Masked])
def test_a_sound_env_has_no_problems(env):
    report = rl.check_env(env)
    assert report.problems == [] and "steps a second" in str(report)
    assert ("action_mask=True" in report.suggestion) == (env in ("Taxi-v4", probes.Masked))


def test_an_env_with_goals_gets_hindsight(monkeypatch):
    monkeypatch.setattr(env_check, "STEPS", 5)
    assert rl.check_env(Line).suggestion == "rl.DQN(hindsight='future')"
