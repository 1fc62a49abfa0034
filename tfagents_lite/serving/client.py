"""`agent.actor()`, with the policy on a server."""

from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import urlsplit

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple

from tfagents_lite import checks
from tfagents_lite.masks import flat_mask
from tfagents_lite.serving import transports
from tfagents_lite.serving.names import GREEDY, SAMPLE, Path, named_leaves
from tfagents_lite.serving.protocol import Spec

_TRANSPORTS = {"http": transports.Rest, "https": transports.Rest, "grpc": transports.Grpc}


class Client:
    """Plays one episode at a time through TensorFlow Serving or the embedded server, and holds the memory.

    A refused request raises `ValueError`, and a server that does not answer raises `ConnectionError`. Either
    leaves the memory as it was, so the step can be sent again.

    Args:
        url: `http://host:port` or `https://host:port` for REST, `grpc://host:port` for gRPC.
        name: the model's name.
        deterministic: whether to act greedily, or to explore.
        version: a version to insist on. By default the server's newest answers.
        action_space: the env's. Only Dict and Tuple actions need it: a signature does not say how they nest.
        timeout: seconds to wait for an answer.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        deterministic: bool = True,
        version: int | None = None,
        action_space: gym.Space | None = None,
        timeout: float = 30.0,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _TRANSPORTS or not parts.netloc:
            raise ValueError(f"url must be like http://localhost:8501 or grpc://localhost:8500, not {url!r}.")
        signature_name = GREEDY if checks.flag("deterministic", deterministic) else SAMPLE
        version = checks.optional(checks.integer(0))("version", version)
        timeout = checks.positive("timeout", timeout)
        self._action_space = action_space
        self._state: np.ndarray | None = None
        self._transport: Any = _TRANSPORTS[parts.scheme](parts, name, version, signature_name, timeout)
        try:
            self._read_signature()
        except Exception:
            self.close()
            raise

    def reset(self) -> None:
        """Starts a new episode."""
        if self._state is not None:  # A newer version may have a memory of another size.
            self._read_signature()

    def __call__(self, observation: Any, reward: float = 0.0, action_mask: Any = None) -> Any:
        """The action for one observation. `reward` is what the previous action earned."""
        if "observation" in self._inputs:
            given = {"observation": observation}
        else:
            given = {name: leaf for name, (_, leaf) in named_leaves("observation", observation).items()}
        if action_mask is not None:
            given["action_mask"] = self._read_mask(action_mask, observation)
        if "state" in self._inputs:
            given["state"] = np.zeros(self._inputs["state"].shape) if self._state is None else self._state
        given["reward"] = 0.0 if self._state is None else reward
        inputs = {name: _row(name, given.get(name), spec) for name, spec in self._inputs.items()}
        outputs = self._transport.predict(inputs, self._wanted)
        if "next_state" in outputs:
            self._state = outputs["next_state"][0]
        return self._action(self._action_space, (), outputs)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _read_signature(self) -> None:
        self._inputs, outputs = self._transport.specs()
        leaves = named_leaves("action", self._action_space, taken=self._inputs)
        served = sorted(name for name in outputs if name.startswith("action"))
        if sorted(leaves) != served:
            raise ValueError(f"The model's actions are {served}: pass action_space=env.action_space, with those parts.")
        self._action_names = {path: name for name, (path, _) in leaves.items()}
        self._wanted = {name: outputs[name] for name in (*served, "next_state") if name in outputs}
        self._state = None

    def _read_mask(self, mask: Any, observation: Any) -> np.ndarray:
        flat = flat_mask(mask)
        if "action_mask" not in self._inputs:
            own = observation.get("action_mask") if isinstance(observation, Mapping) else None
            if own is None or not np.array_equal(flat_mask(own), flat):
                raise ValueError("This model takes no action_mask, other than one that is part of the observation.")
        return flat

    def _action(self, space: Any, path: Path, outputs: transports.Arrays) -> Any:
        if isinstance(space, Dict):
            return {key: self._action(part, (*path, key), outputs) for key, part in space.items()}
        if isinstance(space, Tuple):
            return tuple(self._action(part, (*path, index), outputs) for index, part in enumerate(space))
        batch = outputs[self._action_names[path]]
        is_choice = isinstance(space, Discrete) or (space is None and batch.dtype.kind in "iu")
        return batch[0] if is_choice else batch[0, ...]


def _row(name: str, value: Any, spec: Spec) -> np.ndarray:
    """One value as a batch of one, in the signature's dtype."""
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"The model needs {name}, but it is missing or is not numbers.")
    if given.shape != spec.shape:
        raise ValueError(f"{name} has shape {given.shape}, but must have {spec.shape}: a client plays one episode.")
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(spec.dtype)
    if spec.dtype.kind != "f" and not np.array_equal(array, given):
        raise ValueError(f"{name} holds a value that is not {spec.dtype}.")
    return array[None]
