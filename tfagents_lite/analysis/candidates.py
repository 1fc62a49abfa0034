"""The policy that is to be judged, as something that acts on a log's observations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite import spaces
from tfagents_lite.agents.agent import Agent
from tfagents_lite.distributions import ActionCodec, ActionDistribution
from tfagents_lite.logs.columns import decode
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_arrays import count_rows, pick_rows
from tfagents_lite.trajectory import Nest

_CHUNK = 65_536


class Candidate:
    """An agent's greedy policy, "random", or a function of one row."""

    def __init__(self, policy: Any, log: Log, seed: int) -> None:
        # With a second word, since `default_rng(seed)` could repeat the very draws that made the log.
        self.is_random, self._generator = isinstance(policy, str), np.random.default_rng([seed, 2**31])
        self._spaces, self._columns = spaces.EnvSpaces(log.observation_space, log.action_space), log.columns
        self._policy, self._codec = policy, ActionCodec(self._spaces.action)
        if isinstance(policy, Agent):
            inference = policy.inference("estimate_value")
            if inference.policy.state_size:
                raise ValueError("estimate_value judges a policy of the present row alone, and this agent has state.")
            if not (self._columns and policy.columns):
                inference.policy.env_spaces.check_matches(self._spaces, "The log")
            self._choose: Callable[[Nest, Nest], Nest] = self._of_agent
        elif self.is_random and policy == "random":
            if not all(x.space.is_bounded() for x in spaces.leaves(log.action_space) if isinstance(x.space, Box)):
                raise ValueError(f'"random" needs actions with bounds, not {log.action_space}.')
            self._choose = self._at_random
        elif callable(policy):
            self._choose = self._of_function
        else:
            raise TypeError(
                f'policy must be an agent, "random", or a function from a row to an action, not {policy!r}.'
            )

    def act(self, observations: Nest, masks: Nest = ()) -> tuple[Nest, np.ndarray]:
        """The actions, brought into the log's space; and which of them were in it already, and legal."""
        chunks = [slice(first, first + _CHUNK) for first in range(0, count_rows(observations), _CHUNK)]
        results = [self._act(*pick_rows((observations, masks), chunk)) for chunk in chunks]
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

    def _at_random(self, observations: Nest, masks: Nest) -> Nest:
        scores = tf.constant(self._generator.uniform(-1, 1, (count_rows(observations), self._codec.width)), tf.float32)
        masks = masks if isinstance(masks, tuple) else tf.constant(masks)
        choices = ActionDistribution(self._codec, scores, tf.zeros([self._codec.continuous_size]), masks)
        return self._codec.to_env(choices.choose(None))

    def _of_agent(self, observations: Nest, masks: Nest) -> Nest:
        agent, ours, theirs = self._policy, self._columns, self._policy.columns
        needs_mask = agent.settings.action_mask and not self._spaces.mask_in_observation
        if needs_mask and isinstance(masks, tuple):
            raise ValueError(
                "This agent takes action masks, but the log has none: pass action_masks=... to from_arrays."
            )
        if translates := ours and theirs and ours != theirs:
            observations = theirs.encode_states(decode(ours.state, observations))  # type: ignore[union-attr]
        inference = agent.inference("estimate_value")
        actions, _ = inference.act(inference.read(observations, masks if needs_mask else None)[0], True)
        return self._from_cells(theirs.decode_actions(actions)) if translates else actions

    def _of_function(self, observations: Nest, masks: Nest) -> Nest:
        if not self._columns:
            space, count = self._spaces.observation, count_rows(observations)
            rows = (spaces.map_leaves(lambda x, i=i: spaces.row(x, observations, i), space) for i in range(count))  # type: ignore[misc]
            answers = list(map(self._policy, rows))
            return spaces.map_leaves(lambda leaf: np.array([leaf.pick(x) for x in answers]), self._spaces.action)
        cells = decode(self._columns.state, observations)
        values = zip(*(column.tolist() for column in cells.values()), strict=True)
        answers = [self._policy(dict(zip(cells, row, strict=True))) for row in values]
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
