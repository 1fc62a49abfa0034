"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles, Task
from tfagents_lite.algorithms.actor_critic import ActorCriticAgent, ActorCriticLearner, ActorCriticSettings
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.constraints import Limit, check_constraints
from tfagents_lite.core.distributions import ActionDistribution
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.envs.host.info_metrics import GREEDY
from tfagents_lite.learning.minibatches import for_each_minibatch
from tfagents_lite.learning.settings import setting
from tfagents_lite.losses.policy import approximate_kl, clipped_surrogate_loss, standardize
from tfagents_lite.schedules import Linear, OverBudget, Schedule, scheduled


class PPOSettings(ActorCriticSettings):
    learning_rate: float | Schedule | None = 5e-4
    gae_lambda: float = 0.9
    update_epochs: int = setting(10, checks.integer())
    batch_size: int = setting(256, checks.integer(2))
    clip_ratio: float | Schedule = setting(0.2, scheduled(checks.positive))
    target_kl: float | None = setting(None, checks.optional(checks.positive))
    constraints: dict[str, Limit] | None = setting(None, check_constraints)


class PPOLearner(ActorCriticLearner):
    settings_type = PPOSettings

    def update(self, batch: Batch) -> None:
        settings = self.settings

        def step(minibatch: Batch) -> tf.Tensor | None:
            with self.taking_notes() as notes:
                self.minimize(lambda: self.loss(minibatch))
            return None if settings.target_kl is None else notes["kl"] <= settings.target_kl

        sizes = {"epochs": settings.update_epochs, "batch_size": settings.batch_size}
        for_each_minibatch(batch, step, self.context, **sizes, sequences=bool(settings.memory))

    def policy_loss(self, distribution: ActionDistribution, steps: Batch) -> tf.Tensor:
        log_ratios, clip_ratio = self.log_ratios(distribution, steps), self.settings.clip_ratio
        # The actions of a greedy episode were not drawn from the policy, so they say nothing of its gradient.
        drawn = 1 - steps.trajectory.extras[GREEDY] if self.settings.constraints else None
        log_ratios = log_ratios if drawn is None else drawn * log_ratios
        kl, clipped = approximate_kl(log_ratios), tf.cast(tf.abs(tf.exp(log_ratios) - 1) > clip_ratio, tf.float32)
        self.note(kl=kl)
        self.log(kl=kl, clip_fraction=tf.reduce_mean(clipped))
        return clipped_surrogate_loss(log_ratios, standardize(steps.extras["advantage"], drawn), clip_ratio)

    def log_ratios(self, distribution: ActionDistribution, steps: Batch) -> tf.Tensor:
        return distribution.log_prob(steps.action) - steps.extras["log_prob"]


# Late rewards need longer traces, and may be found too late for a rate that falls.
_LATE_REWARDS = {"gae_lambda": 0.95, "learning_rate_factor": 1.0}
# From a wide policy, a body learns to move by falling over, and keeps to that.
LOCOMOTION = {"initial_std": 0.4, "learning_rate": 4e-4, "gae_lambda": 0.93, "batch_size": 128, "rollout_size": 2048}
NATURE_CNN = {"cnn": "nature", "learning_rate": 2.5e-4, "update_epochs": 4, "clip_ratio": 0.1, "entropy_weight": 0.01}
NATURE_CNN |= {"episodic_life": False, **_LATE_REWARDS}

_PICKING = {
    "learning_rate": 1e-3,
    "update_epochs": 4,
    "batch_size": 128,
    "rollout_size": 1024,
    "gae_lambda": 0.9,
    # With more discount a schedule learns to put its costs off, and no longer to lower them.
    "gamma": 0.997,
    # One network scores all items, so it is soon sure of a rough rule. But a lasting bonus drowns noisy rewards.
    "entropy_weight": OverBudget(0.03, 0.0),
    # The critic shares that network, and its errors are small beside standardised advantages.
    "value_weight": 2.0,
}


def _for_compact_cnn(task: Task) -> dict[str, Any]:
    """With their background off, screens bear steps as large as vectors do."""
    values = {"cnn": "compact", "learning_rate": 7e-4, "update_epochs": 3, "clip_ratio": 0.2}
    if task.settings.has_bonus:
        return values | {"learning_rate": 3e-4}  # This rate never falls, and a higher one unsettles the policy.
    if task.uses("memory"):
        return values
    return values | {
        # The first rate finds a rough policy soon, but is too noisy to refine it quickly.
        "learning_rate": Linear(7e-4, 3.5e-4, 500_000),
        "learning_rate_factor": OverBudget(1.0, 0.3),
        # With less at first, a policy is soon certain and stops trying other moves.
        "entropy_weight": OverBudget(0.03, 0.005, share=0.4),
        "episodic_life": task.spaces.is_atari,
    }


@keras.saving.register_keras_serializable("tfagents_lite")
class PPO(ActorCriticAgent):
    """Several epochs of clipped policy-gradient steps on each rollout. It takes any space: start here."""

    learner = PPOLearner
    annealing: ClassVar[Schedule | None] = OverBudget(1.0, 0.02)
    profiles: ClassVar[Profiles] = {
        "plain choices": {"learning_rate": 1.5e-3, "gae_lambda": 0.94, "batch_size": 64, "rollout_size": 512},
        "plain box": {"learning_rate": 1e-3},
        "plain body": LOCOMOTION,
        # Small updates learn soonest, but their noise keeps a policy from becoming exact.
        "long choices": {"learning_rate": 1e-3, "gamma": 0.997, "batch_size": 256, "rollout_size": 2048},
        # A rare cost at a high price drowns the difference between two of many choices. So this leans on the critic,
        # and starts with a wide policy, which the greedy one does not pay for.
        "limited choices": {
            "gamma": 0.97,
            "gae_lambda": 0.5,
            "entropy_weight": OverBudget(0.1, 0.02),
            "activation": "relu",
            "learning_rate": 3e-3,
            "batch_size": 128,
            "update_epochs": 4,
        },
        "long small": {"rollout_size": 4096},
        # From a narrow policy, a body with few joints settles for the first crawl that it finds.
        "long few joints": {"initial_std": 0.8, "batch_size": 256},
        "candidates": _PICKING,
        "long candidates": {
            "update_epochs": 2,
            "batch_size": 256,
            "rollout_size": 2048,
            "entropy_weight": OverBudget(0.12, 0.0),
        },
        "plain game": {"hidden_units": (128, 128), "activation": "relu", "learning_rate": 1.5e-3, "update_epochs": 4},
        # Without much entropy, self-play settles on one line and never learns the others.
        "board game": {"entropy_weight": 0.2},
        # The other players' actions make each reward noisy, so this looks less far ahead, over more steps.
        "parallel game": {
            "gamma": 0.95,
            "gae_lambda": 0.8,
            "rollout_size": 2048,
            "batch_size": 256,
            "initial_std": 1.0,
            "entropy_weight": 0.01,
        },
        "auxiliary": {"learning_rate": 1e-3, **_LATE_REWARDS},
        # Larger updates unsettle an LSTM, and fix the policy on a fading bonus.
        "memory": {"update_epochs": 4, **_LATE_REWARDS},
        "bonus": {"update_epochs": 4, "entropy_weight": 0.01, **_LATE_REWARDS},
        "screen": NATURE_CNN,
        "compact cnn": _for_compact_cnn,
    }

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 32 if env_spaces.is_atari and env_spaces.has_screen else super().default_num_envs(env_spaces)
