"""GAIL's reward: how much more a step looks like the demonstrations than like the agent's own."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import keras
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.learning.env_reward import ScaledReward
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.logs.logged_arrays import Rows, random_rows
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.layers import mlp
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Nest, Trajectory, fold_batch, take

EXPERT_LABEL = 0.9
"""Generated steps get 1 minus this. Soft labels keep the rewards bounded."""
RARE = 1e-4
"""Endings for each step, below which they count as never happening."""
ENDING_WINDOW = 10_000
"""The agent's rate of endings is measured over about so many env steps."""


class Endings(keras.Layer):
    """The reward of the absorbing state that follows a real ending (after Kostrikov et al. 2019).

    Without it an ending is worth 0, so the sign of the other rewards decides whether the agent seeks or
    avoids one. That state is a single point, so its best logit needs no network: it is the log of the
    expert's rate of endings over the agent's.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.counts = self.add_weight(shape=(2,), initializer="zeros", trainable=False, name="counts")
        self.built = True

    def reward(self, terminated: tf.Tensor, expert_rate: tf.Tensor) -> tf.Tensor:
        steps = tf.cast(tf.size(terminated), tf.float32)
        seen = tf.stack([tf.reduce_sum(tf.cast(terminated, tf.float32)), steps])
        self.counts.assign(self.counts * tf.exp(-steps / ENDING_WINDOW) + seen)
        return tf.math.log((expert_rate + RARE) / (self.counts[0] / self.counts[1] + RARE))


class Discriminator(ScaledReward):
    """Pays `log D - log(1 - D)`, clipped and scaled as an env's reward would be.

    Args:
        settings: the agent's.
        space: of what the discriminator sees of a step.
        examples: makes that from a folded trajectory.
        judges_endings: False where the agent has no say in when an episode ends.
    """

    def __init__(
        self, settings: Any, space: gym.Space, examples: Callable[[Trajectory], Nest], judges_endings: bool
    ) -> None:
        super().__init__(settings.gamma, False, settings.normalize_rewards)
        self.settings, self._examples = settings, examples
        self.trunk = Trunk(space, DefaultEncoder(space), normalize=True)
        self.network = mlp(self.trunk.size, settings.discriminator_units, "relu", 1, name="network")
        self.endings = Endings(name="endings") if judges_endings else None
        self.expert: Rows | None = None

    def setup(self, env_spaces: EnvSpaces) -> None:
        optimizer = Adam(self.settings.discriminator_learning_rate)
        self.minimizer = Minimizer(optimizer, [self.trunk, self.network], self.context, "optimizer")
        self._longest_episode = env_spaces.time_limit or 1000

    def show(self, examples: Nest, ending_rate: float | None = None) -> None:
        """Gives it the demonstrations, before `rewards` is traced. They alone set the scale of its inputs."""
        if not any(moments.count > 0 for moments in self.trunk.preprocessor.moments):
            self.trunk.preprocessor.adapt(examples)
        self.expert = Rows(examples)
        self._ending_rate = None if ending_rate is None else tf.Variable(ending_rate, trainable=False)

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        generated = self._examples(fold_batch(trajectory))
        self._learn(generated, math.prod(trajectory.reward.shape))
        rewards = tf.reshape(self.network(self.trunk.encode(generated)), trajectory.reward.shape)
        rewards = tf.clip_by_value(rewards, -1.0, 1.0) if self.settings.clip_rewards else rewards
        self.context.log(imitation_reward=tf.reduce_mean(rewards))
        if self.endings:
            if self._ending_rate is None:  # Nothing is known of the expert's endings, so they are made neutral.
                after_ending = tf.reduce_mean(rewards)
            else:
                after_ending = self.endings.reward(trajectory.terminated, self._ending_rate)
            gamma = tf.convert_to_tensor(self.settings.gamma)
            steps_after_ending = tf.minimum(gamma / (1 - gamma), self._longest_episode)
            rewards += tf.where(trajectory.terminated, steps_after_ending * after_ending, 0.0)
        return super().rewards(trajectory._replace(reward=rewards))

    def _learn(self, generated: Nest, count: int) -> None:
        settings, context, size = self.settings, self.context, min(self.settings.batch_size, count)
        is_expert = tf.range(2 * size) < size
        labels = tf.where(is_expert, EXPERT_LABEL, 1 - EXPERT_LABEL)

        def update(_: tf.Tensor) -> None:
            assert self.expert is not None
            places, noise = tf.split(context.uniform([2 * size, 2 + self.trunk.size]), [2, -1], axis=1)
            theirs, ours = self.expert.sample(places[:size]), take(generated, random_rows(places[size:], count))
            both = tf.nest.map_structure(lambda *halves: tf.concat(halves, 0), theirs, ours)
            # Noise hides how exactly rounded the log is. Uniform noise is much cheaper to draw than Normal.
            noise = (noise - 0.5) * (settings.discriminator_noise * 12**0.5)

            def loss() -> tf.Tensor:
                logits = self.network(self.trunk.encode(both) + noise)[:, 0]
                right = tf.cast(tf.equal(logits > 0, is_expert), tf.float32)
                context.log(discriminator_accuracy=tf.reduce_mean(right))
                return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))

            context.log(discriminator_loss=self.minimizer.step(loss))

        graph.repeat(settings.discriminator_epochs * round(count / size), update)
