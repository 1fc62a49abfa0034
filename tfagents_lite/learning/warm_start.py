"""Maximum likelihood on a log, stopped where it no longer helps on rows that are held out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.logs.logged_arrays import Rows, random_rows
from tfagents_lite.trajectory import Nest

BATCH_SIZE, UPDATES_PER_ROUND, MOST_ROUNDS, MOST_HELD_OUT = 256, 50, 400, 4096
FIRST_RATE, LAST_RATE, SLOWING = 3e-3, 2e-4, 0.7


def maximize_likelihood(
    log_likelihoods: Callable[[Nest], tf.Tensor],
    models: Sequence[Sequence[Any]],
    rows: Rows,
    context: Context,
    wrap: Callable[[Callable[[], tf.Tensor]], Callable[[], tf.Tensor]],
) -> None:
    """Leaves each model with the weights that did best on the held-out tenth.

    Args:
        log_likelihoods: the mean for each model, on a batch of rows.
        models: the trainable weights of each.
        rows: the log.
        context: for seeds.
        wrap: compiles a function.
    """
    order = np.random.default_rng(context.seed().numpy().view(np.uint32)).permutation(rows.count)
    held = min(max(rows.count // 10, 1), MOST_HELD_OUT)
    held_out, trained_on = (tf.Variable(part) for part in (order[:held], order[min(held, rows.count - 1) :]))
    variables = [weight for weights in models for weight in weights]
    minimizer = Minimizer(Adam(FIRST_RATE), variables, context, "warm_start")

    def update(_: tf.Tensor) -> None:
        places = random_rows(context.uniform([BATCH_SIZE, 2]), trained_on.shape[0])
        batch = rows.take(tf.gather(trained_on, places))
        minimizer.step(lambda: -tf.reduce_sum(log_likelihoods(batch)), max_grad_norm=10.0)

    @wrap
    def train_and_score() -> tf.Tensor:
        graph.repeat(UPDATES_PER_ROUND, update)
        return log_likelihoods(rows.take(held_out.read_value()))

    best_scores, rate = np.full(len(models), -np.inf), FIRST_RATE
    best_weights = [[weight.numpy() for weight in weights] for weights in models]
    for _ in range(MOST_ROUNDS):
        scores = train_and_score().numpy()
        if not (scores > best_scores + 1e-4).any():
            minimizer.optimizer.learning_rate = rate = rate * SLOWING
        for index in np.flatnonzero(scores > best_scores).tolist():
            best_scores[index], best_weights[index] = scores[index], [weight.numpy() for weight in models[index]]
        if rate < LAST_RATE:
            break
    for variable, value in zip(variables, (value for values in best_weights for value in values), strict=True):
        variable.assign(value)
    context.diverged.assign(False)  # A NaN is never the best, so any such round has just been undone.
