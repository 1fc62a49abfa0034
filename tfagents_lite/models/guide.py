"""The policy that an agent starts from, as networks, so that saved files and exports need no Python."""

from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from gymnasium.spaces import Box

from tfagents_lite.core import spaces
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution
from tfagents_lite.core.picks import vector_of
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.models.layers import dense, mlp
from tfagents_lite.models.mixture import ActionModes
from tfagents_lite.models.policy import Choice, Policy
from tfagents_lite.models.scorer import Scorer
from tfagents_lite.models.target_network import TargetNetwork
from tfagents_lite.models.torso import Torso

_UNITS, _MODES = (64, 64), 8
_SMALL_ERROR = 0.02
"""Beyond it a number's error counts by its size and not its square, so a rule's jumps do not blur what lies between."""


class Guide(keras.Layer):
    """
    Args:
        kind: "rule" and "log" are a `Clone`. "self" is a frozen copy of the policy as it is now.

    Attributes:
        freedom: the share that the agent's own policy has in each action, from 0 to 1.
        blends: whether the action is all real numbers, so that it can lie between two others.
    """

    def __init__(self, kind: str, policy: Policy, settings: Any) -> None:
        super().__init__(name="guide")
        leaves = [leaf.space for leaf in spaces.leaves(policy.env_spaces.action)]
        self.kind, self.blends = kind, all(isinstance(x, Box) and x.dtype.kind == "f" for x in leaves)
        self.freedom = self.add_weight((), "zeros", "float32", trainable=False, autocast=False, name="freedom")
        if kind == "self":
            self._policy = lambda: policy  # A function, so that Keras does not take it for a part of this layer.
            self.frozen = TargetNetwork([policy], "frozen", with_normalizer=True)
        else:
            self.clone = Clone(Torso(policy.env_spaces, settings), has_modes=kind == "log")
        self.built = True

    def act(self, inputs: PolicyInput) -> Nest:
        """Its greedy sample. While the agent has no freedom, that is the rule's own answer, if there is one."""
        if self.kind == "self":
            with self.frozen.applied():
                policy = self._policy()
                sample = policy.step(inputs, None).sample
        else:
            policy = self.clone
            sample = policy.step(inputs, None).sample
        codec = policy.codec
        pairs = zip(codec.parts, codec.split(sample), strict=True)
        sample = codec.merge([tf.stop_gradient(part.features(x) if part.continuous else x) for part, x in pairs])
        if not tf.nest.flatten(inputs.advice):
            return sample
        is_alone = tf.equal(self.freedom.value, 0)
        return tf.nest.map_structure(lambda *both: tf.where(is_alone, *both), codec.from_env(inputs.advice), sample)


class Clone(Policy):
    """Learns to answer as a rule does, or as a log's rows do. It has its own normaliser, and no memory."""

    def __init__(self, torso: Torso, has_modes: bool) -> None:
        super().__init__(torso)
        if self.env_spaces.picks:
            self.actor = Scorer(torso)
            return
        self.actor = mlp(torso.size, _UNITS, "tanh", self.codec.width, gain=0.01, name="actor")
        # Most rules are nearly linear, and this path goes on being right beyond the states that it has seen.
        self.linear = dense(self.codec.width, gain=0.01, name="linear", dtype="float32")
        self.linear.build((None, torso.size))
        if has_modes and (self.codec.continuous_size or sum(part.size for part in self.codec.parts) > 1):
            self.modes = ActionModes(self, SimpleNamespace(action_modes=_MODES, hidden_units=_UNITS, activation="relu"))

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        return Choice(self._distribution(features, inputs).choose(None), {})

    def cloning_loss(self, batch: Batch) -> tf.Tensor:
        steps = batch.folded()
        features = self.torso.step(steps.inputs)[0]
        distribution = self._distribution(features, steps.inputs)
        if self.env_spaces.picks:  # Nothing reads the list's summary, and each weight must have a gradient.
            return 0.0 * tf.reduce_sum(vector_of(features)) - batch.mean(distribution.log_prob(steps.action))
        losses = 0.0
        for (part, outputs, _), wanted in zip(distribution.parts, self.codec.split(steps.action), strict=True):
            if part.continuous:
                # An output beyond a bound is no error where the rule is at that bound.
                is_right = tf.equal(part.features(outputs), part.features(wanted))
                errors = tf.where(is_right, 0.0, outputs - wanted)
                losses += tf.reduce_sum(tf.sqrt(tf.square(errors) + _SMALL_ERROR**2), axis=1)
            else:
                losses -= part.distribution(outputs, None).log_prob(wanted)
        if not self.modes:
            return batch.mean(losses)
        modes_loss, same_mode = self.modes.fit(features, batch, distribution.choose(None))
        return modes_loss + batch.mean(same_mode * losses)

    def _distribution(self, features: Any, inputs: PolicyInput) -> Any:
        if self.env_spaces.picks:
            return self.actor.distribution(features)
        outputs, log_std = self.actor(features) + self.linear(features), tf.zeros([self.codec.continuous_size])
        return ActionDistribution(self.codec, outputs, log_std, inputs.action_mask)
