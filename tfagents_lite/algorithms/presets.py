"""Agents that are A2C or PPO with parts already chosen."""

from typing import Any

import keras

from tfagents_lite.algorithms.a2c import A2C
from tfagents_lite.algorithms.ppo import PPO
from tfagents_lite.learning.rnd import RND
from tfagents_lite.learning.unreal_tasks import suitable_tasks
from tfagents_lite.spaces import EnvSpaces


@keras.saving.register_keras_serializable("tfagents_lite")
class UNREAL(A2C):
    """A2C with reward prediction, value replay and, for images, pixel control (Jaderberg and others 2017)."""

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        return super().defaults(env_spaces) | {"auxiliary": suitable_tasks(env_spaces)}


@keras.saving.register_keras_serializable("tfagents_lite")
class RANDAL(PPO):
    """PPO with an RND bonus and UNREAL's auxiliary tasks (Hare 2019)."""

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        super().__init__(*misplaced, **{"intrinsic": RND()} | arguments)

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        return super().defaults(env_spaces) | {"auxiliary": suitable_tasks(env_spaces)}
