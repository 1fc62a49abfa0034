"""A Minari data set as arrays."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks, spaces
from tfagents_lite.logs.logged_arrays import pick_rows


def read(dataset: Any) -> dict[str, Any]:
    """The arguments of `Log.from_arrays`."""
    minari = checks.require("minari", "minari")
    dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
    checks.instance(minari.MinariDataset, "a Minari data set, or the id of one")("dataset", dataset)
    known = spaces.EnvSpaces(dataset.observation_space, dataset.action_space)
    episodes = [
        {
            "observations": pick_rows(episode.observations, slice(-1)),
            "next_observations": pick_rows(episode.observations, slice(1, None)),
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminated": episode.terminations,
            "episodes": np.full(len(episode.rewards), number),
        }
        for number, episode in enumerate(dataset.iterate_episodes())
    ]
    if not episodes:
        raise ValueError(f"The Minari data set {dataset.id!r} has no episodes.")
    joined = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *episodes)
    return joined | {"observation_space": known.observation, "action_space": known.action}
