"""Finds a wrapper that rescales observations by statistics which it goes on updating. No saved agent has them."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite.copies.fingerprints import Fingerprint

_SAMPLES, _REPEATS = 16, 16
"""A wrapper that forgets within their product of steps is a filter, and gives the same numbers wherever it runs."""


def keeper_among(layers: Sequence[Any]) -> str | None:
    """The name of the first such wrapper."""
    return next((type(x).__name__ for x in layers if _updates_obs_rms(x) or _never_forgets(x)), None)


def refusal(holder: str, keeper: str) -> str:
    return (
        f"{holder} is wrapped in {keeper}, whose running statistics are not saved or exported with an agent, so the "
        "agent would get other numbers wherever it acts next. Remove the wrapper: an agent normalises its observations "
        "by itself. For one that has already learnt through it, freeze the statistics, as update_running_mean = False "
        "does in Gymnasium's."
    )


def _updates_obs_rms(layer: Any) -> bool:
    return "obs_rms" in vars(layer) and getattr(layer, "update_running_mean", True)


def _never_forgets(layer: Any) -> bool:
    """Whether copies of an observation wrapper, which no reset clears, answer by what they saw long ago."""
    if not isinstance(layer, gym.ObservationWrapper) or type(layer).__module__.startswith("gymnasium."):
        return False
    if type(layer).reset is not gym.ObservationWrapper.reset or vars(layer).keys() <= vars(gym.Wrapper(layer)).keys():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            space = copy.deepcopy(layer.env.observation_space)
            space.seed(0)
            if not _changes_itself(_copy_of(layer), space.sample()):
                return False
            one, other, recent = ([space.sample() for _ in range(_SAMPLES)] for _ in range(3))
            first, again, second = (_last_answer(_copy_of(layer), x + recent * _REPEATS) for x in (one, one, other))
            return np.array_equal(first, again) and not np.allclose(first, second, rtol=1e-4, atol=1e-5)
    except Exception:  # It needs an env that has been reset, or real observations.
        return False


def _copy_of(layer: Any) -> Any:
    """It shares the env, and any network."""
    networks = [x for x in vars(layer).values() if hasattr(x, "get_weights") or hasattr(x, "state_dict")]
    return copy.deepcopy(layer, {id(x): x for x in (layer.env, *networks)})


def _changes_itself(layer: Any, observation: Any) -> bool:
    def checksum() -> int:
        return Fingerprint({name: x for name, x in vars(layer).items() if x is not layer.env}).checksum

    before = checksum()
    layer.observation(observation)
    return checksum() != before


def _last_answer(layer: Any, observations: list[Any]) -> np.ndarray:
    for observation in observations:
        answer = layer.observation(copy.deepcopy(observation))
    return np.concatenate([np.ravel(x) for x in tf.nest.flatten(answer)])
