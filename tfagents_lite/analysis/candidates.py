"""The policy that is to be judged, as something that acts on a log's observations."""

import zlib
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite.acting.inference import Inference
from tfagents_lite.acting.players import AgentPlayer, as_player, inference_of
from tfagents_lite.analysis.exported import Exported
from tfagents_lite.core import spaces
from tfagents_lite.core.columns import Column, decode, fold_name, spelling
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import View
from tfagents_lite.logs.arrays import chunks, count_rows, pick_rows
from tfagents_lite.logs.log import Log

_CHUNK, _LIST_CHUNK_BYTES = 65_536, 2**20


def own_spaces(policy: Any) -> EnvSpaces | None:
    """Of an agent or an export."""
    if inference := inference_of(policy, "estimate_value"):
        return inference.policy.env_spaces
    return policy.env_spaces if isinstance(policy, Exported) else None


class Candidate:
    """An agent's greedy policy, an export's, "random", "logged", or a function of one row.

    Args:
        env_spaces: that the log's rows have been brought into.

    Attributes:
        unknown_labels: for each column of the state, a label of the log that the policy takes no row with.
    """

    def __init__(self, policy: Any, log: Log, env_spaces: EnvSpaces, seed: int, name: str = "policy") -> None:
        self.is_random, self.is_logged = (isinstance(policy, str) and policy == x for x in ("random", "logged"))
        # With a second word, since `default_rng(seed)` could repeat the very draws that made the log.
        self._generator = np.random.default_rng([seed, 2**31])
        self._spaces, self._columns, self._log = env_spaces, log.columns, log
        self._rule, self._inference = policy, inference_of(policy, "estimate_value")
        self.unknown_labels: dict[str, Any] = {}
        if inference := self._inference:
            if inference.policy.state_size:
                raise ValueError("estimate_value judges a policy of the present row alone, and this agent has state.")
            if not (self._columns and inference.columns):
                inference.policy.env_spaces.check_matches(self._spaces, "The log")
            self._player: Any = AgentPlayer(inference, deterministic=True)
            if inference.policy.env_spaces.lists:
                self._player = as_player(policy, self._spaces, name)
        elif isinstance(policy, Exported):
            policy.check_takes(self._spaces, self._columns)
        elif not self.is_logged:
            self._player = as_player(policy, self._spaces, name)
        boxes = [leaf.space for leaf in spaces.leaves(self._spaces.action) if isinstance(leaf.space, Box)]
        if self.is_random and not all(box.is_bounded() for box in boxes):
            raise ValueError(f'"random" needs actions with bounds, not {log.action_space}.')

    def act(self, observations: Nest, masks: Nest = ()) -> tuple[Nest, np.ndarray]:
        """The actions, brought into the log's space; and which of them were in it already, and legal."""
        return self.ask(observations, masks)[:2]

    def ask(self, observations: Nest, masks: Nest = ()) -> tuple[Nest, np.ndarray, np.ndarray]:
        """As `act`, with the answers as they were, `[N, size]`. "logged" answers only for the log's own rows."""
        if self.is_logged:
            return self._inside(self._log.in_space("actions", self._spaces), masks, len(self._log))
        count = count_rows(observations)
        pieces = [slice(first, first + _CHUNK) for first in range(0, count, _CHUNK)]
        if self._spaces.lists:  # Scores are as wide as the longest list, so a piece also has at most 1,024 rows.
            pieces = list(chunks(observations, np.arange(count), _LIST_CHUNK_BYTES, _LIST_CHUNK_BYTES // 1024))
        batches = (pick_rows((observations, masks), piece) for piece in pieces)
        results = [self._inside(self._choose(rows, legal), legal, count_rows(rows)) for rows, legal in batches]
        return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)

    def _inside(self, chosen: Nest, masks: Nest, count: int) -> tuple[Nest, np.ndarray, np.ndarray]:
        known, asked = np.ones(count, bool), []

        def inside(leaf: spaces.Leaf) -> np.ndarray:
            values, (low, high) = np.asarray(leaf.pick(chosen)), spaces.value_range(leaf.space)
            if values.dtype.kind not in "biuf" or values.size != known.size * low.size or not np.isfinite(values).all():
                raise ValueError(f"The policy must give a finite {leaf.name('action')} like those in {leaf.space}.")
            values = values.reshape(-1, *leaf.space.shape)
            values = values if leaf.space.dtype.kind == "f" else np.rint(values)
            asked.append(values.reshape(count, -1))
            clipped = np.clip(values, low, high)
            known[...] &= np.isclose(clipped, values, 1e-5, 0).reshape(len(known), -1).all(axis=1)
            return clipped.astype(leaf.space.dtype)

        actions = spaces.map_leaves(inside, self._spaces.action)
        if isinstance(masks, np.ndarray):
            known &= spaces.are_legal(self._spaces.action, actions, masks)
        return actions, known, np.hstack(asked, dtype=np.float64)

    def _choose(self, observations: Nest, masks: Nest) -> Nest:
        if self._inference:
            return self._of_agent(self._inference, observations, masks)
        if isinstance(self._rule, Exported):
            return self._of_export(self._rule, observations, masks)
        if self.is_random:
            return self._play(observations, masks)
        return self._of_function(observations)

    def _play(self, observations: Nest, masks: Nest) -> Nest:
        nothing = np.zeros(count_rows(observations), np.float32)
        return self._player.act(View(observations, masks), nothing, nothing, self._generator)[0]

    def _of_agent(self, inference: Inference, observations: Nest, masks: Nest) -> Nest:
        ours, theirs = self._columns, inference.columns
        needs_mask = inference.policy.mask_size and not self._spaces.mask_in_observation
        if needs_mask and isinstance(masks, tuple):
            raise ValueError(
                "This agent takes action masks, but the log has none: pass action_masks=... to from_arrays."
            )
        if inference.policy.env_spaces.lists:  # They are packed, and so checked already.
            return self._play(observations, masks)

        def act(states: Nest) -> Nest:
            return inference.act(inference.read(states, masks if needs_mask else None)[0], True)[0]

        if not (ours and theirs and ours != theirs):
            return act(observations)
        states, refused = self._in_columns(theirs.state, observations)
        return self._from_cells(theirs.decode_actions(act(states)), refused)

    def _of_export(self, export: Exported, observations: Nest, masks: Nest) -> Nest:
        if not export.state:
            return export.act(observations, masks, self._spaces)
        states, refused = self._in_columns(export.state, observations)
        return self._from_cells(export.answer(decode(export.state, states), masks), refused)

    def _in_columns(self, theirs: list[Column], observations: Nest) -> tuple[Nest, np.ndarray]:
        """The states as another table numbers them; and the rows with a label that it lacks, which get its first."""
        assert self._columns
        cells, refused = decode(self._columns.state, observations), np.zeros(count_rows(observations), bool)
        states = {column.name: column.encode(cells, strict=False) for column in theirs}
        for column in theirs:
            if column.labels and (unknown := states[column.name] < 0).any():
                name = next(x for x in cells if fold_name(x) == fold_name(column.name))
                self.unknown_labels[name] = cells[name][unknown].tolist()[0]
                states[column.name], refused = np.maximum(states[column.name], 0), refused | unknown
        return states, refused

    def _of_function(self, observations: Nest) -> Nest:
        """Unlike in an env, an answer outside the space is no error: the log just cannot say what it earns."""
        if not self._columns:
            answers = list(map(self._rule, spaces.rows(self._spaces.observation, observations)))
            return spaces.map_leaves(lambda leaf: np.array([leaf.pick(x) for x in answers]), self._spaces.action)
        cells = decode(self._columns.state, observations)
        values = zip(*(column.tolist() for column in cells.values()), strict=True)
        answers = [self._rule(dict(zip(cells, row, strict=True))) for row in values]
        names = [member for column in self._columns.action for member in column.members]
        if not all(set(names) <= set(x.keys()) if hasattr(x, "keys") else len(names) == 1 for x in answers):
            raise ValueError(f"The policy must give a dict with {names}, not {answers[0]!r}.")
        by_name = {name: [x[name] if hasattr(x, "keys") else x for x in answers] for name in names}
        return self._from_cells({name: np.ravel(column) for name, column in by_name.items()})

    def _from_cells(self, cells: dict[str, np.ndarray], refused: np.ndarray | bool = False) -> Nest:
        """What is no action of the log lies below its range: each label at a place of its own, to tell them apart."""
        assert self._columns
        by_name = {}
        for column in self._columns.action:
            values = column.encode(cells, strict=False)
            if column.labels and (unknown := values < 0).any():
                labels = next(x for name, x in cells.items() if fold_name(name) == fold_name(column.name))[unknown]
                values[unknown] = [-2 - zlib.crc32(spelling(label).encode()) for label in labels]
            below = -1 if column.labels else column.low - abs(column.low) - 1
            by_name[column.name] = np.where(refused, below, np.rint(values) if column.whole else values)
        return self._columns.pack_actions(by_name)
