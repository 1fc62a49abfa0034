"""GAIL's two learners. Both are PPO with a discriminator for its reward stream."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from gymnasium.spaces import Tuple

from tfagents_lite import checks
from tfagents_lite.algorithms.ppo import PPOLearner, PPOSettings
from tfagents_lite.batch import Batch
from tfagents_lite.compiling import graph
from tfagents_lite.distributions import ActionDistribution
from tfagents_lite.learning.discriminator import Discriminator
from tfagents_lite.learning.warm_start import maximize_likelihood
from tfagents_lite.logs import logged_episodes
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_episodes import LoggedEpisodes
from tfagents_lite.models.normalization import FROZEN_COUNT
from tfagents_lite.models.transition import LEAST_STD, JointPolicy, TransitionModel
from tfagents_lite.settings import setting
from tfagents_lite.trajectory import Nest, Rollout, Trajectory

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
        super().__post_init__()


class ImitationLearner(PPOLearner):
    """In a real env, the discriminator sees (s, a)."""

    settings_type = GAILSettings

    @property
    def _discriminator(self) -> Any:
        return self.streams.all[0]

    def main_stream(self) -> Discriminator:
        space = Tuple([self.env_spaces.observation, self.env_spaces.action])
        return Discriminator(self.settings, space, self._examples, judges_endings=True)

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
        ending_rate = logged_episodes.ending_rate(demonstrations, env_spaces.time_limit)
        self._discriminator.show(logged_episodes.pairs(demonstrations, env_spaces), ending_rate)


class SimulatorLearner(ImitationLearner):
    """With no env, the discriminator sees (s, a, s'), and PPO trains the policy and the transition model
    through log pi(a | s) + log P(s' | s, a), with one ratio and one advantage."""

    def setup(self) -> None:
        super().setup()
        self.prepared = self.add_weight(shape=(), initializer="zeros", trainable=False, name="prepared")

    def main_stream(self) -> Discriminator:
        self.transitions = TransitionModel(self.env_spaces, self.settings.hidden_units, self.settings.activation)
        space = Tuple([self.env_spaces.observation, self.env_spaces.action, self.transitions.codec.space])
        return Discriminator(self.settings, space, self._examples, judges_endings=False)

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
