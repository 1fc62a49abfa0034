"""A published SavedModel as a policy to judge: its greedy signature, run as a server would run it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.catalogue import Offer
from tfagents_lite.core.column import Column, decode
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.nests import replaced
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.serving import versions
from tfagents_lite.serving.catalogue_requests import CatalogueRequests
from tfagents_lite.serving.padding import Layout
from tfagents_lite.serving.protocol import DESCRIBE, GREEDY, Arrays
from tfagents_lite.serving.servable import Servable, description_of


class Exported:
    """One version, or the newest in a folder of versions.

    Attributes:
        columns: as far as the export describes them, if it learnt from a table.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not (self.path / "saved_model.pb").exists():
            if not (found := versions.versions_in(versions.find_base(self.path))):
                raise ValueError(f"{path} holds no exported version.")
            self.path = found[max(found)]
        try:
            servable = Servable(self.path, cpu_only=True)
            self._greedy = servable.method(GREEDY)
        except Exception as error:
            raise ValueError(f"{self.path} does not load: {' '.join(str(error).split())[:200]}") from None
        if not (description := description_of(self.path)):
            raise ValueError(f"{self.path} was not exported by tfagents-lite, so its inputs are unknown.")
        if "next_state" in self._greedy.outputs:
            raise ValueError(f"estimate_value judges a policy of the present row alone, and {self.path} has state.")
        self._inputs, self._outputs = description["inputs"], description["outputs"]
        self._layout = Layout.from_json(description)
        self.env_spaces = self._layout.env_spaces
        state, action = (
            [Column(x["column"], x.get("labels"), wide=True, fallback=x.get("fallback")) for x in part if "column" in x]
            for part in (self._inputs.values(), self._outputs.values())
        )
        self.columns = Columns(state, action, "episode") if state else None
        if any("ids" in x for x in self._inputs.values()):
            (text,) = servable.method(DESCRIBE)({"rows": np.zeros(1, np.int32)})["spaces"]
            self._requests = CatalogueRequests(json.loads(text))
            self.columns = self._requests.columns

    def pick(self, states: Arrays, offers: Sequence[Offer]) -> np.ndarray:
        """The place of its item in each offer. Like the next, it takes what its own `columns` have encoded."""
        return self._requests.places(self._run(self._requests.inputs(states, offers), ()))

    def answer(self, states: Arrays, masks: Nest) -> Arrays:
        """The cells of the action's columns."""
        assert self.columns
        cells = decode(self.columns.state, states)
        outputs = self._run({name: cells[x["column"]] for name, x in self._inputs.items() if "column" in x}, masks)
        found = {x["column"]: outputs[name] for name, x in self._outputs.items() if "column" in x}
        return {
            name: np.array([y.decode() for y in x], object) if x.dtype == object else x for name, x in found.items()
        }

    def act(self, observations: Nest, masks: Nest, env_spaces: EnvSpaces) -> Nest:
        """For a batch as a log holds it, in these spaces."""
        layout = self._layout
        if self.env_spaces.lists:
            for leaf, theirs in zip(self.env_spaces.lists, env_spaces.lists, strict=True):
                if leaf.rows:
                    observations = replaced(observations, leaf.path, leaf.pack_rows(observations))
                elif [x.record for x in leaf.space.tables] != [x.record for x in theirs.space.tables]:
                    raise ValueError(f"{self.path} takes {leaf.space}, but the log's items have other dtypes.")
            inputs = layout.pad([leaf.pick(observations) for leaf in spaces.leaves(layout.observation)])
            masks = layout.pad_mask(masks, inputs) if isinstance(masks, np.ndarray) else masks
        else:
            paths = {name: tuple(x["path"]) for name, x in self._inputs.items() if "path" in x}
            inputs = {name: spaces.Leaf(path, None).pick(observations) for name, path in paths.items()}
        outputs = self._run(inputs, masks)
        actions = {tuple(x["path"]): outputs[name] for name, x in self._outputs.items() if "path" in x}
        return spaces.map_leaves(lambda leaf: actions[leaf.path], self.env_spaces.action)

    def _run(self, inputs: Arrays, masks: Nest) -> Arrays:
        if "action_mask" in self._inputs and "action_mask" not in inputs:
            if not isinstance(masks, np.ndarray):
                raise ValueError(f"{self.path} takes action masks, but the log has none.")
            inputs = inputs | {"action_mask": masks}
        return self._greedy(
            {name: np.ascontiguousarray(inputs[name], x.dtype) for name, x in self._greedy.inputs.items()}
        )
