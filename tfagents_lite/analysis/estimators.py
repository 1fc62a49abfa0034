"""The estimators of a policy's return: importance sampling, doubly robust, and simulation in a model of the log."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, MultiBinary
from scipy import stats

from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.log_models.coverage import FAR, RARE_SHARE, Shortfall, Support
from tfagents_lite.log_models.ensemble import MEMBERS, LogModel, Situation, for_each_member
from tfagents_lite.logs import picks
from tfagents_lite.logs.arrays import pick_rows
from tfagents_lite.logs.transitions import Transitions

CERTAIN = 0.999
"""A propensity above this leaves no chance to any other action."""
_LEAST_EFFECTIVE = 30
"""With fewer effective episodes, an interval cannot be trusted."""
_RANDOM_DRAWS, _ROWS_FOR_MEMBERS = 8, 4096
_KERNEL_WIDTH = 0.5
"""A logged number stands in for the policy's if it is within about so many of the logging policy's deviations."""
_STEPS_OF_A_MEMBER, _LEAST_EPISODES, _MOST_EPISODES = 20_000, 50, 2000
_MOST_OUTLIVING = 0.02


class Doubt(NamedTuple):
    problem: str = ""
    """Why the estimate should not be used. It is empty for a small doubt."""
    slack: float = 0.0
    """How much it widens the interval."""


class Finding(NamedTuple):
    contributions: np.ndarray
    """What each of `episodes` adds to the estimate, which is their mean."""
    episodes: np.ndarray
    standard_error: float
    doubts: list[Doubt]
    weights: Any = None
    """Of each episode. Like the next, it is None for a simulation."""
    errors: Any = None
    """What the weights multiply: each episode's return, less what was expected."""
    members: Any = 0.0
    """How far each member of a model is from their mean, scaled so that the squares add up to a variance."""


class Decisions:
    """What the policy does in each logged state.

    Attributes:
        known: whether the action is in the log's space, and legal.
        asked: `[N, size]`, the action as it was before it was brought into that space.
        matches: whether it is the logged action.
    """

    ratios: np.ndarray
    """The policy's probability of each logged action, over the logging policy's."""
    log_probs: np.ndarray
    """Of the action, under the learnt logging policy. A log with lists has none."""

    def __init__(self, candidate: Candidate, steps: Transitions, env_spaces: EnvSpaces) -> None:
        self.candidate = candidate
        self.actions, self.known, self.asked = candidate.ask(steps.observations, steps.masks)
        if steps.counts is not None:
            self.known &= ~np.logical_or(*picks.faults(picks.places_of(env_spaces, self.actions), steps.counts))
        self.matches = self.known & are_equal(self.actions, steps.actions)


def are_equal(actions: Nest, others: Nest) -> np.ndarray:
    pairs = zip(tf.nest.flatten(actions), tf.nest.flatten(others), strict=True)
    return np.all([(ours == theirs).reshape(len(ours), -1).all(axis=1) for ours, theirs in pairs], axis=0)


def is_countable(action_space: gym.Space) -> bool:
    return all(leaf.space.dtype.kind != "f" for leaf in spaces.leaves(action_space))


def uniform_chances(steps: Transitions, env_spaces: EnvSpaces) -> np.ndarray:
    """The probability with which "random" takes each logged action. It fills a slate in turn, from what is left."""
    action_space, found = env_spaces.action, np.ones(len(steps.rewards))
    if steps.counts is not None:
        places = picks.places_of(env_spaces, steps.actions)
        for turn, part in enumerate(spaces.mask_parts(action_space)):
            if isinstance(steps.masks, tuple):
                found /= steps.counts - turn
            else:
                legal = steps.masks[:, part]
                found /= legal.sum(axis=1) - np.take_along_axis(legal, places[:, :turn], axis=1).sum(axis=1)
        return found
    for leaf in spaces.leaves(action_space):
        if isinstance(space := leaf.space, Box | MultiBinary):
            found /= np.prod(space.high - space.low + 1.0) if isinstance(space, Box) else 2.0 ** math.prod(space.shape)
    for part in spaces.mask_parts(action_space):
        found /= part.stop - part.start if isinstance(steps.masks, tuple) else steps.masks[:, part].sum(axis=1)
    return found


def estimated_ratios(model: LogModel, decisions: Decisions) -> np.ndarray:
    """Without propensities: the policy's probability of each logged action over the learnt logging policy's."""

    def ratios(situation: Situation, *actions: Nest) -> tf.Tensor:
        behaviour, (logged, chosen) = model.behaviour(situation), map(model.codec.from_env, actions)
        ours, least = tf.ones([len(situation.elapsed)]), 1.0
        for part, output, log_std, taken, wanted in behaviour.mode_of(chosen).components(logged, chosen):
            if decisions.candidate.is_random:  # Uniform over legal actions. Constant factors cancel in the weights.
                ours /= tf.reduce_sum(tf.cast(output > -1e8, tf.float32), axis=1) if part.masked else 1.0
            elif part.continuous:
                ours *= part.distribution(wanted, log_std + math.log(_KERNEL_WIDTH)).prob(taken)
            else:
                ours *= tf.cast(tf.reduce_all(taken == wanted, axis=1), tf.float32)
            least /= part.width if part.masked else 2**part.size
        return ours / tf.maximum(tf.exp(behaviour.log_prob(logged)), max(least * RARE_SHARE / 4, 1e-30))

    return model.held_out(ratios, model.situations, model.steps.actions, decisions.actions)


def cumulative(ratios: np.ndarray, steps: Transitions) -> np.ndarray:
    """The product of each row's ratio and those before it in its episode."""

    def summed(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values)
        return sums - (sums - values)[steps.firsts][steps.episodes]

    return np.exp(np.minimum(summed(np.log(np.where(ratios > 0, ratios, 1))), 300)) * (summed(ratios == 0) == 0)


def counted_rows(weights: np.ndarray, steps: Transitions) -> np.ndarray:
    """After a step that the policy would not have taken, an episode's propensities count for nothing."""
    return (steps.elapsed == 0) | (np.roll(weights, 1) > 0)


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
    return _weighted(contributions, weights[last], returns - returns.mean())


def doubly_robust(expected: np.ndarray, errors: np.ndarray, weights: np.ndarray, among: np.ndarray) -> Finding:
    """For one-step episodes (Dudik et al. 2011): a model's rewards, corrected by its errors with normalised weights.

    Args:
        expected: the model's reward for the policy's action.
        errors: each logged reward, less the model's.
        among: the rows to judge. The others count as 0.
    """
    weights = weights * among * among.mean() / (np.mean(weights * among) or 1)
    correction = weights @ errors / max(among.sum(), 1)
    return _weighted(among * (expected + correction) + weights * (errors - correction), weights, errors)


def expected_rewards(rewards_of: Callable[[Nest], np.ndarray], decisions: Decisions, steps: Transitions) -> np.ndarray:
    """A model's reward for the policy in each row."""
    draws = [decisions.actions]
    if decisions.candidate.is_random:
        draws += [decisions.candidate.act(steps.observations, steps.masks)[0] for _ in range(_RANDOM_DRAWS)]
    return np.mean([rewards_of(actions) for actions in draws], axis=0)


def with_model_error(finding: Finding, model: LogModel, decisions: Decisions) -> Finding:
    """For actions that are numbers. The weights of nearby numbers correct only part of the model's error."""
    asked = for_each_member(pick_rows((model.situations, decisions.actions), model.sample[:_ROWS_FOR_MEMBERS]))
    by_member = np.reshape(model.rewards(*asked), (MEMBERS, -1)).mean(axis=1, dtype=np.float64)
    members = (by_member - by_member.mean()) / (MEMBERS - 1) ** 0.5
    return finding._replace(standard_error=math.hypot(finding.standard_error, *members), members=members)


def _weighted(contributions: np.ndarray, weights: np.ndarray, errors: np.ndarray) -> Finding:
    # The weights imply an error too. The rows' own spread misses it when no heavy row drew a rare reward.
    least = np.sqrt(np.mean(np.square(errors)) / max(effective(weights), 1))
    error = float(max(contributions.std() / len(weights) ** 0.5, least))
    return Finding(contributions, np.arange(len(weights)), error, [], weights, errors)


def too_few(count: float, whose: str) -> list[Doubt]:
    """For so many effective episodes."""
    return [Doubt(f"the log is worth only {count:.0f} episodes of {whose}")] if count < _LEAST_EFFECTIVE else []


def margin_of_error(finding: Finding, episodes: float) -> float:
    """Half the width of a 95% interval for chance alone."""
    quantile = stats.t.ppf(0.975, max(episodes - 1, 1))
    # Cornish and Fisher's term for skew: with a heavy tail, most logs understate both the mean and its error.
    spread = finding.contributions - finding.contributions.mean()
    quantile += abs(np.sum(spread**3)) / (np.sum(spread**2) ** 1.5 or 1) * (2 * quantile**2 + 1) / 6
    return float(quantile * finding.standard_error)


class _Played(NamedTuple):
    returns: np.ndarray
    """`[MEMBERS, count]`."""
    shortfall: Shortfall
    outliving: float
    """The share of the episodes that had not ended after as many steps as the longest logged one."""


def simulate(model: LogModel, candidate: Candidate) -> Finding:
    """Plays the policy in each member. The error has three parts: the members' disagreement, the chance of these
    episodes, and the error that the model makes on the logging policy, whose return is known."""
    episodes, steps = model.derived(_Episodes), model.steps
    if candidate.is_logged:
        return Finding(np.full(len(episodes.chosen), steps.returns().mean()), episodes.chosen, 0.0, [])
    ours = episodes.play(lambda situation: candidate.act(situation.observation, situation.mask))
    replayed, logged = episodes.replayed, steps.returns()
    # Each member left out a fifth of the log, so this is a jackknife.
    members = (ours.returns.mean(axis=1) - ours.returns.mean()) * ((MEMBERS - 1) / MEMBERS) ** 0.5
    variance = members @ members + ours.returns.mean(axis=0).var() / len(episodes.chosen)
    error = float(np.sqrt(variance + logged.var() / len(logged)))
    shortfall = ours.shortfall.beyond(replayed.shortfall)
    doubts = [Doubt(slack=abs(float(replayed.returns.mean() - logged.mean())) + shortfall.slack(steps))]
    if shortfall.is_too_large:
        doubts.append(Doubt(f"it would leave the log's data in {ours.shortfall.at_the_edge:.1%} of its steps"))
    if steps.terminated[steps.elapsed == steps.elapsed.max()].all() and ours.outliving > _MOST_OUTLIVING:
        doubts.append(Doubt(f"{ours.outliving:.0%} of its episodes would outlast all of the log's"))
    return Finding(ours.returns.mean(axis=0), episodes.chosen, error, doubts, members=members)


class _Episodes:
    """The same starts, time limits and noise for every member and policy. Batches are folded, `[MEMBERS * count]`.

    Attributes:
        chosen: the logged episodes whose starts they are.
        replayed: the learnt logging policy's episodes.
    """

    def __init__(self, model: LogModel) -> None:
        self._model, self._support, steps = model, model.derived(Support), model.steps
        generator = model.generator("starts")
        limits = _time_limits(steps, generator)
        self._count = int(np.clip(_STEPS_OF_A_MEMBER // limits.mean(), _LEAST_EPISODES, _MOST_EPISODES))
        self.chosen = np.resize(generator.permutation(len(limits)), self._count)
        folded = np.tile(self.chosen, MEMBERS)
        self._starts, self._limits = pick_rows(model.situations, steps.firsts[folded]), limits[folded]
        # Partials, or TensorFlow would count the traces of all logs together, and warn of retracing.
        self._step, logged = (tf.function(partial(x), autograph=False) for x in (self._next, self._logged_action))
        known = np.ones(len(folded), bool)
        self.replayed = self.play(lambda now: (logged(now, self._noise(generator, model.noise_size)), known))

    def play(self, act: Callable[[Situation], tuple[Nest, np.ndarray]]) -> _Played:
        situation, playing, first_member = self._starts, np.ones(len(self._limits), bool), slice(self._count)
        returns, overshoot, strangeness = np.zeros(len(playing)), np.zeros(len(playing), np.float32), []
        generator, width = self._model.generator("steps"), self._model.outcomes.codec.width + 2
        for step in range(1, self._limits.max() + 1):
            actions, known = act(situation)
            outputs = self._step(situation, actions, overshoot, self._noise(generator, width))
            situation, rewards, ends, strange, overshoot = tf.nest.map_structure(np.asarray, outputs)
            returns += rewards * playing
            strangeness.append(np.where(known[first_member], strange, np.inf)[playing[first_member]])
            alive = playing & ~ends
            playing = alive & (step < self._limits)
            if not playing.any():
                break
        found = np.concatenate(strangeness)
        outliving = alive.mean() if step > self._model.steps.elapsed.max() else 0.0
        shortfall = Shortfall(float(np.mean(found > FAR)), float(np.mean(found > 1)))
        return _Played(returns.reshape(MEMBERS, -1), shortfall, outliving)

    def _noise(self, generator: np.random.Generator, width: int) -> np.ndarray:
        """The same for all members, so that they differ by their weights alone."""
        return np.tile(generator.random((self._count, width), np.float32), (MEMBERS, 1))

    def _logged_action(self, situation: Situation, noise: tf.Tensor) -> Nest:
        return self._model.codec.to_env(self._model.behaviour(situation).choose(noise))

    def _next(self, situation: Situation, actions: Nest, overshoot: tf.Tensor, noise: tf.Tensor) -> Nest:
        model = self._model
        outcomes, ending = model.dynamics(situation, actions)
        observation = model.outcomes.next_observation(situation.observation, outcomes.choose(noise[:, 2:]))
        following = model.following(situation, actions, observation, noise[:, 1:2])
        strangeness = self._support.strangeness(*pick_rows((situation, actions, overshoot), slice(self._count)))
        overshoot = tf.zeros_like(ending) + model.outcomes.overshoot(situation.observation, outcomes)
        return following, model.rewards(situation, actions), noise[:, 0] < tf.sigmoid(ending), strangeness, overshoot


def _time_limits(steps: Transitions, generator: np.random.Generator) -> np.ndarray:
    """For each episode, after how many steps the log would have cut it off.

    One that really ended might have lasted longer under another policy, so its limit is drawn from the limits that it
    had not yet met. Their distribution is Kaplan and Meier's.
    """
    lengths, ended = steps.elapsed[steps.lasts] + 1, steps.terminated[steps.lasts]
    cut = np.bincount(lengths, ~ended)
    longer = len(lengths) - np.cumsum(np.bincount(lengths))
    uncut = np.cumprod(1 - cut / np.maximum(cut + longer, 1))
    drawn = np.searchsorted(-uncut, -uncut[lengths - 1] * generator.random(len(lengths)), "right")
    return np.where(ended, np.minimum(drawn, lengths.max()), lengths)
