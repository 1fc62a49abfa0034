"""`keep="best"`: `fit` does not hand back a policy that is clearly worse than one that it had.

Returns also fall by chance, or because the env has become harder. So they only name the candidates, and a play-off
in the env as it now is decides.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.acting import evaluation
from tfagents_lite.acting.inference import Inference
from tfagents_lite.acting.players import AgentPlayer
from tfagents_lite.agents.diagnostics import exceeds
from tfagents_lite.envs.column_view import in_columns
from tfagents_lite.envs.graph_env import GraphEnv
from tfagents_lite.envs.host.steppers import Stepper
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.sources.loop import Loop
from tfagents_lite.sources.source import Source

EPISODES = 10
"""The fewest in a stretch of training, and how many each policy plays in one round of a play-off."""
_MOST_ROUNDS = 5
_LEAST_SHARE = 0.03
"""A loss of less than this share of all that was gained is no collapse."""
_MOST_SHARE, _LEAST_STEPS = 0.1, 50_000
"""With no sign of a collapse, a play-off is only for a fit so long, if its first round takes this share of that."""

Play = Callable[[int], np.ndarray]
"""From a seed to the greedy policy's returns in `EPISODES` episodes."""


class Candidate(NamedTuple):
    weights: list[tf.Tensor]
    env_steps: int
    episodes: int
    returns: np.ndarray
    """What speaks for it."""


class Keeper:
    """The candidates of an agent's fits in one env. They are not saved."""

    def __init__(self, learner: keras.Layer, window: EpisodeWindow) -> None:
        self._learner, self.window = learner, window
        self.is_on = False
        """Whether the present `fit`, or else the last, keeps the best policy."""
        self._last: list[tf.Tensor] | None = None
        """The weights that training had reached, while the agent has others."""

    def begin(self, env: Any, is_on: bool) -> None:
        """Takes training up where it stopped, if it can, so that short fits learn as one long one."""
        if not (self.is_on and self._is_as_left(env)):
            self._start_anew(env)
        elif self._last:
            self._assign(self._last)
        self._last, self.is_on = None, is_on

    def _start_anew(self, env: Any) -> None:
        learner, self._env = self._learner, env
        self._counted, returns = self.window.scored()
        self._frozen = [not x.trainable for x in learner.weights]
        self._began_trained = bool(int(learner.context.env_steps))
        self._candidates = {"first": self._now(returns)} if self._began_trained else {}
        self._previous: Candidate | None = None
        self._lowest, self._played_at = math.inf, -EPISODES
        self._surprises = np.zeros(3)
        """The furthest that training returns have been from those around them, the least first."""
        self._winner: tuple[Candidate, str] | None = None
        self._left = self._now([])

    def _is_as_left(self, env: Any) -> bool:
        weights = self._learner.weights
        return (
            (env is self._env or (isinstance(env, str) and env == self._env))
            and self._left.env_steps == int(self._learner.context.env_steps)
            and self._frozen == [not x.trainable for x in weights]
            and all(np.array_equal(x.numpy(), left) for x, left in zip(weights, self._left.weights, strict=True))
        )

    def recall(self, learner: keras.Layer, window: EpisodeWindow, validation_score: float | None) -> None:
        """Takes a saved agent from earlier in the same run as a candidate."""
        weights, steps = weights_of(learner), int(learner.context.env_steps)
        count, returns = window.scored()
        self._offer("saved", Candidate(weights, steps, count, np.array(returns)))
        if validation_score is not None:
            self._offer("validation", Candidate(weights, steps, count, np.array([validation_score])))

    def follow_training(self) -> None:
        """Ends a stretch of episodes. The weights between two stretches are credited with the lower of them."""
        count, latest = self.window.since(self._counted)
        if count - self._counted < EPISODES:
            return
        now, self._counted = self._now(latest), count
        self._lowest = min(self._lowest, usual := float(np.median(now.returns)))
        self._surprises = np.sort(np.append(self._surprises, np.abs(now.returns - usual)))[-3:]
        if earlier := self._previous:
            self._offer("training", earlier._replace(returns=min(earlier.returns, now.returns, key=np.mean)))
        elif first := self._candidates.get("first"):
            self._offer("first", first._replace(returns=now.returns))
        self._previous = now

    def follow_validation(self, score: float) -> bool:
        """Returns whether it was the best so far."""
        self._lowest = min(self._lowest, score)
        return self._offer("validation", self._now([score]))

    def settle(self, play: Play, is_due: bool) -> str | None:
        """Goes back to a clearly better policy, if there is one, and then says so.

        Args:
            is_due: whether to hold a play-off even if the training return has not fallen.
        """
        count, has_fallen = self.window.scored()[0], self._has_fallen()
        # A winner stands for as long as the fall lasts, so a loop of short fits does not play it again and again.
        if is_due or (has_fallen and not self._winner and count - self._played_at >= EPISODES):
            self._winner, self._played_at = self._play_off(play), count
            if has_fallen and not self._winner:  # So the env has changed, and the old returns mean nothing.
                self._candidates, self._previous = {}, None
        elif not has_fallen and count - self._played_at >= EPISODES:
            self._winner = None
        self.leave(self._winner[0].weights if self._winner else None)
        return self._winner and self._winner[1]

    def leave(self, weights: list[tf.Tensor] | None) -> None:
        """Gives the agent these weights, if any, until a `fit` takes training up again."""
        if weights:
            self._last = self._last or self._now([]).weights
            self._assign(weights)
        self._left = self._now([])

    def _now(self, returns: Any) -> Candidate:
        steps = int(self._learner.context.env_steps)
        return Candidate(weights_of(self._learner), steps, self.window.scored()[0], np.array(returns))

    def _assign(self, weights: list[tf.Tensor]) -> None:
        for variable, value in zip(self._learner.weights, weights, strict=True):
            variable.assign(value)

    def _offer(self, kind: str, candidate: Candidate) -> bool:
        """Of equals the later one stays, which has learnt for longer."""
        held = self._candidates.get(kind)
        if is_best := not (held and len(held.returns)) or candidate.returns.mean() >= held.returns.mean():
            self._candidates[kind] = candidate
        return is_best

    def _is_clear(self, higher: np.ndarray, lower: np.ndarray) -> bool:
        gained = higher.mean() - min(self._lowest, lower.mean())
        if self._began_trained and not self._learner.policy.value_offset.numpy():
            gained = max(gained, abs(higher.mean()) / 3)  # What it gained before is not known.
        return higher.mean() - lower.mean() > _LEAST_SHARE * gained

    def _may_win(self, rival: np.ndarray, ours: np.ndarray) -> bool:
        gaps = rival - ours
        if len(gaps) == EPISODES and not gaps.any():  # A policy that fails now and then can get through one round.
            return True
        return gaps.mean() > 0 and self._is_clear(rival + 2 * gaps.std() / math.sqrt(len(gaps)), ours)

    def _has_fallen(self) -> bool:
        """Whether the latest 10, 30 or 100 episodes since a candidate are clearly below its record."""
        count, latest = self.window.scored()
        for kind, candidate in self._candidates.items():
            record, since = candidate.returns, count - candidate.episodes
            if kind != "validation" and min(len(record), since) >= EPISODES:
                stretches = [np.array(latest[-min(size * EPISODES, since) :]) for size in (1, 3, 10)]
                if any(exceeds(record, x, 3) and self._is_clear(record, x) for x in stretches):
                    return True
        return False

    def _play_off(self, play: Play) -> tuple[Candidate, str] | None:
        """All play the same episodes, in rounds, until one is clearly better than the last policy or none can be."""
        last = self._now([])
        rivals = {x.env_steps: x for x in self._candidates.values() if x.env_steps != last.env_steps}
        scores = {steps: np.zeros(0) for steps in [last.env_steps, *rivals]}
        try:
            for rounds in range(1, _MOST_ROUNDS + 1):
                for player in [last, *rivals.values()] if rivals else []:
                    self._assign(player.weights)
                    scores[player.env_steps] = np.append(scores[player.env_steps], play(last.env_steps + rounds))
                ours = scores[last.env_steps]
                rivals = {steps: x for steps, x in rivals.items() if self._may_win(scores[steps], ours)}
                errors = 2 if rounds == _MOST_ROUNDS else 3  # Each earlier look is one more chance for luck.
                for steps in sorted(rivals, key=lambda steps: -scores[steps].mean()):
                    gaps = scores[steps] - ours
                    # A gambler wins most episodes. Its lead must outlast one of the rare outcomes that training met.
                    is_sure = exceeds(gaps, np.zeros(1), errors) and gaps.sum() > self._surprises[0]
                    if is_sure and self._is_clear(scores[steps], ours):
                        return rivals[steps], _went_back(steps, scores[steps], ours)
        finally:
            self._assign(last.weights)
        return None


class PlayOff:
    """Follows one `fit` for the agent's `Keeper`, and lends that an env to play in."""

    def __init__(
        self, keeper: Keeper, keeps_best: bool, source: Source, inference: Inference, env: Any, validation_env: Any
    ) -> None:
        self._keeper, self._keeps_best, self._source, self._inference = keeper, keeps_best, source, inference
        self._env, self._validation_env = env, validation_env
        self._envs: Stepper | None = None
        self._validation_fell = False
        self.report: str | None = None
        """What to tell the user, if `settle` went back."""

    def begin(self, last_step: int) -> None:
        self._keeper.begin(self._env, self._keeps_best)
        self._first_step = int(self._source.trainer.context.env_steps)

    def run(self, loop: Loop, until_steps: int, max_rounds: int) -> bool:
        """Takes the next steps of the `fit`, as `Loop.run` does."""
        return loop.run(until_steps, max_rounds)

    def logs(self) -> dict[str, float]:
        """What it adds to those of training."""
        return {}

    def follow(self, logs: dict[str, float]) -> None:
        """Call it at steps that do not depend on the machine's speed, so that a seed gives the same result."""
        if not self._keeps_best:
            return
        self._keeper.follow_training()
        if "val_episode_return" in logs:
            self._validation_fell = not self._keeper.follow_validation(logs["val_episode_return"])

    def settle(self) -> bool:
        """Returns whether the agent has other weights now."""
        if self._keeps_best:
            with ExitStack() as self._cleanup:
                self.report = self._keeper.settle(self._play, self._validation_fell or self._is_cheap())
        return bool(self.report)

    def _is_cheap(self) -> bool:
        """The greedy policy of a replay agent can flip in one update, too late for the returns to show it.

        A user's own env may be a real plant, so that is never played in without a sign.
        """
        trainer = self._source.trainer
        steps = int(trainer.context.env_steps) - self._first_step
        if trainer.learner.on_policy or steps < _LEAST_STEPS or not isinstance(self._env, str | GraphEnv):
            return False
        return 2 * EPISODES * self._keeper.window.logs()["episode_length"] <= _MOST_SHARE * steps

    def _play(self, seed: int) -> np.ndarray:
        self._envs = self._envs or self._open()
        longest = self._most_steps()
        if self._validation_env is not None and self._inference.policy.env_spaces.lists:
            longest = 0  # Longer lists than in training make longer episodes.
        max_steps = longest if longest and not self._envs.env_spaces.time_limit else None
        return self._play_greedily(self._envs, EPISODES, seed, max_steps).returns

    def _most_steps(self) -> int:
        """A greedy policy can go round in circles where the one that explored did not."""
        return 3 * int(self._keeper.window.episodes.numpy()[:, 1].max())

    def _play_greedily(self, envs: Stepper, episodes: int, seed: int, max_steps: int | None) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return evaluation.play(AgentPlayer(self._inference, True), envs, episodes, seed, max_steps)

    def _open(self) -> Stepper:
        """The training envs themselves where they can serve, since they may have changed as they ran."""
        policy, stepper = self._inference.policy, self._source.envs and self._source.envs.stepper
        if stepper and self._validation_env is None and not policy.env_spaces.game:
            stepper.watch.noticed = True
            self._cleanup.callback(stepper.tally.drain)
            return stepper
        return self._open_apart(self._env if self._validation_env is None else self._validation_env, EPISODES, {})

    def _open_apart(self, env: Any, count: int, wanted: dict[str, str]) -> Stepper:
        env = in_columns(env, self._inference.columns)
        return self._cleanup.enter_context(closing(evaluation.open_envs(self._inference.policy, env, count, wanted)))


def weights_of(learner: keras.Layer) -> list[tf.Tensor]:
    # A tensor shares its variable's memory until that changes, so frozen weights cost nothing.
    return [x.value.read_value() for x in learner.weights]


def _went_back(steps: int, better: np.ndarray, last: np.ndarray) -> str:
    return (
        f"The policy collapsed, so fit went back to that of step {steps:,}. It scores {better.mean():.6g} where the "
        f'last one scores {last.mean():.6g}, over the same {len(last)} episodes. Pass keep="last" to keep the last.'
    )
