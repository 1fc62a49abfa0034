"""From a log that `fit` was given to a program that trains on it."""

import warnings
from typing import Any

import numpy as np

from tfagents_lite import spaces
from tfagents_lite.distributions import ActionCodec
from tfagents_lite.learning.offline import LogTraining, default_updates
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions, fingerprint
from tfagents_lite.runners.program import LogProgram
from tfagents_lite.schedules import OverBudget


def program_for(agent: Any, log: Log, updates: int | None) -> tuple[LogProgram, int]:
    """The program, and how many updates it is to make. The agent is built for the log if that is its first data."""
    state = agent._state
    _check_options(agent, log)
    rows = log._in_columns(state.columns) if state.columns and log._columns not in (None, state.columns) else log
    env_spaces = agent.policy.env_spaces if agent.built else spaces.EnvSpaces(log.observation_space, log.action_space)
    steps = Transitions.of(rows, env_spaces)
    updates = updates or default_updates(steps)
    _check_rows(agent, rows, steps, env_spaces)
    if not agent.built:
        state.context.budget.assign(updates)
        state.log_defaults = _defaults(steps, env_spaces, agent.settings)
        agent._build_for(env_spaces)
        state.columns = log._columns
    state.parts.follow_freezing()
    if not (isinstance(state.program, LogProgram) and state.program.suits(log)):
        state.program, mark = None, fingerprint(log)
        state.program = LogProgram(
            LogTraining(state.training, steps, mark not in state.log_prints), state.episodes, log
        )
        state.log_prints = sorted({*state.log_prints, mark})
    return state.program, updates


def _defaults(steps: Transitions, env_spaces: spaces.EnvSpaces, settings: Any) -> dict[str, Any]:
    """A large network would learn a small log by heart."""
    rows, masked = len(steps.rewards), isinstance(steps.masks, np.ndarray)
    units = 64 if rows < 20_000 else 128 if rows < 200_000 else 256
    sized: dict[str, Any] = {} if env_spaces.has_screen else {"hidden_units": (units, units)}
    numbers = ActionCodec(env_spaces.action).continuous_size
    if steps.is_one_step and numbers == 1:
        sized["cloning_weight"] = 1.15  # So few updates leave the critic too rough to follow beyond the log.
    if not numbers and hasattr(settings, "advantage_weight"):
        # Over a far horizon one choice matters little beside the critic's error, which longer targets reduce.
        horizon = 1 / max(float(np.mean(steps.terminated | ~steps.has_successor)), 1 - settings.gamma, 0.01)
        sized |= {"advantage_weight": round(3 / horizon**0.5, 2), "n_step": max(1, round(horizon / 10))}
    return sized | {"action_mask": masked, "target_update_rate": 0.02, "learning_rate_factor": OverBudget(1.0, 0.1)}


def _check_options(agent: Any, log: Log) -> None:
    agent.supports.check_log(agent.name)
    for option in ("intrinsic", "auxiliary", "hindsight"):
        if getattr(agent.settings, option, None):
            raise ValueError(f"{option} belongs to learning in an env: leave it out to learn from a log.")
    if log.rewards is None and agent.supports.learns_from != "log, then env":
        raise ValueError(f"{agent.name} needs rewards, and this log has none: name them with reward=..., or use rl.BC.")


def _check_rows(agent: Any, log: Log, steps: Transitions, env_spaces: spaces.EnvSpaces) -> None:
    if agent.supports.learns_from != "log, then env":
        for doubt in steps.doubts(log):
            warnings.warn(doubt, stacklevel=4)
    if not isinstance(steps.masks, np.ndarray):
        if agent.settings.action_mask:
            raise ValueError("action_mask=True, but the log has no masks: pass action_masks=... to from_arrays.")
        return
    if steps.masks.shape[1] != (size := spaces.mask_size(env_spaces.action)):
        raise ValueError(f"The log's masks have {steps.masks.shape[1]} entries, but {env_spaces.action} needs {size}.")
    if not (legal := spaces.are_legal(env_spaces.action, steps.actions, steps.masks)).all():
        raise ValueError(f"The log's actions[{legal.argmin()}] is not allowed by that step's mask.")
