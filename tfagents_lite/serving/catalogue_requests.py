"""From rows and a catalogue to the inputs of an export, and from its outputs to ids.

The client imports this, so it must not import TensorFlow.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfagents_lite.core.catalogue import Offer
from tfagents_lite.core.columns import Columns
from tfagents_lite.serving.padding import pad
from tfagents_lite.serving.protocol import Arrays, check_padded

DIGEST = "columns_digest"
"""The output that changes with a version's labels, fallbacks and own catalogue, of which a client holds a copy."""


def digest_of(columns: Columns) -> str:
    return hashlib.sha256(json.dumps(columns.to_json()).encode()).hexdigest()[:16]


class CatalogueRequests:
    """For one version, from what its `describe` signature says."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.columns, self.digest = Columns.from_json(description["columns"]), description["catalogue"]["digest"]
        self._names = description["catalogue"]["names"]

    def read(self, rows: Any, catalogue: Any = None) -> tuple[Arrays, bool, list[Offer]]:
        """The inputs, whether there was a single row, and what each row offers. It checks what `predict` does."""
        observation, offers = self.columns.observe(rows, catalogue)
        assert offers is not None
        return self.inputs(observation, offers), not np.ndim(observation[self.columns.state[0].name]), offers

    def inputs(self, states: dict[str, Any], offers: Sequence[Offer]) -> Arrays:
        """From states and offers that are encoded by this version's `columns`."""
        names, catalogue = self._names, self.columns.catalogue
        assert catalogue
        inputs = {names["state"][member]: x for member, x in self.columns.served_cells(states).items()}
        lengths = inputs[names["length"]] = np.array([len(offer.ids) for offer in offers], np.int32)
        # Each item's place is sent as its id, so that today's ids need not be of the type that the model learnt with.
        width, dtype = int(lengths.max(initial=1)), names["id_dtype"]
        check_padded(names["ids"], (len(offers), width), np.dtype(np.int64))
        places = np.arange(width).astype(str).astype(object) if dtype == "object" else np.arange(width, dtype=dtype)
        inputs[names["ids"]] = np.tile(places, (len(offers), 1))
        for feature, values in catalogue.cells(b"".join(offer.data for offer in offers)).items():
            name = names["features"][feature]
            inputs[name] = pad(name, values, lengths)
        return inputs

    def places(self, outputs: Arrays) -> np.ndarray:
        """Of the chosen items, for `Columns.decode_actions`."""
        return outputs[self._names["action"]].astype(np.int64)

    def check_current(self, outputs: Arrays) -> None:
        if outputs[DIGEST][0] != self.digest:
            raise ValueError("A version with other labels or items has replaced the one that was asked: ask again.")
