"""Our in-graph envs under Gymnasium ids, so that other libraries can run them too."""

import importlib
from typing import Any

import gymnasium as gym

NAMESPACE = "tfagents_lite"
ENTRY_POINT = f"{__name__}:make"
_NAMES = ("Bandit", "DeepSea", "Maze", "MemoryChain", "PixelGrid")


def register_envs() -> None:
    for name in _NAMES:
        gym.register(f"{NAMESPACE}/{name}-v0", ENTRY_POINT, kwargs={"name": name})


def make(name: str, **arguments: Any) -> Any:
    envs = importlib.import_module("tfagents_lite.envs")  # Late, because it imports TensorFlow.
    return envs.GymnasiumView(getattr(envs, name)(**arguments))
