"""What an agent hands to its Ray workers."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from tfagents_lite import checks
from tfagents_lite.envs import opening
from tfagents_lite.learning.learner import Learner


def check_request(env: Any, num_envs: int | None, workers: int) -> None:
    if isinstance(env, opening.STATEFUL):
        raise ValueError("Workers make their own envs, so pass an id or a function that makes one env.")
    if num_envs is not None and num_envs % workers:
        raise ValueError(f"The workers share the envs equally, but {workers} does not divide num_envs={num_envs}.")
    checks.require("ray", "ray")


def learner_maker(agent: Any) -> Callable[[], Learner]:
    """A function that Ray can send, and that builds a learner like the agent's."""
    # Users' own classes travel with the config, since the workers have not imported them.
    parts = [*agent._flatten_layers(), *agent.settings.as_dict().values()]
    own = {type(x).__name__: type(x) for x in parts if hasattr(x, "get_config")}
    own = {name: kind for name, kind in own.items() if not kind.__module__.startswith("keras.")}
    return functools.partial(_rebuild, type(agent), agent.get_config(), agent.get_build_config(), own)


def _rebuild(kind: Any, config: Any, build_config: Any, custom_objects: dict[str, type]) -> Learner:
    with keras.saving.custom_object_scope(custom_objects):
        agent = kind.from_config(config)
        agent.build_from_config(build_config)
    return agent._learner
