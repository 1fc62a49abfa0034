"""From a log that `fit` was given to a program that trains on it."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.distributions import ActionCodec
from tfagents_lite.learning.offline import LogTraining, default_updates
from tfagents_lite.learning.settings import ReplaySettings
from tfagents_lite.logs.delays import hidden_delay
from tfagents_lite.logs.kinds import FEW_CHOICES
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions, fingerprint
from tfagents_lite.runners.program import LogProgram
from tfagents_lite.schedules import OverBudget


def program_for(agent: Any, log: Log, updates: int | None) -> tuple[LogProgram, int]:
    """The program, and how many updates it is to make. The agent is built for the log if that is its first data."""
    state = agent._state
    _check_options(agent, log)
    columns = state.columns if agent.built else log.columns
    if columns and not agent.built and not agent.supports.takes(log.action_space):
        columns = columns.with_ranked_actions()
    rows = log.in_columns(columns) if columns and log.columns not in (None, columns) else log
    env_spaces = agent.policy.env_spaces if agent.built else rows.env_spaces
    steps = Transitions.of(rows, env_spaces)
    updates = updates or default_updates(steps)
    _check_masks(agent, steps, env_spaces)
    if agent.supports.learns_from != "log, then env" and fingerprint(log) not in state.log_prints:
        for doubt in steps.doubts(log):
            raise ValueError(doubt)
    if not agent.built:
        if "action" in env_spaces.inferred:
            _refuse_codes_as_floats(log)
        state.context.budget.assign(updates)
        state.log_defaults = _defaults(steps, env_spaces, agent.settings)
        agent._build_for(env_spaces)
        state.columns = columns
    state.parts.follow_freezing()
    if modes := agent.policy.modes:
        modes.applies.assign(1)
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
    units, rate = (64, 3e-3) if rows < 20_000 else (128, 2e-3) if rows < 200_000 else (256, 1e-3)
    sized: dict[str, Any] = {} if env_spaces.has_screen else {"hidden_units": (units, units)}
    codec = ActionCodec(env_spaces.action)
    numbers = codec.continuous_size
    if numbers or sum(part.size for part in codec.parts) > 1:  # A single choice has every mode already.
        sized["action_modes"] = 8
    if numbers and isinstance(settings, ReplaySettings) and not env_spaces.has_screen:
        # A policy that fits the rare states loosely drifts into states that the log never shows.
        sized["learning_rate"] = rate
    if not numbers and hasattr(settings, "n_step"):
        # Over a far horizon one choice matters little beside the critic's error, which longer targets reduce.
        horizon = 1 / max(float(np.mean(steps.terminated | ~steps.has_successor)), 1 - settings.gamma, 0.01)
        sized["n_step"] = max(round(horizon / 10), 1 + hidden_delay(steps, round(horizon / 2)))
        sized["advantage_weight"] = round(3 / horizon**0.5, 2)
        sized["conservative_weight"] = round(max(0.5 / horizon**0.5, 0.15), 2)
    return sized | {"action_mask": masked, "target_update_rate": 0.02, "learning_rate_factor": OverBudget(1.0, 0.1)}


def _check_options(agent: Any, log: Log) -> None:
    agent.supports.check_log(agent.name)
    for option in ("intrinsic", "auxiliary", "hindsight"):
        if getattr(agent.settings, option, None):
            raise ValueError(f"{option} belongs to learning in an env: leave it out to learn from a log.")
    if log.rewards is None and agent.supports.learns_from != "log, then env":
        raise ValueError(f"{agent.name} needs rewards, and this log has none: name them with reward=..., or use rl.BC.")


def _refuse_codes_as_floats(log: Log) -> None:
    """Plain arrays have no labels to answer with, and floats would make a Box. Codes and prices are not negative."""
    leaves = [leaf.reshape(len(leaf), -1) for leaf in tf.nest.flatten(log.actions)]
    if any(leaf.dtype.kind != "f" or leaf.min() < 0 for leaf in leaves):
        return
    found = [np.unique(column) for leaf in leaves for column in leaf.T]
    if 1 < max(map(len, found)) <= min(FEW_CHOICES, len(log) / 5):
        raise ValueError(
            f"The log's actions are floats with only a few values, such as {found[0][:4]}, and a policy would answer "
            "with others between them. To keep to these, use rl.Log.from_frame, or pass integers from 0. If any "
            "amount will do, pass action_space=Box(...) to from_arrays."
        )


def _check_masks(agent: Any, steps: Transitions, env_spaces: spaces.EnvSpaces) -> None:
    if not isinstance(steps.masks, np.ndarray):
        if agent.settings.action_mask:
            raise ValueError("action_mask=True, but the log has no masks: pass action_masks=... to from_arrays.")
        return
    if steps.masks.shape[1] != (size := spaces.mask_size(env_spaces.action)):
        raise ValueError(f"The log's masks have {steps.masks.shape[1]} entries, but {env_spaces.action} needs {size}.")
    if not (legal := spaces.are_legal(env_spaces.action, steps.actions, steps.masks)).all():
        raise ValueError(f"The log's actions[{legal.argmin()}] is not allowed by that step's mask.")
