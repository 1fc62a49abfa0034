"""Our in-graph envs under Gymnasium ids, so that other libraries can run them too."""

import importlib
from typing import Any

import gymnasium as gym

NAMESPACE = "tfagents_lite"
_NAMES = ("Bandit", "DeepSea", "Maze", "MemoryChain", "PixelGrid")


def register_envs() -> None:
    for name in _NAMES:
        gym.register(f"{NAMESPACE}/{name}-v0", f"{__name__}:make", kwargs={"name": name})


def make(name: str, **arguments: Any) -> gym.Env:
    envs = importlib.import_module("tfagents_lite.envs")  # Late, because it imports TensorFlow.
    return envs.GymnasiumView(getattr(envs, name)(**arguments))
