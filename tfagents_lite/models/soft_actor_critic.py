"""The policy of SAC: a squashed Normal, and twin critics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import bijectors as tfb
from tensorflow_probability import distributions as tfd

from tfagents_lite import spaces
from tfagents_lite.distributions import join, normal
from tfagents_lite.models.encoders import Trunk, mlp
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.trajectory import PolicyInput

LOG_STD_BOUNDS = (-10.0, 2.0)


class Squash:
    """Takes the real line onto the range of each dimension of a sample: by tanh between two bounds, by softplus
    away from one, and unchanged where there is none."""

    def __init__(self, action_space: Any) -> None:
        sides = [np.reshape(spaces.bounds(leaf.space), (2, -1)) for leaf in spaces.leaves(action_space)]
        has_low, has_high = np.isfinite(np.concatenate(sides, axis=1))
        above = tfb.Chain([tfb.Shift(-1.0), tfb.Softplus()])
        kinds = [
            (has_low & has_high, tfb.Tanh()),
            (has_low & ~has_high, above),
            (~has_low & has_high, tfb.Chain([tfb.Scale(-1.0), above, tfb.Scale(-1.0)])),
            (~has_low & ~has_high, tfb.Identity()),
        ]
        self._kinds = [(where, bijector) for where, bijector in kinds if where.any()]

    def forward(self, raw: tf.Tensor) -> tf.Tensor:
        return self._by_dimension([bijector.forward(raw) for _, bijector in self._kinds])

    def log_slopes(self, raw: tf.Tensor) -> tf.Tensor:
        """From the value before squashing, so that it stays finite where tanh has rounded to 1."""
        return self._by_dimension([bijector.forward_log_det_jacobian(raw, 0) for _, bijector in self._kinds])

    def _by_dimension(self, values: list[tf.Tensor]) -> tf.Tensor:
        chosen = values[0]
        for (where, _), value in zip(self._kinds[1:], values[1:], strict=True):
            chosen = tf.where(where, value, chosen)
        return chosen


class SoftActorCritic(Policy):
    """A shared trunk, an actor and two critics. Actions here are flat samples `[N, codec.width]`.

    Each critic has two outputs: the soft value, which counts entropy and which the actor climbs, and the value
    of the env's rewards alone, which is the one that `estimates` reports.
    """

    def __init__(
        self, env_spaces: spaces.EnvSpaces, trunk: Trunk, *, hidden_units: Sequence[int], activation: str, **kwargs: Any
    ) -> None:
        super().__init__(env_spaces, masked=False, **kwargs)
        self.trunk, self.squash = trunk, Squash(env_spaces.action)
        self.actor = mlp(hidden_units, activation, 2 * self.codec.width, gain=0.01, name="actor")
        self.actor.build((None, trunk.size))
        self.critics = [mlp(hidden_units, activation, 2, name=f"critic_{twin}") for twin in (1, 2)]
        for critic in self.critics:
            critic.build((None, trunk.size + self.codec.width))
        self.built = True

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        features = self.trunk.encode(inputs.observation)
        mean, std = self._normal(features)
        greedy = self.squash.forward(mean)
        action = greedy if noise is None else self.squash.forward(mean + std * normal(noise))
        sample = self.codec.merge(tf.split(action, [part.size for part in self.codec.parts], axis=1))
        return Decision(self.codec.to_env(sample), sample, (), {"value": self.lower_values(features, greedy)[:, 1]})

    def sample(self, features: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Actions made from uniform noise, and their log-probabilities `[N]`. Both are differentiable."""
        (mean, std), deviation = self._normal(features), normal(noise)
        raw = mean + std * deviation
        log_probs = tfd.Normal(0.0, 1.0).log_prob(deviation) - tf.math.log(std) - self.squash.log_slopes(raw)
        return self.squash.forward(raw), tf.reduce_sum(log_probs, axis=1)

    def values(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        """Each critic's `[N, 2]`."""
        both = join([features, action])
        return [critic(both) for critic in self.critics]

    def lower_values(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """`[N, 2]`: the lesser of the twins, against the bias of maximising over a noisy critic."""
        return tf.minimum(*self.values(features, action))

    def _normal(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mean, log_std = tf.split(self.actor(features), 2, axis=1)
        return mean, tf.exp(tf.clip_by_value(log_std, *LOG_STD_BOUNDS))
