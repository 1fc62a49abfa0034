"""Follows a `fit` for its `Keeper`, and lends that an env to play in."""

import warnings
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from tfagents_lite.agents.keeping import EPISODES, Keeper
from tfagents_lite.envs.graph_env import GraphEnv
from tfagents_lite.envs.steppers import Stepper
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.logs.log import Log
from tfagents_lite.runners import evaluation
from tfagents_lite.runners.players import AgentPlayer
from tfagents_lite.runners.program import LocalProgram, Program

_MOST_SHARE, _LEAST_STEPS = 0.1, 50_000
"""With no sign of a collapse, a play-off is only for a fit so long, if its first round takes this share of that."""


class PlayOff:
    """For one call of `fit`. Unless it `keeps_best`, it only takes training up where the last one stopped."""

    def __init__(self, agent: Any, program: Program, env: Any, validation_env: Any, keeps_best: bool) -> None:
        self._keeps_best = keeps_best
        self._agent, self._program, self._env, self._validation_env = agent, program, env, validation_env
        self._envs: Stepper | None = None
        self._validation_fell = False
        self.report: str | None = None
        """What to tell the user, if `settle` went back."""

    def begin(self) -> None:
        state = self._agent._state
        if not (state.keeper and state.keeper.go_on(self._env)):
            state.keeper = Keeper(state.training.learner, state.episodes, self._env)
        self._keeper: Keeper = state.keeper
        self._first_step = self._agent.env_steps
        if not self._keeps_best:
            state.keeper = None

    def follow(self, logs: dict[str, float]) -> None:
        """Call it at steps that do not depend on the machine's speed, so that a seed gives the same result."""
        self._keeper.follow_training()
        if "val_episode_return" in logs:
            self._validation_fell = not self._keeper.follow_validation(logs["val_episode_return"])

    def settle(self) -> bool:
        """Returns whether the agent has other weights now."""
        if not self._keeps_best:
            return False
        with ExitStack() as self._cleanup:
            self.report = self._keeper.settle(self._play, self._validation_fell or self._is_cheap())
        return bool(self.report)

    def _is_cheap(self) -> bool:
        """The greedy policy of a replay agent can flip in one update, too late for the returns to show it.

        A user's own env may be a real plant, so that is never played in without a sign.
        """
        state, steps = self._agent._state, self._agent.env_steps - self._first_step
        if state.training.learner.on_policy or steps < _LEAST_STEPS or not isinstance(self._env, str | GraphEnv):
            return False
        return 2 * EPISODES * state.episodes.logs()["episode_length"] <= _MOST_SHARE * steps

    def _play(self, seed: int) -> np.ndarray:
        state = self._agent._state
        self._envs = self._envs or self._open()
        # A greedy policy can go round in circles where the one that explored did not.
        longest = 3 * int(state.episodes.episodes.numpy()[:, 1].max())
        max_steps = longest if longest and not self._envs.env_spaces.time_limit else None
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return evaluation.evaluate(
                AgentPlayer(state.inference, True), self._envs, EPISODES, seed, max_steps
            ).returns

    def _open(self) -> Stepper:
        """The training envs themselves where they can serve, since they may have changed as they ran."""
        policy, program = self._agent.policy, self._program
        stepper = program.runner.envs.stepper if isinstance(program, LocalProgram) else None
        if stepper and self._validation_env is None and not policy.env_spaces.game:
            stepper.watch.noticed = True
            self._cleanup.callback(stepper.tally.drain)
            return stepper
        env = self._validation_env
        if env is None:
            assert not isinstance(self._env, Log), "A log has no training returns that could fall."
            env = in_columns(self._env, self._agent._state.columns)
        return self._cleanup.enter_context(closing(evaluation.open_envs(policy, env, EPISODES, {})))
