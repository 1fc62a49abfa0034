"""A policy on NumPy arrays. All acting outside a rollout goes through here."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling.executor import executor_for
from tfagents_lite.core import nests, spaces
from tfagents_lite.core.catalogue import Offer
from tfagents_lite.core.column import is_frame
from tfagents_lite.core.columns import NO_CATALOGUE, Columns
from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.core.ever_legal import EverLegal
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.models.policy import Policy
from tfagents_lite.reading.reader import AnyLengthReader, ArgumentReader
from tfagents_lite.system import private

_MOST_SCORES = 2**16
"""Rows times items in one call of the policy, which holds several vectors for each."""

Weights = Sequence[tf.Tensor]
"""A copy of a policy's weights, which no update changes or locks."""


class Inference:
    """Traces the policy step once for each use, for any batch size.

    Args:
        columns: of the table that the agent learnt from. Users then give rows, and get rows back.
        ever_legal: of the agent's training, to check masks against.
    """

    def __init__(
        self,
        policy: Policy,
        seed: int = 0,
        run_eagerly: bool = False,
        columns: Columns | None = None,
        ever_legal: EverLegal | None = None,
    ) -> None:
        self.ever_legal = ever_legal if ever_legal and ever_legal.size else None
        self.policy, self.columns, self._run_eagerly = policy, columns, run_eagerly
        self.generator = np.random.default_rng(seed)
        reader_type = AnyLengthReader if policy.env_spaces.lists else ArgumentReader
        self.reader = reader_type(policy.env_spaces, bool(policy.mask_size))
        self._functions: dict[tuple[bool, bool, bool], Callable[..., Any]] = {}

    def read(
        self, observation: Any, action_mask: Any, needs_mask: bool = True, only_one: bool = False
    ) -> tuple[PolicyInput, bool]:
        """Checks what a user passed. Returns it as a batch, and whether it was a single observation."""
        arrays, single = self.reader.observations(observation, only_one)
        masks, count = self.reader.masks_with(observation, arrays, action_mask, needs_mask), len(arrays[0])
        if self.ever_legal and (action_mask is not None or not self.reader.asks_for_masks):
            self.ever_legal.check(masks)
        state = np.zeros((count, self.policy.state_size), np.float32) if self.policy.state_size else ()
        reward, elapsed = np.zeros(count, np.float32), np.zeros(count, np.int32)
        return PolicyInput(self.reader.observation(arrays), masks, state, reward, elapsed), single

    def observe(self, given: Any, catalogue: Any = None) -> tuple[Nest, list[Offer] | None]:
        """The observation, for `read` or the reader; and with a catalogue what each row offers, for `answer`.

        With columns, `given` is a dict, a Series, a DataFrame or a list of dicts. Otherwise it is the observation.
        """
        if self.columns:
            return self.columns.observe(given, catalogue)
        if catalogue is not None:
            raise ValueError(NO_CATALOGUE)
        return given, None

    def predict(self, given: Any, deterministic: bool, action_mask: Any, catalogue: Any) -> Any:
        observation, offers = self.observe(given, catalogue)
        batches = (self.read(piece, action_mask) for piece in _pieces(observation, offers))
        actions, singles = zip(*((self.act(x, deterministic)[0], single) for x, single in batches), strict=True)
        return self.answer(np.concatenate(actions) if len(actions) > 1 else actions[0], given, singles[0], offers)

    def estimates(self, given: Any, action_mask: Any, catalogue: Any) -> dict[str, np.ndarray]:
        batches = (
            self.read(piece, action_mask, needs_mask=False) for piece in _pieces(*self.observe(given, catalogue))
        )
        parts, singles = zip(*((self.estimate(inputs), single) for inputs, single in batches), strict=True)
        if len(parts) > 1:
            return {name: _joined([x[name] for x in parts], ILLEGAL if name == "q_values" else 0) for name in parts[0]}
        return {name: value[0, ...] if singles[0] else value for name, value in parts[0].items()}

    def answer(self, actions: Nest, given: Any, single: bool, offers: Sequence[Offer] | None = None) -> Any:
        """A batch of actions in the form that suits the observations as they were `given`."""
        if self.columns is None and single:
            return spaces.map_leaves(lambda leaf: spaces.row(leaf, actions, 0), self.policy.env_spaces.action)
        if self.columns is None:
            return actions
        cells = self.columns.decode_actions(actions, offers)
        if is_frame(given):
            return given[[]].assign(**cells)
        if not single and not isinstance(given, list):
            return cells
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*(x.tolist() for x in cells.values()), strict=True)]
        return rows[0] if single else rows

    def act(
        self, inputs: PolicyInput, deterministic: bool, generator: Any = None, weights: Weights = ()
    ) -> tuple[Nest, Nest]:
        """The actions and next states for a batch: with the policy's own weights, or with a copy."""
        shape = (len(inputs.reward), self.policy.noise_size)
        noise = () if deterministic else (generator or self.generator).random(shape, np.float32)
        return self._function(deterministic, False, bool(weights))((self._needed(self._packed(inputs)), noise), weights)

    def estimate(self, inputs: PolicyInput) -> dict[str, np.ndarray]:
        return self._function(True, True, False)((self._needed(self._packed(inputs)), ()))

    @functools.cached_property
    def copy_weights(self) -> Callable[[], Weights]:
        variables = self._variables()
        return tf.function(lambda: [tf.identity(x.value) for x in variables]).get_concrete_function()

    def trace(self, step: Callable[..., Nest], specs: tuple[Nest, ...], on_copies: bool) -> Callable[..., Nest]:
        """`step` as a function from NumPy arguments like `specs`, and `on_copies` from `Weights` too, to NumPy."""
        variables = self._variables() if on_copies else []
        all_specs = specs, [tf.TensorSpec(x.shape, x.dtype) for x in variables]
        executor: Any = executor_for(self.policy) if on_copies else nullcontext

        def flat_step(*tensors: tf.Tensor) -> Nest:
            arguments, weights = tf.nest.pack_sequence_as(all_specs, tensors)
            with keras.StatelessScope(list(zip(variables, weights, strict=True))) if on_copies else nullcontext():
                return step(*arguments)

        if self._run_eagerly:
            return lambda given, weights=(): _to_numpy(flat_step(*map(tf.constant, tf.nest.flatten(given)), *weights))
        with executor():
            function = tf.function(flat_step, autograph=False).get_concrete_function(*tf.nest.flatten(all_specs))

        def call(given: tuple[Nest, ...], weights: Weights = ()) -> Nest:
            # The inputs are already checked, and TensorFlow's own checks cost more than a small policy.
            with executor():
                outputs = private.call_unchecked(function, [*map(tf.constant, tf.nest.flatten(given)), *weights])
            return _to_numpy(outputs)

        return call

    def _variables(self) -> list[keras.Variable]:
        return list({id(x): x for x in self.policy.weights}.values())

    def _packed(self, inputs: PolicyInput) -> PolicyInput:
        """An env's own batch in the form that `read` gives, which has the same shapes at any length."""
        if not self.policy.env_spaces.lists:
            return inputs
        observation = inputs.observation
        for leaf in self.policy.env_spaces.lists:
            given = leaf.pick(observation)
            if not (isinstance(given, np.ndarray) and given.dtype == object):
                observation = nests.replaced(observation, leaf.path, leaf.pack_rows(observation))
        wanted = self.reader.env_spaces.observation
        return inputs._replace(observation=spaces.map_leaves(lambda leaf: leaf.pick(observation), wanted))

    def _input_specs(self) -> PolicyInput:
        specs = self.policy.input_specs()._replace(observation=spaces.tensor_specs(self.reader.env_spaces.observation))
        if self.policy.env_spaces.picks and self.policy.mask_size:
            return specs._replace(action_mask=tf.TensorSpec([None, None], tf.bool))
        return specs

    def _needed(self, inputs: PolicyInput) -> PolicyInput:
        """Each tensor that goes in costs as much as a layer. As in an export, acting does not see the time."""
        return inputs._replace(reward=inputs.reward if self.policy.uses_reward else (), elapsed=())

    def _function(self, deterministic: bool, estimates: bool, on_copies: bool) -> Callable[..., Any]:
        policy, use = self.policy, (deterministic, estimates, on_copies)

        def step(inputs: PolicyInput, noise: Nest) -> Nest:
            zero = tf.zeros(tf.shape(tf.nest.flatten(inputs.observation)[0])[:1], tf.int32)
            reward = inputs.reward if policy.uses_reward else tf.cast(zero, tf.float32)
            decision = policy.step(inputs._replace(reward=reward, elapsed=zero), None if deterministic else noise)
            return decision.estimates if estimates else (decision.action, decision.state)

        if use not in self._functions:
            noise = () if deterministic else tf.TensorSpec([None, policy.noise_size])
            self._functions[use] = self.trace(step, (self._needed(self._input_specs()), noise), on_copies)
        return self._functions[use]


def _pieces(observation: Nest, offers: Sequence[Offer] | None) -> Iterator[Nest]:
    """A small table and a small catalogue can make a batch that no memory holds."""
    rows = max(1, _MOST_SCORES // max(len(offer.ids) for offer in offers)) if offers else 0
    if not offers or len(offers) <= rows:
        yield observation
        return
    for first in range(0, len(offers), rows):
        yield tf.nest.map_structure(operator.itemgetter(slice(first, first + rows)), observation)


def _joined(parts: list[np.ndarray], padding: float) -> np.ndarray:
    """An estimate for each item is as wide as the longest list of its piece."""
    if parts[0].ndim == 1:
        return np.concatenate(parts)
    shape = (sum(map(len, parts)), max(part.shape[1] for part in parts), *parts[0].shape[2:])
    whole = np.full(shape, padding, parts[0].dtype)
    for span, part in zip(spaces.spans(map(len, parts)), parts, strict=True):
        whole[span, : part.shape[1]] = part
    return whole


def _to_numpy(nest: Nest) -> Nest:
    """`tf.nest.map_structure` would take as long as a small policy."""
    if isinstance(nest, dict):
        return {key: _to_numpy(value) for key, value in nest.items()}
    return tuple(map(_to_numpy, nest)) if isinstance(nest, tuple) else nest.numpy()


class Actor:
    """Plays one episode at a time, and holds the policy's memory."""

    def __init__(self, inference: Inference, deterministic: bool) -> None:
        self._inference, self._deterministic = inference, checks.flag("deterministic", deterministic)
        self._state: Nest = None

    def reset(self) -> None:
        """Starts a new episode."""
        self._state = None

    def __call__(self, observation: Any, reward: float = 0.0, action_mask: Any = None, *, catalogue: Any = None) -> Any:
        """The action for one observation. `reward` is what the previous action earned."""
        inference = self._inference
        seen, offers = inference.observe(observation, catalogue)
        inputs, _ = inference.read(seen, action_mask, only_one=True)
        if self._state is not None:
            protocol = inference.reader.protocol
            inputs = inputs._replace(state=self._state, reward=protocol.listed_rewards([protocol.reward(reward, None)]))
        actions, self._state = inference.act(inputs, self._deterministic)
        return inference.answer(actions, observation, True, offers)
