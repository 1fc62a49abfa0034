"""From what `fit` was given to a program that trains: in this process, or with Ray workers."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tfagents_lite import checks
from tfagents_lite.agents import sizes
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.learning.training import Training
from tfagents_lite.runners import cluster
from tfagents_lite.runners.program import LocalProgram, Program
from tfagents_lite.runners.workers import remote_program

_LONG_FIT = 1000
"""A shorter `fit` does not group its updates, so that it meets its `steps` and `epochs` closely."""


def local(agent: Any, env: Any, steps: int, num_envs: int | None, cleanup: ExitStack) -> tuple[Program, str]:
    """The program, and the words for where it trains."""
    envs, state = _open(agent, env, num_envs, cleanup), agent._state
    length = state.training.experience.rollout_steps(envs.num_envs, grouped=steps >= _LONG_FIT and not envs.in_graph)
    # Compiling takes seconds, so the last program is kept for envs of the same kind.
    if state.program is not None and state.program.suits(envs, length):
        state.program.runner.envs.take_over(envs)
    else:
        state.program = None
        state.program = LocalProgram(state.training, envs, length, state.episodes)
    return state.program, opening.describe(env, envs, envs.num_envs)


def on_workers(
    agent: Any, env: Any, steps: int, num_envs: int | None, workers: int, cleanup: ExitStack
) -> tuple[Program, str]:
    _check_request(env, num_envs, workers)
    with ExitStack() as briefly:
        sample, state = _open(agent, env, 1, briefly), agent._state
    num_envs = num_envs or math.ceil(agent.default_num_envs(sample.env_spaces) / workers) * workers
    sizes.check(agent.settings, sample.env_spaces, num_envs)
    state.program = None
    length = state.training.experience.rollout_steps(num_envs, grouped=steps >= _LONG_FIT)
    make_training = functools.partial(_training_of, *agent._reduced(replay=False))
    program = remote_program(state.training, make_training, env, num_envs, length, workers, state.episodes)
    return cleanup.enter_context(program), f"{opening.describe(env, sample, num_envs)} on {workers} Ray workers"


def _open(agent: Any, env: Any, num_envs: int | None, cleanup: ExitStack) -> EnvBatch:
    """Opens the envs, and builds the agent for them if they are its first."""
    built_for = agent.policy.env_spaces if agent.built else None
    envs = opening.open_batch(env, num_envs, agent.default_num_envs, agent.settings.action_mask, built_for)
    cleanup.callback(envs.close)
    sizes.check(agent._settings_for(envs.env_spaces), envs.env_spaces, envs.num_envs)
    agent._build_for(envs.env_spaces)
    agent._state.parts.follow_freezing()
    return envs


def _check_request(env: Any, num_envs: int | None, workers: int) -> None:
    if isinstance(env, opening.STATEFUL):
        raise ValueError("Workers make their own envs, so pass an id or a function that makes one env.")
    if num_envs is not None and num_envs % workers:
        raise ValueError(f"The workers share the envs equally, but {workers} does not divide num_envs={num_envs}.")
    cluster.check_room(workers)
    checks.require("ray", "ray")


def _training_of(make_agent: Callable[..., Any], arguments: tuple[Any, ...]) -> Training:
    """Runs on a worker, which gets a whole copy of the agent: an encoder can hold more than weights."""
    return make_agent(*arguments)._state.training
