"""Agents that are A2C or PPO with parts already chosen."""

from typing import Any, ClassVar

import keras

from tfagents_lite.agents.defaults import Profiles, Task
from tfagents_lite.algorithms.a2c import A2C
from tfagents_lite.algorithms.ppo import PPO
from tfagents_lite.learning.rewards.rnd import RND
from tfagents_lite.learning.tasks.unreal import suitable_tasks


def _unreal_tasks(task: Task) -> dict[str, Any]:
    return {"auxiliary": suitable_tasks(task.spaces)}


@keras.saving.register_keras_serializable("tfagents_lite")
class UNREAL(A2C):
    """A2C with reward prediction, value replay and, for images, pixel control (Jaderberg and others 2017)."""

    profiles: ClassVar[Profiles] = {"any": _unreal_tasks}


@keras.saving.register_keras_serializable("tfagents_lite")
class RANDAL(PPO):
    """PPO with an RND bonus and UNREAL's auxiliary tasks (Hare 2019)."""

    profiles: ClassVar[Profiles] = {"any": _unreal_tasks}

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        super().__init__(*misplaced, **{"intrinsic": RND()} | arguments)
