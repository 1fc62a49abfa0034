"""`start_from`: from a function, a log or an agent to a guide for the learner, and what teaches that guide."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.acting.players import RulePlayer, as_player, inference_of
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import View
from tfagents_lite.envs.column_view import ColumnView
from tfagents_lite.learning.guidance.cloning import Examples
from tfagents_lite.learning.guidance.teacher import Rule
from tfagents_lite.learning.learner import Learner
from tfagents_lite.logs.arrays import count_rows
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.replay.data_set import check_masks
from tfagents_lite.sources.source import Spec

LEAST_AGREEMENT = 0.5
LOG_UPDATES = 3000, 30_000
"""The clone of a log gets an update for each row, within these bounds."""
_NAME = "start_from rule"


def is_given(start_from: Any) -> bool:
    return start_from is not None and start_from is not False


def check(start_from: Any, agent: Any, workers: int = 0) -> None:
    """What can be refused before the env is opened."""
    if not is_given(start_from):
        return
    if not isinstance(start_from, Log) and (not callable(start_from) or isinstance(start_from, type)):
        raise TypeError(
            "start_from must be a function from an observation to an action, an rl.Log or a fitted agent, not "
            f"a {type(start_from).__name__}. Read a table with rl.Log.from_csv or from_frame; an agent with rl.load."
        )
    if not agent.takes_guide:
        raise ValueError(f"{agent.name} cannot take start_from: use PPO, or an agent with a replay such as DQN or SAC.")
    if start_from is agent:
        raise ValueError("start_from is this agent itself, and a second fit goes on from the first anyway.")
    if (inference := inference_of(start_from, "it is a start_from")) and inference.policy.state_size:
        raise ValueError("The start_from agent has memory, and a copy of its actions would have none: fit it further.")
    if workers and not isinstance(start_from, Log):
        raise ValueError(
            "With workers, start_from must be a log, since a rule or an agent would have to act there: "
            "pass rl.Log.record(rule, env)."
        )


def check_source(spec: Spec) -> None:
    if spec.log:
        raise ValueError("start_from is for learning in an env, and a log has no steps to take: leave it out.")
    if spec.env_spaces.game:
        raise ValueError("start_from needs returns to compare, and those of a game move with the other players.")


def problem(learner: Learner) -> str | None:
    """For the end of a `fit`: why `predict` may not do what the user expects."""
    if not learner.guide or (freedom := learner.leash.freedom) >= 1:
        return None
    if learner.guide.kind == "rule" and (agreement := learner.leash.agreement.numpy()) < LEAST_AGREEMENT:
        return (
            f"The agent still leans on its copy of the start_from rule, which gives the rule's action in only "
            f"{agreement:.0%} of new states. If the rule remembers something, put that in the observation."
        )
    if not learner.acting_policy().blends:
        return (
            f"The agent's own policy has earned only {freedom:.0%} of the steps, so predict and export still give the "
            "actions that it started from. Train for longer, or pass start_from=False to take the risk."
        )
    return None


def examples_of(log: Log, learner: Learner) -> Examples:
    steps = Transitions.of(log, learner.env_spaces)
    masked = learner.settings.action_mask
    check_masks(steps, learner.env_spaces, None)
    masks = steps.masks if isinstance(steps.masks, np.ndarray) else np.ones((len(log), learner.policy.mask_size), bool)
    return Examples(steps.observations, masks if masked else (), steps.actions)


def updates_for(log: Log) -> int:
    return int(np.clip(len(log), *LOG_UPDATES))


def rule_of(given: Any, learner: Learner) -> Rule:
    env_spaces, inference = learner.env_spaces, inference_of(given, "it is a start_from")
    if inference and inference.policy.mask_size and not learner.policy.mask_size:
        raise ValueError("The start_from agent needs action masks: pass action_mask=True to this one too.")
    if inference and inference.columns:
        given = functools.partial(_through_columns, given, _view(env_spaces, inference.columns))
    if inference and not inference.columns:
        player = as_player(given, env_spaces, "start_from agent")
    else:
        player = RulePlayer(given, env_spaces, _NAME)
    return functools.partial(_checked_actions, player, env_spaces, np.random.default_rng(0))


def _checked_actions(player: Any, env_spaces: EnvSpaces, generator: Any, observation: Nest, mask: Nest) -> Nest:
    count = count_rows(observation)
    actions, _ = player.act(View(observation, mask), np.zeros((count, 0)), np.zeros(count, np.float32), generator)
    if isinstance(mask, np.ndarray) and not (legal := spaces.are_legal(env_spaces.action, actions, mask)).all():
        action = spaces.rows(env_spaces.action, actions)[legal.argmin()]
        raise ValueError(f"The {_NAME} gave {action}, which the action mask forbids.")
    return actions


def _view(env_spaces: EnvSpaces, columns: Any) -> ColumnView:
    """For an agent that learnt from a table. It only translates."""
    env: Any = gym.Env()
    env.observation_space, env.action_space = env_spaces.observation, env_spaces.action
    return ColumnView(env, columns)


def _through_columns(agent: Any, view: ColumnView, observation: Any) -> Any:
    inference = agent.inference("it is a start_from")
    actions, _ = inference.act(inference.read(view.row(observation), None)[0], deterministic=True)
    return view.env_action(spaces.rows(view.action_space, actions)[0])
