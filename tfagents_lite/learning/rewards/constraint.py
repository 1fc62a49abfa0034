"""A limit as a reward stream, whose weight is a Lagrange multiplier under PI control (Stooke et al. 2020)."""

import math

import numpy as np
import tensorflow as tf

from tfagents_lite.core.constraints import Limit, margin
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Trajectory
from tfagents_lite.envs.host.info_metrics import CHANGE, GREEDY
from tfagents_lite.learning.rewards.env_reward import ScaledReward
from tfagents_lite.learning.rewards.streams import RewardStream

_UNIT, _MOST_LEVEL = 0.1, 8.0
"""The multiplier is `_UNIT * (exp(level) - 1)`: it reaches 0 soon, and moves by a factor when it is large."""
_PROPORTIONAL_GAIN = 1.0


def keys_read(constraints: dict[str, Limit] | None) -> tuple[str, ...]:
    """For a last value they are its changes, which add up to it and come at the steps that caused them."""
    keys = [key + CHANGE if limit.per_episode == "last" else key for key, limit in (constraints or {}).items()]
    return (*keys, GREEDY) if keys else ()


class Constraint(RewardStream):
    """Its reward is minus the cost, scaled as the env's reward is, so that the multiplier has no units.

    Args:
        by_step: as for `ScaledReward`.
        reward_size: follows the size of the env's reward, for an agent that does not scale that itself.
    """

    in_env_units = False

    def __init__(self, key: str, limit: Limit, gamma: float, by_step: bool, reward_size: ScaledReward | None) -> None:
        super().__init__()
        self.key, self.limit, self.reward_size = key, limit, reward_size
        self.info_keys = keys_read({key: limit})
        self.cost = ScaledReward(gamma, clip=False, normalize=True, by_step=by_step, name="cost")

    def setup(self, env_spaces: EnvSpaces) -> None:
        for part in self._parts():
            part.attach(env_spaces, self.context)
        fixed = {"trainable": False, "autocast": False}
        self.weight = self.add_weight((), "zeros", "float32", name="multiplier", **fixed)
        self.controller = self.add_weight((6,), "zeros", "float64", name="controller", **fixed)
        """What `steer` remembers."""

    def start(self, num_envs: int) -> None:
        for part in self._parts():
            part.start(num_envs)

    def rewards(self, trajectory: Trajectory) -> tf.Tensor:
        if self.reward_size:
            self.reward_size.rewards(trajectory)
        return self.cost.rewards(self._with_cost_as_reward(trajectory))

    def score(self, trajectory: Trajectory) -> tf.Tensor:
        return self.cost.score(self._with_cost_as_reward(trajectory))

    def steer(self, figures: np.ndarray, gain: float, evidence: float, caution: float) -> None:
        """Moves the multiplier. Call it eagerly.

        Args:
            figures: of the greedy episodes since the last call.
            gain: how far an error of the usual size moves the level, below 1.
            evidence: how many episodes a trial will judge a policy on. It aims at what would just pass that.
            caution: how many of that trial's standard errors further inside it aims.
        """
        integral, recent_error, mean, variance, best, memory = self.controller.numpy()
        signed, limit = self.limit.sign * figures, self.limit.sign * self.limit.limit
        best = min(best, signed.min()) if memory else signed.min()
        memory += gain * (1 - memory)
        share = gain / memory  # Of these figures in the running statistics: 1 for the first.
        variance = (1 - share) * (variance + share * (signed.mean() - mean) ** 2) + share * signed.var()
        mean += share * (signed.mean() - mean)

        room, standard_error = max(limit - best, 0.0), math.sqrt(variance / evidence)
        aim = limit - np.clip(margin(standard_error, room) + caution * standard_error, 0, room / 2)
        usual_error = max(math.sqrt(variance + (mean - aim) ** 2), room / 4)
        error = (signed.mean() - aim) / usual_error if usual_error > 1e-9 * abs(limit) else 0.0

        integral = np.clip(integral + gain * error, 0, _MOST_LEVEL)
        recent_error += min(2 * gain, 1.0) * (error - recent_error)
        level = np.clip(integral + _PROPORTIONAL_GAIN * recent_error, 0, _MOST_LEVEL)
        self.controller.assign(np.array([integral, recent_error, mean, variance, best, memory]))
        self.weight.assign(_UNIT * math.expm1(level) * (self.reward_size.scale() if self.reward_size else 1.0))

    def _parts(self) -> list[ScaledReward]:
        return [self.cost, self.reward_size] if self.reward_size else [self.cost]

    def _with_cost_as_reward(self, trajectory: Trajectory) -> Trajectory:
        values = trajectory.extras[self.info_keys[0]]
        if self.limit.per_episode == "mean":  # Otherwise a shorter episode would seem to cost less.
            values -= self.limit.limit
        return trajectory._replace(reward=-self.limit.sign * values)
