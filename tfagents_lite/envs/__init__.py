"""Envs: the in-graph protocol, our own in-graph envs, and the adapters for Gymnasium."""

from tfagents_lite.envs.builtin.classic_control import Acrobot, CartPole, MountainCar, MountainCarContinuous, Pendulum
from tfagents_lite.envs.builtin.tasks import Bandit, DeepSea, Maze, MemoryChain, PixelGrid
from tfagents_lite.envs.graph_env import GraphEnv, GymnasiumView

__all__ = [
    "Acrobot",
    "Bandit",
    "CartPole",
    "DeepSea",
    "GraphEnv",
    "GymnasiumView",
    "Maze",
    "MemoryChain",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
    "PixelGrid",
]
