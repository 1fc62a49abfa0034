"""Plays whole episodes and keeps every step."""

import warnings
from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import View
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.logs.logged_arrays import fit_to, pick_rows
from tfagents_lite.trajectory import Nest, PolicyInput


def record(
    expert: Any, env: Any, episodes: int, seed: int | None, deterministic: bool, max_steps: int | None
) -> tuple[spaces.EnvSpaces, dict[str, Any]]:
    """The env's spaces, and the arrays of a `Log`. A seed gives the episodes that it gives in `evaluate`."""
    is_agent = hasattr(expert, "inference")
    if not is_agent and not callable(expert):
        raise TypeError(f"agent must be an agent, or a function from an observation to an action, not {expert!r}.")
    inference: Any = is_agent and expert.inference("record")
    masked = is_agent and expert.settings.action_mask

    steps, capped, generator = [], 0, np.random.default_rng(seed)
    env, count = (in_columns(env, expert.columns), min(episodes, 10)) if is_agent else (env, 1)
    built_for = inference.policy.env_spaces if is_agent else None
    with closing(opening.open_stepper(env, None, lambda _: count, masked, built_for, for_scoring=True)) as envs:
        env_spaces, env_seed = envs.env_spaces, opening.first_seed(seed)
        max_steps = max_steps or envs.longest_episode
        if env_spaces.game:
            raise ValueError("record takes an env with one player, not a game.")

        def act(view: View, rewards: np.ndarray, state: Nest) -> tuple[Nest, Nest]:
            if is_agent:
                inputs = PolicyInput(
                    *view,
                    np.zeros((len(rewards), inference.policy.state_size), np.float32)
                    if inference.policy.state_size
                    else (),
                    rewards,
                    (),
                )
                return inference.act(
                    inputs if state is None else inputs._replace(state=state), deterministic, generator
                )
            chosen = list(map(expert, spaces.rows(env_spaces.observation, view.observation)))
            batch = spaces.map_leaves(lambda leaf: np.array([leaf.pick(x) for x in chosen]), env_spaces.action)
            return fit_to(env_spaces.action, batch, "actions"), None

        for first in range(0, episodes, envs.num_envs):
            ids, rewards, state = first + np.arange(envs.num_envs), np.zeros(envs.num_envs, np.float32), None
            view, playing = envs.reset(None if env_seed is None else env_seed + first), ids < episodes
            for _ in range(max_steps):
                actions, state = act(view, rewards, state)
                outcome = envs.step(actions, hold_after_end=True)
                step = {"observations": view.observation, "actions": actions, "rewards": outcome.reward}
                step |= {"next_observations": outcome.final.observation, "terminated": outcome.terminated}
                step |= {"masks": view.action_mask, "next_masks": outcome.final.action_mask} if masked else {}
                steps.append(pick_rows(step | {"episodes": ids}, playing))
                view, rewards = outcome.next, outcome.reward
                playing = playing & ~(outcome.terminated | outcome.truncated)
                if not playing.any():
                    break
            capped += int(playing.sum())
    if capped:
        warnings.warn(opening.cut_short(capped, episodes, max_steps), stacklevel=3)
    batches = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *steps)
    return env_spaces, batches | {"rewards": batches["rewards"].astype(np.float64)}
