"""A `fit` with constraints: it steers the multipliers by the greedy episodes, and spends its last steps on a trial."""

import dataclasses
import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.acting.inference import Inference
from tfagents_lite.agents.diagnostics import LEAST_STEPS
from tfagents_lite.agents.keep_best import Keeper, PlayOff, weights_of
from tfagents_lite.agents.trial import Trial
from tfagents_lite.core.constraints import Limit
from tfagents_lite.envs.host.greedy_episodes import SHARE
from tfagents_lite.sources.loop import Loop
from tfagents_lite.sources.source import Source

_STEERINGS, _STRETCHES = 200, 50
"""How often in a run the multipliers move, and how often in a `fit` its weights become a candidate."""
_TOTAL_GAIN, _MOST_GAIN = 30.0, 0.4
"""The gains of a run's steerings add up to the first, so that a short run steers as far as a long one."""
_TRIAL_SHARE, _MOST_TRIAL_SHARE, _TRIAL_WAVES = 0.125, 0.2, 8
"""A trial takes an eighth of the steps, or up to a fifth if each env needs that for so many episodes."""
_LATE = 12
"""So many of the last stretches have weights near enough to be averaged."""
_MIXTURES_AT = (0.67, 0.45, 0.25)
"""With these shares of a trial left, a policy between two others may join it."""
_TURNS = 32
"""The most parts that a trial is cut into. Between them the callbacks run, and another policy may take over."""


@dataclasses.dataclass(eq=False)
class _Candidate:
    weights: list[tf.Tensor]
    env_steps: int
    figures: list[list[float]]
    """Of the greedy episodes in the stretches of training before and after it."""
    returns: list[float]
    """Of all episodes in them."""


class KeepLimits(PlayOff):
    """Takes the place of a play-off, which knows only returns."""

    def __init__(
        self, keeper: Keeper, keeps_best: bool, source: Source, inference: Inference, env: Any, wanted: dict[str, str]
    ) -> None:
        super().__init__(keeper, keeps_best, source, inference, env, None)
        self._wanted, self._window, self._learner = wanted, keeper.window, source.trainer.learner
        self._limits: dict[str, Limit] = self._learner.settings.constraints
        self._candidates: list[_Candidate] = []
        self._trial: Trial | None = None

    def begin(self, last_step: int) -> None:
        super().begin(last_step)
        self._last_step, self._steps = last_step, last_step - self._first_step
        self._stretch: list[list[float]] = []
        self._stretch_began = self._first_step, self._window.scored()[0]
        self._trial_from = self._leaving(int(_MOST_TRIAL_SHARE * self._steps) if self._keeps_best else 0)
        self._is_planned = not self._keeps_best
        if self._first_step:
            self._candidates = [_Candidate(weights_of(self._learner), self._first_step, [], [])]

    def run(self, loop: Loop, until_steps: int, max_rounds: int) -> bool:
        if self._env_steps >= self._trial_from and not self._is_planned:
            self._trial_from, self._is_planned = self._leaving(self._trial_steps()), True
        if self._env_steps >= self._trial_from:
            self._play_a_turn()
            return True
        # At fixed steps, so that a seed gives the same run however it is cut into calls.
        interval = max(1, self._last_step // _STEERINGS)
        pause = (self._env_steps // interval + 1) * interval
        is_finite = loop.run(min(until_steps, pause, self._trial_from), max_rounds)
        if is_finite and self._env_steps >= pause:
            self._steer()
            self._end_stretch_if_due()
        return is_finite

    def logs(self) -> dict[str, float]:
        """Each key is the greedy policy's figure. That of all episodes, which the env has borne, gets another name."""
        (episodes, figures), streams, over = self._judged_by(), self._learner.streams, 0.0
        own: dict[str, float] = {}
        for stream, figure, price in zip(streams.constraints, figures, streams.prices(), strict=True):
            key = stream.key
            own |= {key: figure, f"{key}_limit": stream.limit.limit, f"{key}_multiplier": price}
            own[f"training_{key}"] = self._window.logs().get(key, math.nan)
            over += stream.limit.share_over(figure)
        is_decided = self._trial and self._env_steps >= self._last_step
        return own | {"over_limits": over, "trial_episodes": episodes if is_decided else 0}

    def follow(self, logs: dict[str, float]) -> None:
        pass

    def settle(self) -> bool:
        if self._keeps_best:
            self._keeper.leave(self._players[self._trial.leader()] if self._trial else None)
        self.report = self._problem()
        return bool(self._trial)

    @property
    def _env_steps(self) -> int:
        return int(self._learner.context.env_steps.numpy())

    def _episode_length(self) -> float:
        return self._window.logs()["episode_length"]

    def _rows(self, episodes: Any) -> list[list[float]]:
        return [[figures[key] for key in self._limits] for figures in episodes]

    # Training

    def _steer(self) -> None:
        rows, self._window.greedy = self._rows(self._window.greedy), []
        if not rows or not self._learner.optimizer.iterations.numpy():  # A warm-up cannot answer to a multiplier.
            return
        self._stretch += rows
        episodes_in_run = self._last_step / self._episode_length()
        # The gain falls, so that the swings die down. The aim crosses the limit from inside as a trial nears, which
        # then has good policies on both sides of it.
        left = (self._last_step - self._env_steps) / self._steps
        gain = min((0.3 + 1.4 * left) * _TOTAL_GAIN * len(rows) / (SHARE * episodes_in_run), _MOST_GAIN)
        evidence = max(_TRIAL_SHARE * episodes_in_run * 2 / 3, _TRIAL_WAVES)
        caution = float(np.clip(16 * (left - 0.2), -1, 2.5)) if self._keeps_best else 0.0
        for stream, figures in zip(self._learner.streams.constraints, np.transpose(rows), strict=True):
            stream.steer(figures, gain, evidence, caution)

    def _end_stretch_if_due(self) -> None:
        began, counted = self._stretch_began
        if not (self._keeps_best and self._stretch) or self._env_steps - began < self._steps / _STRETCHES:
            return
        count, returns = self._window.since(counted)
        for earlier in self._candidates[-1:]:
            earlier.figures += self._stretch
            earlier.returns += returns
        self._candidates.append(_Candidate(weights_of(self._learner), self._env_steps, self._stretch, returns))
        kept = [*self._candidates[-_LATE:], self._best_inside()]
        self._candidates = [x for x in self._candidates if x in kept]
        self._stretch, self._stretch_began = [], (self._env_steps, count)

    def _best_inside(self) -> _Candidate:
        """Of those that were within the limits by two standard errors, or else the nearest to that."""

        def rank(candidate: _Candidate) -> tuple[float, float]:
            figures = np.array(candidate.figures).T
            errors = 2 * figures.std(axis=1) / math.sqrt(figures.shape[1])
            triples = zip(self._limits.values(), figures.mean(axis=1), errors, strict=True)
            over = sum(x.share_over(mean + x.sign * error) for x, mean, error in triples)
            return over, -float(np.mean(candidate.returns))

        return min((x for x in self._candidates if x.figures), key=rank, default=self._candidates[-1])

    def _shortlist(self) -> list[list[tf.Tensor]]:
        """The weights to try, with those first that a short trial has time for.

        A policy swings about its limits, and it is the mean of the swings that the multipliers have steered. Means of
        the safer and of the bolder weights lie on either side of it.
        """

        def excess(candidate: _Candidate) -> float:
            pairs = zip(self._limits.values(), np.mean(candidate.figures, axis=0), strict=True)
            return max(limit.excess(x) / limit.unit for limit, x in pairs)

        latest, late = self._reached, sorted((x for x in self._candidates[-_LATE:] if x.figures), key=excess)
        if len(late) < 4:
            return [latest, *(x.weights for x in self._candidates[::-1])]

        def mean(part: list[_Candidate], price: float) -> list[tf.Tensor]:
            return self._mixed([x.weights for x in part], [1 / len(part)] * len(part), price)

        whole, third = mean(late, 1.0), len(late) // 3
        # Further out, so that the limit is likely to lie between them.
        sides = mean(late[:third], 1.2), mean(late[-third:], 0.85)
        safe, bold = (self._mixed([whole, x], [-0.5, 1.5]) for x in sides)
        return [whole, self._best_inside().weights, safe, bold, latest]

    def _mixed(self, parts: list[list[tf.Tensor]], shares: list[float], price: float = 1.0) -> list[tf.Tensor]:
        """A weighted sum of what is learnt. A Q-network chooses by the multipliers too, which `price` scales."""
        factors = {id(x): 1.0 for x in self._learner.trainable_weights}
        factors |= {id(x.weight): price for x in self._learner.streams.constraints}
        return [
            factors[key] * tf.tensordot(shares, tf.stack(values), 1) if key in factors else now
            for key, now, *values in zip(map(id, self._learner.weights), self._reached, *parts, strict=True)
        ]

    # The trial

    def _leaving(self, steps: int) -> int:
        """Where training must stop to leave so many. It goes by whole rollouts, and one could take most of them."""
        size, wanted = self._source.rollout_size, self._last_step - steps
        before = wanted - (wanted - self._env_steps) % size
        is_too_late = before < wanted and before + size > self._last_step - steps / 2
        return before if steps and is_too_late and before > self._first_step else wanted

    def _trial_steps(self) -> int:
        """None at all if even one episode in each env may not fit."""
        left, wave = self._last_step - self._env_steps, self._source.spec.num_envs * self._episode_length()
        return min(left, int(max(_TRIAL_SHARE * self._steps, _TRIAL_WAVES * wave))) if 1.5 * wave <= left else 0

    def _play_a_turn(self) -> None:
        count, length = self._source.spec.num_envs, self._episode_length()
        if not self._trial:
            self._begin_trial(waves=int((self._last_step - self._env_steps) / (count * length)))
        assert self._trial
        left = self._last_step - self._env_steps
        if self._mixtures_at and left < self._mixtures_at[0] * (self._last_step - self._trial_began):
            self._mixtures_at.pop(0)
            if mixture := self._trial.admit_mixture(left / length):
                first, second, share = mixture
                self._players.append(self._mixed([self._players[first], self._players[second]], [1 - share, share]))
        policy = self._trial.next_player(left / length)
        try:
            self._keeper.leave(self._players[policy])
            with ExitStack() as self._cleanup:
                envs = self._open()
                for _ in range(self._waves_in_turn):
                    self._play_a_wave(envs, self._trial, policy)
        finally:  # A checkpoint between turns holds the best policy so far.
            self._keeper.leave(self._players[self._trial.leader()])

    def _begin_trial(self, waves: int) -> None:
        self._source.trainer.finish()
        self._reached, self._mixtures_at = weights_of(self._learner), list(_MIXTURES_AT)
        self._players = self._shortlist()[: max(waves // 2, min(waves, 3), 1)]
        self._trial = Trial(list(self._limits.values()), len(self._players))
        self._waves_in_turn = max(1, waves // _TURNS)
        self._trial_began = self._env_steps
        self._longest = self._most_steps()

    def _play_a_wave(self, envs: Any, trial: Trial, policy: int) -> None:
        """An episode in each env. A wave that the end of the `fit` cuts short is not judged."""
        if (room := math.ceil((self._last_step - self._env_steps) / envs.num_envs)) <= 0:
            return
        seed, seen = self._trial_began + len(trial.results[policy]), envs.tally.steps
        longest = envs.env_spaces.time_limit or self._longest
        try:
            result = self._play_greedily(envs, envs.num_envs, seed, min(room, longest))
        finally:
            self._learner.context.env_steps.assign_add(envs.tally.steps - seen)
        if not result.capped:
            self._window.extend(np.column_stack([result.returns, result.lengths]))
            self._window.record_infos([{k: x[i] for k, x in result.info.items()} for i in range(envs.num_envs)])
        if not result.capped or longest <= room:
            trial.add(policy, np.column_stack([result.returns, *(result.info[key] for key in self._limits)]))

    def _open(self) -> Any:
        if self._source.envs:
            return super()._open()
        return self._open_apart(self._env, self._source.spec.num_envs, self._wanted)

    # What is said

    def _judged_by(self) -> tuple[int, list[float]]:
        """The count and the mean figures of the trial leader's episodes, or else of the last tenth of greedy ones."""
        if self._trial and (count := len(self._trial.results[leader := self._trial.leader()])):
            return count, self._trial.figures(leader).tolist()
        count = max(5, int(SHARE * self._window.scored()[0] / 10))
        rows = self._rows(list(self._window.latest_greedy)[-count:])
        return len(rows), np.mean(rows, axis=0).tolist() if rows else [math.nan] * len(self._limits)

    def _problem(self) -> str | None:
        (episodes, figures), was_tried = self._judged_by(), self._trial and any(map(len, self._trial.results))
        if self._steps < LEAST_STEPS:
            return None
        if not episodes:
            return (
                "No greedy episode has ended, so the constraints have been neither learnt nor checked: raise steps, "
                "lower num_envs, or add a gymnasium.wrappers.TimeLimit."
            )
        pairs = zip(self._limits.items(), figures, strict=True)
        if missed := [f"{key} is {x:.4g}, and should be {limit}" for (key, limit), x in pairs if limit.share_over(x)]:
            return (
                f"A limit was not met. Over {episodes} greedy episodes, {'; '.join(missed)}. Train for longer, "
                "or see whether any policy can keep it."
            )
        if self._keeps_best and not was_tried:
            return (
                "This fit ended before a trial of its last policy, which may be outside its limits: check it with "
                "evaluate, or give fit the steps for two rollouts, and for ten episodes in each env."
            )
        return None
