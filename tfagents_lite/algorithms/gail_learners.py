"""GAIL's discriminator, and its two learners. Both are PPO with the discriminator for its reward stream."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Tuple

from tfagents_lite import checks
from tfagents_lite.algorithms.ppo import PPOLearner, PPOSettings
from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionDistribution, join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.spaces import categories
from tfagents_lite.core.trajectory import Nest, Rollout, Trajectory, fold_batch, take
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.learning.rewards.env_reward import ScaledReward
from tfagents_lite.learning.settings import setting
from tfagents_lite.log_models.early_stopping import maximize_likelihood
from tfagents_lite.log_models.transition import JointPolicy, TransitionModel
from tfagents_lite.logs.arrays import Rows, chunks, count_rows, pick_rows, random_rows
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import LoggedEpisodes, ending_rate, pairs
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.layers import flatten, mlp
from tfagents_lite.models.list_trunk import ListTrunk
from tfagents_lite.models.mixture import LEAST_STD
from tfagents_lite.models.normalization import FROZEN_COUNT, review_normalizers
from tfagents_lite.replay.data_set import CHUNK_BYTES

EXPERT_LABEL = 0.9
"""Generated steps get 1 minus this. Soft labels keep the rewards bounded."""
RARE = 1e-4
"""Endings for each step, below which they count as never happening."""
ENDING_WINDOW = 10_000
"""The agent's rate of endings is measured over about so many env steps."""
_DEMONSTRATIONS = "an rl.Log, as from rl.Log.record, .from_arrays or .from_csv"


class GAILSettings(PPOSettings):
    demonstrations: Any = setting(None, checks.instance(Log, _DEMONSTRATIONS))
    discriminator_units: tuple[int, ...] = setting((64, 64), checks.sequence(checks.integer()))
    discriminator_learning_rate: float = setting(1e-3, checks.number(0))
    discriminator_epochs: int = setting(2, checks.integer())
    discriminator_noise: float = setting(0.15, checks.number(0))
    warm_start: bool = setting(True, checks.flag)
    horizon: int | None = setting(None, checks.optional(checks.integer()))

    def __post_init__(self) -> None:
        if self.demonstrations is None:
            raise TypeError(f"GAIL needs demonstrations=..., {_DEMONSTRATIONS}.")
        if self.demonstrations.catalogue:
            raise ValueError("GAIL acts in an env or a model of one, which has no catalogue: use rl.BC on this log.")
        super().__post_init__()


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


class ListSteps(keras.Layer):
    """Encodes (s, a) where s has lists. A pick is known by its item, since its place means nothing."""

    def __init__(self, env_spaces: EnvSpaces, units: tuple[int, ...]) -> None:
        super().__init__(name="trunk")
        self._env_spaces, picks = env_spaces, env_spaces.picks
        self.observations = ListTrunk(env_spaces, units, normalize=True, name="observations")
        self.actions = None if picks else _plain_trunk(env_spaces.action)
        self.size = self.observations.size + (
            self.actions.size if self.actions else picks * self.observations.item_size
        )
        self.adapted = self.add_weight(shape=(), initializer="zeros", trainable=False, name="adapted")
        self.built = True

    def adapt_once(self, examples: Nest) -> None:
        if self.adapted.numpy():
            return
        rows = np.random.default_rng(0).permutation(count_rows(examples))
        for chunk in chunks(examples, rows, CHUNK_BYTES):
            observations, actions = pick_rows(examples, rows[chunk])
            self.observations.update_statistics(observations)
            if self.actions:
                self.actions.update_statistics(actions)
        review_normalizers(self)
        self.adapted.assign(1.0)

    def encode(self, examples: Nest) -> tf.Tensor:
        # Demonstrations may have no masks, so it is shown none: they would give the agent's steps away.
        observation, action = examples
        features, items, segments = self.observations.encode_with_items(observation, None)
        if self.actions:
            return join([features, self.actions.encode(action)])
        places = tf.reshape(tf.cast(action, tf.int32), [-1, self._env_spaces.picks])
        return join([features, flatten(segments.at(items, places - np.int32(categories(self._env_spaces.action)[1])))])


def _plain_trunk(space: gym.Space) -> Trunk:
    return Trunk(space, DefaultEncoder(space), normalize=True)


class Discriminator(ScaledReward):
    """Pays `log D - log(1 - D)` for looking like the demonstrations, clipped and scaled as an env's reward would be.

    Args:
        trunk: encodes what the discriminator sees of a step.
        examples: makes that from a folded trajectory.
        judges_endings: False where the agent has no say in when an episode ends.
    """

    def __init__(
        self, settings: Any, trunk: Trunk | ListSteps, examples: Callable[[Trajectory], Nest], judges_endings: bool
    ) -> None:
        super().__init__(settings.gamma, False, settings.normalize_rewards)
        self.settings, self._examples = settings, examples
        self.trunk = trunk
        self.network = mlp(self.trunk.size, settings.discriminator_units, "relu", 1, name="network")
        self.endings = Endings(name="endings") if judges_endings else None
        self.expert: Rows | None = None

    def setup(self, env_spaces: EnvSpaces) -> None:
        optimizer = Adam(self.settings.discriminator_learning_rate)
        self.minimizer = Minimizer(optimizer, [self.trunk, self.network], self.context, "optimizer")
        self._longest_episode = env_spaces.time_limit or 1000

    def show(self, examples: Nest, ending_rate: float | None = None) -> None:
        """Gives it the demonstrations, before `rewards` is traced. They alone set the scale of its inputs."""
        if isinstance(self.trunk, ListSteps):
            self.trunk.adapt_once(examples)
        elif not any(moments.count > 0 for moments in self.trunk.preprocessor.moments):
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
            # Noise keeps it from knowing the log by its rounding. Uniform noise is much cheaper than Normal.
            noise = (noise - 0.5) * (settings.discriminator_noise * 12**0.5)

            def loss() -> tf.Tensor:
                logits = self.network(self.trunk.encode(both) + noise)[:, 0]
                right = tf.cast(tf.equal(logits > 0, is_expert), tf.float32)
                context.log(discriminator_accuracy=tf.reduce_mean(right))
                return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))

            context.log(discriminator_loss=self.minimizer.step(loss))

        graph.repeat(settings.discriminator_epochs * round(count / size), update)


class ImitationLearner(PPOLearner):
    """In a real env, the discriminator sees (s, a)."""

    settings_type = GAILSettings

    @property
    def _discriminator(self) -> Any:
        return self.streams.all[0]

    def main_stream(self) -> Discriminator:
        trunk: Trunk | ListSteps
        if self.env_spaces.lists:
            trunk = ListSteps(self.env_spaces, self.settings.item_units)
        else:
            trunk = _plain_trunk(Tuple([self.env_spaces.observation, self.env_spaces.action]))
        return Discriminator(self.settings, trunk, self._examples, judges_endings=True)

    def resume(self) -> None:
        # Not in `setup`: a loaded agent is built before it has its demonstrations back.
        if self._discriminator.expert is None:
            self._read_demonstrations()

    def receive(self, rollout: Rollout) -> Batch:
        def unpaid(record: Any) -> Any:
            return record._replace(reward=tf.zeros_like(record.reward))

        # Other streams and tasks must not see the env's reward either.
        trajectory = unpaid(rollout.trajectory)
        trajectory = trajectory._replace(inputs=unpaid(trajectory.inputs), successor=unpaid(trajectory.successor))
        return super().receive(rollout._replace(trajectory=trajectory, following=unpaid(rollout.following)))

    def _examples(self, steps: Trajectory) -> Nest:
        return steps.observation, self.policy.codec.to_env(steps.action)

    def _read_demonstrations(self) -> None:
        demonstrations, env_spaces = self.settings.demonstrations, self.env_spaces
        rate = ending_rate(demonstrations, env_spaces.time_limit)
        self._discriminator.show(pairs(demonstrations, env_spaces), rate)


class SimulatorLearner(ImitationLearner):
    """With no env, the discriminator sees (s, a, s'), and PPO trains the policy and the transition model
    through log pi(a | s) + log P(s' | s, a), with one ratio and one advantage."""

    def setup(self) -> None:
        super().setup()
        self.prepared = self.add_weight(shape=(), initializer="zeros", trainable=False, name="prepared")

    def main_stream(self) -> Discriminator:
        self.transitions = TransitionModel(self.env_spaces, self.settings.hidden_units, self.settings.activation)
        space = Tuple([self.env_spaces.observation, self.env_spaces.action, self.transitions.codec.space])
        return Discriminator(self.settings, _plain_trunk(space), self._examples, judges_endings=False)

    def collector(self, num_envs: int) -> JointPolicy:
        return JointPolicy(self.policy, self.transitions)

    def resume(self) -> None:
        super().resume()
        if self.settings.warm_start and not self.prepared.numpy():
            policy = [*self.policy.trunk.trainable_weights, *self.policy.actor.trainable_weights]
            policy += [self.policy.log_std] if self.policy.codec.continuous_size else []
            models = [policy, self.transitions.trainable_weights]
            maximize_likelihood(self._log_likelihoods, models, self._discriminator.expert, self.context, self._compile)
            if self.policy.codec.continuous_size:  # PPO cannot take a small enough step from a std near 0.
                self.policy.log_std.assign(tf.maximum(self.policy.log_std, math.log(LEAST_STD)))
        self.prepared.assign(1.0)

    def receive(self, rollout: Rollout) -> Batch:
        actions, outcomes = rollout.trajectory.action
        batch = super().receive(rollout._replace(trajectory=rollout.trajectory._replace(action=actions)))
        return batch._replace(extras=batch.extras | {"outcome": outcomes})

    def prepare(self, batch: Batch) -> Batch:
        return super().prepare(batch).with_extras(outcome_log_prob=self._outcome_log_prob(batch.folded()))

    def log_ratios(self, distribution: ActionDistribution, steps: Batch) -> tf.Tensor:
        of_outcomes = self._outcome_log_prob(steps) - steps.extras["outcome_log_prob"]
        return super().log_ratios(distribution, steps) + of_outcomes

    def update(self, batch: Batch) -> None:
        super().update(batch)
        logged = self._discriminator.expert.sample(self.context.uniform([self.settings.batch_size, 2]))
        policy, transitions = tf.unstack(self._log_likelihoods(logged))
        self.log(policy_log_likelihood=policy, transition_log_likelihood=transitions)

    def _outcome_log_prob(self, steps: Batch) -> tf.Tensor:
        action = self.policy.codec.to_env(steps.action)
        return self.transitions.distribution(steps.inputs.observation, action).log_prob(steps.extras["outcome"])

    def _log_likelihoods(self, logged: Nest) -> tf.Tensor:
        """The policy's and the transition model's mean log-likelihood of some logged steps."""
        (observation, action, outcome), policy, model = logged, self.policy, self.transitions
        inputs = policy.zero_inputs(1)._replace(observation=observation)
        of_actions = policy.distribution(policy.features(inputs), inputs).log_prob(policy.codec.from_env(action))
        of_outcomes = model.distribution(observation, action).log_prob(model.codec.from_env(outcome))
        return tf.reduce_mean([of_actions, of_outcomes], axis=1)

    def _examples(self, steps: Trajectory) -> Nest:
        return *super()._examples(steps), self.transitions.outcome(steps.observation, steps.next_observation)

    def _read_demonstrations(self) -> None:
        observations, actions, successors, *_ = LoggedEpisodes.of(self.settings.demonstrations, self.env_spaces)
        if not self.prepared.numpy():
            self.transitions.adapt(observations, actions, successors)
            self.policy.trunk.preprocessor.adapt(observations)
            for moments in self.policy.trunk.preprocessor.moments:  # Generated states must not move them.
                moments.count.assign(FROZEN_COUNT)
        self._discriminator.show((observations, actions, self.transitions.outcome(observations, successors)))

    def _compile(self, function: Callable[[], tf.Tensor]) -> Callable[[], tf.Tensor]:
        if self.settings.run_eagerly:
            return function
        return tf.function(function, autograph=False, jit_compile=graph.suits_xla(self))
