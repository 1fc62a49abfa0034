"""GAIL's two learners. Both are PPO with a discriminator for its reward stream."""

import math
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from gymnasium.spaces import Tuple

from tfagents_lite.algorithms.ppo import PPOLearner
from tfagents_lite.context import Context
from tfagents_lite.learning.discriminator import Discriminator
from tfagents_lite.learning.warm_start import maximize_likelihood
from tfagents_lite.logs import logged_episodes
from tfagents_lite.logs.logged_episodes import LoggedEpisodes
from tfagents_lite.models.transition import LEAST_STD, JointPolicy, TransitionModel
from tfagents_lite.runners.returns import Batch
from tfagents_lite.spaces import EnvSpaces
from tfagents_lite.trajectory import Nest, Rollout, Trajectory, fold_batch, unfold_batch

JointBatch = namedtuple("JointBatch", [*Batch._fields, "outcome"])  # type: ignore[misc]
"""A `Batch` with the transition model's samples, whose `log_prob` is that of both."""

_FROZEN_COUNT = 1e30


class ImitationLearner(PPOLearner):
    """In a real env, the discriminator sees (s, a)."""

    def __init__(self, settings: Any, env_spaces: EnvSpaces, context: Context) -> None:
        self.env_spaces = env_spaces
        super().__init__(settings, env_spaces, context)

    @property
    def _discriminator(self) -> Any:
        return self.streams[0]

    def main_stream(self) -> Discriminator:
        space = Tuple([self.env_spaces.observation, self.env_spaces.action])
        return Discriminator(self.settings, space, self._examples, judges_endings=True)

    def start(self, num_envs: int, steps: int) -> Any:
        # Not in the constructor: a loaded agent is built before it has its demonstrations back.
        # A Ray worker never has them, and only collects.
        if self._discriminator.expert is None and self.settings.demonstrations._has_rows:
            self._read_demonstrations()
        return super().start(num_envs, steps)

    def learn(self, rollout: Rollout) -> None:
        def unpaid(record: Any) -> Any:
            return record._replace(reward=tf.zeros_like(record.reward))

        # Other streams and tasks must not see the env's reward either.
        trajectory = unpaid(rollout.trajectory)
        trajectory = trajectory._replace(inputs=unpaid(trajectory.inputs), successor=unpaid(trajectory.successor))
        super().learn(Rollout(trajectory, unpaid(rollout.following)))

    def _examples(self, steps: Trajectory) -> Nest:
        return steps.observation, self.policy.codec.to_env(steps.action)

    def _read_demonstrations(self) -> None:
        demonstrations, env_spaces = self.settings.demonstrations, self.env_spaces
        ending_rate = logged_episodes.ending_rate(demonstrations, env_spaces.time_limit)
        self._discriminator.show(logged_episodes.pairs(demonstrations, env_spaces), ending_rate)


class SimulatorLearner(ImitationLearner):
    """With no env, the discriminator sees (s, a, s'), and PPO trains the policy and the transition model
    through log pi(a | s) + log P(s' | s, a), with one ratio and one advantage."""

    rollout_size = 2048

    def __init__(self, settings: Any, env_spaces: EnvSpaces, context: Context) -> None:
        self.transitions = TransitionModel(env_spaces, settings.hidden_units, settings.activation)
        super().__init__(settings, env_spaces, context)
        self.prepared = self.add_weight(shape=(), initializer="zeros", trainable=False, name="prepared")

    def main_stream(self) -> Discriminator:
        space = Tuple([self.env_spaces.observation, self.env_spaces.action, self.transitions.codec.space])
        return Discriminator(self.settings, space, self._examples, judges_endings=False)

    def start(self, num_envs: int, steps: int) -> JointPolicy:
        return JointPolicy(super().start(num_envs, steps), self.transitions)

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

    def learn(self, rollout: Rollout) -> None:
        actions, outcomes = rollout.trajectory.action
        self._outcomes = lambda: outcomes
        super().learn(rollout._replace(trajectory=rollout.trajectory._replace(action=actions)))
        logged = self._discriminator.expert.sample(self.context.uniform([self.settings.batch_size, 2]))
        policy, transitions = tf.unstack(self._log_likelihoods(logged))
        self.context.log(policy_log_likelihood=policy, transition_log_likelihood=transitions)

    def improve(self, batch: Batch) -> None:
        joint: Any = JointBatch(*batch, self._outcomes())  # type: ignore[call-arg]
        log_prob = unfold_batch(self._outcome_log_prob(fold_batch(joint)), *batch.log_prob.shape)
        super().improve(joint._replace(log_prob=batch.log_prob + log_prob))

    def gradient_step(self, batch: Batch, policy_loss: Callable[[tf.Tensor, Batch], tf.Tensor]) -> None:
        super().gradient_step(
            batch, lambda log_probs, flat: policy_loss(log_probs + self._outcome_log_prob(flat), flat)
        )

    def _outcome_log_prob(self, flat: Any) -> tf.Tensor:
        action = self.policy.codec.to_env(flat.action)
        return self.transitions.distribution(flat.inputs.observation, action).log_prob(flat.outcome)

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
            self.policy.trunk.preprocessor.update(observations)
            for moments in self.policy.trunk.preprocessor.moments:  # Generated states must not move them.
                moments.count.assign(_FROZEN_COUNT)
        self._discriminator.show((observations, actions, self.transitions.outcome(observations, successors)))

    def _trained(self) -> list[Any]:
        return [*super()._trained(), *self.transitions.trainable_weights]

    def _compile(self, function: Callable[[], tf.Tensor]) -> Callable[[], tf.Tensor]:
        if self.settings.run_eagerly:
            return function
        return tf.function(function, autograph=False, jit_compile=self.suits_xla())
