"""Rollouts written out by hand, and the learners that take them."""

import internals
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Discrete

from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import PolicyInput, Rollout, Trajectory


def trainer_of(agent, observation_space, action_space=None, time_limit=None):
    internals.build(agent, EnvSpaces(observation_space, action_space or Discrete(2), time_limit))
    return internals.trainer_of(agent)


def learner_of(agent, *spaces):
    trainer_of(agent, *spaces)
    return internals.learner_of(agent)


def rollout_of(observations, rewards=0.0, actions=0, terminated=False, truncated=False):
    """`observations` is `[T + 1, B, ...]`, each row the successor of the one before. The rest broadcast to `[T, B]`."""
    shape = (len(observations) - 1, observations.shape[1])
    rewards, actions = np.full(shape, rewards, np.float32), np.full(shape, actions, np.int32)
    terminated, truncated = np.full(shape, terminated, bool), np.full(shape, truncated, bool)
    elapsed = np.zeros(observations.shape[:2], np.int32)
    for step, ended in enumerate(terminated | truncated):
        elapsed[step + 1] = np.where(ended, 0, elapsed[step] + 1)
    inputs = PolicyInput(observations[:-1], (), (), 0 * rewards, elapsed[:-1])
    successor = PolicyInput(observations[1:], (), (), rewards, elapsed[:-1] + 1)
    following = PolicyInput(observations[-1], (), (), rewards[-1], elapsed[-1])
    trajectory = Trajectory(inputs, actions, rewards, terminated, truncated, successor)
    return tf.nest.map_structure(tf.constant, Rollout(trajectory, following))
