"""The policy that is to be judged, as something that acts on a log's observations."""

from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite.acting.inference import Inference
from tfagents_lite.acting.players import AgentPlayer, as_player, inference_of
from tfagents_lite.core import spaces
from tfagents_lite.core.columns import decode
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import View
from tfagents_lite.logs.arrays import chunks, count_rows, pick_rows
from tfagents_lite.logs.log import Log

_CHUNK, _LIST_CHUNK_BYTES = 65_536, 2**20


class Candidate:
    """An agent's greedy policy, "random", or a function of one row.

    Args:
        with_lists: for a log with lists or candidates, the spaces that its rows have been brought into.
    """

    def __init__(self, policy: Any, log: Log, seed: int, with_lists: EnvSpaces | None = None) -> None:
        # With a second word, since `default_rng(seed)` could repeat the very draws that made the log.
        self.is_random, self._generator = isinstance(policy, str), np.random.default_rng([seed, 2**31])
        self._spaces, self._columns = (
            with_lists or EnvSpaces(log.observation_space, log.action_space),
            log.columns,
        )
        self._rule, self._inference = policy, inference_of(policy, "estimate_value")
        if inference := self._inference:
            if inference.policy.state_size:
                raise ValueError("estimate_value judges a policy of the present row alone, and this agent has state.")
            if not (self._columns and inference.columns):
                inference.policy.env_spaces.check_matches(self._spaces, "The log")
            self._player: Any = AgentPlayer(inference, deterministic=True)
        else:
            self._player = as_player(policy, self._spaces, "policy")
        boxes = [leaf.space for leaf in spaces.leaves(self._spaces.action) if isinstance(leaf.space, Box)]
        if self.is_random and not all(box.is_bounded() for box in boxes):
            raise ValueError(f'"random" needs actions with bounds, not {log.action_space}.')

    def act(self, observations: Nest, masks: Nest = ()) -> tuple[Nest, np.ndarray]:
        """The actions, brought into the log's space; and which of them were in it already, and legal."""
        count = count_rows(observations)
        pieces = [slice(first, first + _CHUNK) for first in range(0, count, _CHUNK)]
        if self._spaces.lists:  # Scores are as wide as the longest list, so a piece also has at most 1,024 rows.
            pieces = list(chunks(observations, np.arange(count), _LIST_CHUNK_BYTES, _LIST_CHUNK_BYTES // 1024))
        results = [self._act(*pick_rows((observations, masks), piece)) for piece in pieces]
        return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)

    def _act(self, observations: Nest, masks: Nest) -> tuple[Nest, np.ndarray]:
        chosen, known = self._choose(observations, masks), np.ones(count_rows(observations), bool)

        def inside(leaf: spaces.Leaf) -> np.ndarray:
            values, (low, high) = np.asarray(leaf.pick(chosen)), spaces.value_range(leaf.space)
            if values.dtype.kind not in "biuf" or values.size != known.size * low.size or not np.isfinite(values).all():
                raise ValueError(f"The policy must give a finite {leaf.name('action')} like those in {leaf.space}.")
            values = values.reshape(-1, *leaf.space.shape)
            values = values if leaf.space.dtype.kind == "f" else np.rint(values)
            clipped = np.clip(values, low, high)
            known[...] &= np.isclose(clipped, values, 1e-5, 0).reshape(len(known), -1).all(axis=1)
            return clipped.astype(leaf.space.dtype)

        actions = spaces.map_leaves(inside, self._spaces.action)
        if isinstance(masks, np.ndarray):
            known &= spaces.are_legal(self._spaces.action, actions, masks)
        return actions, known

    def _choose(self, observations: Nest, masks: Nest) -> Nest:
        if self._inference:
            return self._of_agent(self._inference, observations, masks)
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
        if self._spaces.lists:  # They are packed, and so checked already.
            return self._play(observations, masks)
        if ours and theirs and ours != theirs:
            observations = theirs.encode_states(decode(ours.state, observations))
        actions, _ = inference.act(inference.read(observations, masks if needs_mask else None)[0], True)
        return self._from_cells(theirs.decode_actions(actions)) if ours and theirs and ours != theirs else actions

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

    def _from_cells(self, cells: dict[str, np.ndarray]) -> Nest:
        assert self._columns
        by_name = {column.name: column.encode(cells, strict=False) for column in self._columns.action}
        whole = {x.name: np.rint(by_name[x.name]) for x in self._columns.action if x.whole}
        return self._columns.pack_actions(by_name | whole)
