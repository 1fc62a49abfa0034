"""Sampling for a live system: wrappers that give each action an exact propensity, and each choice a floor."""

import math
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.core import spaces
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.distributions import ActionCodec
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, PolicyInput, select
from tfagents_lite.models.guided import Guided
from tfagents_lite.models.policy import Choice, Collector, Decision, Policy
from tfagents_lite.models.q_networks import QNetwork

DRAWS = 16
"""How many draws of its weights a policy with noisy layers acts on. Its head runs once more for each."""


def for_sampling(policy: Policy, min_probability: float | None) -> Policy:
    """The policy as `online` and an export sample from it. It shares the weights, and changes none."""
    if isinstance(policy, Guided):
        policy = policy.around(for_sampling(policy.policy, None))
    elif isinstance(policy, QNetwork) and policy.sigmas:
        policy = FixedDraws(policy)
    return Floor(policy, min_probability) if min_probability else policy


def within_modes(policy: Policy) -> Policy:
    """`WithinModes` for a policy that keeps to the actions of a log and has propensities. Any other stays as it is."""
    if not (policy.modes and policy.modes.applies.numpy()):
        return policy
    inputs, noise = policy.zero_inputs(1), tf.fill([1, policy.noise_size], 0.5)
    if policy.log_propensity_of(policy.step(inputs, noise), inputs, noise) is None:
        return policy
    return WithinModes(policy)


def check_floor(min_probability: Any, env_spaces: EnvSpaces, columns: Columns | None) -> float | None:
    """Refuses a floor that these actions cannot have. 0 is no floor."""
    if not (floor := checks.optional(checks.number(0, 1))("min_probability", min_probability)):
        return None
    action = env_spaces.action
    if ActionCodec(action).continuous_size:
        raise ValueError(f"min_probability is a floor for choices, and a Box has none: the actions are {action}.")
    bits = [2 for leaf in spaces.leaves(action) if not spaces.mask_size(leaf.space)]
    choices = max([part.stop - part.start for part in spaces.mask_parts(action)] + bits)
    if columns and columns.catalogue:  # Its action space has room for any catalogue that a request may bring.
        choices = len(columns.catalogue.items.ids)
    if floor * choices <= 1 + 1e-9:
        return floor
    most = int(1 / floor + 1e-9)
    if not env_spaces.picks or env_spaces.lists[-1].rows is not None or most < 2:
        raise ValueError(
            f"min_probability={floor:g} cannot hold for each of {choices:,} choices: it may be at most 1/{choices}."
        )
    warnings.warn(
        f"min_probability={floor:g} can hold for at most {most:,} candidates, and a list may have {choices:,}. "
        "Where more are legal, the pick is uniformly random.",
        stacklevel=3,
    )
    return floor


class _Sampler(Collector):
    """Samples in its own way, and leaves the greedy step to the policy."""

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        return self.policy.step(inputs, None) if noise is None else super().step(inputs, noise)


class FixedDraws(_Sampler):
    """Noisy layers that act on one of `DRAWS` fixed draws of their noise, picked at random.

    No formula gives an action's probability over all possible noise. Its probability under the one draw would call
    an action certain that another draw never takes. Over a fixed set it is a plain mean.
    """

    def __init__(self, network: QNetwork) -> None:
        super().__init__(network, extra_noise=1 - network.layer_noise_size)
        self._draws = np.random.default_rng(0).random((DRAWS, network.layer_noise_size), np.float32)

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: Any) -> Choice:
        return self.policy.choose(features, inputs, self._with_draw(noise, tf.cast(noise[:, 0] * DRAWS, tf.int32)))

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        def under(draw: tf.Tensor) -> tf.Tensor:
            drawn = self._with_draw(noise, tf.fill(tf.shape(noise)[:1], draw))
            return self.policy.log_propensity(features, inputs, drawn, sample)

        # One after the other, so that a large batch needs no more memory.
        logs = tf.map_fn(under, tf.range(DRAWS), fn_output_signature=tf.float32, parallel_iterations=1)
        return tf.reduce_logsumexp(logs, axis=0) - math.log(DRAWS)

    def _with_draw(self, noise: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.gather(self._draws, draws), noise[:, 1:]], axis=1)


class WithinModes(_Sampler):
    """Samples from within a log's modes. Sampling first and then replacing strays has no formula for its density."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, extra_noise=0)
        self.noise_size = self.codec.width + policy.modes.count

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: Any) -> Choice:
        choice, mixture = self._greedy_and_mixture(features, inputs)
        return choice._replace(sample=mixture.choose(noise))

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        return self._greedy_and_mixture(features, inputs)[1].log_propensity(sample)

    def _greedy_and_mixture(self, features: tf.Tensor, inputs: PolicyInput) -> tuple[Choice, Any]:
        policy = self.policy
        greedy, actor = Choice(*policy.choose(features, inputs, None)), policy.sampling_distribution(features, inputs)
        return greedy, policy.modes.around(features, inputs.action_mask, greedy.sample, actor)


class Floor(_Sampler):
    """Gives each legal choice at least the probability `floor`: in each part of an action, and at each pick.

    A policy with a `sampling_distribution` changes only where it is below the floor. Any other is mixed with just
    enough uniform actions to reach the floor by themselves.
    """

    def __init__(self, policy: Policy, floor: float) -> None:
        super().__init__(policy, extra_noise=1 + (policy.env_spaces.picks or policy.codec.width))
        self._floor = floor * (1 + 1e-5)  # So that rounding never gives a propensity below it.

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: Any) -> Choice:
        own, coin, uniform = self._split(noise)
        choice = Choice(*self.policy.choose(features, inputs, own))
        if distribution := self.sampling_distribution(features, inputs):
            return choice._replace(sample=distribution.choose(uniform))
        if self.env_spaces.picks > 1:
            raise ValueError("min_probability on a slate needs a policy that has a sampling_distribution.")
        sample = choice.sample
        if self.policy.modes:
            sample = self.policy.modes.keep(features, inputs.action_mask, sample)
        is_random = coin[:, 0] < self._random_share(inputs)
        return choice._replace(sample=select(is_random, self.random_actions(inputs, uniform), sample))

    def sampling_distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Any:
        distribution = self.policy.sampling_distribution(features, inputs)
        return distribution and distribution.with_floor(self._floor)

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        if distribution := self.sampling_distribution(features, inputs):
            return distribution.log_propensity(sample)
        if (own := self.policy.log_propensity(features, inputs, self._split(noise)[0], sample)) is None:
            return None
        share, random = self._random_share(inputs), self.uniform_distribution(inputs).log_propensity(sample)
        return tf.reduce_logsumexp([tf.math.log1p(-share) + tf.cast(own, tf.float32), tf.math.log(share) + random], 0)

    def _split(self, noise: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(noise, [self.policy.noise_size, 1, self.noise_size - self.policy.noise_size - 1], axis=1)

    def _random_share(self, inputs: PolicyInput) -> tf.Tensor:
        """`[N]`: the floor times the legal choices of the part that has the most."""
        chances = self.uniform_distribution(inputs).probabilities()
        return tf.minimum(self._floor / tf.reduce_min(tf.where(chances > 0, chances, 1.0), axis=1), 1.0)
