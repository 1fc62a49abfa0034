"""Plays whole episodes and keeps every step."""

import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import View
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.logs.logged_arrays import fit_to, pick_rows
from tfagents_lite.trajectory import Nest


def record(
    expert: Any, env: Any, episodes: int, seed: int | None, deterministic: bool, max_steps: int
) -> tuple[spaces.EnvSpaces, dict[str, Any]]:
    """The env's spaces, and the arrays of a `Log`. Episode i is reset with `seed + i`."""
    is_agent = hasattr(expert, "_plain_actor")
    if not is_agent and not callable(expert):
        raise TypeError(f"agent must be an agent, or a function from an observation to an action, not {expert!r}.")
    masked = is_agent and expert.settings.action_mask

    def new_actor() -> Callable[..., Any]:
        return expert._plain_actor(deterministic) if is_agent else lambda observation, *_: expert(observation)

    steps, capped = [], 0
    env = in_columns(env, expert._state.columns) if is_agent else env
    with closing(opening.open_stepper(env, None, lambda _: 1, masked)) as envs:
        env_spaces = envs.env_spaces

        def act(view: View, rewards: np.ndarray, actors: list[Callable[..., Any]]) -> Nest:
            chosen = []
            for index, actor in enumerate(actors):
                row = [spaces.row(leaf, view.observation, index) for leaf in spaces.leaves(env_spaces.observation)]
                mask = view.action_mask[index] if masked else None
                chosen.append(actor(spaces.pack(env_spaces.observation, row), rewards[index], mask))
            batch = spaces.map_leaves(lambda leaf: np.array([leaf.pick(x) for x in chosen]), env_spaces.action)
            return fit_to(env_spaces.action, batch, "actions")

        for first in range(0, episodes, envs.num_envs):
            ids, actors = first + np.arange(envs.num_envs), [new_actor() for _ in range(envs.num_envs)]
            view, rewards, playing = envs.reset(None if seed is None else seed + first), ids * 0.0, ids < episodes
            for _ in range(max_steps):
                actions = act(view, rewards, actors)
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
        warnings.warn(f"{capped} of {episodes} episodes were cut at max_steps={max_steps}.", stacklevel=3)
    batches = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *steps)
    return env_spaces, batches | {"rewards": batches["rewards"].astype(np.float64)}
