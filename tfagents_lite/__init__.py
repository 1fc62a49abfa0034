"""Reinforcement learning for TensorFlow and Keras: `agent.fit(env)`, then `agent.export(path)`.

Names load on first use, so that importing the package does not import TensorFlow.
"""

import importlib
from typing import Any

from tfagents_lite.registration import register_envs as _register_envs
from tfagents_lite.startup import import_tensorflow as _import_tensorflow

__version__ = "0.1.0"

_register_envs()

# Public name -> the module that defines it. The command line and the shared tests take their agents from here.
_ALGORITHMS = {
    "A2C": "algorithms.a2c",
    "PPO": "algorithms.ppo",
    "UNREAL": "algorithms.presets",
    "RANDAL": "algorithms.presets",
    "TDL": "algorithms.tdl",
    "DQN": "algorithms.dqn",
    "SyncDQN": "algorithms.sync_dqn",
    "QRDQN": "algorithms.qrdqn",
    "QUOTA": "algorithms.quota",
    "SAC": "algorithms.sac",
    "GAIL": "algorithms.gail",
}
_PUBLIC = _ALGORITHMS | {
    "RND": "learning.rnd",
    "PixelControl": "learning.unreal_tasks",
    "RewardPrediction": "learning.unreal_tasks",
    "ValueReplay": "learning.unreal_tasks",
    "EpsilonGreedy": "learning.exploration",
    "ParameterNoise": "learning.exploration",
    "Demonstrations": "logs.demonstrations",
    "StopAtReturn": "agents.callbacks",
    "recipe": "agents.recipes",
    "Agent": "agents.agent",
    "load": "agents.saving",
    "Evaluation": "runners.evaluation",
    "AuxiliaryTask": "learning.auxiliary",
    "RewardStream": "learning.streams",
    "Trajectory": "trajectory",
    "fold_batch": "trajectory",
    "unfold_batch": "trajectory",
}
_SUBPACKAGES = ["envs", "losses", "models", "schedules", "serving"]

__all__ = [*_PUBLIC, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "serving":  # Its REST client needs no TensorFlow.
        _import_tensorflow()
    module = importlib.import_module(f"{__name__}.{_PUBLIC.get(name, name)}")
    return getattr(module, name) if name in _PUBLIC else module


def __dir__() -> list[str]:
    return sorted(__all__)
