"""One task written twice: as a Gymnasium env, and in TensorFlow ops, which trains several times faster.

A point on a line must reach the origin. Each step costs the distance that is left.
"""

import gymnasium as gym
import numpy as np
import tensorflow as tf

import tfagents_lite as rl

POSITIONS, MOVES = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Box(-0.2, 0.2, (1,))


class Homing(gym.Env):
    observation_space, action_space = POSITIONS, MOVES

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.position, {}

    def step(self, action):
        self.position = np.clip(self.position + action, -2, 2)
        distance = abs(float(self.position[0]))
        return self.position, -distance, distance < 0.05, False, {}


class HomingInGraph(rl.envs.GraphEnv):
    observation_space, action_space, max_episode_steps = POSITIONS, MOVES, 30

    def reset(self, count, seed):
        return tf.random.stateless_uniform([count, 1], seed, -1.0, 1.0)

    def step(self, position, action, seed):
        position = tf.clip_by_value(position + action, -2.0, 2.0)
        distance = tf.abs(position[:, 0])
        return position, -distance, distance < 0.05

    def observe(self, position):
        return position


def make_env():
    return gym.wrappers.TimeLimit(Homing(), 30)


for env in (make_env, HomingInGraph()):
    agent = rl.PPO(seed=0)
    agent.fit(env, steps=30_000, epochs=3)
    print(agent.evaluate(make_env, episodes=20, seed=0))
