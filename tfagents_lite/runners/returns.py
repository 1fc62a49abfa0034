"""From a rollout and its rewards to advantages and value targets, one pass for each reward stream."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfagents_lite.learning.streams import RewardStream
from tfagents_lite.losses.returns import lambda_returns
from tfagents_lite.models.actor_critic import ActorCritic
from tfagents_lite.trajectory import Nest, PolicyInput, Rollout, Trajectory, fold_batch, shape_of, unfold_batch


class Batch(NamedTuple):
    """What an actor-critic update needs, `[T, B, ...]`."""

    inputs: PolicyInput
    action: Nest
    log_prob: tf.Tensor
    """Under the policy that acted."""
    advantage: tf.Tensor
    """The weighted sum over the streams."""
    value: tf.Tensor
    """`[T, B, streams]`, before the update."""
    target: tf.Tensor
    """`[T, B, streams]`."""


def real_endings(policy: ActorCritic, trajectory: Trajectory) -> tf.Tensor:
    if policy.append_time:  # The critic sees the limit coming, so the limit is a real ending.
        return trajectory.terminated | (trajectory.successor.elapsed >= policy.env_spaces.time_limit)
    return trajectory.terminated


def make_batch(
    policy: ActorCritic,
    rollout: Rollout,
    streams: Sequence[RewardStream],
    rewards: Sequence[tf.Tensor],
    gamma: float,
    lambda_: float,
) -> Batch:
    """Values and log-probabilities are computed here in one pass, which is cheaper than during the rollout."""
    trajectory = rollout.trajectory
    steps, envs = shape_of(trajectory.reward)
    inputs = tf.nest.map_structure(lambda x, last: tf.concat([x, last[None]], 0), trajectory.inputs, rollout.following)
    features = policy.features(fold_batch(inputs))
    values = unfold_batch(policy.values(features, fold_batch(inputs)), steps + 1, envs)
    distribution = policy.distribution(features[: steps * envs], fold_batch(trajectory.inputs))
    log_prob = unfold_batch(distribution.log_prob(fold_batch(trajectory.action)), steps, envs)
    values, following_values = values[:-1], values[1:]

    terminated = real_endings(policy, trajectory)

    def evaluate_successors() -> tf.Tensor:
        successors = fold_batch(trajectory.successor)
        return unfold_batch(policy.values(policy.features(successors), successors), steps, envs)

    # A step's successor is the next row unless its episode ended, and only a cut episode needs that value.
    any_cut = tf.reduce_any(trajectory.truncated & ~terminated)
    successor_values = tf.cond(any_cut, evaluate_successors, lambda: following_values)

    never, targets = tf.zeros_like(terminated), []
    for head, (stream, reward) in enumerate(zip(streams, rewards, strict=True)):
        ends = (terminated, trajectory.ended) if stream.episodic else (never, never)
        next_values = (successor_values if stream.episodic else following_values)[..., head]
        discount = gamma if stream.gamma is None else stream.gamma
        targets.append(lambda_returns(reward, next_values, *ends, discount, lambda_))
    target = tf.stack(targets, axis=-1)
    advantage = tf.reduce_sum((target - values) * [stream.weight for stream in streams], axis=-1)
    return Batch(trajectory.inputs, trajectory.action, log_prob, advantage, values, target)
