"""Extrinsic and intrinsic returns: from a rollout's rewards to advantages and value targets."""

from typing import Any

import tensorflow as tf

from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import fold_batch, shape_of, unfold_batch
from tfagents_lite.learning.rewards.streams import Streams
from tfagents_lite.losses.returns import lambda_returns
from tfagents_lite.models.actor_critic import ActorCritic


def with_advantages(batch: Batch, policy: ActorCritic, streams: Streams, lambda_: Any) -> Batch:
    """Gives a fresh rollout the extras of an actor-critic update, in one pass, which is cheaper than while acting.

    They are `log_prob`, under the policy that acted; `value` and `target`, for each stream; and `advantage`, the
    weighted sum over the streams. An older policy's returns are corrected by V-trace (Espeholt et al. 2018), and
    its steps also get `importance`, for a policy loss that has no ratio of its own.
    """
    trajectory, rewards = batch.trajectory, batch.extras["rewards"]
    steps, envs = shape_of(trajectory.reward)
    inputs = tf.nest.map_structure(
        lambda x, later: tf.concat([x, later[-1:]], 0), batch.inputs, batch.extras["following"]
    )
    # The last row is there for its value. It repeats an action, whose probability is dropped.
    actions = tf.nest.map_structure(lambda x: tf.concat([x, x[-1:]], 0), batch.action)
    inputs, actions = fold_batch((inputs, actions))
    features = policy.torso.step(inputs)[0]
    values = unfold_batch(policy.values(features, inputs), steps + 1, envs)
    log_prob = unfold_batch(policy.distribution(features, inputs).log_prob(actions), steps + 1, envs)[:-1]
    values, following_values = values[:-1], values[1:]

    def evaluate_successors() -> tf.Tensor:
        successors = fold_batch(batch.successor)
        return unfold_batch(policy.values(policy.features(successors), successors), steps, envs)

    # A step's successor is the next row unless its episode ended, and only a cut episode needs that value.
    any_cut = tf.reduce_any(trajectory.truncated & ~trajectory.terminated)
    successor_values = tf.cond(any_cut, evaluate_successors, lambda: following_values)

    if lags := "log_propensity" in batch.extras:
        ratios = tf.exp(tf.minimum(log_prob - batch.extras["log_propensity"], 0.0))
        lambda_ *= tf.roll(ratios, -1, axis=0)

    never, gammas, targets = tf.zeros_like(trajectory.terminated), streams.gammas(), []
    for head, episodic in enumerate(streams.episodic):
        ends = (trajectory.terminated, trajectory.ended) if episodic else (never, never)
        next_values = (successor_values if episodic else following_values)[..., head]
        targets.append(lambda_returns(rewards[..., head], next_values, *ends, gammas[head], lambda_))
    target = tf.stack(targets, axis=-1)
    extras = {"log_prob": log_prob, "value": values, "target": target, "advantage": streams.mix(target - values)}
    if lags:
        # Clipped around the present policy instead, PPO would follow old evidence twice as far, and overshoot.
        extras |= {"log_prob": batch.extras["log_propensity"], "importance": ratios}
        extras["target"] = values + ratios[..., None] * (target - values)
    return batch._replace(extras={name: x for name, x in batch.extras.items() if name != "following"} | extras)
