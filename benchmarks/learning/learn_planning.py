"""ValueIteration on generated mazes that it has not seen, beside a single iteration and a plain CNN.

The score is the percentage of mazes solved in at most twice the moves of the shortest path.
"""

import keras
import numpy as np
import tensorflow as tf
from harness import Case, main

import tfagents_lite as rl
from tfagents_lite.envs import Maze
from tfagents_lite.models import ValueIteration

TRAINING_MAPS, TEST_MAPS = 5000, 2000


def draw_mazes(maze, count, seed):
    return maze.observe(maze.reset(count, tf.constant(seed))).numpy()


def unseen_mazes(maze, seed):
    return draw_mazes(maze, TEST_MAPS, [10_000 + seed, 0])


def success_rate(maze, observations, choose):
    """Plays all the mazes at once. `choose(numbers, observations)` gives an action for each that is left."""
    observations, each = observations.copy(), np.arange(len(observations))
    allowed = 2 * maze.distances(observations).numpy()[observations[..., 2]]
    cells, solved = np.argwhere(observations[..., 2])[:, 1:], np.zeros(len(each), bool)
    for moves in range(allowed.max()):
        playing = each[~solved & (moves < allowed)]
        if not len(playing):
            break
        wanted = cells[playing] + np.array(maze.MOVES)[choose(playing, observations[playing])]
        blocked = observations[playing, *wanted.T, 0]
        cells[playing] = np.where(blocked[:, None], cells[playing], wanted)
        observations[..., 2] = False
        observations[each, *cells.T, 2] = True
        solved |= observations[each, *cells.T, 1]
    return 100 * solved.mean()


def q_learning(make_encoder):
    def run(seed):
        maze = Maze(8)
        agent = rl.SyncDQN(
            seed=seed,
            encoder=make_encoder(),
            gamma=0.9,
            normalize_rewards=False,
            td_lambda=0.3,
            learning_rate=rl.schedules.Linear(1e-3, 0, 250_000),
            rollout_steps=16,
            batch_size=128,
            layer_norm=False,
            exploration=rl.EpsilonGreedy(rl.schedules.Linear(1.0, 0.05, 100_000)),
        )
        logs = agent.fit(maze, 250_000, verbose=0).history
        score = success_rate(maze, unseen_mazes(maze, seed), lambda _, observations: agent.predict(observations))
        return {"score": score, "curve": list(zip(logs["env_steps"], logs["episode_return"], strict=True))}

    return run


def shortest_moves(maze, observations):
    """bool `[N, size, size, 8]`: the moves that begin a shortest path from each cell."""
    distances = maze.distances(observations).numpy()
    after = np.stack([np.roll(distances, (-rows, -columns), (1, 2)) for rows, columns in maze.MOVES], axis=-1)
    return (after == distances[..., None] - 1) & (distances[..., None] > 0)


def planner(iterations):
    """A function from mazes to the features of all their cells, and the layer that holds its weights."""
    layer = ValueIteration(iterations)
    return layer.plan, layer


def convolutions():
    """Enough layers for each cell to see the whole map."""
    layers = keras.Sequential([keras.layers.Conv2D(16, 5, padding="same", activation="relu") for _ in range(7)])
    return lambda observations: layers(tf.cast(observations[..., :2], tf.float32)), layers


def imitation(make_network, learning_rate, updates=1000, maps_per_update=16):
    """Cross-entropy on the shortest moves of all cells at once, with a linear layer from features to moves."""

    def run(seed):
        keras.utils.set_random_seed(seed)
        maze, (features, network), head = Maze(16), make_network(), keras.layers.Dense(len(Maze.MOVES))
        mazes = draw_mazes(maze, TRAINING_MAPS, [seed, 0])
        labels = shortest_moves(maze, mazes)
        head(features(mazes[:1]))
        weights = network.trainable_weights + head.trainable_weights
        rate = keras.optimizers.schedules.CosineDecay(learning_rate, updates)
        optimizer = keras.optimizers.Adam(rate, global_clipnorm=1.0)
        optimizer.build(weights)

        @tf.function(jit_compile=isinstance(network, ValueIteration), autograph=False)
        def update(observations, best):
            labelled = tf.cast(tf.reduce_any(best, axis=-1), tf.float32)
            with tf.GradientTape() as tape:
                log_probs = tf.nn.log_softmax(head(features(observations)))
                of_any_best = tf.reduce_logsumexp(tf.where(best, log_probs, -1e9), axis=-1)
                loss = -tf.reduce_sum(labelled * of_any_best) / tf.reduce_sum(labelled)
            optimizer.apply(tape.gradient(loss, weights), weights)

        for batch in np.random.default_rng(seed).integers(TRAINING_MAPS, size=(updates, maps_per_update)):
            update(mazes[batch], labels[batch])
        unseen = unseen_mazes(maze, seed)
        moves = np.concatenate([head(features(part)).numpy().argmax(-1) for part in np.split(unseen, 10)])
        return {"score": success_rate(maze, unseen, lambda numbers, seen: moves[numbers][seen[..., 2]])}

    return run


CASES = [
    Case("8x8 by Q-learning", "10 iterations", q_learning(lambda: ValueIteration(10)), 95),
    Case("8x8 by Q-learning", "one iteration", q_learning(lambda: ValueIteration(1)), seeds=1),
    Case("8x8 by Q-learning", "plain CNN", q_learning(lambda: None), seeds=1),
    Case("16x16 by imitation", "20 iterations", imitation(lambda: planner(20), 2e-2), 95),
    Case("16x16 by imitation", "one iteration", imitation(lambda: planner(1), 2e-2), seeds=1),
    Case("16x16 by imitation", "plain CNN", imitation(convolutions, 3e-3), seeds=1),
]

if __name__ == "__main__":
    main("planning", CASES)
