"""A log's arrays as the columns of a table."""

from typing import Any

import numpy as np

from tfagents_lite.logs.columns import Columns, decode
from tfagents_lite.trajectory import Nest

_ROLES = {"rewards": "reward", "propensities": "propensity", "terminated": "terminated"}


def cells(batches: dict[str, Nest], columns: Columns | None) -> dict[str, Any]:
    if "ids" in batches:
        ids = batches["ids"]
        batches = batches | {"episodes": np.char.decode(ids, "utf-8") if ids.dtype.kind == "S" else ids}
    if columns is None:
        parts = {"episode": "episodes", "observation": "observations", "action": "actions"}
        parts |= {role: name for name, role in _ROLES.items()} | {"next_observation": "next_observations"}
        return {
            k: x for role, name in parts.items() if name in batches for k, x in _spread(role, batches[name]).items()
        }
    found = {columns.episode: batches["episodes"]} if "episodes" in batches else {}
    found |= decode(columns.state, batches["observations"]) | columns.decode_actions(batches["actions"])
    if "reward" not in columns.others or "rewards" not in batches:  # Demonstrations are states and actions alone.
        return found
    found |= {columns.others.get(role, role): batches[name] for name, role in _ROLES.items() if name in batches}
    for column, name in zip(columns.state, columns.others.get("next_state", ()), strict=False):
        after = column.decode(batches["next_observations"][column.name])
        found |= {f"{name}_{member}" if column.one_hot else name: values for member, values in after.items()}
    return found


def _spread(name: str, batch: Nest) -> dict[str, np.ndarray]:
    """A column for each number, as in `observation_goal_0`."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1:
        return {name: batch}
    parts = batch.reshape(len(batch), -1).T if isinstance(batch, np.ndarray) else batch
    pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
    return {k: x for key, part in pairs for k, x in _spread(f"{name}_{key}", part).items()}
