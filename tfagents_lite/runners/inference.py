"""A policy on NumPy arrays: what `predict`, `estimates`, `actor` and `evaluate` call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks, spaces
from tfagents_lite.compiling import private
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.reading.reader import ArgumentReader
from tfagents_lite.trajectory import Nest, PolicyInput


class Inference:
    """Traces the policy step once for each use, for any batch size."""

    def __init__(self, policy: Policy, seed: int, run_eagerly: bool = False) -> None:
        self.policy, self._run_eagerly = policy, run_eagerly
        self.generator = np.random.default_rng(seed)
        self.reader = ArgumentReader(policy.env_spaces, bool(policy.mask_size))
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
        count = len(self.reader.leaves[0].leaf.pick(observation))
        state = np.zeros((count, self.policy.state_size), np.float32) if self.policy.state_size else ()
        return PolicyInput(observation, action_mask, state, np.zeros(count, np.float32), np.zeros(count, np.int32))

    def read(
        self, observation: Any, action_mask: Any, needs_mask: bool = True, only_one: bool = False
    ) -> tuple[PolicyInput, bool]:
        """Checks what a user passed. Returns it as a batch, and whether it was a single observation."""
        arrays, single = self.reader.observations(observation, only_one)
        masks = self.reader.masks(arrays, action_mask, needs_mask)
        return self.first_inputs(self.reader.observation(arrays), masks), single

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
                return to_numpy(function(*tensors))
            # The inputs are already checked, and TensorFlow's own checks cost more than a small policy.
            return to_numpy(private.call_unchecked(function, tensors))

        return call


def to_numpy(nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: to_numpy(value) for key, value in nest.items()}
    return tuple(map(to_numpy, nest)) if isinstance(nest, tuple) else nest.numpy()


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
        inputs, _ = self._inference.read(observation, action_mask, only_one=True)
        if self._state is not None:
            protocol = self._inference.reader.protocol
            inputs = inputs._replace(state=self._state, reward=protocol.listed_rewards([protocol.reward(reward, None)]))
        actions, self._state = self._inference.act(inputs, self._deterministic)
        return first_action(self._inference.policy.env_spaces.action, actions)
