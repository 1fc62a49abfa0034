"""Checks that an env is the same in another process, by playing the same seeded episode here and there."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite import limits, spaces
from tfagents_lite.copies.child import Child
from tfagents_lite.copies.parcel import NotTheSameError, Original
from tfagents_lite.copies.variables import Variables
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import View
from tfagents_lite.envs.info_metrics import UNASKED
from tfagents_lite.envs.seats import OneSeat
from tfagents_lite.envs.spreading import SpreadEnvs, start_children
from tfagents_lite.envs.steppers import EnvList, Stepper
from tfagents_lite.runners.players import RandomPlayer

_LEAST_STEPS, _MOST_STEPS, _SECONDS = 100, 2000, 1.0
_ROUNDS = 12
"""An env that ignores its seed is played until chance explains the differences. One number of it is the same 12
times here, and another 12 times there, once in 8 million tries at worst."""
_BYTES_PER_PROCESS = 50_000_000
_SET_IT_THERE = "If the script sets something that the env depends on, set it in the function that makes the env."


class Replay(NamedTuple):
    """Random play from a fixed seed. Each row has a step's reward, its ending, and a sum of what it shows."""

    rows: np.ndarray
    env_spaces: dict[str, Any]

    @property
    def steps(self) -> int:
        return len(self.rows) - 1

    def matches(self, other: "Replay") -> np.ndarray:
        """For each number. Rounding may depend on the number of threads."""
        return np.isclose(self.rows, other.rows, rtol=1e-5, atol=1e-6)

    def is_like(self, other: "Replay") -> bool:
        return self.env_spaces == other.env_spaces and bool(self.matches(other).all())


def replay(env: Any, variables: Variables, masked: bool, steps: int | None = None) -> Replay:
    """Plays a new env. Without `steps` that is a whole episode and 100 steps or more, if a second is enough."""
    quiet = warnings.catch_warnings(action="ignore")  # Training gives them, for its own steps.
    with quiet, variables.seeded_alike(), closing(opening.open_one(env, masked)) as envs:
        return _play(envs, steps)


def play_at_random(envs: Stepper, seed: int) -> Iterator[list[float]]:
    """The rows of a `Replay`, without end. Each is played only when it is asked for, and the first is the reset."""
    player, generator = RandomPlayer(envs.env_spaces.action), np.random.default_rng(seed)
    envs.needs_masks = False
    if isinstance(envs, OneSeat):
        envs.opponents = lambda _: player
    view, nothing = envs.reset(seed), np.zeros(envs.num_envs)
    yield [0.0, 0.0, _sum_of(view)]
    while True:
        outcome = envs.step(player.act(view, nothing, nothing, generator)[0])
        view, ending = outcome.next, outcome.terminated + 2 * outcome.truncated
        yield [outcome.reward.sum(), ending.sum(), _sum_of(outcome.final) + _sum_of(view)]


def _play(envs: Stepper, steps: int | None) -> Replay:
    play = play_at_random(envs, 0)
    rows, has_ended, deadline = [next(play)], False, time.perf_counter() + _SECONDS
    for row in itertools.islice(play, steps or _MOST_STEPS):
        rows.append(row)
        has_ended = has_ended or bool(row[1])
        if steps is None and ((has_ended and len(rows) > _LEAST_STEPS) or time.perf_counter() > deadline):
            break
    return Replay(np.array(rows, np.float64), envs.env_spaces.to_json())


def _sum_of(view: View) -> float:
    """Each number has a weight of its own, so that their order counts."""
    return sum(float(np.ravel(x) @ np.linspace(1, 2, x.size)) for x in tf.nest.flatten(view))


def check_replays(first: Replay, here: Callable[[], Replay], there: Sequence[Callable[[], Replay]]) -> None:
    """Each function plays a new env: `here` as for `first`, and those of `there` in one or two other processes."""
    differs, earlier = np.ones(first.rows.shape, bool), None
    in_step, varies = len(there) > 1, False
    for index in range(_ROUNDS):
        played, *twins = (play() for play in there)
        if played.env_spaces != first.env_spaces:
            raise NotTheSameError(f"in a new process it has other spaces or another time limit. {_SET_IT_THERE}")
        differs &= ~first.matches(played)
        if index and differs.any():
            differs &= first.matches(here())
        in_step = in_step and all(map(played.is_like, twins))
        varies, earlier = varies or bool(earlier and not played.is_like(earlier)), played
        if index and not differs.any() and not (in_step and varies):
            return
    if differs.any():
        step, part = np.argwhere(differs)[0]
        raise NotTheSameError(
            f"with the same seed and actions, a new process gives another {('reward', 'ending', 'observation')[part]} "
            f"at step {step}. {_SET_IT_THERE}"
        )
    raise NotTheSameError(
        "its episodes follow something that its copies share, such as a place in a list of scenarios, so each process "
        "would play the same ones. Choose them with self.np_random instead."
    )


def spread(make: Any, sample: EnvList, count: int, processes: int, wanted: list[str], seed: list[int]) -> SpreadEnvs:
    """`count` envs in other processes, which have proved to be like those made here. `sample` is closed."""
    code, masked, processes = sample.code(), sample.masked, min(processes, count)
    limits.check_copies(count, spaces.bytes_of(sample.env_spaces.observation))
    limits.check_room("processes", processes, _BYTES_PER_PROCESS)
    started = time.perf_counter()
    first = replay(make, Variables(make, code), masked)
    original, slowest = Original(make, code), time.perf_counter() - started

    def there(child: Child) -> Replay:
        with closing(SpreadEnvs(sample.envs[0], 1, masked, original, [child])) as trial:
            trial.make([None])
            return _play(trial, first.steps)

    with ExitStack() as cleanup:
        children = start_children(processes, slowest, cleanup)
        for child in children:
            child.send("unpack", original.parcel, {*wanted, *UNASKED}, masked)
        for child in children:
            child.receive(is_start=True)
        trials = [functools.partial(there, child) for child in children[:2]]
        check_replays(first, lambda: replay(make, Variables(make, code), masked, first.steps), trials)
        envs = SpreadEnvs(sample.envs[0], count, masked, original, children)
        envs.make(np.random.default_rng(seed).integers(2**32, size=processes).tolist())
        envs.cleanup = cleanup.pop_all()
    return envs
