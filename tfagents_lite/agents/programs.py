"""From what `fit` was given to a program that trains: in this process, with Ray workers, or on a log."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tfagents_lite import checks
from tfagents_lite.agents import on_logs, sizes
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.learning.training import Training
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.logs.log import Log
from tfagents_lite.runners import cluster
from tfagents_lite.runners.program import LocalProgram, LogProgram, Program
from tfagents_lite.runners.workers import remote_program
from tfagents_lite.schedules import LEAST_BUDGET
from tfagents_lite.spaces import EnvSpaces

USUAL_STEPS = 100_000
_LONG_FIT = 1000
"""A shorter `fit` does not group its updates, so that it meets its `steps` and `epochs` closely."""


def program_for(
    agent: Any, env: Any, steps: int | None, num_envs: int | None, workers: int, cleanup: ExitStack
) -> tuple[Program, str, int]:
    """The program, the words for where it trains, and `steps` with its default filled in."""
    if isinstance(env, Log):
        if num_envs or workers:
            raise ValueError("A log has no envs to run: leave num_envs and workers out.")
        on_log, steps = on_logs.program_for(agent, env, steps)
        return on_log, f"a log of {len(env):,} rows", steps
    if hasattr(env, "columns") and hasattr(env, "to_csv"):
        raise TypeError("Say which column is what first: fit(rl.Log.from_frame(frame, state=..., action=..., ...)).")
    steps, env = steps or USUAL_STEPS, in_columns(env, agent._state.columns)
    _begin_in_env(agent, steps)
    if workers:
        return *_on_workers(agent, env, steps, num_envs, workers, cleanup), steps
    return *_local(agent, env, steps, num_envs, cleanup), steps


def build_for_spaces(agent: Any, observation_space: Any, action_space: Any, steps: int | None) -> None:
    """For `online`, which has spaces and no env."""
    if agent.built:
        known = agent.policy.env_spaces
        given = known.observation if observation_space is None else observation_space
        known.check_matches(EnvSpaces(given, known.action if action_space is None else action_space), "The loop")
    elif observation_space is None or action_space is None:
        raise ValueError("This agent has not been fitted, so online needs an observation_space and an action_space.")
    else:
        _begin_in_env(agent, steps or LEAST_BUDGET)
        agent._build_for(EnvSpaces(observation_space, action_space))
    _leave_log(agent)
    agent._state.program = None


def _begin_in_env(agent: Any, steps: int) -> None:
    if agent.built:
        return
    if agent.supports.learns_from == "log, then env":
        raise ValueError(f"{agent.name} starts from a log: call fit(log) first, or use rl.PPO in an env.")
    agent._state.log_defaults = {}
    agent._state.context.budget.assign(max(steps, LEAST_BUDGET))  # Defaults may depend on it.


def _leave_log(agent: Any) -> None:
    agent._state.parts.follow_freezing()
    if isinstance(last := agent._state.program, LogProgram):
        agent._state.program = None
        last.offline.hand_over(last.training.experience.buffer)


def _local(agent: Any, env: Any, steps: int, num_envs: int | None, cleanup: ExitStack) -> tuple[Program, str]:
    envs, state = _open(agent, env, num_envs, cleanup), agent._state
    length = state.training.experience.rollout_steps(envs.num_envs, grouped=steps >= _LONG_FIT and not envs.in_graph)
    # Compiling takes seconds, so the last program is kept for envs of the same kind.
    if isinstance(state.program, LocalProgram) and state.program.suits(envs, length):
        state.program.runner.envs.take_over(envs)
    else:
        state.program = None
        state.program = LocalProgram(state.training, envs, length, state.episodes)
    return state.program, opening.describe(env, envs, envs.num_envs)


def _on_workers(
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
    _leave_log(agent)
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
