"""The one policy step that rollouts, `predict`, `actor` and `export` share."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ActionCodec, ActionDistribution, Squashed, join
from tfagents_lite.core.picks import Picks, legal_places, vector_of
from tfagents_lite.core.propensities import UniformSquash
from tfagents_lite.core.trajectory import Nest, PolicyInput, zeros
from tfagents_lite.models.encoders import Trunk
from tfagents_lite.models.layers import full_precision
from tfagents_lite.models.torso import Torso

_VALUES = ("value", "q_values", "quantiles", "option_values")


class Choice(NamedTuple):
    """What `Policy.choose` returns."""

    sample: Nest
    """The action as a trajectory stores it: indices from 0, and Box values for which -1 and 1 are the bounds."""
    estimates: dict[str, tf.Tensor]
    """`value` in the env's reward units, and whatever else `agent.estimates` and the export should give."""
    state: Nest = ()
    """`[N, own_state_size]`, for a policy that keeps more than its torso's memory."""


class Decision(NamedTuple):
    action: Nest
    """Ready for the env."""
    sample: Nest
    state: Nest
    """The policy's whole state after this step, or `()`."""
    estimates: dict[str, tf.Tensor]
    features: Any
    """The torso's."""


class Policy(keras.Model):
    """All that is needed to act: this is what `export` writes.

    A subclass builds its networks on `torso.size` features in its constructor, and writes `choose`.
    """

    own_state_size = 0
    """How many numbers it keeps at the end of the state."""
    modes: Any = None
    """An `ActionModes`, for a policy that is to keep to actions like those of a log."""

    def __init__(self, torso: Torso) -> None:
        super().__init__(name="policy")
        self.torso, self.env_spaces = torso, torso.env_spaces
        self.codec = ActionCodec(self.env_spaces.action)
        self.mask_size = spaces.mask_size(self.env_spaces.action) if torso.masked else 0
        self.noise_size = self.env_spaces.picks or self.codec.width
        self.value_scale = self.add_weight((), "ones", "float32", trainable=False, name="value_scale")
        """Takes the value of the env's rewards, as the networks learn it, back to the env's units."""
        self.value_offset = self.add_weight((), "zeros", "float32", trainable=False, name="value_offset")
        """What a constant in the rewards adds to every value. `step` puts it back into the estimates."""
        self.built = True

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        """Acts on a batch `[N, ...]`: greedily, or exploring with uniform noise `[N, noise_size]`."""
        raise NotImplementedError(f"{type(self).__name__} must write choose.")

    def action_values(self, features: tf.Tensor, inputs: PolicyInput, action: Nest) -> tf.Tensor:
        """`[N, streams]`: what the critic expects of each step, in the units that it learns in."""
        raise ValueError(f"{type(self).__name__} has no action_values method, which this auxiliary task needs.")

    def values(self, features: tf.Tensor, inputs: PolicyInput) -> tf.Tensor:
        """The same for the policy's own greedy action."""
        return self.action_values(features, inputs, self.choose(features, inputs, None).sample)

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        """`[N]`: the log-probability with which `choose` explores its way to the env's action for `sample`; or for
        real numbers their log-density, in the env's units. None if that is not known."""
        distribution = self.sampling_distribution(features, inputs)
        return distribution and distribution.log_propensity(sample)

    def sampling_distribution(self, features: tf.Tensor, inputs: PolicyInput) -> Any:
        """The `ActionDistribution` or `Picks` that `choose` draws from when it explores, if there is one."""
        return None

    def log_drifting_propensity(self, features: tf.Tensor, inputs: PolicyInput, drift: tf.Tensor, sample: Nest) -> Any:
        """For Box actions whose noise, once it is made normal, has the mean and log-std in `[N, noise_size, 2]`."""
        distribution = self.sampling_distribution(features, inputs)
        return distribution and distribution.log_propensity(sample, drift)

    def log_sample_prob(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        """What a learner's importance ratios compare with. For Box values, it is of the sample and not the action."""
        return self.log_propensity(features, inputs, noise, sample)

    def value_outputs(self) -> list[tuple[keras.layers.Dense, Any]]:
        """The layers that give values, each with a mask of its outputs that are of the env's rewards.

        With a replay, those are rescaled as `value_scale` moves. Any that are left out have to catch up by learning.
        """
        return []

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        # Mixed precision is for updates. What acts and is exported must run on any processor.
        with full_precision(self):
            features, cells = self.torso.step(inputs)
            sample, estimates, own_state = Choice(*self.choose(features, inputs, noise))
            if self.modes:
                sample = self.modes.keep(features, inputs.action_mask, sample)
        estimates = {name: x + self.value_offset if name in _VALUES else x for name, x in estimates.items()}
        state = [self.torso.memory.next_state(cells, self.codec.features(sample))] if self.torso.memory else []
        if self.own_state_size:
            state.append(own_state)
        return Decision(self.codec.to_env(sample), sample, join(state) if state else (), estimates, features)

    def log_propensity_of(self, decision: Decision, inputs: PolicyInput, noise: tf.Tensor) -> Any:
        """`log_propensity`, for what `step` gave."""
        with full_precision(self):
            return self.log_propensity(decision.features, inputs, noise, decision.sample)

    def legal(self, inputs: PolicyInput) -> Nest:
        """The mask that fits one value for each choice: with candidates, as wide as the batch's longest list."""
        return legal_places(self.env_spaces, inputs)[:, 0] if self.env_spaces.picks else inputs.action_mask

    def random_actions(self, inputs: PolicyInput, noise: tf.Tensor) -> Nest:
        """Uniform legal samples from noise `[N, picks or codec.width]`."""
        if self.env_spaces.picks:
            return self.uniform_distribution(inputs).choose(noise)
        # The mode of each part: the legal choice with the highest noise, a fair bit, or a point in the bounds.
        log_std = tf.zeros([self.codec.continuous_size])
        return ActionDistribution(self.codec, 2 * noise - 1, log_std, inputs.action_mask).choose(None)

    def uniform_distribution(self, inputs: PolicyInput) -> Any:
        """That of `random_actions`."""
        if self.env_spaces.picks:
            legal = legal_places(self.env_spaces, inputs)
            return Picks(self.env_spaces, lambda _: tf.zeros_like(legal[:, 0], tf.float32), legal)
        outputs, numbers = tf.zeros([tf.shape(inputs.reward)[0], self.codec.width]), self.codec.continuous_size
        level = ActionDistribution(self.codec, outputs, tf.zeros([numbers]), inputs.action_mask)
        return Squashed(level, UniformSquash()) if numbers else level

    def features(self, inputs: PolicyInput) -> tf.Tensor:
        """The torso's features of independent steps `[N, ...]`, each from the state that it carries."""
        return vector_of(self.torso.step(inputs)[0])

    def unroll(self, inputs: PolicyInput) -> tf.Tensor:
        """The torso's features of sequences `[T, B, ...]`, folded to `[T * B, feature_size]`."""
        return vector_of(self.torso.unroll(inputs)[0])

    @property
    def trunk(self) -> Trunk:
        return self.torso.trunk

    @property
    def feature_size(self) -> int:
        return self.torso.size

    @property
    def state_size(self) -> int:
        return self.torso.state_size + self.own_state_size

    @property
    def uses_reward(self) -> bool:
        return self.torso.uses_reward

    def input_specs(self, batch: int | None = None) -> PolicyInput:
        return PolicyInput(
            observation=spaces.tensor_specs(self.env_spaces.observation, batch),
            action_mask=tf.TensorSpec([batch, self.mask_size], tf.bool) if self.mask_size else (),
            state=tf.TensorSpec([batch, self.state_size], tf.float32) if self.state_size else (),
            reward=tf.TensorSpec([batch], tf.float32),
            elapsed=tf.TensorSpec([batch], tf.int32),
        )

    def zero_inputs(self, batch: int) -> PolicyInput:
        return zeros(self.input_specs(batch))


class Collector(Policy):
    """Explores in its own way on another policy's torso and state, with `extra_noise` more random numbers."""

    def __init__(self, policy: Policy, extra_noise: int) -> None:
        super().__init__(policy.torso)
        self.policy, self.own_state_size = policy, policy.own_state_size
        self.noise_size, self.value_offset = policy.noise_size + extra_noise, policy.value_offset
