import itertools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted

import tfagents_lite as rl
from tfagents_lite.envs import Maze
from tfagents_lite.models import ValueIteration


def draw(maze, count, seed=0):
    state = maze.reset(count, tf.constant([seed, 0]))
    return state, maze.observe(state).numpy()


def breadth_first(observation):
    distances = np.where(observation[..., 1], 0, -1)
    queue = [tuple(np.argwhere(observation[..., 1])[0])]
    for row, column in queue:
        for cell in ((row + down, column + right) for down, right in Maze.MOVES):
            if not observation[(*cell, 0)] and distances[cell] < 0:
                distances[cell] = distances[row, column] + 1
                queue.append(cell)
    return distances


@pytest.mark.parametrize(("size", "obstacle_rate"), [(5, 1.0), (8, 0.2), (16, 0.3), (7, 0.0)])
def test_every_maze_has_a_border_and_a_way_to_the_goal(size, obstacle_rate):
    maze = Maze(size, obstacle_rate)
    mazes = draw(maze, 100)[1]
    for observation, distances in zip(mazes, maze.distances(mazes).numpy(), strict=True):
        walls, goal, agent = np.moveaxis(observation, -1, 0)
        assert walls[[0, -1]].all() and walls[:, [0, -1]].all()
        assert goal.sum() == agent.sum() == 1 and observation.sum(axis=-1).max() == 1
        np.testing.assert_array_equal(distances, breadth_first(observation))
        assert 1 <= distances[agent][0] <= 2 * size


def test_moves_walls_and_rewards():
    maze, each = Maze(), np.arange(400)
    (state, before), actions = draw(maze, 400), each % 8
    state, reward, terminated = maze.step(state, tf.constant(actions), None)
    after, start = maze.observe(state).numpy(), np.argwhere(before[..., 2])[:, 1:]
    wanted = start + np.array(Maze.MOVES)[actions]
    blocked, arrived, _ = before[each, *wanted.T].T
    assert blocked.any() and arrived.any() and not (blocked | arrived).all()
    np.testing.assert_array_equal(np.argwhere(after[..., 2])[:, 1:], np.where(blocked[:, None], start, wanted))
    np.testing.assert_array_equal(after[..., :2], before[..., :2])
    np.testing.assert_array_equal(terminated, arrived)
    np.testing.assert_allclose(reward, np.select([arrived, blocked], [1, -0.1], -0.01))


def test_each_episode_has_a_new_map():
    env = rl.envs.GymnasiumView(Maze())
    observations = [env.reset(seed=0)[0], *(env.reset()[0] for _ in range(20))]
    assert len({observation[..., 0].tobytes() for observation in observations}) == 21
    assert env.observation_space.contains(observations[0])
    np.testing.assert_array_equal(env.reset(seed=0)[0], observations[0])


def test_it_is_value_iteration():
    random, layer = np.random.default_rng(0), ValueIteration(3)
    planes = random.random((2, 4, 6, 4), np.float32)
    layer(planes)
    layer.set_weights([random.normal(size=weight.shape) for weight in layer.weights])
    reward_kernel, reward_bias, discount_kernel, discount_bias, logits = layer.get_weights()
    rewards = planes[..., :3] @ reward_kernel + reward_bias
    discounts = 1 / (1 + np.exp(-4 * (planes[..., :3] @ discount_kernel + discount_bias)))
    moves, q = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), np.zeros((2, 4, 6, 9))
    for _ in range(3 + 1):
        arrival = np.pad(rewards + discounts * q.max(axis=-1), [(0, 0), (1, 1), (1, 1)])
        for n, row, column in itertools.product(range(2), range(4), range(6)):
            q[n, row, column] = moves @ arrival[n, row : row + 3, column : column + 3].ravel()
    np.testing.assert_allclose(layer.plan(planes), q, atol=1e-5)
    planes[0, 1, 5, 3] = planes[1, 3, 0, 3] = 9
    np.testing.assert_allclose(layer(planes), q[[0, 1], [1, 3], [5, 0]], atol=1e-5)


def test_the_right_weights_give_shortest_paths_on_a_map_of_any_size():
    layer = ValueIteration(60)
    layer.build((None, 5, 5, 3))
    layer.set_weights([np.array(x) for x in ([0, 1], 0, [-9, -9], np.log(9) / 4, 99 * np.eye(9))])
    mazes = draw(Maze(20), 5)[1]
    distances = Maze(20).distances(mazes).numpy()
    values = np.max(layer.plan(mazes), axis=-1)
    np.testing.assert_allclose(values[distances > 0], 0.9 ** (distances[distances > 0] - 1), rtol=1e-4)


def test_an_agent_trains_every_weight_and_keeps_them_when_saved(tmp_path):
    mazes, untrained = draw(Maze(), 4)[1], ValueIteration(3)
    untrained(mazes)
    agent = fitted("SyncDQN", Maze, encoder=ValueIteration(3))
    for first, last in zip(untrained.get_weights(), agent.settings.encoder.get_weights(), strict=True):
        assert (first != last).any()
    agent.save(tmp_path / "planner.keras")
    loaded = rl.load(tmp_path / "planner.keras")
    assert loaded.settings.encoder.iterations == 3
    np.testing.assert_array_equal(loaded.estimates(mazes)["q_values"], agent.estimates(mazes)["q_values"])
    served = tf.saved_model.load(agent.export(tmp_path / "served"))
    answer = served.signatures["serving_default"](observation=tf.constant(mazes))
    np.testing.assert_allclose(answer["q_values"], agent.estimates(mazes)["q_values"], atol=1e-6)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="last two planes mark the goals and the agent"):
        fitted("SyncDQN", lambda: gym.make("CartPole-v1"), encoder=ValueIteration())
    with pytest.raises(ValueError, match="last two planes mark the goals and the agent"):
        fitted("SyncDQN", lambda: gym.make("Blackjack-v1"), encoder=ValueIteration())
    with pytest.raises(ValueError, match="iterations must be"):
        ValueIteration(0)
    with pytest.raises(ValueError, match="size must be a whole number from 5 to 64"):
        Maze(3)
