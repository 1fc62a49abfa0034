"""The policy that is to be judged, as something that acts on a log's observations."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tfagents_lite.acting.inference import Inference
from tfagents_lite.acting.players import AgentPlayer, as_player, inference_of
from tfagents_lite.analysis.exported import Exported
from tfagents_lite.analysis.table_rows import TableRows
from tfagents_lite.core import spaces
from tfagents_lite.core.catalogue import packed
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, concatenate
from tfagents_lite.envs.batch import View
from tfagents_lite.logs.arrays import chunks, count_rows, pick_rows
from tfagents_lite.logs.log import Log

_CHUNK, _LIST_CHUNK_BYTES = 65_536, 2**20


def own_spaces(policy: Any, log: Log) -> EnvSpaces | None:
    """Of an agent or an export that sees the log's arrays as they are. A table's rows are put in its own columns."""
    inference = inference_of(policy, "estimate_value")
    if not inference and not isinstance(policy, Exported):
        return None
    if policy.columns and policy.columns.catalogue and not log.catalogue:
        raise ValueError("This policy chooses from a catalogue, so the log needs one: read it with catalogue=...")
    if policy.columns and log.columns:
        return None
    return inference.policy.env_spaces if inference else policy.env_spaces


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
        own = own_spaces(policy, log)
        if inference := self._inference:
            if inference.policy.state_size:
                raise ValueError("estimate_value judges a policy of the present row alone, and this agent has state.")
            self._player: Any = AgentPlayer(inference, deterministic=True)
            if own:
                own.check_matches(self._spaces, "The log")
            if own and own.lists:  # It also checks the items' dtypes.
                self._player = as_player(policy, self._spaces, name)
        elif isinstance(policy, Exported):
            if own and policy.columns:
                raise ValueError(f"{policy.path} takes the columns of a table, and this log is plain arrays.")
            if own:
                own.check_matches(self._spaces, "The log", f"{policy.path} was built for")
        elif not self.is_logged:
            self._player = as_player(policy, self._spaces, name)
        boxes = [leaf.space for leaf in spaces.leaves(self._spaces.action) if isinstance(leaf.space, Box)]
        if self.is_random and not all(box.is_bounded() for box in boxes):
            raise ValueError(f'"random" needs actions with bounds, not {log.action_space}.')

    def act(self, observations: Nest, masks: Nest = ()) -> tuple[Nest, np.ndarray]:
        """The actions, brought into the log's space; and which of them were in it already, and legal."""
        return self.ask(observations, masks)[:2]

    def ask(self, observations: Nest, masks: Nest = ()) -> tuple[Nest, np.ndarray, np.ndarray]:
        """As `act`, with the answers as they were, `[N, size]`. "logged" and a catalogue need the log's own rows."""
        if self.is_logged:
            return self._inside(self._log.in_space("actions", self._spaces), masks, len(self._log))
        count = count_rows(observations)
        pieces = [slice(first, first + _CHUNK) for first in range(0, count, _CHUNK)]
        if self._spaces.lists:  # Scores are as wide as the longest list, so a piece also has at most 1,024 rows.
            pieces = list(chunks(observations, np.arange(count), _LIST_CHUNK_BYTES, _LIST_CHUNK_BYTES // 1024))
        offers, results = self._log.batch("offers"), []
        for piece in pieces:
            rows, legal = pick_rows((observations, masks), piece)
            chosen = self._choose(rows, legal, None if offers is None else offers[piece])
            results.append(self._inside(chosen, legal, count_rows(rows)))
        return concatenate(results)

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

    def _choose(self, observations: Nest, masks: Nest, offers: Any) -> Nest:
        """Unlike in an env, an answer outside the space is no error: the log just cannot say what it earns."""
        ours, rule = self._columns, self._rule
        if self.is_random:
            return self._play(observations, masks)
        if not self._inference and not isinstance(rule, Exported):
            if ours:
                return TableRows(ours, observations, offers).ask(rule)
            answers = list(map(rule, spaces.rows(self._spaces.observation, observations)))
            return spaces.map_leaves(lambda leaf: np.array([leaf.pick(x) for x in answers]), self._spaces.action)
        if ours and rule.columns:
            return self._of_table(rule.columns, TableRows(ours, observations, offers), masks)
        if self._inference:
            return self._of_agent(self._inference, observations, masks)
        return rule.act(observations, masks, self._spaces)

    def _play(self, observations: Nest, masks: Nest) -> Nest:
        nothing = np.zeros(count_rows(observations), np.float32)
        return self._player.act(View(observations, masks), nothing, nothing, self._generator)[0]

    def _of_agent(self, inference: Inference, observations: Nest, masks: Nest) -> Nest:
        needs_mask = inference.policy.mask_size and not self._spaces.mask_in_observation
        if needs_mask and isinstance(masks, tuple):
            raise ValueError(
                "This agent takes action masks, but the log has none: pass action_masks=... to from_arrays."
            )
        if inference.policy.env_spaces.lists:  # They are packed, and so checked already.
            return self._play(observations, masks)
        return inference.act(inference.read(observations, masks if needs_mask else None)[0], True)[0]

    def _of_table(self, theirs: Columns, rows: TableRows, masks: Nest) -> Nest:
        """For an agent or an export that learnt from a table."""
        inference, states = self._inference, rows.states_in(theirs.state)
        self.unknown_labels |= rows.unknown_labels
        if theirs.catalogue:
            offers = rows.offers_in(theirs.catalogue)
            if inference:
                return rows.picks_of(self._of_agent(inference, states | {theirs.catalogue.name: packed(offers)}, masks))
            return rows.picks_of(self._rule.pick(states, offers))
        if isinstance(masks, np.ndarray):
            masks = rows.columns.masks_in(theirs, masks)
        if inference:
            return rows.actions_of(theirs.decode_actions(self._of_agent(inference, states, masks)))
        return rows.actions_of(self._rule.answer(states, masks))
