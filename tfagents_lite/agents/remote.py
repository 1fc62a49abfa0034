"""What an agent hands to its Ray workers."""

from tfagents_lite.runners import cluster
import functools
from collections.abc import Callable
from typing import Any

from tfagents_lite import checks
from tfagents_lite.envs import opening
from tfagents_lite.learning.training import Training


def check_request(env: Any, num_envs: int | None, workers: int) -> None:
    if isinstance(env, opening.STATEFUL):
        raise ValueError("Workers make their own envs, so pass an id or a function that makes one env.")
    if num_envs is not None and num_envs % workers:
        raise ValueError(f"The workers share the envs equally, but {workers} does not divide num_envs={num_envs}.")
    cluster.check_room(workers)
    checks.require("ray", "ray")


def training_maker(make_agent: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Training]:
    """A function that Ray can send, and that makes a copy of an agent's learner."""
    return functools.partial(_training_of, make_agent, arguments)


def _training_of(make_agent: Callable[..., Any], arguments: tuple[Any, ...]) -> Training:
    return make_agent(*arguments)._state.training
