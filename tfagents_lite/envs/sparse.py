"""Small in-graph tasks, each of which needs one ability: exploration, memory, or seeing."""

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from tfagents_lite import checks
from tfagents_lite.envs.graph_env import GraphEnv

_Step = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


class DeepSea(GraphEnv):
    """A diver sinks one row of a `size` x `size` grid in each step, and steers left or right (Osband et al. 2020).

    Going right costs 0.01 / size, and going right every time finds a treasure of 1, so the best return is
    0.99 and a random policy earns it once in 2^size episodes. Which action means "right" differs from cell
    to cell, as `mapping_seed` decides. The observation is the flattened one-hot grid.
    """

    def __init__(self, size: int = 20, mapping_seed: int = 42) -> None:
        self.size = checks.integer(2, 200)("size", size)
        generator = np.random.default_rng(checks.integer(0)("mapping_seed", mapping_seed))
        self.right_actions = generator.integers(2, size=(self.size, self.size), dtype=np.int32)
        self.observation_space, self.action_space = Box(0, 1, (self.size**2,)), Discrete(2)

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return tf.zeros([count], tf.int32)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        row, column, last = state // self.size, state % self.size, self.size - 1
        right = tf.cast(action, tf.int32) == tf.gather(self.right_actions.ravel(), tf.minimum(state, self.size**2 - 1))
        reward = tf.where(right, tf.cast(column == last, tf.float32) - 0.01 / self.size, 0.0)
        column = tf.clip_by_value(column + tf.where(right, 1, -1), 0, last)
        return (row + 1) * self.size + column, reward, row >= last

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(state, self.size**2)


class MemoryChain(GraphEnv):
    """Shows a cue of -1 or 1 in the first observation only, and asks for it `length` steps later.

    The observation is (cue, time left). Action 0 names -1 and action 1 names 1; the right answer pays 1 and
    the wrong one -1. Without memory the expected return is 0.
    """

    def __init__(self, length: int = 5) -> None:
        self.length = checks.integer()("length", length)
        self.observation_space, self.action_space = Box(-1, 1, (2,)), Discrete(2)

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return _secret_and_clock(count, seed, 2)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        asked = state[:, 1] >= self.length
        score = tf.where(tf.cast(action, tf.int32) == state[:, 0], 1.0, -1.0)
        return state + tf.constant([0, 1]), tf.where(asked, score, 0.0), asked

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        answer, elapsed = tf.unstack(tf.cast(state, tf.float32), axis=1)
        return tf.stack([tf.where(elapsed == 0, 2 * answer - 1, 0.0), 1 - elapsed / (self.length + 1)], axis=1)


class Bandit(GraphEnv):
    """In each episode one arm, drawn at random, pays 1 and the others nothing. The observation is constant.

    Only an agent that sees its previous action and reward can do better than `pulls / arms`. With the
    defaults the best expected return is 9.5.
    """

    def __init__(self, pulls: int = 10, arms: int = 2) -> None:
        self.pulls, self.arms = checks.integer()("pulls", pulls), checks.integer(2)("arms", arms)
        self.observation_space, self.action_space = Box(0, 1, (1,)), Discrete(self.arms)

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return _secret_and_clock(count, seed, self.arms)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        reward = tf.cast(tf.cast(action, tf.int32) == state[:, 0], tf.float32)
        return state + tf.constant([0, 1]), reward, state[:, 1] + 1 >= self.pulls

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(state[:, :1], tf.float32)


class PixelGrid(GraphEnv):
    """A `size` x `size` room as an RGB image, `cell_pixels` to a cell. The actions are up, down, left and right.

    The agent (red), a goal (green, +1) and a decoy (blue, -1) start in three random cells. Reaching the goal
    or the decoy ends the episode, which is otherwise cut after `4 * size` steps.
    """

    def __init__(self, size: int = 7, cell_pixels: int = 4) -> None:
        self.size = checks.integer(2, 256)("size", size)
        self.cell_pixels = checks.integer(1, 64)("cell_pixels", cell_pixels)
        side = self.size * self.cell_pixels
        if not 5 <= side <= 1024:
            raise ValueError(f"size * cell_pixels is the side of the image, from 5 to 1024 pixels, not {side}.")
        self.observation_space, self.action_space = Box(0, 255, (side, side, 3), np.uint8), Discrete(4)
        self.max_episode_steps = 4 * self.size

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """A state is the cells of the agent, the goal and the decoy, numbered row by row."""
        cells = self.size**2
        draws = tf.random.stateless_uniform([count, 3], seed, 0, 2**30, tf.int32) % [cells, cells - 1, cells - 2]
        agent, to_goal, to_decoy = tf.unstack(draws, axis=1)
        to_decoy += tf.cast(to_decoy >= to_goal, tf.int32)  # Skips the goal's cell.
        return tf.stack([agent, agent + 1 + to_goal, agent + 1 + to_decoy], axis=1) % cells

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> _Step:
        agent, goal, decoy = tf.unstack(state, axis=1)
        row = tf.clip_by_value(agent // self.size + tf.gather([-1, 1, 0, 0], action), 0, self.size - 1)
        column = tf.clip_by_value(agent % self.size + tf.gather([0, 0, -1, 1], action), 0, self.size - 1)
        agent = row * self.size + column
        reward = tf.cast(agent == goal, tf.float32) - tf.cast(agent == decoy, tf.float32)
        return tf.stack([agent, goal, decoy], axis=1), reward, reward != 0

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        line = np.arange(self.size, dtype=np.int32).repeat(self.cell_pixels)
        cell_of_pixel = line[:, None, None] * self.size + line[:, None]
        return tf.cast(tf.equal(state[:, None, None, :], cell_of_pixel), tf.uint8) * 255


def _secret_and_clock(count: int, seed: tf.Tensor, choices: int) -> tf.Tensor:
    secret = tf.random.stateless_uniform([count], seed, 0, choices, tf.int32)
    return tf.stack([secret, tf.zeros_like(secret)], axis=1)
