"""Estimates that weight logged rewards by how much likelier the policy is to take each logged action."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, MultiBinary

from tfagents_lite import spaces
from tfagents_lite.analysis import subgroups
from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.evidence import Decisions
from tfagents_lite.learning.log_model import LogModel, for_each_member
from tfagents_lite.learning.support import RARE_SHARE
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.ensemble import MEMBERS
from tfagents_lite.trajectory import Nest

LEAST_EFFECTIVE = 30
"""With fewer effective episodes, an interval cannot be trusted."""
_RANDOM_DRAWS, _ROWS_FOR_MEMBERS = 8, 4096
_KERNEL_WIDTH = 0.5
"""A logged number stands in for the policy's if it is within about so many of the logging policy's deviations."""


class Finding(NamedTuple):
    contributions: np.ndarray
    """What each of `episodes` adds to the estimate, which is their mean."""
    episodes: np.ndarray
    error: float
    """The standard error."""
    slack: float = 0.0
    """How much further off it may be, for reasons other than chance."""
    problems: tuple[str, ...] = ()


def is_countable(action_space: object) -> bool:
    return all(leaf.space.dtype.kind != "f" for leaf in spaces.leaves(action_space))  # type: ignore[arg-type]


def chances(candidate: Candidate, decisions: Decisions, steps: Transitions, action_space: Nest) -> np.ndarray:
    """The probability with which the policy takes each logged action. The actions must be countable."""
    if not candidate.is_random:
        return decisions.matches.astype(np.float64)
    found = np.ones(len(steps.rewards))
    for leaf in spaces.leaves(action_space):
        if isinstance(space := leaf.space, Box | MultiBinary):
            found /= np.prod(space.high - space.low + 1.0) if isinstance(space, Box) else 2.0 ** math.prod(space.shape)
    for part in spaces.mask_parts(action_space):
        found /= part.stop - part.start if isinstance(steps.masks, tuple) else steps.masks[:, part].sum(axis=1)
    return found


def estimated_ratios(candidate: Candidate, decisions: Decisions, model: LogModel) -> np.ndarray:
    """Without propensities: the policy's probability of each logged action over the learnt logging policy's."""

    def of_rows(rows: np.ndarray) -> tf.Tensor:
        situation, *actions = pick_rows((model.situations, model.steps.actions, decisions.actions), rows)
        behaviour, (logged, chosen) = model.behaviour(situation), map(model.codec.from_env, actions)
        ours, least = tf.ones([len(rows)]), 1.0
        for part, output, log_std, taken, wanted in behaviour.mode_of(chosen).components(logged, chosen):
            if candidate.is_random:  # It takes all legal actions equally often, and the weights are normalised.
                ours /= tf.reduce_sum(tf.cast(output > -1e8, tf.float32), axis=1) if part.masked else 1.0
            elif part.continuous:
                ours *= part.distribution(wanted, log_std + math.log(_KERNEL_WIDTH)).prob(taken)
            else:
                ours *= tf.cast(tf.reduce_all(taken == wanted, axis=1), tf.float32)
            least /= part.width if part.masked else 2**part.size
        return ours / tf.maximum(tf.exp(behaviour.log_prob(logged)), max(least * RARE_SHARE / 4, 1e-30))

    return model.held_out(of_rows, np.arange(len(decisions.known)))


def cumulative(ratios: np.ndarray, steps: Transitions) -> np.ndarray:
    """The product of each row's ratio and those before it in its episode."""

    def summed(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values)
        return sums - (sums - values)[steps.firsts][steps.episodes]

    return np.exp(np.minimum(summed(np.log(np.where(ratios > 0, ratios, 1))), 300)) * (summed(ratios == 0) == 0)


def effective(weights: np.ndarray) -> float:
    """How many equally weighted episodes would say as much."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def importance_sampling(weights: np.ndarray, steps: Transitions, normalized: bool) -> Finding:
    """Per-decision importance sampling (Precup et al. 2000)."""
    last, elapsed, count = steps.lasts, steps.elapsed, len(steps.lasts)
    contributions = np.bincount(steps.episodes, weights * steps.rewards)
    if normalized:
        # An episode that is over keeps its last weight, and earns nothing.
        over = np.cumsum(np.bincount(elapsed[last] + 1, weights[last]))[:-1]
        mean_weights = np.maximum((np.bincount(elapsed, weights) + over) / count, 1e-300)
        mean_rewards = np.bincount(elapsed, weights * steps.rewards) / count / mean_weights
        # The ratio of two means, linearised, so that the spread of the contributions gives its error.
        during = np.bincount(steps.episodes, weights / mean_weights[elapsed] * (steps.rewards - mean_rewards[elapsed]))
        missed = np.append(np.cumsum((mean_rewards / mean_weights)[::-1])[::-1], 0)[elapsed[last] + 1]
        contributions = mean_rewards.sum() + during - weights[last] * missed
    returns = steps.returns()
    error = max(contributions.std() / count**0.5, _least_error(weights[last], returns - returns.mean()))
    return Finding(contributions, np.arange(count), error, 0.0, tuple(_too_few(weights[last])))


def predicted_rewards(model: LogModel, actions: Nest) -> np.ndarray:
    """Of an action in each logged state, by the member that never saw that row."""
    rows = np.arange(len(model.folds))
    return model.held_out(lambda at: model.rewards(*pick_rows((model.situations, actions), at)), rows)


def doubly_robust(
    candidate: Candidate, decisions: Decisions, model: LogModel, weights: np.ndarray, known: bool, in_sample: bool
) -> Finding:
    """For one-step episodes (Dudik et al. 2011): a model's rewards, corrected by its weighted errors.

    Args:
        known: whether the weights come from logged propensities.
    """
    steps, draws = model.steps, [decisions.actions]
    if candidate.is_random:
        draws += [candidate.act(steps.observations, steps.masks)[0] for _ in range(_RANDOM_DRAWS)]
    direct = np.mean([predicted_rewards(model, actions) for actions in draws], axis=0)
    errors, weights = steps.rewards - predicted_rewards(model, steps.actions), weights / (weights.mean() or 1)
    correction = float(np.mean(weights * errors))
    contributions = direct + weights * (errors - correction)
    error = max(contributions.std() / len(direct) ** 0.5, _least_error(weights, errors))
    if not is_countable(model.env_spaces.action):  # Weights of nearby numbers correct only part of the model's error.
        error = np.hypot(error, _disagreement(model, decisions))
    episodes, problems = np.arange(len(direct)), tuple(_too_few(weights))
    if in_sample and correction > 0:  # The policy may have learnt which rows were lucky, which the model has not.
        return Finding(contributions, episodes, error, correction, problems)
    return Finding(contributions + correction, episodes, error, 0.0 if known else abs(correction) / 2, problems)


def wrong_propensities(
    model: LogModel, decisions: Decisions, propensities: np.ndarray, times: np.ndarray | None, rows: np.ndarray
) -> Iterator[str]:
    """With true propensities, the weights of the policy's actions average 1 in any group of states.

    Args:
        rows: those that the weights count.
    """
    weights = decisions.matches[rows] / propensities[rows]
    if not weights.any():
        return
    advice = "so the propensities are wrong, or the log never takes some of the policy's actions"
    mean = weights.mean()
    if abs(mean - 1) > 0.05 + 4 * weights.std() / len(rows) ** 0.5:
        yield f"the importance weights average {mean:.2f} in place of 1, {advice}"
        return
    # A group in which the action is rare may have drawn it never, and then its own spread is too small.
    variances = np.maximum(np.exp(-np.maximum(decisions.log_probs[rows], -7)) - 1, weights.var())
    columns = subgroups.columns_of(model, times, decisions, rows)
    if group := subgroups.off_centre(columns, weights - mean, variances):
        yield (
            f"the importance weights average {weights[group.rows].mean():.2f} in place of 1 in a group of rows that is "
            f"marked by {' and '.join(group.names)}, {advice}"
        )


def _disagreement(model: LogModel, decisions: Decisions) -> float:
    """The standard deviation of the members' mean rewards."""
    asked = for_each_member(pick_rows((model.situations, decisions.actions), model.sample[:_ROWS_FOR_MEMBERS]))
    return float(np.reshape(model.rewards(*asked), (MEMBERS, -1)).mean(axis=1, dtype=np.float64).std(ddof=1))


def _least_error(weights: np.ndarray, errors: np.ndarray) -> float:
    """The error that the weights imply. The rows' own spread misses it when no heavy row drew a rare reward."""
    return float(np.sqrt(np.mean(np.square(errors)) / max(effective(weights), 1)))


def _too_few(weights: np.ndarray) -> Iterator[str]:
    if (count := effective(weights)) < LEAST_EFFECTIVE:
        yield f"the log is worth only {count:.0f} episodes of this policy"
