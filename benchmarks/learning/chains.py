"""The chains on which the Q-learning agents' exploration is measured."""

import tensorflow as tf
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl


class Chain(rl.envs.GraphEnv):
    """Start in the second of `size` states. Left in the first pays 0.001, right in the last pays 1.

    The observation is a thermometer code. An episode has `size + 8` steps, so the best return is 10.
    """

    action_space = Discrete(2)

    def __init__(self, size):
        self.size, self.max_episode_steps = size, size + 8
        self.observation_space = Box(0, 1, (size,))

    def reset(self, count, seed):
        return tf.ones([count], tf.int32)

    def step(self, state, action, seed):
        moved = state + 2 * tf.cast(action, tf.int32) - 1
        reward = tf.where(moved < 0, 0.001, tf.where(moved >= self.size, 1.0, 0.0))
        return tf.clip_by_value(moved, 0, self.size - 1), reward, tf.zeros_like(state, tf.bool)

    def observe(self, state):
        return tf.cast(tf.range(self.size) <= state[:, None], tf.float32)


class NoisyChain(rl.envs.GraphEnv):
    """Action 0 quits and action 1 advances; advancing from the last state pays 10 more.

    `quit` and `advance` are the mean and standard deviation of each action's Gaussian reward.
    """

    action_space = Discrete(2)

    def __init__(self, size, quit, advance):
        self.size, self.quit, self.advance = size, quit, advance
        self.observation_space = Discrete(size)

    def reset(self, count, seed):
        return tf.zeros([count], tf.int32)

    def step(self, state, action, seed):
        advances, noise = action == 1, tf.random.stateless_normal(state.shape, seed)
        arrives = advances & (state == self.size - 1)
        reward = tf.where(advances, self.advance[0] + self.advance[1] * noise, self.quit[0] + self.quit[1] * noise)
        return tf.minimum(state + 1, self.size - 1), reward + tf.where(arrives, 10.0, 0.0), arrives | ~advances

    def observe(self, state):
        return state
