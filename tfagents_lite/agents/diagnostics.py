"""Says if a `fit` went badly, or cannot go well."""

import math
from typing import Any

import keras
import numpy as np
from gymnasium.spaces import Discrete

from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.sources.source import Source, Spec

LEAST_STEPS, LEAST_STEPS_TO_IMPROVE, LEAST_EPISODES = 500, 5000, 20
"""A shorter `fit` is taken for a trial of the code, and is not judged."""
LEAST_ROLLOUTS = 5
"""With fewer, the last episodes were played before most of the learning."""
_MOST_KEPT = 100_000


class Verdict(keras.callbacks.Callback):
    """Follows the training returns. `problem` is for after the `fit`."""

    def __init__(self, source: Source, window: EpisodeWindow, seeks_env_reward: bool) -> None:
        super().__init__()
        self._source, self._window, self._seeks_env_reward = source, window, seeks_env_reward
        self._least_steps = max(LEAST_STEPS_TO_IMPROVE, LEAST_ROLLOUTS * source.rollout_size)

    def on_train_begin(self, logs: Any = None) -> None:
        self._first_step = self.model.env_steps
        self._counted = self._first_count = self._window.scored()[0]
        self._returns: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._counted, latest = self._window.since(self._counted)
        self._returns += latest
        if len(self._returns) > _MOST_KEPT:
            del self._returns[1000:-1000:2]

    def problem(self) -> str | None:
        agent, trainer = self.model, self._source.trainer
        if (steps := agent.env_steps - self._first_step) < LEAST_STEPS or not agent.trainable or self._source.spec.log:
            return None
        warmup = min(max(trainer.experience.warmup_steps, trainer.learner.streams.warmup_steps), agent.env_steps)
        if warmup > agent.env_steps / 2:
            return (
                f"{warmup:,} of this agent's {agent.env_steps:,} steps were a warm-up, in which it does not learn: "
                "raise steps, or lower warmup_steps."
            )
        if not self._window.logs()["episodes"]:
            return (
                f"No episode finished in {steps:,} steps, so there is no return to judge by: raise steps, lower "
                "num_envs, or, if the env is endless, add a gymnasium.wrappers.TimeLimit."
            )
        if self._seeks_env_reward and steps >= self._least_steps and len(self._returns) >= LEAST_EPISODES:
            from_scratch = not (self._first_count or self._first_step or trainer.learner.guide)
            problem = judge_returns(np.array(self._returns), from_scratch)
            return problem and problem + trainer.learner.env_spaces.candidates_hint
        return None


def short_fits_problem(spec: Spec, restart_reason: str, env_steps: int) -> str | None:
    """For a `fit` that starts new episodes, after `env_steps` in which none has ended. It may raise.

    Without a time limit the env may be endless, and then nothing is lost.
    """
    if env_steps <= 2.5 * spec.steps:
        return None
    problem = f"No episode has ended yet, and this fit starts new ones, because {restart_reason}."
    time_limit = spec.env_spaces.time_limit
    if time_limit and spec.steps < (enough := time_limit * spec.num_envs) < env_steps / 3:
        raise ValueError(
            f"{problem} One fit of the agent's {env_steps:,} steps would have seen whole episodes, but these see "
            f"only their beginnings: give each fit at least {enough:,} steps, or fewer envs."
        )
    return f"{problem} If every fit does, the agent never sees how an episode goes on: give each more steps."


def bandit_hint(agent: str, spec: Spec) -> str | None:
    """For an agent that looks ahead, on its first log."""
    is_choice = spec.env_spaces.picks or isinstance(spec.env_spaces.action, Discrete)
    if not (is_choice and spec.log and spec.log.is_one_step):
        return None
    return (
        f"Each row of this log is a whole episode, with one choice: rl.Bandit usually learns that better than {agent}."
    )


def judge_returns(returns: np.ndarray, from_scratch: bool) -> str | None:
    """Compares the first, the best and the last stretch of episodes, by more than their noise."""
    size = int(np.clip(len(returns) // 5, 4, 100))
    peak = int(np.convolve(returns, np.ones(size), "valid").argmax())
    first, best, last = returns[:size], returns[peak : peak + size], returns[-size:]

    floor = np.median(first) if from_scratch else best.mean() - abs(best.mean())
    has_peaked = exceeds(best, first, 5) or not from_scratch
    if has_peaked and exceeds(best, last, 5) and last.mean() < (floor + best.mean()) / 2:
        return (
            f"The training return fell from {best.mean():.4g} at its best to {last.mean():.4g} at the end. Unless the "
            "env has become harder, try a lower learning_rate."
        )
    many = max(size, len(returns) // 5)
    has_gained = any(_has_gained(returns[:count], returns[-many:]) for count in (size, many))
    if from_scratch and not has_gained and _would_show_a_gain(returns[:many], returns[-many:]):
        return (
            f"The training return is no better than at the start ({first.mean():.4g} then, {last.mean():.4g} now): "
            "run rl.check_env on the env, then try more steps, or intrinsic=rl.RND() if rewards are rare."
        )
    return None


def exceeds(higher: np.ndarray, lower: np.ndarray, errors: float) -> bool:
    """Whether the means differ by over so many standard errors."""
    return higher.mean() - lower.mean() > errors * math.sqrt(higher.var() / len(higher) + lower.var() / len(lower))


def _has_gained(first: np.ndarray, last: np.ndarray) -> bool:
    """By ranks too, since one outlier can hide any change of the mean. To give up a gamble lowers the ranks."""
    chance, error = _chance_of_more(first, last)
    has_changed = abs(chance - 0.5) > 2.5 * error
    return exceeds(last, first, 2.5) or (has_changed and bool(chance > 0.5 or last.mean() > first.mean()))


def _would_show_a_gain(first: np.ndarray, last: np.ndarray) -> bool:
    """Whether there are enough episodes to rule out a clear one. Where most score the same, only the others count."""
    values, counts = np.unique(np.r_[first, last], return_counts=True)
    if len(values) == 1:
        return True
    if counts.max() > counts.sum() / 2:
        first, last = (x[x != values[counts.argmax()]] for x in (first, last))
    if not (len(first) and len(last)):
        return False
    chance, error = _chance_of_more(first, last)
    return chance + 2 * error < 0.7


def _chance_of_more(first: np.ndarray, last: np.ndarray) -> tuple[float, float]:
    """How often one of `last` beats one of `first`, and the standard error of that (Mann and Whitney 1947)."""
    ordered, pairs = np.sort(first), len(first) * len(last)
    wins = (np.searchsorted(ordered, last, "left") + np.searchsorted(ordered, last, "right")).sum() / 2
    return wins / pairs, math.sqrt((len(first) + len(last) + 1) / (12 * pairs))
