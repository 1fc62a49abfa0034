"""A policy on NumPy arrays: what `predict`, `estimates`, `actor` and `evaluate` call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks, spaces
from tfagents_lite.compiling import private
from tfagents_lite.envs.reading import unusable_rows
from tfagents_lite.masks import allows_an_action, flat_mask
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.trajectory import Nest, PolicyInput


class Inference:
    """Traces the policy step once for each use, for any batch size."""

    def __init__(self, policy: Policy, seed: int, run_eagerly: bool = False) -> None:
        self.policy, self._run_eagerly = policy, run_eagerly
        self.generator = np.random.default_rng(seed)
        self._leaves = spaces.leaves(policy.env_spaces.observation)
        self._mask_parts = spaces.mask_parts(policy.env_spaces.action)
        self._functions: dict[tuple[bool, bool], Callable[..., Any]] = {}

    def act(
        self, inputs: PolicyInput, deterministic: bool, generator: np.random.Generator | None = None
    ) -> tuple[Nest, Nest]:
        """The actions and next states for a batch."""
        shape = (len(inputs.reward), self.policy.noise_size)
        noise = () if deterministic else (generator or self.generator).random(shape, np.float32)
        return self._function(deterministic, False)(inputs, noise)

    def estimate(self, inputs: PolicyInput) -> dict[str, np.ndarray]:
        return self._function(True, True)(inputs, ())

    def first_inputs(self, observation: Nest, action_mask: Nest) -> PolicyInput:
        """The inputs of a batch at the start of its episodes."""
        count = len(self._leaves[0].pick(observation))
        state = np.zeros((count, self.policy.state_size), np.float32) if self.policy.state_size else ()
        return PolicyInput(observation, action_mask, state, np.zeros(count, np.float32), np.zeros(count, np.int32))

    def read(self, observation: Any, action_mask: Any, needs_mask: bool = True) -> tuple[PolicyInput, bool]:
        """Checks what a user passed. Returns it as a batch, and whether it was a single observation."""
        arrays = [self._read_leaf(leaf, observation) for leaf in self._leaves]
        batches = {x.shape[: x.ndim - len(leaf.space.shape)] for x, leaf in zip(arrays, self._leaves, strict=True)}
        if len(batches) > 1:
            raise ValueError(f"The parts of the observation have different batch shapes: {sorted(batches)}.")
        single = batches == {()}
        batch = spaces.pack(self.policy.env_spaces.observation, [x[None] for x in arrays] if single else arrays)
        if action_mask is None and self.policy.mask_size and self.policy.env_spaces.mask_in_observation:
            action_mask = observation[spaces.MASK_KEY]
        mask = self._read_mask(action_mask, 1 if single else len(arrays[0]), needs_mask)
        return self.first_inputs(batch, mask), single

    def _read_leaf(self, leaf: spaces.Leaf, observation: Any) -> np.ndarray:
        shape = leaf.space.shape
        try:
            given = np.asarray(leaf.pick(observation))
        except (KeyError, IndexError, TypeError, ValueError):
            given = np.asarray(None)
        if given.dtype.kind not in "biuf":
            from_reset = isinstance(observation, tuple) and isinstance(observation[-1], dict)
            hint = " Unpack `observation, info = env.reset()`." if from_reset else ""
            if leaf.path and isinstance(observation, list):
                hint = " A batch has the structure of one observation, with a leading axis on each array."
            raise ValueError(f"{leaf.name('observation')} is missing, or is not numbers that fit {leaf.space}.{hint}")
        if given.shape != shape and given.shape[1:] != shape:
            raise ValueError(
                f"{leaf.name('observation')} has shape {given.shape}, but must have {shape}, "
                "with or without a leading batch axis."
            )
        with np.errstate(invalid="ignore", over="ignore"):
            array = given.astype(leaf.space.dtype, copy=False)
        changed = array is not given and array.dtype.kind != "f" and not np.array_equal(array, given)
        if changed or unusable_rows(leaf.space, array[None] if array.shape == shape else array) is not None:
            raise ValueError(f"{leaf.name('observation')} holds a value that is not finite or not in {leaf.space}.")
        return array

    def _read_mask(self, mask: Any, count: int, needed: bool) -> Nest:
        size = self.policy.mask_size
        if not size:
            if mask is not None:
                raise ValueError("This agent was made without action_mask=True, so it cannot take a mask.")
            return ()
        if mask is None:
            if needed:
                raise ValueError("This agent was made with action_mask=True, so it needs action_mask=... here.")
            return np.ones((count, size), bool)
        flat = flat_mask(mask)
        if flat.size not in (size, count * size):
            raise ValueError(f"action_mask must have {size} entries for each observation, but has {flat.size} in all.")
        masks = np.broadcast_to(flat.reshape(-1, size), (count, size))
        if not allows_an_action(masks, self._mask_parts).all():
            raise ValueError("action_mask allows no action: at least one entry must be true.")
        return masks

    def _function(self, deterministic: bool, estimates: bool) -> Callable[..., Any]:
        if (deterministic, estimates) not in self._functions:
            noise = () if deterministic else tf.TensorSpec([None, self.policy.noise_size])
            pick = (lambda x: x.estimates) if estimates else (lambda x: (x.action, x.state))
            self._functions[deterministic, estimates] = self._trace((self.policy.input_specs(), noise), pick)
        return self._functions[deterministic, estimates]

    def _trace(self, specs: Nest, pick: Callable[[Decision], Nest]) -> Callable[..., Any]:
        policy = self.policy

        def passed(inputs: PolicyInput, noise: Nest) -> Nest:
            """Each tensor that goes in costs as much as a layer. As in an export, acting does not see the time."""
            return inputs._replace(reward=inputs.reward if policy.uses_reward else (), elapsed=()), noise

        specs = passed(*specs)
        flat_specs = tf.nest.flatten(specs)

        def step(*tensors: tf.Tensor) -> Nest:
            inputs, noise = tf.nest.pack_sequence_as(specs, tensors)
            zero = tf.zeros(tf.shape(tensors[0])[:1], tf.int32)
            reward = inputs.reward if policy.uses_reward else tf.cast(zero, tf.float32)
            return pick(
                policy.step(inputs._replace(reward=reward, elapsed=zero), noise if tf.is_tensor(noise) else None)
            )

        function: Any = (
            step if self._run_eagerly else tf.function(step, autograph=False).get_concrete_function(*flat_specs)
        )

        def call(*arguments: Nest) -> Nest:
            tensors = [tf.constant(array) for array in tf.nest.flatten(passed(*arguments))]
            if self._run_eagerly:
                return _to_numpy(function(*tensors))
            # The inputs are already checked, and TensorFlow's own checks cost more than a small policy.
            return _to_numpy(private.call_unchecked(function, tensors))

        return call


def _to_numpy(nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: _to_numpy(value) for key, value in nest.items()}
    return tuple(map(_to_numpy, nest)) if isinstance(nest, tuple) else nest.numpy()


def first_action(space: Any, actions: Nest) -> Nest:
    """The first of a batch of actions, as `env.step` takes it."""
    return spaces.map_leaves(lambda leaf: spaces.row(leaf, actions, 0), space)


class Actor:
    """Plays one episode at a time, and holds the policy's memory."""

    def __init__(self, inference: Inference, deterministic: bool) -> None:
        self._inference, self._deterministic = inference, checks.flag("deterministic", deterministic)
        self._state: Nest = None

    def reset(self) -> None:
        """Starts a new episode."""
        self._state = None

    def __call__(self, observation: Any, reward: float = 0.0, action_mask: Any = None) -> Any:
        """The action for one observation. `reward` is what the previous action earned."""
        inputs, single = self._inference.read(observation, action_mask)
        if not single:
            raise ValueError("An actor plays one episode, so it takes one observation, not a batch.")
        if self._state is not None:
            earned = np.array(reward, np.float32).reshape(1)
            if not np.isfinite(earned[0]):
                raise ValueError(f"reward must be finite, not {reward!r}.")
            inputs = inputs._replace(state=self._state, reward=earned)
        actions, self._state = self._inference.act(inputs, self._deterministic)
        return first_action(self._inference.policy.env_spaces.action, actions)
