"""Finds a wrapper that rescales by statistics which it goes on updating. No saved agent has them."""

import copy
import re
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite.copies.variables import Fingerprint

_SAMPLES, _REPEATS = 16, 16
"""A wrapper that forgets within `_SAMPLES * _REPEATS` steps is a filter, which gives the same numbers anywhere."""
_STATISTICS = re.compile("norm|standardi|whiten|mean|rms", re.IGNORECASE)


def keeper_among(layers: Sequence[Any]) -> str | None:
    """The name of the first wrapper that keeps running statistics of the observations."""
    return next((type(x).__name__ for x in layers if _updates_obs_rms(x) or _never_forgets(x)), None)


def refusal(holder: str, keeper: str) -> str:
    return (
        f"{holder} is wrapped in {keeper}, whose running statistics are not saved or exported with an agent, so the "
        "agent would get other numbers wherever it acts next. Remove the wrapper: an agent normalises its observations "
        "by itself. For one that has already learnt through it, freeze the statistics, as update_running_mean = False "
        "does in Gymnasium's."
    )


def refuse_scaled_rewards(layers: Sequence[Any], holder: str) -> None:
    for layer in layers:
        if "return_rms" in vars(layer) and getattr(layer, "update_running_mean", True):
            raise ValueError(
                f"{holder} is wrapped in {type(layer).__name__}, which divides rewards by a scale that follows the "
                "policy, so no two scores could be compared. Score on the env without it."
            )


def _updates_obs_rms(layer: Any) -> bool:
    return "obs_rms" in vars(layer) and getattr(layer, "update_running_mean", True)


def _never_forgets(layer: Any) -> bool:
    """Whether copies of a wrapper, even after a reset, answer by what they saw long ago."""
    if not isinstance(layer, gym.Wrapper) or type(layer).__module__.startswith("gymnasium."):
        return False
    own_names = vars(layer).keys() - vars(gym.Wrapper(layer)).keys()
    # Any other wrapper's step may write files, so it is only tried if its names speak of statistics.
    if not own_names or not (_only_maps(layer) or _STATISTICS.search(" ".join([type(layer).__name__, *own_names]))):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            space = copy.deepcopy(layer.env.observation_space)
            space.seed(0)
            if not _is_changed_and_changes(_Copy(layer), space.sample(), space.sample()):
                return False
            one, other, recent = ([space.sample() for _ in range(_SAMPLES)] for _ in range(3))
            first, again, second = (_Copy(layer).play(x, recent * _REPEATS) for x in (one, one, other))
            return np.array_equal(first, again) and not np.allclose(first, second, rtol=1e-4, atol=1e-5)
    except Exception:  # It needs an env that has been reset, or real observations.
        return False


def _only_maps(layer: Any) -> bool:
    return isinstance(layer, gym.ObservationWrapper) and type(layer).reset is gym.ObservationWrapper.reset


def _is_changed_and_changes(twin: "_Copy", *observations: Any) -> bool:
    before, answer = twin.checksum(), twin.play(list(observations))
    return twin.checksum() != before and not np.array_equal(answer, _flat(observations[-1]))


class _Copy(gym.Wrapper):
    """A copy of a wrapper, around this stand-in for its env. It shares any network, and never steps the real env."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.env)
        networks = [x for x in vars(layer).values() if hasattr(x, "get_weights") or hasattr(x, "state_dict")]
        inner = layer.env if _only_maps(layer) else self
        self._layer = copy.deepcopy(layer, {id(x): x for x in networks} | {id(layer.env): inner})
        actions = copy.deepcopy(layer.action_space)
        actions.seed(0)
        self._action = actions.sample()

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._shown, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._shown, 0.0, False, False, {}

    def play(self, *episodes: list[Any]) -> np.ndarray:
        """The wrapper's last answer to these observations."""
        for episode in episodes:
            for index, observation in enumerate(episode):
                self._shown = copy.deepcopy(observation)
                if _only_maps(self._layer):
                    answer = self._layer.observation(self._shown)
                else:
                    answer = (self._layer.step(self._action) if index else self._layer.reset())[0]
        return _flat(answer)

    def checksum(self) -> int:
        return Fingerprint({name: x for name, x in vars(self._layer).items() if x is not self._layer.env}).checksum


def _flat(observation: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in tf.nest.flatten(observation)])
