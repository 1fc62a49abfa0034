"""Turns whatever a user passes as `env` into something that can be stepped."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from tfagents_lite.compiling import private
from tfagents_lite.envs.atari import ATARI_SPACES, atari_env, is_atari
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.classic_control import TWINS
from tfagents_lite.envs.graph_env import GraphBatch, GraphEnv, GymnasiumView
from tfagents_lite.envs.host import HostBatch
from tfagents_lite.envs.steppers import EnvList, Stepper, VectorStepper, time_limit
from tfagents_lite.registration import NAMESPACE
from tfagents_lite.spaces import EnvSpaces

Count = Callable[[EnvSpaces], int]
"""How many envs to open, when the user does not say."""

STATEFUL = (gym.Env, VectorEnv)
"""The kinds of env that hold an episode, and so cannot be shared."""


def open_batch(env: Any, num_envs: int | None, default_count: Count, masked: bool) -> EnvBatch:
    """Envs for training. An id with an in-graph twin runs on the twin; objects and factories are never swapped."""
    if isinstance(env, str):
        env = _twin(env) or env
    elif _is_factory(env):
        env = _Factory(env)
        env = env.first if isinstance(env.first, GraphEnv) else env
    if isinstance(env, GraphEnv):
        env_spaces = EnvSpaces(env.observation_space, env.action_space, env.max_episode_steps)
        return GraphBatch(env, num_envs or default_count(env_spaces), masked)
    return HostBatch(open_stepper(env, num_envs, default_count, masked), masked)


def open_stepper(env: Any, num_envs: int | None, default_count: Count, masked: bool) -> Stepper:
    """Envs on the host. An id gives Gymnasium's own env, and an Atari id ale-py's native vector env."""
    if isinstance(env, str):
        spec = find_spec(env)
        if is_atari(spec):
            return VectorStepper(atari_env(spec, num_envs or default_count(ATARI_SPACES)), masked, owned=True)
        env = functools.partial(gym.make, spec, disable_env_checker=True)
    if _is_factory(env):
        return _open_made(_Factory(env), num_envs, default_count, masked)
    if isinstance(env, _Factory):
        return _open_made(env, num_envs, default_count, masked)
    return _adopt(env, num_envs, masked, owned=False)


def find_spec(env_id: str) -> EnvSpec:
    gym.register_envs(ale_py)
    try:
        return private.find_spec(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = "" if ":" in env_id else f" If your own module registers it, write module:{env_id}."
        raise ValueError(f"Gymnasium has no env {env_id!r}: {error}{hint}") from None


def describe(env: Any, batch: EnvBatch, num_envs: int) -> str:
    """For the start-up line."""
    name = env if isinstance(env, str) else getattr(getattr(env, "spec", None), "id", None)
    name = name or getattr(env, "__name__", type(getattr(env, "unwrapped", env)).__name__).strip("<>")
    place = "on the host" if not batch.in_graph else "in-graph twin" if isinstance(env, str) else "in-graph"
    return f"{name} ({place}, {num_envs} env{'s' * (num_envs > 1)})"


class _Factory:
    """A factory and its first product, which shows what kind of env it makes."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, self.first = make, make()


def _is_factory(env: Any) -> bool:
    return callable(env) and not isinstance(env, gym.Env | VectorEnv | GraphEnv)


def _twin(env_id: str) -> GraphEnv | None:
    spec = find_spec(env_id)
    stock = str(spec.entry_point).startswith("gymnasium.envs.classic_control") and not spec.kwargs
    return _shared_twin(spec.id) if (stock and spec.id in TWINS) or spec.namespace == NAMESPACE else None


@functools.cache
def _shared_twin(env_id: str) -> GraphEnv:
    """One object for each id, so that a second `fit` finds its compiled program."""
    view: Any = None if env_id in TWINS else gym.make(env_id).unwrapped
    return view.env if view else TWINS[env_id]()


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


def _open_made(factory: _Factory, num_envs: int | None, default_count: Count, masked: bool) -> Stepper:
    with ExitStack() as on_failure:
        first = factory.first
        if isinstance(first, gym.Env | VectorEnv):
            on_failure.callback(first.close)
        if isinstance(first, gym.Env):
            envs = [first]
            stepper: Stepper = EnvList(envs, masked, owned=True)
            while len(envs) < (num_envs or default_count(stepper.env_spaces)):
                envs.append(factory.make())
                if envs[-1].unwrapped is first.unwrapped:
                    raise ValueError("The env factory returned the same env twice: it must make a new one.")
                on_failure.callback(envs[-1].close)
                made = EnvSpaces(envs[-1].observation_space, envs[-1].action_space, time_limit(envs[-1]))
                stepper.env_spaces.check_matches(made, f"Env {len(envs) - 1}")
            stepper = EnvList(envs, masked, owned=True)
        else:
            stepper = _adopt(first, num_envs, masked, owned=True)
        on_failure.pop_all()
    return stepper
