"""The estimate that plays a policy in each member of a log's model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.weighting import Finding
from tfagents_lite.distributions import join
from tfagents_lite.learning.log_model import LogModel
from tfagents_lite.learning.simulator import MOST_OVERSHOOT
from tfagents_lite.learning.support import Support
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.models.ensemble import MEMBERS
from tfagents_lite.trajectory import Nest, fold_batch, unfold_batch

LEAST_COVERAGE = 0.9
_STEPS_OF_A_MEMBER, _LEAST_EPISODES, _MOST_EPISODES = 20_000, 50, 2000


def simulate(candidate: Candidate, model: LogModel, support: Support, generator: np.random.Generator) -> Finding:
    """The error has three parts: the members' disagreement, the chance of these episodes, and the error that the
    model makes on the logging policy, whose return is known."""
    episodes = _Episodes(model, support, generator)
    returns, outside = episodes.play(candidate.act)
    bias = episodes.play(episodes.as_logged)[0].mean() - model.steps.returns().mean()
    # Each member left out a fifth of the log, so this is a jackknife.
    variance = (MEMBERS - 1) * returns.mean(axis=1).var() + returns.mean(axis=0).var() / returns.shape[1]
    logged = model.steps.returns()
    problems = [f"it would leave the log's data in {outside:.0%} of its steps"] * (outside > 1 - LEAST_COVERAGE)
    error = float(np.sqrt(variance + logged.var() / len(logged)))
    return Finding(float(returns.mean()), error, abs(float(bias)), tuple(problems))


class _Episodes:
    """The same starts and lengths for every member. Batches are folded, `[MEMBERS * count]`."""

    def __init__(self, model: LogModel, support: Support, generator: np.random.Generator) -> None:
        self._model, self._support, self._generator, steps = model, support, generator, model.steps
        lengths = steps.elapsed[steps.lasts] + 1
        # One that really ended might have lasted longer under another policy.
        lengths = np.where(steps.terminated[steps.lasts], lengths.max(), lengths)
        self._count = int(np.clip(_STEPS_OF_A_MEMBER // lengths.mean(), _LEAST_EPISODES, _MOST_EPISODES))
        chosen = np.tile(np.resize(generator.permutation(len(lengths)), self._count), MEMBERS)
        self._starts, self._lengths = pick_rows(steps.observations, steps.firsts[chosen]), lengths[chosen]
        self._step, self._logged = (tf.function(x, autograph=False) for x in (self._next, self._logged_action))

    def play(self, act: Callable[[Nest], tuple[Nest, Any]]) -> tuple[np.ndarray, float]:
        """The returns `[MEMBERS, count]`, and the share of the steps that the log does not support."""
        observations, playing = self._starts, np.ones(len(self._lengths), bool)
        returns, overshot, outside, total = np.zeros(len(playing)), ~playing, 0, 0
        for step in range(1, self._lengths.max() + 1):
            actions, known = act(observations)
            outputs = self._step(observations, actions, self._noise(self._model.outcomes.codec.width + 1))
            observations, rewards, ends, strange, overshoot = tf.nest.map_structure(np.asarray, outputs)
            returns += rewards * playing
            outside += ((strange | (overshot | ~known)[: self._count]) & playing[: self._count]).sum()
            total += playing[: self._count].sum()
            playing, overshot = playing & ~ends & (step < self._lengths), overshoot > MOST_OVERSHOOT
            if not playing.any():
                break
        return returns.reshape(MEMBERS, -1), float(outside / total)

    def as_logged(self, observations: Nest) -> tuple[Nest, Any]:
        return self._logged(observations, self._noise(self._model.codec.width)), np.True_

    def _noise(self, width: int) -> np.ndarray:
        """The same for all members, so that they differ by their weights alone."""
        return np.tile(self._generator.random((self._count, width), np.float32), (MEMBERS, 1))

    def _logged_action(self, observations: Nest, noise: tf.Tensor) -> Nest:
        model = self._model
        states = unfold_batch(model.features(observations)[0], MEMBERS, self._count)
        return model.codec.to_env(model.behaviour(fold_batch(model.behaviour_outputs(states))).choose(noise))

    def _next(self, observations: Nest, actions: Nest, noise: tf.Tensor) -> Nest:
        model, pairs = (
            self._model,
            unfold_batch(join(self._model.features(observations, actions)), MEMBERS, self._count),
        )
        outcomes, ending = model.dynamics(pairs)
        following = model.outcomes.next_observation(observations, outcomes.choose(noise[:, 1:]))
        strange = self._support.strangeness(*pick_rows((observations, actions), slice(self._count))) > 1
        overshoot = tf.zeros_like(ending) + model.outcomes.overshoot(observations, outcomes)
        return following, fold_batch(model.rewards(pairs)), noise[:, 0] < tf.sigmoid(ending), strange, overshoot
