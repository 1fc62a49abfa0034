"""Scores a policy on whole episodes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfagents_lite.envs.opening import open_stepper
from tfagents_lite.envs.steppers import Stepper
from tfagents_lite.learning.simulator import STRAYED
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners.inference import Inference
from tfagents_lite.trajectory import PolicyInput

MAX_STEPS = 27_000
"""The default cap on an episode, which is Atari's half hour."""
MOST_STRAYED = 0.05


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The raw return and length of each episode, and how many were cut at `max_steps`."""

    returns: np.ndarray
    lengths: np.ndarray
    capped: int = 0
    strayed: float | None = None
    """In a learnt simulator, the share of the steps that its log does not support."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        capped = f", {self.capped} cut at max_steps" if self.capped else ""
        strayed = "" if self.strayed is None else f", {self.strayed:.1%} of the steps outside the log"
        return f"Evaluation({self.mean:.2f} +/- {self.std:.2f} over {len(self.returns)} episodes{capped}{strayed})"


def open_envs(policy: Policy, env: Any, episodes: int, holder: str = "The env") -> Stepper:
    return open_stepper(env, None, lambda _: min(episodes, 10), bool(policy.mask_size), policy.env_spaces, holder)


@contextmanager
def validation(inference: Inference, env: Any, episodes: int) -> Iterator[Callable[[], dict[str, float]]]:
    """Yields a function that gives an epoch's validation logs: from the same episodes each time, or none."""
    if env is None:
        yield dict
        return
    with closing(open_envs(inference.policy, env, episodes, "The validation env")) as envs:
        yield lambda: {"val_episode_return": evaluate(inference, envs, episodes, 0, True, MAX_STEPS).mean}


def evaluate(
    inference: Inference, envs: Stepper, episodes: int, seed: int | None, deterministic: bool, max_steps: int
) -> Evaluation:
    """Plays in waves of one episode for each env, so envs with short episodes do not get more of them.

    Episode i is reset with `seed + i`.
    """
    generator = np.random.default_rng(seed)
    returns, lengths, shares, capped = [], [], [], 0
    for first in range(0, episodes, envs.num_envs):
        wanted = min(envs.num_envs, episodes - first)
        playing = np.arange(envs.num_envs) < wanted
        score, length = np.zeros(envs.num_envs), np.zeros(envs.num_envs, np.int64)
        inputs = inference.first_inputs(*envs.reset(None if seed is None else seed + first))
        while playing.any() and length.max() < max_steps:
            actions, state = inference.act(inputs, deterministic, generator)
            outcome = envs.step(actions, hold_after_end=True)
            score += playing * outcome.reward
            length += playing
            playing &= ~(outcome.terminated | outcome.truncated)
            inputs = PolicyInput(*outcome.next, state, outcome.reward, inputs.elapsed)  # Acting does not see the time.
        returns += score[:wanted].tolist()
        lengths += length[:wanted].tolist()
        shares += [info.get(STRAYED) for info in envs.last_infos[:wanted]]
        capped += int(playing.sum())
    if capped:
        warnings.warn(f"{capped} of {episodes} episodes were cut at max_steps={max_steps}.", stacklevel=3)
    strayed = None if None in shares else float(np.average(np.array(shares), weights=lengths))
    if strayed and strayed > MOST_STRAYED:
        warnings.warn(
            f"{strayed:.0%} of these steps were outside the simulator's log, so this score says little of the real "
            "system. Train for longer in a cautious simulator, or collect a log that explores more.",
            stacklevel=3,
        )
    return Evaluation(np.array(returns), np.array(lengths), capped, strayed)
