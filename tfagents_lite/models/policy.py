"""The one policy step that rollouts, `predict`, `actor` and `export` share."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.distributions import ActionCodec
from tfagents_lite.trajectory import Nest, PolicyInput, zeros


class Decision(NamedTuple):
    action: Nest
    """Ready for the env."""
    sample: Nest
    """The same action as the trajectory stores it."""
    state: Nest
    """The policy's state after this step, or `()`."""
    estimates: dict[str, tf.Tensor]
    """`value` in the env's reward units, and `probabilities` or `q_values` where they exist."""


class Policy(keras.Model):
    """All that is needed to act, and nothing else: this is what `export` writes."""

    state_size = 0
    uses_reward = False

    def __init__(self, env_spaces: spaces.EnvSpaces, masked: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.env_spaces = env_spaces
        self.codec = ActionCodec(env_spaces.action)
        self.mask_size = spaces.mask_size(env_spaces.action) if masked else 0
        self.noise_size = self.codec.width

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        """Acts on a batch `[N, ...]`: greedily, or exploring with uniform noise `[N, noise_size]`."""
        raise NotImplementedError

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
