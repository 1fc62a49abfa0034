"""Small in-graph tasks, each of which needs one ability: exploration, memory, seeing, or planning."""

from typing import NamedTuple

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


class MazeState(NamedTuple):
    walls: tf.Tensor
    """bool `[B, size * size]`. Cells are numbered row by row."""
    goal: tf.Tensor
    position: tf.Tensor


class Maze(GraphEnv):
    """Walk to the goal of a map that is new in every episode, with the eight moves of a chess king.

    The observation is a bool `[size, size, 3]` image: walls, the goal and the agent. Reaching the goal pays 1
    and ends the episode. A step into a wall costs 0.1 and goes nowhere, and any other costs 0.01. The start is
    always within `2 * size` moves of the goal, and the time limit is twice that.

    Args:
        size: the side of the map, with its border of walls.
        obstacle_rate: the chance that a cell is the corner of an obstacle, whose sides are 1 or 2 cells long.
    """

    MOVES = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
    """The (row, column) step of each action: north, then clockwise."""

    def __init__(self, size: int = 8, obstacle_rate: float = 0.2) -> None:
        self.size = checks.integer(5, 64)("size", size)
        self.obstacle_rate = checks.number(0, 1)("obstacle_rate", obstacle_rate)
        self.observation_space = Box(0, 1, (self.size, self.size, 3), np.bool_)  # type: ignore[arg-type]
        self.action_space = Discrete(len(self.MOVES))
        self.max_episode_steps = 4 * self.size

    def reset(self, count: int, seed: tf.Tensor) -> MazeState:
        inside = np.pad(np.ones((self.size - 2,) * 2, bool), 1).reshape(1, -1)
        draws = tf.random.stateless_uniform([count, inside.size + 3], seed)
        goal = _pick(tf.constant(inside), draws[:, 0])
        # One cell beside the goal stays free, so that there is always somewhere to start.
        at_goal = self._marks(goal)
        door = _pick(self._spread(at_goal) & ~at_goal & inside, draws[:, 1])
        walls = (self._obstacles(draws[:, 3:]) | ~inside) & ~at_goal & ~self._marks(door)
        distances = self._distances(walls, at_goal)
        return MazeState(walls, goal, _pick((distances > 0) & (distances <= 2 * self.size), draws[:, 2]))

    def step(self, state: MazeState, action: tf.Tensor, seed: tf.Tensor) -> tuple[MazeState, tf.Tensor, tf.Tensor]:
        wanted = state.position + tf.gather([rows * self.size + columns for rows, columns in self.MOVES], action)
        blocked = tf.gather(state.walls, wanted, batch_dims=1)
        arrived = tf.equal(wanted, state.goal)
        reward = tf.where(arrived, 1.0, tf.where(blocked, -0.1, -0.01))
        return state._replace(position=tf.where(blocked, state.position, wanted)), reward, arrived

    def observe(self, state: MazeState) -> tf.Tensor:
        planes = tf.stack([state.walls, self._marks(state.goal), self._marks(state.position)], axis=-1)
        return tf.reshape(planes, [-1, self.size, self.size, 3])

    def distances(self, observations: tf.Tensor) -> tf.Tensor:
        """int32 `[B, size, size]`: the fewest moves from each cell to the goal, or -1 where there is no way."""
        planes = tf.reshape(tf.cast(observations, tf.bool), [-1, self.size**2, 3])
        return tf.reshape(self._distances(planes[..., 0], planes[..., 1]), [-1, self.size, self.size])

    def _obstacles(self, draws: tf.Tensor) -> tf.Tensor:
        # The four quarters of the range below the rate give the four shapes: tall, both, wide and neither.
        quarter = self.obstacle_rate / 4
        tall, wide = draws < 2 * quarter, (draws >= quarter) & (draws < 3 * quarter)
        corners = draws < self.obstacle_rate
        return corners | _shift(wide, 1) | _shift(tall, self.size) | _shift(tall & wide, self.size + 1)

    def _distances(self, walls: tf.Tensor, at_goal: tf.Tensor) -> tf.Tensor:
        def flood(moves: tf.Tensor, front: tf.Tensor, distances: tf.Tensor) -> tuple[tf.Tensor, ...]:
            distances = tf.where(front, moves, distances)
            return moves + 1, self._spread(front) & ~walls & (distances < 0), distances

        start = (tf.constant(0), at_goal, -tf.ones_like(walls, tf.int32))
        return tf.while_loop(lambda _, front, __: tf.reduce_any(front), flood, start)[2]

    def _spread(self, cells: tf.Tensor) -> tf.Tensor:
        """The cells and their neighbours. None is on the border, so nothing spills into another row."""
        cells = cells | _shift(cells, 1) | _shift(cells, -1)
        return cells | _shift(cells, self.size) | _shift(cells, -self.size)

    def _marks(self, cell: tf.Tensor) -> tf.Tensor:
        return tf.equal(cell[:, None], tf.range(self.size**2))


def _secret_and_clock(count: int, seed: tf.Tensor, choices: int) -> tf.Tensor:
    secret = tf.random.stateless_uniform([count], seed, 0, choices, tf.int32)
    return tf.stack([secret, tf.zeros_like(secret)], axis=1)


def _shift(cells: tf.Tensor, by: int) -> tf.Tensor:
    return tf.pad(cells[:, :-by], [[0, 0], [by, 0]]) if by > 0 else tf.pad(cells[:, -by:], [[0, 0], [0, -by]])


def _pick(allowed: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
    """The number of one allowed cell in each row, all being as likely."""
    counts = tf.cumsum(tf.cast(allowed, tf.float32), axis=1)
    return tf.reduce_sum(tf.cast(counts <= draw[:, None] * counts[:, -1:], tf.int32), axis=1)
