"""Lambda returns, the n-step sums of replay, and the running sum that reward scaling uses."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling.graph import scan
from tfagents_lite.losses.value import check_same_shape


def lambda_returns(
    rewards: tf.Tensor,
    next_values: tf.Tensor,
    terminated: tf.Tensor,
    ended: tf.Tensor,
    gamma: Any,
    lambda_: Any,
) -> tf.Tensor:
    """TD(lambda) targets (Sutton and Barto 2018, chapter 12), without gradients.

        G[t] = r[t] + gamma * (1 - terminated[t]) * ((1 - k[t]) * v[t] + k[t] * G[t + 1])
        k[t] = lambda * (1 - ended[t]),  k[T - 1] = 0

    Lambda 0 gives one-step targets and lambda 1 n-step targets. G minus the values is GAE.

    Args:
        rewards: `[T, B]`, or `[T, B, ...]` like `next_values`.
        next_values: `[T, B, ...]`, the value of each step's true successor. Further axes, for quantiles
            or pixel cells, are carried through.
        terminated: bool `[T, B]`, real endings.
        ended: bool `[T, B]`, real endings and time limits.
        gamma: the discount.
        lambda_: a number, or `[T, B]` to cut traces step by step.
    """
    rewards, next_values = tf.convert_to_tensor(rewards), tf.convert_to_tensor(next_values)
    terminated, ended = tf.cast(terminated, rewards.dtype), tf.cast(ended, rewards.dtype)
    check_same_shape(terminated=terminated, ended=ended)
    widen = (..., *[None] * (len(next_values.shape) - len(ended.shape)))
    if len(rewards.shape) == len(ended.shape):
        check_same_shape(rewards=rewards, ended=ended)
        rewards = rewards[widen]
    else:
        check_same_shape(rewards=rewards, next_values=next_values)

    discount = (gamma * (1 - terminated))[widen]
    trace = lambda_ * (1 - ended)
    trace = tf.concat([trace[:-1], tf.zeros_like(trace[-1:])], axis=0)[widen]

    def backup(later: tf.Tensor, row: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        target = row[0] + row[1] * later
        return target, target

    rows = (rewards + discount * (1 - trace) * next_values, discount * trace)
    zeros = tf.zeros_like(next_values[0])
    return tf.stop_gradient(scan(backup, zeros, tf.nest.map_structure(tf.stop_gradient, rows), zeros, True)[1])


def n_step_sums(
    rewards: tf.Tensor, ended: tf.Tensor, gammas: tf.Tensor, n_step: int, starts: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """`sum over k < m of gamma^k * r[t + k]`, and m: `n_step`, or fewer at the end of an episode or of the rows.

    Takes rewards `[T, B, streams]`, bool `[T, B]` and `[streams]`. Returns `[starts, B, streams]` and int32
    `[starts, B]`, for the first so many rows.
    """
    length = rewards.shape[0]
    if length == 1:
        return rewards, tf.ones(ended.shape, tf.int32)
    ahead = np.arange(length) - np.arange(starts)[:, None]
    # A product with a triangle of ones is the cheapest running sum.
    earlier = np.tri(length, k=-1, dtype=np.float32)[..., None]
    episode = tf.reduce_sum(earlier * tf.cast(ended, tf.float32), axis=1)
    counts = tf.equal(episode, episode[:starts, None]) & ((ahead >= 0) & (ahead < n_step))[..., None]
    powers = tf.pow(gammas, np.maximum(ahead, 0).astype(np.float32)[..., None, None])
    sums = tf.reduce_sum(tf.where(counts[..., None], powers * rewards, 0.0), axis=1)
    return sums, tf.reduce_sum(tf.cast(counts, tf.int32), axis=1)


def running_returns(
    rewards: tf.Tensor, ended: tf.Tensor, gamma: Any, carried: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The forward sum `z[t] = gamma * z[t - 1] + r[t]` of each env, which starts again after `ended`.

    Takes `[T, B]` rewards and the `[B]` sums carried from before; returns all z and the sums to carry on.
    """

    def accumulate(total: tf.Tensor, row: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        total = gamma * total + row[0]
        return tf.where(row[1], tf.zeros_like(total), total), total

    carried, totals = scan(accumulate, carried, (rewards, ended), carried)
    return totals, carried
