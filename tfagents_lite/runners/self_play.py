"""The opponents of an agent that learns a turn-based game."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.batch import EnvBatch, View
from tfagents_lite.envs.info_metrics import VERSUS_RANDOM
from tfagents_lite.envs.seats import Player
from tfagents_lite.learning.training import Training
from tfagents_lite.runners.copied_weights import OnCopiedWeights
from tfagents_lite.runners.inference import to_numpy
from tfagents_lite.runners.players import RandomPlayer, policy_inputs
from tfagents_lite.trajectory import Nest, PolicyInput

SHARE_RANDOM, SHARE_EARLIER = 0.25, 0.25
"""Of the episodes. The rest are against the newest self, against which alone an agent could go round in circles."""
SHARE_SLIPS = 0.2
"""Of a self's moves are random. Otherwise the agent never meets good play from a position that it would not choose."""
MOST_EARLIER, _REFRESH_EVERY, _FIRST_SPACING = 16, 64, 512


def seat_opponents(training: Training, envs: EnvBatch) -> None:
    if envs.env_spaces.game == "turns":
        training.league = training.league or League(training.learner.policy)
        envs.stepper.opponents = training.league.draw
        envs.stepper.tally.names[VERSUS_RANDOM] = None


class League:
    """Random play, the newest self, and earlier selves that are spread evenly over the episodes so far."""

    def __init__(self, policy: Any) -> None:
        def step(inputs: PolicyInput, noise: tf.Tensor) -> Nest:
            decision = policy.step(inputs, noise)
            return decision.action, decision.state

        self._step = OnCopiedWeights(policy, step, (policy.input_specs(), tf.TensorSpec([None, policy.noise_size])))
        self._newest, self._earlier = _Self(policy, self._step), _Self(policy, self._step)
        self._random = RandomPlayer(policy.env_spaces.action, is_yardstick=True)
        self.archive: list[list[tf.Tensor]] = []
        self._episodes, self._spacing = 0, _FIRST_SPACING

    def draw(self, generator: np.random.Generator) -> Player:
        """The opponent for an episode that is starting."""
        if self._episodes % _REFRESH_EVERY == 0:
            self._newest.weights = self._step.copy_weights()
            if self._episodes % self._spacing == 0:
                self.archive.append(self._newest.weights)
            if len(self.archive) > MOST_EARLIER:
                self.archive, self._spacing = self.archive[::2], 2 * self._spacing
            self._earlier.weights = self.archive[generator.integers(len(self.archive))]
        self._episodes, coin = self._episodes + 1, generator.random()
        return self._random if coin < SHARE_RANDOM else self._earlier if coin > 1 - SHARE_EARLIER else self._newest


class _Self:
    """The policy with some weights, exploring as it did then."""

    is_yardstick = False

    def __init__(self, policy: Any, step: OnCopiedWeights) -> None:
        self._policy, self._step, self.state_size = policy, step, policy.state_size
        self.weights = step.copy_weights()
        self._random = RandomPlayer(policy.env_spaces.action)

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        noise = generator.random((len(reward), self._policy.noise_size), np.float32)
        given = tf.nest.flatten((policy_inputs(self._policy, view, state, reward), noise))
        actions, following = to_numpy(self._step([*map(tf.constant, given)], self.weights))
        slips, random = generator.random(len(reward)) < SHARE_SLIPS, self._random.act(view, state, reward, generator)[0]
        for chosen, other in zip(tf.nest.flatten(actions), tf.nest.flatten(random), strict=True):
            chosen[slips] = other[slips]
        return actions, following if self.state_size else state
