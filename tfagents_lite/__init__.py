"""Reinforcement learning for TensorFlow and Keras: `agent.fit(env)`, then `agent.export(path)`.

Names load on first use, so that importing the package does not import TensorFlow.
"""

import importlib
from typing import Any

from tfagents_lite.registration import register_envs as _register_envs
from tfagents_lite.startup import import_tensorflow as _import_tensorflow

__version__ = "0.1.0"

_register_envs()

# Public name -> the module that defines it.
_PUBLIC = {
    "A2C": "agents.a2c",
    "PPO": "agents.ppo",
    "UNREAL": "agents.presets",
    "RANDAL": "agents.presets",
    "TDL": "agents.tdl",
    "DQN": "agents.dqn",
    "SyncDQN": "agents.sync_dqn",
    "QRDQN": "agents.qrdqn",
    "QUOTA": "agents.quota",
    "SAC": "agents.sac",
    "GAIL": "agents.gail",
    "RND": "runners.rnd",
    "PixelControl": "runners.unreal_tasks",
    "RewardPrediction": "runners.unreal_tasks",
    "ValueReplay": "runners.unreal_tasks",
    "EpsilonGreedy": "runners.exploration",
    "ParameterNoise": "runners.exploration",
    "Demonstrations": "replay.demonstrations",
    "StopAtReturn": "agents.callbacks",
    "recipe": "agents.recipes",
    "Agent": "agents.agent",
    "load": "agents.saving",
    "Evaluation": "runners.evaluation",
    "AuxiliaryTask": "runners.auxiliary",
    "RewardStream": "runners.streams",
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
