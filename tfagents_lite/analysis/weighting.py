"""Estimates that weight logged rewards by how much likelier the policy is to take each logged action."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, MultiBinary

from tfagents_lite import spaces
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.distributions import join
from tfagents_lite.learning.log_model import LogModel
from tfagents_lite.learning.support import RARE_SHARE
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.trajectory import Nest

LEAST_EFFECTIVE = 30
"""With fewer effective episodes, an interval cannot be trusted."""
_RESAMPLES, _CHUNK, _RANDOM_DRAWS = 200, 16_384, 8
_KERNEL_WIDTH = 0.5
"""A logged number stands in for the policy's if it is within about so many of the logging policy's deviations."""


class Finding(NamedTuple):
    mean: float
    error: float
    """The standard error."""
    slack: float = 0.0
    """How much further off it may be, for reasons other than chance."""
    problems: tuple[str, ...] = ()


def is_countable(action_space: object) -> bool:
    return all(leaf.space.dtype.kind != "f" for leaf in spaces.leaves(action_space))  # type: ignore[arg-type]


def chances(candidate: Candidate, chosen: Nest, steps: Transitions, action_space: Nest) -> np.ndarray:
    """The probability with which the policy takes each logged action. The actions must be countable."""
    found = np.ones(len(steps.rewards))
    for leaf in spaces.leaves(action_space):
        space = leaf.space
        if not candidate.is_random:
            found *= (leaf.pick(chosen) == leaf.pick(steps.actions)).reshape(len(found), -1).all(axis=1)
        elif isinstance(space, Box | MultiBinary):
            found /= np.prod(space.high - space.low + 1.0) if isinstance(space, Box) else 2.0 ** math.prod(space.shape)
    for part in spaces.mask_parts(action_space) if candidate.is_random else ():
        found /= part.stop - part.start if isinstance(steps.masks, tuple) else steps.masks[:, part].sum(axis=1)
    return found


def cumulative(ratios: np.ndarray, steps: Transitions) -> np.ndarray:
    """The product of each row's ratio and those before it in its episode."""

    def summed(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values)
        return sums - (sums - values)[steps.firsts][steps.episodes]

    return np.exp(np.minimum(summed(np.log(np.where(ratios > 0, ratios, 1))), 300)) * (summed(ratios == 0) == 0)


def effective(weights: np.ndarray) -> float:
    """How many equally weighted episodes would say as much."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def importance_sampling(
    weights: np.ndarray, steps: Transitions, normalized: bool, generator: np.random.Generator
) -> Finding:
    """Per-decision importance sampling (Precup et al. 2000), with a bootstrap of whole episodes."""
    last, horizon = steps.lasts, int(steps.elapsed.max()) + 1

    def estimate(counts: np.ndarray) -> float:
        counted = counts[steps.episodes] * weights
        earned = np.bincount(steps.elapsed, counted * steps.rewards, horizon)
        if not normalized:
            return float(earned.sum() / counts.sum())
        # An episode that is over keeps its last weight, and earns nothing.
        over = np.cumsum(np.bincount(steps.elapsed[last] + 1, counted[last], horizon + 1))[:horizon]
        return float((earned / np.maximum(np.bincount(steps.elapsed, counted, horizon) + over, 1e-300)).sum())

    spread = np.std([estimate(generator.exponential(size=len(last))) for _ in range(_RESAMPLES)])
    error = max(float(spread), _least_error(weights[last], steps.returns() - steps.returns().mean()))
    return Finding(estimate(np.ones(len(last))), error, 0.0, tuple(_problems(weights[last], known=True)))


def doubly_robust(
    candidate: Candidate, chosen: Nest, model: LogModel, weights: np.ndarray | None, in_sample: bool
) -> Finding:
    """For one-step episodes (Dudik et al. 2011): a model's rewards, corrected by its weighted errors.

    Each row is predicted by the member that never saw it. With no `weights`, the logging policy is estimated too.
    """
    steps, known = model.steps, weights is not None
    rows = np.arange(len(steps.rewards))

    def rewards_of(actions: Nest) -> np.ndarray:
        def predict(at: np.ndarray) -> tf.Tensor:
            return _held_out(
                model, at, model.rewards(join(model.features(*pick_rows((steps.observations, actions), at))))
            )

        return in_chunks(predict, rows)

    draws = [candidate.act(steps.observations, steps.masks)[0] for _ in range(_RANDOM_DRAWS * candidate.is_random)]
    direct, logged = np.mean([rewards_of(actions) for actions in (chosen, *draws)], axis=0), rewards_of(steps.actions)
    if weights is None:
        weights = in_chunks(lambda at: _estimated_ratios(candidate, pick_rows(chosen, at), model, at), rows)
    problems, errors = tuple(_problems(weights, known)), steps.rewards - logged
    weights = weights / (weights.mean() or 1)
    correction = float(np.mean(weights * errors))
    error = max(np.std(direct + weights * (errors - correction)) / len(rows) ** 0.5, _least_error(weights, errors))
    if in_sample and correction > 0:  # The policy may have learnt which rows were lucky, which the model has not.
        return Finding(float(direct.mean()), error, correction, problems)
    return Finding(float(direct.mean()) + correction, error, 0.0 if known else abs(correction) / 2, problems)


def in_chunks(function: Callable[[np.ndarray], tf.Tensor], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([function(rows[at : at + _CHUNK]) for at in range(0, len(rows), _CHUNK)]).astype(np.float64)


def _held_out(model: LogModel, rows: np.ndarray, outputs: tf.Tensor) -> tf.Tensor:
    return tf.gather_nd(outputs, np.stack([model.folds[rows], np.arange(len(rows))], axis=1))


def _estimated_ratios(candidate: Candidate, chosen: Nest, model: LogModel, rows: np.ndarray) -> tf.Tensor:
    codec, ratios = model.codec, tf.ones([len(rows)])
    observations, actions, masks = pick_rows((*model.steps[:2], model.steps.masks), rows)
    outputs = _held_out(model, rows, model.behaviour_outputs(*model.features(observations)))
    behaviour = model.behaviour(outputs, masks if isinstance(masks, tuple) else tf.constant(masks))
    for part, output, log_std, taken, wanted in behaviour.components(codec.from_env(actions), codec.from_env(chosen)):
        if candidate.is_random:  # Its probability is the same for all legal actions, and the weights are normalised.
            ours = 1 / tf.reduce_sum(tf.cast(output > -1e8, tf.float32), axis=1) if part.masked else 1.0
        elif part.continuous:
            ours = part.distribution(wanted, log_std + math.log(_KERNEL_WIDTH)).prob(taken)
        else:
            ours = tf.cast(tf.reduce_all(taken == wanted, axis=1), tf.float32)
        least = RARE_SHARE / (part.width if part.masked else 2**part.size) / 4
        ratios *= ours / tf.maximum(part.distribution(output, log_std).prob(taken), least)
    return ratios


def _least_error(weights: np.ndarray, errors: np.ndarray) -> float:
    """The error that the weights imply. The rows' own spread misses it when no heavy row drew a rare reward."""
    return float(np.sqrt(np.mean(np.square(errors)) / max(effective(weights), 1)))


def _problems(weights: np.ndarray, known: bool) -> Iterator[str]:
    if (count := effective(weights)) < LEAST_EFFECTIVE:
        yield f"the log is worth only {count:.0f} episodes of this policy"
    elif known and abs(weights.mean() - 1) > 0.1 + 4 * weights.std() / len(weights) ** 0.5:
        yield (
            f"the importance weights average {weights.mean():.2f} in place of 1, so the propensities are wrong or "
            "the log never takes some of the policy's actions"
        )
