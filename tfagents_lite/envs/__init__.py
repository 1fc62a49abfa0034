"""Envs: the in-graph protocol, our own in-graph envs, and the adapters for Gymnasium."""

from tfagents_lite.envs.classic_control import Acrobot, CartPole, MountainCar, MountainCarContinuous, Pendulum
from tfagents_lite.envs.graph_env import GraphEnv, GymnasiumView

__all__ = [
    "Acrobot",
    "CartPole",
    "GraphEnv",
    "GymnasiumView",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
]
