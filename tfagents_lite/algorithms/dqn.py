"""Deep Q-learning from replay (Mnih et al. 2015), and Rainbow (Hessel et al. 2018)."""

from contextlib import nullcontext
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.algorithms.q_learning import QAgent, QLearner, QSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.learning.exploration import EpsilonGreedy
from tfagents_lite.learning.settings import ReplaySettings, setting
from tfagents_lite.losses.q_learning import project
from tfagents_lite.models.q_networks import CategoricalNetwork, QNetwork
from tfagents_lite.schedules import OverBudget


class ReplayQSettings(QSettings, ReplaySettings):
    n_step: int = 5
    replay_capacity: int = 200_000
    hidden_units: tuple[int, ...] = (128, 128)


class DQNSettings(ReplayQSettings):
    atoms: int | None = setting(None, checks.optional(checks.integer(3, 1000)))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.atoms and not self.normalize_rewards:
            raise ValueError("atoms are spaced in units of a typical reward, so they need normalize_rewards=True.")


class DQNLearner(QLearner):
    """With `atoms` it is C51: the target is a distribution, kept as logits like the network's own."""

    settings_type: ClassVar[Any] = DQNSettings

    def make_network(self) -> QNetwork:
        kind = CategoricalNetwork if self.settings.atoms else QNetwork
        return kind(self.torso, self.settings, self.streams.given_weights)

    def targets(self, batch: Batch, target_outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        if not self.settings.atoms:
            return super().targets(batch, target_outputs)
        probabilities, support = tf.nn.softmax(self.bootstrap(batch, target_outputs)), self.policy.support
        with self.target.applied() if self.target else nullcontext():
            target_atoms = support.atoms()
        shifted = batch.targets(tf.zeros_like(probabilities) + target_atoms)
        probabilities = batch.bootstrapped(probabilities)
        # No true value exceeds this, so a network that overestimates cannot stretch its own support for ever.
        most = self.streams.all[0].largest_value(self.settings.gamma)
        support.make_room(tf.minimum(tf.abs(tf.reduce_sum(shifted * probabilities, axis=-1)), most))
        return {"target": tf.math.log(project(shifted / support.stretch(), probabilities, support.unstretched) + 1e-30)}

    def step_weights(self, values: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor) -> Any:
        # A cross-entropy's gradient is bounded already.
        return 1.0 if self.settings.atoms else super().step_weights(values, targets, valid)

    def regression_losses(self, taken: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if not self.settings.atoms:
            return super().regression_losses(taken, targets)
        return -tf.reduce_sum(tf.exp(targets) * tf.nn.log_softmax(taken), axis=-1)


@keras.saving.register_keras_serializable("tfagents_lite")
class DQN(QAgent):
    """Q-learning on n-step transitions from replay. It takes one Discrete action."""

    learner: ClassVar[Any] = DQNLearner
    profiles: ClassVar[Profiles] = {
        "turns": {"n_step": 1},  # One random move can lose a game.
        # An update teaches only the actions in its batch, and a random one of many spoils the returns before it.
        "many choices": {"train_every": 2, "n_step": 3},
        # A rare cost at a high price is mostly noise. One-step targets have the least, and each action needs many.
        "limited choices": {
            "n_step": 1,
            "gamma": 0.97,
            "target_update_every": 100,
            "batch_size": 256,
            "train_every": 4,
            "learning_rate_factor": OverBudget(1.0, 0.1),
            "exploration": EpsilonGreedy(OverBudget(1.0, 0.15, share=0.05)),
        },
        # The best items differ by little, which the noise of longer returns would hide.
        "candidates": {"n_step": 2},
        "screen": {"learning_rate": 1e-4, "batch_size": 32, "n_step": 3, "replay_capacity": 100_000, "train_every": 4},
        "memory": {"batch_size": 128},  # A batch of sequences needs more steps to be as varied.
        "atoms": {"normalize_rewards": True},
    }


class RainbowSettings(DQNSettings):
    atoms: int | None = 51
    noisy: bool = True
    prioritized: bool = True


class RainbowLearner(DQNLearner):
    settings_type = RainbowSettings


@keras.saving.register_keras_serializable("tfagents_lite")
class Rainbow(DQN):
    """DQN with all six of its parts: `double`, `dueling`, `n_step`, `prioritized`, `atoms` and `noisy`."""

    learner = RainbowLearner
    # In a game on a grid one stray move can end the episode, which spoils the returns of the steps before it.
    profiles: ClassVar[Profiles] = {"grid": {"n_step": 2}}
