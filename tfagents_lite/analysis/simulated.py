"""The estimate that plays a policy in each member of a log's model."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.analysis.coverage import FAR, Shortfall
from tfagents_lite.analysis.episodes import time_limits
from tfagents_lite.analysis.weighting import Finding
from tfagents_lite.learning.log_model import LogModel, Situation
from tfagents_lite.learning.support import Support
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.models.ensemble import MEMBERS
from tfagents_lite.trajectory import Nest

_STEPS_OF_A_MEMBER, _LEAST_EPISODES, _MOST_EPISODES = 20_000, 50, 2000
_MOST_OUTLIVING = 0.02


class _Played(NamedTuple):
    returns: np.ndarray
    """`[MEMBERS, count]`."""
    shortfall: Shortfall
    outliving: float
    """The share of the episodes that had not ended after as many steps as the longest logged one."""


def simulate(candidate: Candidate, model: LogModel) -> Finding:
    """The error has three parts: the members' disagreement, the chance of these episodes, and the error that the
    model makes on the logging policy, whose return is known."""
    episodes, steps = model.derived(_Episodes), model.steps
    ours = episodes.play(lambda situation: candidate.act(situation.observation, situation.mask))
    replayed, logged = episodes.replayed, steps.returns()
    # Each member left out a fifth of the log, so this is a jackknife.
    variance = (MEMBERS - 1) * ours.returns.mean(axis=1).var() + ours.returns.mean(axis=0).var() / len(episodes.chosen)
    error = float(np.sqrt(variance + logged.var() / len(logged)))
    shortfall, problems = ours.shortfall.beyond(replayed.shortfall), []
    if shortfall.is_too_large:
        problems.append(f"it would leave the log's data in {ours.shortfall.at_the_edge:.1%} of its steps")
    if steps.terminated[steps.elapsed == steps.elapsed.max()].all() and ours.outliving > _MOST_OUTLIVING:
        problems.append(f"{ours.outliving:.0%} of its episodes would outlast all of the log's")
    slack = abs(float(replayed.returns.mean() - logged.mean())) + shortfall.slack(steps)
    return Finding(ours.returns.mean(axis=0), episodes.chosen, error, slack, tuple(problems))


class _Episodes:
    """The same starts, time limits and noise for every member and policy. Batches are folded, `[MEMBERS * count]`.

    Attributes:
        chosen: the logged episodes whose starts they are.
        replayed: the learnt logging policy's episodes.
    """

    def __init__(self, model: LogModel) -> None:
        self._model, self._support, steps = model, model.derived(Support), model.steps
        generator = model.generator("starts")
        limits = time_limits(steps, generator)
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
