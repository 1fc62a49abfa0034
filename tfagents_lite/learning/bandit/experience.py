"""When a bandit does what: an update for each reward, a look for drift now and then, and refits ever further apart."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import fold_batch
from tfagents_lite.learning.bandit import drift, ridge
from tfagents_lite.learning.bandit.evidence import UNDATED
from tfagents_lite.learning.bandit.refit import LEAST_TO_TRAIN, Refitter
from tfagents_lite.learning.bandit.rows import Rows
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.experience import Experience

_LEAST_STEPS, _MOST_STEPS = 50, 3000
"""Gradient steps in one refit. Between these, it takes one for each new row."""
_CHECK_EVERY, _LEAST_TO_CHECK = 32, 256
_MOST_LIVE_STEPS = 256


class BanditExperience(Experience):
    """The learner's `update` gets each rollout once. The network's batches come from the stored rows, in a refit."""

    is_prompt = True
    starts_from_log = False

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        self._learner, self._evidence, self._capacity = learner, learner.evidence, self.settings.replay_capacity
        self._rows = Rows(learner.policy, self._capacity)
        self.buffer: Any = self._rows.buffer
        self._refitter, self._rollout_size, self._has_warned = Refitter(learner, self._rows), 0, False
        self._live_start: tuple[float, int] | None = None

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        return self.settings.rollout_steps or max(self.settings.rollout_size // num_envs, 1)

    def live_shape(self, num_envs: int) -> tuple[int, int]:
        return min(_MOST_LIVE_STEPS, self._capacity // 4), 1

    def go_live(self) -> None:
        self._live_start = self._live_start or (time.time(), int(self._evidence.rewards.numpy()))

    def start(self, collector: Policy, num_envs: int, steps: int) -> Policy:
        if self._capacity < (least := 4 * num_envs * steps):
            raise ValueError(f"A Bandit's replay_capacity must hold four rollouts: make it at least {least:,}.")
        self._rollout_size = num_envs * steps
        self.buffer.check_fits()
        return collector

    def resume(self) -> None:
        self.buffer.open(1, 1)
        self._refitter.resume()
        if self._learner.trainable and self._refitter.stored + self._rollout_size > self._capacity:
            self._refitter.refit(0)
        elif self._learner.trainable:  # `rl.load` may have changed how it explores.
            self._refitter.settle(self._evidence.total.numpy())

    def suits_xla(self) -> bool:
        return False  # Its update is a few small ops, and in a live loop of any size.

    def next_pause(self) -> int:
        evidence = self._evidence
        due = int(min(evidence.next_refit.numpy(), evidence.next_check.numpy()) - evidence.rewards.numpy())
        room = self._capacity - self._refitter.stored - self._rollout_size
        return int(self.context.env_steps.numpy()) + max(1, min(due, room))

    def between_calls(self) -> None:
        evidence, refitter = self._evidence, self._refitter
        if self._learner.sees_long_episodes.numpy():
            self._say_that_it_ignores_the_future()
        if not self._learner.trainable:
            return
        now = evidence.rewards.numpy()
        self._date_live_rewards()
        has_changed = now >= evidence.next_check.numpy() and self._follow_change()
        if has_changed or now >= evidence.next_refit.numpy() or refitter.stored + self._rollout_size >= self._capacity:
            refitter.refit(self._gradient_steps())

    def add(self, fresh: Batch) -> None:
        if self._learner.trainable:
            self._rows.add(fold_batch(fresh.trajectory))

    def recent_since(self) -> float:
        return float(self._evidence.period.numpy()[0])

    def take_log(
        self, steps: Transitions, moments: np.ndarray | None, find_new: Callable[[], np.ndarray]
    ) -> Experience:
        is_new = find_new()
        if not steps.is_one_step:
            self._say_that_it_ignores_the_future()
        self.resume()
        self._learner.ever_legal.add(steps.masks)
        if self._learner.trainable:
            with self._refitter.undone_on_failure():  # Or a second try would count the first one's rows again.
                self._take_new_rows(steps, moments, is_new)
        return OnLog(self._learner, self._refitter)

    def _take_new_rows(self, steps: Transitions, moments: np.ndarray | None, is_new: np.ndarray) -> None:
        if moments is None:
            self._take_rows(steps, np.flatnonzero(is_new))
            return
        older, amid, later = drift.by_period(moments, is_new, *(period := self._evidence.period.numpy()))
        self._take_rows(steps, older, self._refitter.discount_latest)
        self._take_rows(steps, amid)
        self._take_rows(steps, later, self._refitter.forget_before)
        if moments.max() > period[1]:
            self._evidence.period.assign([moments.min(), moments.max()])

    def _take_rows(self, steps: Transitions, rows: np.ndarray, weigh: Callable[..., Any] | None = None) -> None:
        """`weigh` sets each tenth of them against the other evidence, and discounts whichever is out of date."""
        refitter, weigh = self._refitter, weigh if self.settings.given.forgetting is None else None
        size = min(self._capacity // 4, max(len(rows) // 10, _LEAST_TO_CHECK) if weigh else self._capacity)
        for piece in np.array_split(rows, math.ceil(len(rows) / size)) if len(rows) else ():
            if refitter.stored + len(piece) > self._capacity:
                refitter.refit(self._gradient_steps())
            had_rewards = ridge.count(self._evidence.total.numpy()) >= _LEAST_TO_CHECK
            self._rows.add_from_log(steps, piece)
            self.buffer.check_lists(0)
            refitter.count_in(len(piece))
            if weigh and had_rewards:  # Slight misfits show in so many rows, and are no reason to forget.
                noise = max(float(self._learner.policy.scale.numpy()) ** 2, float(steps.rewards[piece].var()))
                weigh(len(piece), noise, most=0.1)
            refitter.refit(0)

    def _date_live_rewards(self) -> None:
        """With no log to date its evidence, any history that it is given later would count as the newest."""
        if self._live_start and self._evidence.period.numpy()[1] == UNDATED:
            moment, earlier_rewards = self._live_start
            if self._evidence.rewards.numpy() >= earlier_rewards + _LEAST_TO_CHECK:
                self._evidence.period.assign([moment, moment])

    def _gradient_steps(self) -> int:
        if self._refitter.stored < LEAST_TO_TRAIN:
            return 0
        return int(np.clip(self._refitter.untrained, _LEAST_STEPS, _MOST_STEPS))

    def _follow_change(self) -> bool:
        evidence, now = self._evidence, int(self._evidence.rewards.numpy())
        evidence.next_check.assign(now + _CHECK_EVERY)
        arms, errors, stakes, gaps = evidence.latest_surprises().T
        if self.settings.given.forgetting is not None or now < _LEAST_TO_CHECK or len(errors) < _CHECK_EVERY:
            return False
        # Where rewards have no noise, the least bias would count. It matters only beside what the choice is worth.
        noise = max(np.mean(errors**2), np.mean(stakes**2))
        age = drift.alarm(errors, arms, gaps, noise, evidence.largest_error())
        age = min(age, now // 2, self._refitter.stored)
        if not age or self._refitter.forget_before(age, noise):
            return bool(age)
        evidence.next_check.assign(now + max(_CHECK_EVERY, age // 8))
        return False

    def _say_that_it_ignores_the_future(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "These episodes have several steps, but a Bandit ignores the future: it seeks each step's own reward. "
                "If an action bears on later rewards, use rl.PPO or rl.DQN, or rl.IQL on a log.",
                stacklevel=2,
            )


class OnLog(Experience):
    """The rounds only count. Their gradient steps are taken when the epoch ends, together with the rebuilding."""

    def __init__(self, learner: Any, refitter: Refitter) -> None:
        super().__init__(learner)
        self._learner, self._refitter, self._done = learner, refitter, 0

    def resume(self) -> None:
        self._refitter.resume()
        self._done = int(self.context.env_steps)

    def suits_xla(self) -> bool:
        return False

    def due(self, fresh: Any) -> int:
        return 0

    def end_epoch(self) -> None:
        steps, self._done = int(self.context.env_steps) - self._done, int(self.context.env_steps)
        if self._learner.trainable:
            self._refitter.refit(steps)
