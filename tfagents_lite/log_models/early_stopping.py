"""Early stopping for the models of a log, and GAIL's warm start by maximum likelihood."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.context import Context
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.learning.minimizer import Adam, Minimizer
from tfagents_lite.logs.arrays import Rows, random_rows

BATCH_SIZE, UPDATES_PER_ROUND, MOST_ROUNDS, MOST_HELD_OUT = 256, 50, 400, 4096
FIRST_RATE, LAST_RATE, SLOWING = 3e-3, 2e-4, 0.7


class EarlyStopping:
    """Remembers the weights with which each model had its least loss on held-out rows.

    Args:
        models: the trainable weights of each.
    """

    def __init__(self, models: Sequence[Sequence[Any]]) -> None:
        self._models = [[(weight, np.array(weight.numpy())) for weight in weights] for weights in models]
        self._least: Any = np.inf

    def record(self, losses: np.ndarray) -> bool:
        """Whether any model has clearly improved. For ensembles, `losses` is `[models, members]`, and each weight
        has the members along its first axis."""
        losses, least = losses.astype(np.float64), self._least
        for model, is_better in zip(self._models, losses < least, strict=True):
            for weight, best in model:
                best[is_better] = weight.numpy()[is_better]
        self._least = np.fmin(least, losses)
        return bool((losses < least - 1e-4).any())

    def restore(self) -> None:
        for model in self._models:
            for weight, best in model:
                weight.assign(best)


def maximize_likelihood(
    log_likelihoods: Callable[[Nest], tf.Tensor],
    models: Sequence[Sequence[Any]],
    rows: Rows,
    context: Context,
    compiled: Callable[[Callable[[], tf.Tensor]], Callable[[], tf.Tensor]],
) -> None:
    """Leaves each model with the weights that did best on a held-out tenth of the rows.

    Args:
        log_likelihoods: the mean for each of `models`, on a batch of rows.
        compiled: compiles a function, unless the agent runs eagerly.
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

    @compiled
    def train_and_score() -> tf.Tensor:
        graph.repeat(UPDATES_PER_ROUND, update)
        return log_likelihoods(rows.take(held_out.read_value()))

    stopping, rate = EarlyStopping(models), FIRST_RATE
    for _ in range(MOST_ROUNDS):
        if not stopping.record(-train_and_score().numpy()):
            minimizer.optimizer.learning_rate = rate = rate * SLOWING
        if rate < LAST_RATE:
            break
    stopping.restore()
    context.diverged.assign(False)  # A NaN is never the best, so any such round has just been undone.
