"""Stable-Baselines3's side of the speed benchmark, and SBX's, which has the same interface."""

import functools
import importlib
import os

import gymnasium as gym
import torch
import zoo
from protocol import main, throughput, time_to_solve
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

library = importlib.import_module(os.environ["LIBRARY"])
PPO_SHAPE = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "seed": 0, "device": "cpu"}
REPLAY = {"learning_starts": 100, "buffer_size": 100_000, "seed": 0, "device": "cpu"}


def trainer(model):
    def train(steps):
        before = model.num_timesteps
        return model.learn(steps, reset_num_timesteps=False).num_timesteps - before

    return train


def ppo():
    model = library.PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), policy_kwargs={"net_arch": [64, 64]}, **PPO_SHAPE)
    return throughput(trainer(model), 10_240, warm_up=2048)


def dqn(group=1):
    shape = {"batch_size": 64, "target_update_interval": 500, "policy_kwargs": {"net_arch": [64, 64]}}
    # Exploration ends at once, so that nearly every step asks the network, as ours always does.
    model = library.DQN(
        "MlpPolicy",
        "CartPole-v1",
        exploration_fraction=0.01,
        train_freq=4 * group,
        gradient_steps=group,
        **shape,
        **REPLAY,
    )
    return throughput(trainer(model), 2048, warm_up=1024)


def sac(group=1):
    shape = {"batch_size": 256, "train_freq": group, "gradient_steps": group, "policy_kwargs": {"net_arch": [256, 256]}}
    return throughput(trainer(library.SAC("MlpPolicy", "Pendulum-v1", **shape, **REPLAY)), 192, warm_up=150)


def atari():
    importlib.import_module("ale_py")
    envs = VecFrameStack(make_atari_env("ALE/Pong-v5", 8, env_kwargs={"frameskip": 1}), 4)
    return throughput(trainer(library.PPO("CnnPolicy", envs, **PPO_SHAPE)), 2048, warm_up=1024)


def solve(seed):
    model = library.PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu")
    return time_to_solve(trainer(model), lambda observation: model.predict(observation, deterministic=True)[0])


def race(task, seed):
    # Given an id, SB3 sets a render mode, in which LunarLander also simulates its exhaust and steps several times
    # slower. The Zoo passes a function too.
    envs, race, settings = make_vec_env(lambda: gym.make(task.env), task.num_envs), zoo.Race(task), task.settings
    if task.env.startswith("Hopper"):
        envs = VecNormalize(envs, gamma=settings["gamma"])
        settings["policy_kwargs"]["activation_fn"] = torch.nn.ReLU
    model = getattr(library, task.agent)("MlpPolicy", envs, seed=seed, device="cpu", **settings)
    normalize = getattr(envs, "normalize_obs", lambda observation: observation)

    def goes_on(*_):
        is_due = model.num_timesteps % (task.steps // zoo.CHECKS) < task.num_envs
        return not (is_due and race.is_won(lambda x: model.predict(normalize(x), deterministic=True)[0]))

    model.learn(task.steps, goes_on)
    race.finish()


races = {name: functools.partial(race, task) for name, task in zoo.TASKS.items()}
main({"ppo": ppo, "dqn": dqn, "sac": sac, "atari": atari, "solve": solve, **races})
