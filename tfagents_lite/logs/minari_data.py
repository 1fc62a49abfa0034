"""Reads a Minari data set into a log's arrays."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Dict, Text

from tfagents_lite import checks
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import concatenate
from tfagents_lite.logs.arrays import join_masks, pick_rows


def read_minari(dataset: Any, observation_keys: Sequence[str] | None) -> dict[str, Any]:
    """The arguments of `Log.from_arrays`, and `next_masks` if there are masks."""
    minari = checks.require("minari", "minari")
    dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
    checks.instance(minari.MinariDataset, "a Minari data set, or the id of one")("dataset", dataset)
    episodes, space = list(dataset.iterate_episodes()), dataset.observation_space
    if not episodes:
        raise ValueError(f"The Minari data set {dataset.id!r} has no episodes.")
    if isinstance(space, Dict):
        space = Dict({key: space[key] for key in _kept_keys(space, episodes, observation_keys)})
    elif observation_keys is not None:
        raise ValueError(f"observation_keys picks parts of a Dict, and the observation space is {space}.")
    known = EnvSpaces(space, dataset.action_space)
    masked = spaces.mask_size(known.action) and all(spaces.MASK_KEY in (episode.infos or {}) for episode in episodes)
    steps = [_minari_steps(episode, space, bool(masked)) for episode in episodes]
    joined = concatenate(steps)
    if masked and not spaces.are_legal(known.action, joined["actions"], joined["action_masks"]).all():
        del joined["action_masks"], joined["next_masks"]  # The env took the other actions too, so they were only hints.
    return joined | {"observation_space": known.observation, "action_space": known.action}


def _kept_keys(space: Dict, episodes: list[Any], given: Sequence[str] | None) -> list[str]:
    if given is not None:
        return list(checks.sequence(checks.one_of(*space.spaces))("observation_keys", given))
    keys = [key for key, part in space.items() if not isinstance(part, Text)]
    for key in space.keys() - keys:
        if len({text for episode in episodes for text in episode.observations[key]}) > 1:
            raise ValueError(
                f"observation[{key!r}] is text that changes, which a network cannot use. "
                f"To learn without it, pass observation_keys={keys}."
            )
    return keys


def _minari_steps(episode: Any, space: gym.Space, masked: bool) -> dict[str, Any]:
    count = len(episode.rewards)
    seen = spaces.map_leaves(lambda leaf: np.asarray(leaf.pick(episode.observations)), space)
    steps = {"actions": episode.actions, "rewards": episode.rewards, "terminated": episode.terminations}
    for name, batch in (steps | {"observations": seen}).items():
        wanted = count + 1 if name == "observations" else count
        for length in {len(leaf) for leaf in tf.nest.flatten(batch)} - {wanted}:
            raise ValueError(f"Minari episode {episode.id} has {count:,} steps and {length:,} {name}, not {wanted:,}.")
    steps |= {"observations": pick_rows(seen, slice(-1)), "next_observations": pick_rows(seen, slice(1, None))}
    if masked:
        masks = join_masks(episode.infos[spaces.MASK_KEY])
        if len(masks) != count + 1:
            raise ValueError(f"Minari episode {episode.id} has {len(masks):,} action masks, not {count + 1:,}.")
        steps |= {"action_masks": masks[:-1], "next_masks": masks[1:]}
    return steps | {"episodes": np.full(count, episode.id)}
