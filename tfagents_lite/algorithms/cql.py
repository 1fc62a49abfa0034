"""Conservative Q-learning (Kumar et al. 2020): DQN or SAC, with the values of unlogged actions pushed down."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import Profiles, Task
from tfagents_lite.agents.supports import Supports
from tfagents_lite.algorithms.dqn import ReplayQSettings
from tfagents_lite.algorithms.q_learning import QLearner
from tfagents_lite.algorithms.sac import SACLearner, SACSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.policy import conservative_gap
from tfagents_lite.losses.q_learning import legal_only, values_of
from tfagents_lite.models import ActionModes

_CANDIDATES = 4
"""Of a Box, so many actions are drawn from the policy and as many uniformly."""


class CQLSettings(ReplayQSettings, SACSettings):
    batch_size: int = 256
    n_step: int = 1
    target_update_every: int | None = 1
    target_update_rate: float = 0.02
    conservative_weight: float = setting(0.5, checks.number(0))
    action_modes: int = setting(0, checks.integer(0, 100))


class CQLLearner(QLearner):
    """For a Discrete action."""

    settings_type = CQLSettings

    def step_losses(self, outputs: tf.Tensor, steps: Batch) -> tf.Tensor:
        q_values = self.policy.scores(outputs)
        gap = conservative_gap(legal_only(q_values, self.policy.legal(steps.inputs)), values_of(q_values, steps.action))
        self.log(conservative_gap=tf.reduce_mean(gap))
        return super().step_losses(outputs, steps) + self.settings.conservative_weight * gap


class BoxCQLLearner(SACLearner):
    """The soft maximum over all actions is estimated by importance sampling."""

    def setup(self) -> None:
        super().setup()
        if self.settings.action_modes:
            self.policy.modes = ActionModes(self.policy, self.settings)

    def loss(self, batch: Batch) -> tf.Tensor:
        policy, features = self.policy, self.torso.encode(batch)
        rows, width = features.shape[0], policy.codec.width
        noise, uniform = tf.unstack(self.context.uniform([2, _CANDIDATES * rows, width]))
        drawn, log_probs = map(tf.stop_gradient, policy.sample(tf.tile(features, [_CANDIDATES, 1]), noise))
        actions = tf.concat([policy.codec.features(batch.folded().action), drawn, 2 * uniform - 1], axis=0)
        log_densities = tf.concat([log_probs, tf.fill([_CANDIDATES * rows], -width * math.log(2))], axis=0)
        gap = 0.0
        for values in policy.critics.values(tf.tile(features, [1 + 2 * _CANDIDATES, 1]), actions):
            candidates = tf.reshape(values[rows:, 0] - log_densities, [2 * _CANDIDATES, rows])
            gap += batch.mean(conservative_gap(tf.transpose(candidates), values[:rows, 0])) / 2
        self.log(conservative_gap=gap)
        modes_loss = policy.modes.fit_by_critic(policy, features, batch)[0] if policy.modes else 0.0
        return super().loss(batch) + self.settings.conservative_weight * gap + modes_loss


def _noise_for_boxes(task: Task) -> dict[str, Any]:
    return {"correlated_noise": task.has_box_actions}


@keras.saving.register_keras_serializable("tfagents_lite")
class CQL(Agent):
    """Q-learning that rates an action lower the less the log shows it. For one Discrete action, or Box actions.

    It has DQN's arguments for the first, and SAC's for the second. `conservative_weight` is in standard deviations
    of the log's reward.
    """

    learner = CQLLearner
    supports = Supports(
        actions="discrete or box",
        learns_from="env or log",
        candidates=True,
        refuses={"constraints": "it is made for logs: use DQN or SAC"},
    )
    profiles: ClassVar[Profiles] = {"screen": {"hidden_units": (256,), "batch_size": 32}, "any": _noise_for_boxes}

    def learner_for(self, env_spaces: EnvSpaces) -> Any:
        is_box = not isinstance(env_spaces.action, gym.spaces.Discrete)
        of_dqn, of_sac = set(ReplayQSettings.names()), {*SACSettings.names(), "action_modes"}
        for name in sorted((of_dqn - of_sac if is_box else of_sac - of_dqn) & self.arguments.keys()):
            if self.arguments[name] != CQLSettings().as_dict()[name] and name != "exploration":
                raise ValueError(f"CQL has no use for {name} with the actions {env_spaces.action}: leave it out.")
        if not is_box or issubclass(self.learner, SACLearner):
            return self.learner
        if self.learner is not CQLLearner:
            raise ValueError(f"{self.learner.__name__} builds on CQL's learner for a Discrete action, not for a Box.")
        return BoxCQLLearner
