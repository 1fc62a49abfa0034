"""Turns whatever a user passes as `env` into something that can be stepped."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from tfagents_lite import limits, spaces
from tfagents_lite.envs import atari
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.graph_env import GraphBatch, GraphEnv, GymnasiumView
from tfagents_lite.envs.host import HostBatch
from tfagents_lite.envs.ids import find_spec, twin_of
from tfagents_lite.envs.steppers import EnvList, Stepper, spaces_of
from tfagents_lite.envs.vector import VectorStepper
from tfagents_lite.spaces import EnvSpaces

Count = Callable[[EnvSpaces], int]
"""How many envs to open, when the user does not say."""

STATEFUL = (gym.Env, VectorEnv)
"""The kinds of env that hold an episode, and so cannot be copied."""


def open_batch(
    env: Any, num_envs: int | None, default_count: Count, masked: bool, built_for: EnvSpaces | None = None
) -> EnvBatch:
    """Envs for training. An id with an in-graph twin runs on the twin; objects and factories are never swapped.

    `built_for` is the spaces of an agent that has some: the envs must suit them, and are read into them.
    """
    if isinstance(env, str):
        env = twin_of(find_spec(env)) or env
    elif _is_factory(env):
        env = _Factory(env)
        env = env.first if isinstance(env.first, GraphEnv) else env
    if not isinstance(env, GraphEnv):
        return HostBatch(open_stepper(env, num_envs, default_count, masked, built_for), masked)
    env_spaces = EnvSpaces(env.observation_space, env.action_space, env.max_episode_steps)
    num_envs = num_envs or default_count(env_spaces)
    limits.check_room("num_envs", num_envs, _bytes_per_env(env_spaces))
    return GraphBatch(env, num_envs, masked, built_for)


def open_stepper(
    env: Any,
    num_envs: int | None,
    default_count: Count,
    masked: bool,
    built_for: EnvSpaces | None = None,
    holder: str = "The env",
) -> Stepper:
    """Envs on the host. An id gives what `gym.make` does, but a stock Atari id ale-py's native vector env."""
    stepper = _open_on_host(env, num_envs, default_count, masked)
    with ExitStack() as on_failure:
        on_failure.callback(stepper.close)
        stepper.read_as(built_for, holder)
        on_failure.pop_all()
    return stepper


def describe(env: Any, batch: EnvBatch, num_envs: int) -> str:
    """For the start-up line."""
    name = env if isinstance(env, str) else getattr(getattr(env, "spec", None), "id", None)
    name = name or getattr(env, "__name__", type(getattr(env, "unwrapped", env)).__name__).strip("<>")
    place = "in-graph" if batch.in_graph else "on the host"
    if isinstance(env, str) and batch.in_graph:
        place = "in-graph twin"
    elif isinstance(env, str) and batch.env_spaces.is_atari:
        place = "preprocessed by ale-py" if atari.is_stock_game(find_spec(env)) else "as gym.make gives it"
    return f"{name} ({place}, {num_envs} env{'s' * (num_envs > 1)})"


class _Factory:
    """A factory and its first product, which shows what kind of env it makes."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, self.first = make, make()


def _is_factory(env: Any) -> bool:
    return callable(env) and not isinstance(env, gym.Env | VectorEnv | GraphEnv)


def _bytes_per_env(env_spaces: EnvSpaces) -> int:
    """The least that a step takes: the observation before and after, in the rollout and in the update."""
    return 1000 + 4 * spaces.bytes_of(env_spaces.observation)


def _open_on_host(env: Any, num_envs: int | None, default_count: Count, masked: bool) -> Stepper:
    if isinstance(env, str):
        spec = find_spec(env)
        if atari.is_stock_game(spec):
            num_envs = num_envs or default_count(atari.ATARI_SPACES)
            limits.check_copies(num_envs, atari.BYTES_PER_GAME + _bytes_per_env(atari.ATARI_SPACES))
            return VectorStepper(atari.atari_env(spec, num_envs), masked, owned=True)
        env = functools.partial(gym.make, spec, disable_env_checker=True)
    env = _Factory(env) if _is_factory(env) else env
    if not isinstance(env, _Factory):
        return _adopt(env, num_envs, masked, owned=False)
    with ExitStack() as on_failure:
        if isinstance(env.first, STATEFUL):
            on_failure.callback(env.first.close)
        if isinstance(env.first, gym.Env):
            count = num_envs or default_count(spaces_of(env.first))
            stepper: Stepper = EnvList(_copies(env, count, on_failure), masked, owned=True)
        else:
            stepper = _adopt(env.first, num_envs, masked, owned=True)
        on_failure.pop_all()
    return stepper


def _adopt(env: Any, num_envs: int | None, masked: bool, owned: bool) -> Stepper:
    env = GymnasiumView(env) if isinstance(env, GraphEnv) else env
    if not isinstance(env, gym.Env | VectorEnv):
        raise TypeError(
            "env must be a Gymnasium id, a gymnasium.Env, a VectorEnv, an rl.envs.GraphEnv, "
            f"or a function that makes one, not {env!r}."
        )
    count = env.num_envs if isinstance(env, VectorEnv) else 1
    if num_envs not in (None, count):
        raise ValueError(
            f"num_envs={num_envs}, but this env object holds {count}: leave num_envs out, "
            "or pass an id or a function that makes one env."
        )
    return VectorStepper(env, masked, owned) if isinstance(env, VectorEnv) else EnvList([env], masked, owned)


def _copies(factory: _Factory, count: int, on_failure: ExitStack) -> list[gym.Env]:
    envs, first_spaces = [factory.first], spaces_of(factory.first)
    simulators = {id(factory.first.unwrapped)}
    limits.check_copies(count, _bytes_per_env(first_spaces))
    for index in limits.while_they_fit("num_envs", count):
        envs.append(made := factory.make())
        if id(made.unwrapped) in simulators:
            raise ValueError("The env factory returned the same env twice: it must make a new one.")
        simulators.add(id(made.unwrapped))
        on_failure.callback(made.close)
        first_spaces.check_matches(spaces_of(made), f"Env {index}", "env 0 has")
    return envs
