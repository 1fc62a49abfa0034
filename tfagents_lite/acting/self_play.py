"""The opponents of an agent that learns a turn-based game."""

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference, Weights
from tfagents_lite.acting.players import AgentPlayer, RandomPlayer
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import View
from tfagents_lite.envs.games.steppers import OneSeat, Player
from tfagents_lite.envs.host.info_metrics import VERSUS_RANDOM
from tfagents_lite.models.policy import Policy

SHARE_RANDOM, SHARE_EARLIER = 0.25, 0.25
"""Of the episodes. The rest are against the newest policy, against which alone an agent could go round in circles."""
SHARE_SLIPS = 0.2
"""Of a past policy's moves are random. Otherwise the agent never meets good play from a position it would avoid."""
MOST_EARLIER, _REFRESH_EVERY, _FIRST_SPACING = 16, 64, 512


class League:
    """Random play, the newest version of the policy, and past versions spread evenly over the episodes so far.

    It is not saved.
    """

    def __init__(self, policy: Policy) -> None:
        self._inference = Inference(policy)
        self._newest, self._earlier = _PastPolicy(self._inference), _PastPolicy(self._inference)
        self._random = RandomPlayer(policy.env_spaces, is_yardstick=True)
        self.archive: list[Weights] = []
        self._episodes, self._spacing = 0, _FIRST_SPACING

    def seat(self, games: OneSeat) -> None:
        games.opponents = self.draw
        games.tally.names[VERSUS_RANDOM] = None

    def draw(self, generator: np.random.Generator) -> Player:
        """The opponent for an episode that is starting."""
        if self._episodes % _REFRESH_EVERY == 0:
            self._newest.weights = self._inference.copy_weights()
            if self._episodes % self._spacing == 0:
                self.archive.append(self._newest.weights)
            if len(self.archive) > MOST_EARLIER:
                self.archive, self._spacing = self.archive[::2], 2 * self._spacing
            self._earlier.weights = self.archive[generator.integers(len(self.archive))]
        self._episodes, coin = self._episodes + 1, generator.random()
        if coin < SHARE_RANDOM:
            return self._random
        return self._earlier if coin > 1 - SHARE_EARLIER else self._newest


class _PastPolicy(AgentPlayer):
    """The policy with earlier weights, exploring as it did then."""

    def __init__(self, inference: Inference) -> None:
        super().__init__(inference, deterministic=False)
        self.weights, self._random = inference.copy_weights(), RandomPlayer(inference.policy.env_spaces)
        # Now, since its first move comes while a compiled program is running.
        inputs = tf.nest.map_structure(lambda tensor: tensor.numpy(), inference.policy.zero_inputs(1))
        inference.act(inputs, False, weights=self.weights)

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        actions, state = super().act(view, state, reward, generator)
        slips, random = generator.random(len(reward)) < SHARE_SLIPS, self._random.act(view, state, reward, generator)[0]
        for chosen, other in zip(tf.nest.flatten(actions), tf.nest.flatten(random), strict=True):
            chosen[slips] = other[slips]
        return actions, state
