"""From observations to the inputs of an export's signature, and from its outputs to actions.

The client imports this, so it must not import TensorFlow.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple

from tfagents_lite.core.masks import flat_mask, flat_masks, mask_rows
from tfagents_lite.reading.reader import AnyLengthReader
from tfagents_lite.serving import protocol, transports
from tfagents_lite.serving.catalogue_requests import CatalogueRequests
from tfagents_lite.serving.padding import Layout
from tfagents_lite.serving.protocol import Arrays, Spec, named_columns, named_leaves


class SignatureRequests:
    """For one signature. It holds nothing of an episode.

    Args:
        description: what the model's `describe` says, if it takes lists.
        action_space: says how Dict and Tuple actions nest.

    Attributes:
        wanted: the outputs to ask for.
        catalogue: reads the requests instead, for a model that has one.
    """

    def __init__(
        self, specs: transports.Signature, description: dict[str, Any] | None, action_space: gym.Space | None
    ) -> None:
        self.specs, self._action_space = specs, action_space
        self._inputs, outputs = specs
        self.has_memory, self._takes_mask = "next_state" in outputs, "action_mask" in self._inputs
        self._lists = None
        if description:
            layout = Layout.from_json(description)
            self._lists = layout, AnyLengthReader(layout.env_spaces, self._takes_mask)
        self.catalogue = CatalogueRequests(description) if description and "catalogue" in description else None
        leaves = named_leaves("action", action_space, taken=self._inputs)
        served = sorted(name for name in outputs if name.startswith("action"))
        self._is_table = not served or not any(name.startswith("observation") for name in self._inputs)
        if self._is_table:
            served = [name for name in outputs if name not in protocol.ESTIMATES]
            leaves = {name: ((name,), None) for name in served}
        elif sorted(leaves) != served:
            raise ValueError(f"The model's actions are {served}: pass action_space=env.action_space, with those parts.")
        self._action_names = {path: name for name, (path, _) in leaves.items()}
        self.wanted = {name: outputs[name] for name in (*served, "next_state") if name in outputs}
        # In a model with no memory, "state" and "reward" can only be columns of a table.
        extras = ("action_mask", "state", "reward") if self.has_memory else ("action_mask",)
        self._extras = [name for name in extras if name in self._inputs]

    def read(self, observation: Any, mask: Any) -> tuple[Arrays, bool]:
        """The inputs as a batch, but for the memory; and whether there was a single observation."""
        if mask is not None and not self._takes_mask:
            own = observation.get("action_mask") if isinstance(observation, Mapping) else None
            if own is None or not np.array_equal(flat_mask(own), flat_mask(mask)):
                raise ValueError("This model takes no action_mask, other than one that is part of the observation.")
        if self._lists:
            layout, reader = self._lists
            return layout.read(reader, observation, mask, only_one=False, takes_mask=self._takes_mask)
        return self._read_arrays(observation, mask)

    def empty_memory(self, count: int) -> Arrays:
        """Zeros for the state and the last reward, where the model takes them."""
        specs = {name: self._inputs[name] for name in ("state", "reward") if name in self._extras}
        return {name: np.zeros((count, *spec.shape), spec.dtype) for name, spec in specs.items()}

    def read_reward(self, reward: Any, count: int) -> np.ndarray:
        earned = _array("reward", reward, self._inputs["reward"])
        if earned.size not in (1, count):
            raise ValueError(f"reward must be one number, or one for each of {count} rows, not {earned.size}.")
        return earned

    def action(self, outputs: Arrays, single: bool) -> Any:
        if self._is_table:
            return {x: outputs[x].tolist()[0] if single else outputs[x] for x in self._action_names.values()}
        return self._nest(self._action_space, (), outputs, single)

    def _read_arrays(self, observation: Any, mask: Any) -> tuple[Arrays, bool]:
        if self._is_table:
            columns = named_columns(dict(observation), self._extras)
            given = {name: observation[column] for name, column in columns.items()}
        elif "observation" in self._inputs:
            given = {"observation": observation}
        else:
            given = {name: leaf for name, (_, leaf) in named_leaves("observation", observation).items()}
        specs = {name: spec for name, spec in self._inputs.items() if name not in self._extras}
        leaves = {name: _array(name, given.get(name), spec) for name, spec in specs.items()}
        batches = {x.shape[: x.ndim - len(specs[name].shape)] for name, x in leaves.items()}
        if len(batches) > 1:
            raise ValueError(f"The parts of the observation have different batch shapes: {sorted(batches)}.")
        (batch,) = batches
        count = batch[0] if batch else 1
        inputs = {name: x if batch else x[None] for name, x in leaves.items()}
        if self._takes_mask:
            inputs["action_mask"] = _masks(mask, count, *self._inputs["action_mask"].shape)
        return inputs, not batch

    def _nest(self, space: Any, path: tuple[Any, ...], outputs: Arrays, single: bool) -> Any:
        if isinstance(space, Dict):
            return {key: self._nest(part, (*path, key), outputs, single) for key, part in space.items()}
        if isinstance(space, Tuple):
            return tuple(self._nest(part, (*path, index), outputs, single) for index, part in enumerate(space))
        batch = outputs[self._action_names[path]]
        if not single:
            return batch
        is_choice = isinstance(space, Discrete) or (space is None and batch.dtype.kind in "iu")
        return batch[0] if is_choice else batch[0, ...]


def _array(name: str, value: Any, spec: Spec) -> np.ndarray:
    """One value or a batch, in the signature's dtype."""
    given = np.asarray(value)
    if spec.dtype == object:
        if given.ndim > 1 or not all(isinstance(label, str) for label in given.flat):
            raise ValueError(f"The model needs {name}, but it is missing or is not text.")
        return given.astype(object)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"The model needs {name}, but it is missing or is not numbers.")
    if spec.shape not in (given.shape, given.shape[1:]):
        raise ValueError(
            f"{name} has shape {given.shape}, but must have {spec.shape}, with or without a leading batch axis."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(spec.dtype)
    if spec.dtype.kind != "f" and not np.array_equal(array, given):
        raise ValueError(f"{name} holds a value that is not {spec.dtype}.")
    return array


def _masks(mask: Any, count: int, size: int) -> np.ndarray:
    """`[count, size]`, from one mask for all rows, or one for each."""
    if mask is None:
        raise ValueError("The model needs action_mask, but it is missing.")
    return mask_rows(flat_masks(mask, count, size) if count > 1 else flat_mask(mask), count, size)
