"""Acting in a table's own terms: rows in, and rows of actions out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfagents_lite.logs.columns import Columns
from tfagents_lite.runners.inference import Actor, Inference
from tfagents_lite.trajectory import Nest


def observation_of(columns: Columns | None, rows: Any) -> Nest:
    """From a dict, a Series, a DataFrame or a list of dicts. With no columns, `rows` is the observation already."""
    if columns is None:
        return rows
    if isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows):
        rows = {name: [row.get(name) for row in rows] for name in rows[0]}
    if not hasattr(rows, "keys"):
        names = [member for column in columns.state for member in column.members]
        raise TypeError(f"This agent learnt from a table, so it takes a dict, a Series or a DataFrame with {names}.")
    return columns.encode_states(rows)


def answer(columns: Columns, actions: Nest, asked: Any, single: bool) -> Any:
    """A batch of actions, in the form that the rows were `asked` in."""
    cells = columns.decode_actions(actions)
    if hasattr(asked, "columns") and hasattr(asked, "assign"):
        return asked[[]].assign(**cells)
    if not single and not isinstance(asked, list):
        return cells
    rows = [dict(zip(cells, row, strict=True)) for row in zip(*(x.tolist() for x in cells.values()), strict=True)]
    return rows[0] if single else rows


class RowActor(Actor):
    def __init__(self, inference: Inference, deterministic: bool, columns: Columns) -> None:
        super().__init__(inference, deterministic)
        self._columns = columns

    def __call__(self, observation: Any, reward: float = 0.0, action_mask: Any = None) -> Any:
        action = super().__call__(observation_of(self._columns, observation), reward, action_mask)
        batch = {k: np.asarray(x)[None] for k, x in action.items()} if isinstance(action, dict) else action[None]
        return answer(self._columns, batch, observation, single=True)
