"""Trains a value iteration network by Q-learning, and draws its values on generated mazes that it has not seen."""

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import tfagents_lite as rl

maze = rl.envs.Maze(size=8)
agent = rl.SyncDQN(
    encoder=rl.models.ValueIteration(iterations=10),
    gamma=0.9,
    normalize_rewards=False,
    td_lambda=0.3,
    learning_rate=rl.schedules.Linear(1e-3, 0, 250_000),
    rollout_steps=16,
    batch_size=128,
    layer_norm=False,
    exploration=rl.EpsilonGreedy(rl.schedules.Linear(1.0, 0.05, 100_000)),
    seed=0,
)
agent.fit(maze, steps=250_000)

figure = Figure(figsize=(12, 3), layout="constrained")
unseen = maze.observe(maze.reset(4, tf.constant([123, 456]))).numpy()
for panel, observation in zip(figure.subplots(1, len(unseen)), unseen, strict=True):
    # The same maze, with the agent in each cell from which the goal can be reached.
    rows, columns = np.nonzero(maze.distances(observation[None])[0] > 0)
    placed = np.repeat(observation[None], len(rows), axis=0)
    placed[..., 2] = False
    placed[np.arange(len(rows)), rows, columns, 2] = True

    values = np.full(observation.shape[:2], np.nan)
    values[rows, columns] = agent.estimates(placed)["value"]
    down, right = np.array(maze.MOVES)[agent.predict(placed)].T
    panel.imshow(observation[..., 0], cmap="gray_r")
    image = panel.imshow(values, vmin=0.3, vmax=1)
    panel.quiver(columns, rows, right, -down, pivot="middle", color="black", scale=14)
    panel.plot(*np.argwhere(observation[..., 1])[0, ::-1], "r*", markersize=16)
    panel.set_axis_off()
figure.colorbar(image, ax=figure.axes, label="learnt value")
figure.savefig("value_map.png", dpi=80)
print("Wrote value_map.png")
