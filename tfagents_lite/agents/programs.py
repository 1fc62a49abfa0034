"""From what `fit` was given to a program that trains: in this process, with Ray workers, or on a log."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import gymnasium as gym

from tfagents_lite import checks
from tfagents_lite.agents import on_logs, sizes
from tfagents_lite.envs import atari, opening
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.graph_env import GraphBatch, GraphEnv, GymnasiumView
from tfagents_lite.envs.host import HostBatch
from tfagents_lite.envs.ids import find_spec, game_or_same, twin_of
from tfagents_lite.envs.steppers import EnvList
from tfagents_lite.learning.training import Training
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.logs.log import Log
from tfagents_lite.replay.goals import Goals
from tfagents_lite.runners import cluster, replaying
from tfagents_lite.runners.continuing import HeldEnvs
from tfagents_lite.runners.program import LocalProgram, LogProgram, Program
from tfagents_lite.runners.self_play import seat_opponents
from tfagents_lite.runners.workers import Assignment, remote_program
from tfagents_lite.schedules import LEAST_BUDGET
from tfagents_lite.spaces import EnvSpaces

USUAL_STEPS = 100_000
_LONG_FIT = 1000
"""A shorter `fit` does not group its updates, so that it meets its `steps` and `epochs` closely."""
_CANNOT_SPREAD = (
    "processes above 1 is for a function that makes one Gymnasium env, or the id of one that runs on the host, "
    "without workers: leave it out."
)


class Request(NamedTuple):
    """Some of the arguments of `fit`."""

    env: Any
    num_envs: int | None
    workers: int
    info_metrics: dict[str, str]
    processes: int


def program_for(agent: Any, request: Request, steps: int | None, cleanup: ExitStack) -> tuple[Program, str, int]:
    """The program, the words for where it trains, and `steps` with its default filled in."""
    if request.processes > 1 and (request.workers or isinstance(request.env, Log)):
        raise ValueError(_CANNOT_SPREAD)
    if request.workers or isinstance(request.env, Log):
        _close_waiting_envs(agent)
    if isinstance(env := request.env, Log):
        if request.num_envs or request.workers:
            raise ValueError("A log has no envs to run: leave num_envs and workers out.")
        on_log, steps = on_logs.program_for(agent, env, steps)
        return on_log, f"a log of {len(env):,} rows", steps
    if hasattr(env, "columns") and hasattr(env, "to_csv"):
        raise TypeError("Say which column is what first: fit(rl.Log.from_frame(frame, state=..., action=..., ...)).")
    steps = steps or USUAL_STEPS
    _begin_in_env(agent, steps)
    agent._state.episodes.keep_infos(list(request.info_metrics))
    return *(_on_workers if request.workers else _local)(agent, request, steps, cleanup), steps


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
    _close_waiting_envs(agent)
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
    state, replay = agent._state, agent._state.training.experience.buffer
    if isinstance(last := state.program, LogProgram):
        state.program = None
        last.offline.hand_over(replay)
    elif state.lacks_log and replay and not agent.policy.env_spaces.has_screen:
        raise ValueError(
            "This agent last learnt from a log, which is to start its replay, and a saved agent does not hold the "
            "rows. Open it with rl.load(path, log=log), or with log=False to go on without them."
        )
    state.lacks_log = False
    if modes := agent.policy.modes:
        modes.applies.assign(0)


def _close_waiting_envs(agent: Any) -> None:
    if isinstance(last := agent._state.program, LocalProgram) and last.held:
        last.held.close()


def _local(agent: Any, request: Request, steps: int, cleanup: ExitStack) -> tuple[Program, str]:
    state = agent._state
    last = state.program if isinstance(state.program, LocalProgram) else None
    envs, held = _waiting_or_new(agent, request, steps, last, cleanup)
    length = state.training.experience.rollout_steps(envs.num_envs, grouped=steps >= _LONG_FIT and not envs.in_graph)
    # Compiling takes seconds, so the last program is kept for envs of the same kind.
    if not (last and last.suits(envs, length)):
        state.program = last = None
        state.program = LocalProgram(state.training, envs, length, state.episodes)
    elif last.runner.envs is not envs:
        last.runner.envs.take_over(envs)
    state.program.held = held
    count = envs.num_envs // (envs.stepper.columns_per_env if envs.stepper else 1)
    return state.program, opening.describe(request.env, envs, count)


def _waiting_or_new(
    agent: Any, request: Request, steps: int, last: LocalProgram | None, cleanup: ExitStack
) -> tuple[EnvBatch, HeldEnvs]:
    """The envs that the last `fit` has left in mid-episode, if they still are what new ones would be."""
    earlier, obstacle = last.held if last else None, "the last one's envs are gone, or were used for scoring"
    env, options = request.env, (request.num_envs, request.processes, request.info_metrics)
    waiting = earlier.left_by.envs if earlier and earlier.left_by else None
    if earlier and waiting and not waiting.in_graph:
        if not (found := earlier.obstacle(env, options)):
            cleanup.push(earlier.end_fit)
            earlier.go_on()
            agent._state.parts.follow_freezing()
            return waiting, earlier
        obstacle = found
        earlier.close()
    with ExitStack() as on_failure:
        envs = _open(agent, request, on_failure)
        if isinstance(envs, GraphBatch):
            # The twin of an id is our own, and reads nothing but its attributes. Tracing it would take 0.1 s a fit.
            envs.identify(is_traced=not (agent.settings.run_eagerly or isinstance(env, str)))
        seat_opponents(agent._state.training, envs)
        held = HeldEnvs(env, options, envs, earlier)
        on_failure.pop_all()
    cleanup.push(held.end_fit)
    if earlier and waiting and waiting.in_graph and waiting.key == envs.key:
        held.follow(earlier)
    else:
        obstacle = "the env has changed" if waiting and waiting.in_graph else obstacle
        _check_episodes_can_end(agent, steps, envs.env_spaces.time_limit, envs.num_envs, obstacle)
    return envs, held


def _check_episodes_can_end(agent: Any, steps: int, time_limit: int | None, num_envs: int, obstacle: str) -> None:
    """For a `fit` that starts new episodes. Without a time limit the env may be endless, and then nothing is lost."""
    state = agent._state
    if agent.env_steps <= 2.5 * steps or int(state.episodes.count) or state.log_prints:
        return
    problem = f"No episode has ended yet, and this fit starts new ones, because {obstacle}."
    if time_limit and steps < (enough := time_limit * num_envs) < agent.env_steps / 3:
        raise ValueError(
            f"{problem} One fit of the agent's {agent.env_steps:,} steps would have seen whole episodes, but these see "
            f"only their beginnings: give each fit at least {enough:,} steps, or fewer envs."
        )
    state.warn_once(f"{problem} If every fit does, the agent never sees how an episode goes on: give each more steps.")


def _on_workers(agent: Any, request: Request, steps: int, cleanup: ExitStack) -> tuple[Program, str]:
    _check_request(request)
    _, num_envs, workers, wanted, _ = request
    env = in_columns(request.env, agent._state.columns)
    with ExitStack() as briefly:
        # Hindsight asks the env for rewards, here where the replay is.
        keeper = cleanup if getattr(agent.settings, "hindsight", None) else briefly
        sample, state = _open(agent, request._replace(num_envs=1), keeper), agent._state
    seats = sample.num_envs
    num_envs = num_envs or math.ceil(_counter(agent)(sample.env_spaces) / seats / workers) * workers
    sizes.check(agent.settings, sample.env_spaces, num_envs * seats)
    _check_episodes_can_end(agent, steps, sample.env_spaces.time_limit, num_envs, "workers end with each fit")
    state.program = None
    length = state.training.experience.rollout_steps(num_envs * seats, grouped=steps >= _LONG_FIT)
    make_training = functools.partial(_training_of, *agent._reduced(replay=False))
    job = Assignment(num_envs // workers, length, wanted)
    program = remote_program(state.training, env, make_training, job, workers, num_envs * seats, state.episodes)
    return cleanup.enter_context(program), f"{opening.describe(env, sample, num_envs)} on {workers} Ray workers"


def _open(agent: Any, request: Request, cleanup: ExitStack) -> EnvBatch:
    """Opens the envs, and builds the agent for them if they are its first."""
    built_for = agent.policy.env_spaces if agent.built else None
    masked = agent.settings.action_mask if agent.built else agent._state.arguments.get("action_mask")
    env = in_columns(request.env, agent._state.columns)
    if request.processes > 1:
        envs: EnvBatch = _open_in_processes(agent, request._replace(env=env), masked, built_for)
    else:
        envs = opening.open_batch(env, request.num_envs, _counter(agent), masked, built_for, request.info_metrics)
    cleanup.callback(envs.close)
    sizes.check(agent._settings_for(envs.env_spaces), envs.env_spaces, envs.num_envs)
    goals = _goals(agent, envs)
    agent._build_for(envs.env_spaces)
    _leave_log(agent)
    if goals:
        agent._state.training.experience.goals = goals
    return envs


def _open_in_processes(agent: Any, request: Request, masked: bool | None, built_for: EnvSpaces | None) -> HostBatch:
    make, wanted = game_or_same(request.env), request.info_metrics
    if isinstance(make, str):
        spec = find_spec(make)
        if atari.is_stock_game(spec) or (twin_of(spec) and not wanted):
            raise ValueError(_CANNOT_SPREAD)
        make = functools.partial(gym.make, spec.id, disable_env_checker=True)
    if not opening.is_remade(make) or isinstance(make, GraphEnv):
        raise ValueError(_CANNOT_SPREAD)
    with closing(opening.open_stepper(make, None, lambda _: 1, masked, built_for)) as sample:
        if not isinstance(sample, EnvList) or isinstance(sample.envs[0], GymnasiumView):
            raise ValueError(_CANNOT_SPREAD)
    count = request.num_envs or max(_counter(agent)(sample.env_spaces), request.processes)
    seed = [int(agent._state.context.key), agent.env_steps]
    stepper = replaying.spread(make, sample, count, request.processes, list(wanted), seed)
    stepper.read_as(built_for)
    return HostBatch(stepper, wanted)


def _counter(agent: Any) -> opening.Count:
    """Each move of the opponents is a call into TensorFlow, which many games must share."""
    return lambda env_spaces: max(agent.default_num_envs(env_spaces), 32 * (env_spaces.game == "turns"))


def _goals(agent: Any, envs: EnvBatch) -> Goals | None:
    if getattr(agent.settings, "hindsight", None):
        return Goals(envs.env_spaces, envs.method)
    if envs.env_spaces.has_goals and "hindsight" not in agent._state.arguments and envs.method("compute_reward"):
        who = "pass" if hasattr(agent.settings, "hindsight") else "use DQN or SAC with"
        agent._state.warn_once(f'This env has goals. If they are rarely reached, {who} hindsight="future".')
    return None


def _check_request(request: Request) -> None:
    env, num_envs, workers, *_ = request
    if not opening.is_remade(env):
        raise ValueError("Workers make their own envs, so pass an id or a function that makes one env.")
    if num_envs is not None and num_envs % workers:
        raise ValueError(f"The workers share the envs equally, but {workers} does not divide num_envs={num_envs}.")
    cluster.check_room(workers)
    checks.require("ray", "ray")


def _training_of(make_agent: Callable[..., Any], arguments: tuple[Any, ...]) -> Training:
    """Runs on a worker, which gets a whole copy of the agent: an encoder can hold more than weights."""
    return make_agent(*arguments)._state.training
