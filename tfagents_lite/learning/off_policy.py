"""What the agents that learn from replay share: the warm-up, and the replay's life."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import graph
from tfagents_lite.context import Context
from tfagents_lite.distributions import ActionDistribution
from tfagents_lite.learning.learner import Learner
from tfagents_lite.models.policy import Decision, Policy
from tfagents_lite.replay.buffer import Draw, Replay, Transitions
from tfagents_lite.replay.ring import step_specs
from tfagents_lite.settings import Settings, setting
from tfagents_lite.trajectory import PolicyInput, Rollout, Trajectory, fold_batch, select

GROUP_UPDATES, GROUP_STEPS = 16, 64
"""Beside a host env, launching the update's program costs as much as ten small updates. So by default
so many of them run together, unless that takes more than so many env steps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicySettings(Settings):
    replay_capacity: int = setting(100_000, checks.integer())
    warmup_steps: int = setting(1000, checks.integer(0))
    batch_size: int = setting(64, checks.integer())
    train_every: int = setting(4, checks.integer())
    gradient_steps: int = setting(1, checks.integer())
    rollout_steps: int | None = setting(None, checks.optional(checks.integer()))
    n_step: int = setting(1, checks.integer(1, 256))


class WarmUp(Policy):
    """A policy that takes uniformly random legal actions instead, while `active` is 1."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.env_spaces, bool(policy.mask_size), name="warm_up")
        self.policy, self.state_size, self.uses_reward = policy, policy.state_size, policy.uses_reward
        self.noise_size = policy.noise_size + self.codec.width
        self.active = self.add_weight(shape=(), initializer="ones", trainable=False, name="active")
        self.built = True

    def step(self, inputs: PolicyInput, noise: tf.Tensor | None) -> Decision:
        assert noise is not None
        codec, (noise, uniform) = self.codec, tf.split(noise, [self.policy.noise_size, self.codec.width], axis=1)
        decision = self.policy.step(inputs, noise)
        # The mode of each part: the legal choice with the highest noise, a fair bit, or a point in the bounds.
        spread = ActionDistribution(codec, 2 * uniform - 1, tf.zeros([codec.continuous_size]), inputs.action_mask)
        sample = select(self.active.value > 0, spread.choose(None), decision.sample)
        return decision._replace(action=codec.to_env(sample), sample=sample)


class OffPolicyLearner(Learner):
    """Stores each rollout, and after the warm-up takes `gradient_steps` updates for every `train_every` steps.

    A subclass builds `policy` (which has a `trunk`) and `optimizer`, calls `make_replay`, and writes `update`.
    """

    replay: Replay | None = None

    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(settings, context)
        self._rollout_shape = (0, 0)
        self._set_warming: Any = None

    def update(self, batch: Transitions, weights: tf.Tensor) -> tf.Tensor | None:
        """One gradient step. With priorities it weights each loss, and returns each transition's error."""
        raise NotImplementedError

    def collector(self, num_envs: int) -> Policy:
        """The policy that acts after the warm-up."""
        return self.policy

    def make_replay(self, priority_exponent: float | None = None) -> None:
        space, capacity = self.policy.env_spaces.observation, self.settings.replay_capacity
        self.replay = Replay(step_specs(self.policy), space, capacity, priority_exponent) if capacity else None

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        if self.settings.rollout_steps:
            return self.settings.rollout_steps
        every = self.settings.train_every
        steps = max(every, min(GROUP_UPDATES * every, GROUP_STEPS)) if grouped else every
        return max(1, steps // num_envs)

    def start(self, num_envs: int, steps: int) -> Policy:
        self._rollout_shape, policy = (num_envs, steps), self.collector(num_envs)
        if self.replay:
            self.replay.check_fits()
        if self.replay and self.settings.warmup_steps:
            policy = WarmUp(policy)
            self._set_warming = policy.active.assign
        return policy

    def resume(self) -> None:
        if self.replay:
            self.replay.open(*self._rollout_shape)
        self.prepare()

    def tend(self) -> None:
        if self.replay:
            self.replay.tend()

    def prepare(self) -> None:
        """Brings what the collecting policy holds up to date with the step count."""
        if self._set_warming:
            self._set_warming(tf.cast(self.context.env_steps < self.settings.warmup_steps, tf.float32))

    def learn(self, rollout: Rollout) -> None:
        trajectory = rollout.trajectory
        if self.settings.clip_rewards:
            trajectory = trajectory._replace(reward=tf.clip_by_value(trajectory.reward, -1.0, 1.0))
        self.policy.trunk.preprocessor.update(fold_batch(trajectory.observation))
        if self.replay:
            self.replay.add(trajectory)
        self.improve(trajectory)
        self.prepare()

    def improve(self, newest: Trajectory) -> None:
        """Takes the updates that the newest steps, which are already stored, have made due."""
        assert self.replay
        settings, written = self.settings, self.replay.ring.written.read_value()
        before = tf.maximum(written - newest.reward.shape.num_elements(), settings.warmup_steps - 1)
        due = written // settings.train_every - tf.maximum(before, 0) // settings.train_every
        graph.repeat(due * settings.gradient_steps, lambda _: self._replay_once())

    def draw(self, count: int, length: int = 1) -> Draw:
        assert self.replay
        return self.replay.draw(count, self.context.seed(), length, self.priority_correction())

    def priority_correction(self) -> Any:
        """The exponent of the importance weights."""
        return 1.0

    def replay_arrays(self) -> dict[str, np.ndarray]:
        return self.replay.arrays() if self.replay else {}

    def restore_replay(self, arrays: dict[str, np.ndarray]) -> None:
        assert self.replay
        self.replay.restore(arrays)

    def _replay_once(self) -> None:
        assert self.replay
        drawn = self.draw(self.settings.batch_size)
        batch = self.replay.transitions(drawn.number, self.settings.n_step, self.settings.gamma)
        self.replay.prioritize(drawn.number, self.update(batch, drawn.weight))
