"""A grid with walls and a goal, drawn anew for each episode."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.envs.graph_env import GraphEnv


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
        self.observation_space = gym.spaces.Box(0, 1, (self.size, self.size, 3), np.bool_)  # type: ignore[arg-type]
        self.action_space = gym.spaces.Discrete(len(self.MOVES))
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


def _shift(cells: tf.Tensor, by: int) -> tf.Tensor:
    return tf.pad(cells[:, :-by], [[0, 0], [by, 0]]) if by > 0 else tf.pad(cells[:, -by:], [[0, 0], [0, -by]])


def _pick(allowed: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
    """The number of one allowed cell in each row, all being as likely."""
    counts = tf.cumsum(tf.cast(allowed, tf.float32), axis=1)
    return tf.reduce_sum(tf.cast(counts <= draw[:, None] * counts[:, -1:], tf.int32), axis=1)
