"""A contextual bandit: linear from its first reward, and neural as its data grows."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.defaults import Profiles, Task
from tfagents_lite.agents.supports import Supports
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, Rollout, fold_batch
from tfagents_lite.learning.bandit.evidence import Evidence
from tfagents_lite.learning.bandit.experience import BanditExperience
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.settings import Settings, setting
from tfagents_lite.models.bandit import BanditPolicy

_WEIGHT_DECAY, _INPUT_NOISE, _NOISE_FADES_FROM = 0.3, 0.2, 5000.0
"""They keep the network from learning its few rows by heart. The noise is in standard deviations."""


def _forgetting(name: str, value: Any) -> float:
    if (share := checks.number(0, 1)(name, value)) > 0.5:
        raise ValueError(
            f"{name} is the share of its evidence that a Bandit loses with each reward, so {value} would leave it "
            f"almost none. To keep that share, pass {name}={1 - share:.6g}."
        )
    return share


class BanditSettings(Settings):
    gamma: float = 0.0
    learning_rate: float | None = 3e-3
    max_grad_norm: float | None = 10.0
    hidden_units: tuple[int, ...] = (64,)
    item_units: tuple[int, ...] = setting((), checks.sequence(checks.integer()))
    activation: str = "relu"
    normalize_rewards: bool = False
    rollout_size: int = 1
    batch_size: int = setting(64, checks.integer(1, 2**16))
    replay_capacity: int = setting(200_000, checks.integer(64))
    exploration_scale: float = setting(1.0, checks.number(0, 1000))
    forgetting: float | None = setting(None, checks.optional(_forgetting))


class BanditLearner(Learner):
    """`update` takes fresh rewards into the posterior. `train` is the network's step, which only a refit takes."""

    settings_type = BanditSettings
    policy: BanditPolicy

    def setup(self) -> None:
        self.on_policy, self.policy = False, BanditPolicy(self.torso, self.settings)
        self.evidence = Evidence(self.policy)
        self.evidence.settle(self.policy, self.evidence.total.numpy(), self.settings.exploration_scale)
        self.sees_long_episodes = tf.Variable(False, trainable=False)

    def experience(self) -> BanditExperience:
        return BanditExperience(self)

    def receive(self, rollout: Rollout) -> Batch:
        self.ever_legal.add(rollout.trajectory.inputs.action_mask)
        self.sees_long_episodes.assign(self.sees_long_episodes | ~tf.reduce_all(rollout.trajectory.ended))
        return Batch.of(rollout.trajectory)

    def update(self, batch: Batch) -> None:
        if not self.trainable:
            return
        policy, steps = self.policy, fold_batch(batch.trajectory)
        features = self.torso.step(steps.inputs)[0]
        rows = policy.posterior_features(policy.inputs_of(features))
        gains, legal = policy.gains(features, rows), policy.legal_picks(features, steps.inputs)[:, 0]
        shortfalls = tf.where(legal, tf.reduce_max(tf.where(legal, gains, gains.dtype.min), 1, True) - gains, 0.0)
        stakes = tf.reduce_sum(shortfalls, axis=1) / tf.reduce_sum(tf.cast(legal, tf.float32), axis=1)
        gaps = steps.extras["gap"] if steps.extras else tf.ones_like(stakes)  # An env's rewards come in order.
        notes = tf.stack([stakes, gaps], axis=1)
        error = self.evidence.add(policy, *policy.of_action(features, rows, steps.action), steps.reward, notes)
        self.log(squared_error=error)

    def loss(self, batch: Batch) -> tf.Tensor:
        policy, steps = self.policy, fold_batch(batch.trajectory)
        features = self.torso.step(steps.inputs, training=True)[0]
        inputs, rewards = policy.inputs_of(features), tf.cast(self.evidence.rewards, tf.float32)
        deviation = _INPUT_NOISE * tf.sqrt(tf.minimum(_NOISE_FADES_FROM / rewards, 1.0))
        noise = deviation * 12**0.5 * (self.context.uniform(tf.shape(inputs)) - 0.5)
        outputs, arms = policy.of_action(features, policy.network(inputs + noise), steps.action)
        targets = (self.evidence.bounded(steps.reward) - policy.centre) / policy.scale
        return tf.reduce_mean((tf.reduce_sum(outputs * tf.one_hot(arms, policy.arms), axis=1) - targets) ** 2)

    def train(self, batch: Batch) -> None:
        self.minimize(lambda: self.loss(batch))
        for layer in self.policy.network.layers:  # Not the optimiser's decay, which would wear down a user's encoder.
            if layer.trainable:
                layer.kernel.assign(layer.kernel * (1 - _WEIGHT_DECAY * self.optimizer.learning_rate))

    def update_statistics(self, observation: Nest) -> None:
        """Only a refit moves the normalisers."""

    def review(self) -> None:
        pass

    def tolerates_lag(self) -> bool:
        return True


def _for_lists(task: Task) -> dict[str, Any]:
    return {"item_units": (32, 32)} if any(leaf.space.is_graph for leaf in task.spaces.lists) else {}


@keras.saving.register_keras_serializable("tfagents_lite")
class Bandit(Agent):
    """Makes choices whose reward comes from that choice alone: one Discrete action, a candidate, or a slate."""

    learner: ClassVar[Any] = BanditLearner
    supports = Supports(
        actions="discrete",
        learns_from="env or log",
        candidates=True,
        one_step=True,
        refuses=dict.fromkeys(["gamma", "previous_action_reward", "memory"], "it looks at one step alone")
        | dict.fromkeys(["intrinsic", "correlated_noise"], "it explores by its own uncertainty")
        | dict.fromkeys(
            ["normalize_rewards", "clip_rewards"], "it learns rewards in their own units, whatever those are"
        )
        | {"auxiliary": "those tasks learn from sequences"},
    )
    profiles: ClassVar[Profiles] = {
        "screen": {"replay_capacity": 20_000, "learning_rate": 3e-4},
        "atari": {"clip_rewards": False},
        "lists": _for_lists,
    }

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 1
