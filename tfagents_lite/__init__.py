"""Reinforcement learning for TensorFlow and Keras: `agent.fit(env)`, then `agent.export(path)`.

Names load on first use, so that importing the package does not import TensorFlow.
"""

import importlib
from typing import Any

from tfagents_lite.system.registration import register_envs as _register_envs
from tfagents_lite.system.startup import import_tensorflow as _import_tensorflow

__version__ = "0.2.0"

_register_envs()

# Public name -> the module that defines it. The command line and the shared tests take their agents from here.
_ALGORITHMS = {
    "SAC": "algorithms.sac",
    "PPO": "algorithms.ppo",
    "A2C": "algorithms.a2c",
    "DQN": "algorithms.dqn",
    "TD3": "algorithms.td3",
    "TQC": "algorithms.tqc",
    "XQC": "algorithms.xqc",
    "Rainbow": "algorithms.dqn",
    "QRDQN": "algorithms.qrdqn",
    "QUOTA": "algorithms.quota",
    "SyncDQN": "algorithms.sync_dqn",
    "TDL": "algorithms.tdl",
    "UNREAL": "algorithms.presets",
    "RANDAL": "algorithms.presets",
    "GAIL": "algorithms.gail",
    "BC": "algorithms.bc",
    "IQL": "algorithms.iql",
    "CQL": "algorithms.cql",
    "Bandit": "algorithms.bandit",
}
_PUBLIC = _ALGORITHMS | {
    "AtMost": "core.constraints",
    "AtLeast": "core.constraints",
    "RND": "learning.rewards.rnd",
    "PixelControl": "learning.tasks.unreal",
    "RewardPrediction": "learning.tasks.unreal",
    "ValueReplay": "learning.tasks.unreal",
    "EpsilonGreedy": "learning.exploration",
    "ParameterNoise": "learning.exploration",
    "Log": "logs.log",
    "Journal": "journal.journal",
    "estimate_value": "analysis.estimate",
    "evaluate": "acting.evaluation",
    "compare": "analysis.compare",
    "Comparison": "analysis.compare",
    "check_env": "analysis.env_check",
    "EnvReport": "analysis.env_check",
    "Estimate": "analysis.estimate",
    "Gain": "analysis.estimate",
    "StopAtReturn": "agents.callbacks",
    "recipe": "agents.recipes",
    "Agent": "agents.agent",
    "Supports": "agents.supports",
    "Learner": "learning.learner",
    "Policy": "models.policy",
    "Batch": "core.batch",
    "DataSet": "replay.data_set",
    "Mix": "replay.data_set",
    "Settings": "learning.settings",
    "ReplaySettings": "learning.settings",
    "setting": "learning.settings",
    "load": "saving.archive",
    "Evaluation": "acting.evaluation",
    "AuxiliaryTask": "learning.tasks.base",
    "RewardStream": "learning.rewards.streams",
    "Trajectory": "core.trajectory",
    "unpack_lists": "core.items",
    "fold_batch": "core.trajectory",
    "unfold_batch": "core.trajectory",
}
_SUBPACKAGES = ["checks", "envs", "losses", "models", "schedules", "serving", "testing"]

__all__ = [*_PUBLIC, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in ("checks", "serving", "Journal"):  # The command line's help and a REST client need no TensorFlow.
        _import_tensorflow()
    module = importlib.import_module(f"{__name__}.{_PUBLIC.get(name, name)}")
    return getattr(module, name) if name in _PUBLIC else module


def __dir__() -> list[str]:
    return sorted(__all__)
