"""Envs in other processes, and the proof that they are the same there: both sides play one seeded episode."""

import functools
import itertools
import os
import pickle
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite.acting.players import RandomPlayer
from tfagents_lite.copies.child_process import Child
from tfagents_lite.copies.env_transfer import NotTheSameError, Original, Share
from tfagents_lite.copies.variables import Variables
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.games.steppers import OneSeat
from tfagents_lite.envs.host.info_metrics import UNASKED
from tfagents_lite.envs.host.steppers import EnvList, Stepper
from tfagents_lite.reading.vector_members import remote_method
from tfagents_lite.system import limits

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
        """Which numbers agree, allowing for rounding, which may depend on the number of threads."""
        return np.isclose(self.rows, other.rows, rtol=1e-5, atol=1e-6)

    def is_like(self, other: "Replay") -> bool:
        return self.env_spaces == other.env_spaces and bool(self.matches(other).all())


def replay(env: Any, variables: Variables, masked: bool, steps: int | None = None, candidates: Any = None) -> Replay:
    """Plays a new env. Without `steps` that is a whole episode and 100 steps or more, if a second is enough."""
    quiet = warnings.catch_warnings(action="ignore")  # Training gives them, for its own steps.
    with quiet, variables.seeded_alike(), closing(opening.open_one(env, masked, candidates)) as envs:
        return _play(envs, steps)


def play_at_random(envs: Stepper, seed: int) -> Iterator[list[float]]:
    """The rows of a `Replay`, without end. Each is played only when it is asked for, and the first is the reset."""
    player, generator = RandomPlayer(envs.env_spaces), np.random.default_rng(seed)
    envs.needs_masks = False
    if isinstance(envs, OneSeat):
        envs.opponents = lambda _: player
    view, nothing = envs.reset(seed), np.zeros(envs.num_envs)
    sum_of = functools.partial(_sum_of, spaces.leaves(envs.env_spaces.observation))
    yield [0.0, 0.0, sum_of(view)]
    while True:
        outcome = envs.step(player.act(view, nothing, nothing, generator)[0])
        view, ending = outcome.next, outcome.terminated + 2 * outcome.truncated
        yield [outcome.reward.sum(), ending.sum(), sum_of(outcome.final) + sum_of(view)]


def _play(envs: Stepper, steps: int | None) -> Replay:
    play = play_at_random(envs, 0)
    rows, has_ended, deadline = [next(play)], False, time.perf_counter() + _SECONDS
    for row in itertools.islice(play, steps or _MOST_STEPS):
        rows.append(row)
        has_ended = has_ended or bool(row[1])
        if steps is None and ((has_ended and len(rows) > _LEAST_STEPS) or time.perf_counter() > deadline):
            break
    return Replay(np.array(rows, np.float64), envs.env_spaces.to_json())


def _sum_of(leaves: list[spaces.Leaf], view: View) -> float:
    """Each number has a weight of its own, so that their order counts."""
    arrays = [x for x in [view.action_mask] if not isinstance(x, tuple)]
    for leaf in leaves:
        batch = leaf.pick(view.observation)
        arrays += tf.nest.flatten([leaf.space.unpack(x) for x in batch]) if leaf.is_list else [batch]
    return sum(float(np.ravel(x) @ np.linspace(1, 2, x.size)) for x in arrays if x is not None)


def check_replays(first: Replay, here: Callable[[], Replay], there: Sequence[Callable[[], Replay]]) -> None:
    """Each function plays a new env: `here` as for `first`, and those of `there` in one or two other processes."""
    # The numbers that have always been as in `first` here, and never there. Chance soon clears those that are random.
    differs, earlier = np.ones(first.rows.shape, bool), None
    # If the episodes vary from round to round, and yet two processes agree, each goes through the same list.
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


def spread(make: Any, sample: EnvList, count: int, processes: int, wanted: list[str], seed: list[int]) -> "SpreadEnvs":
    """`count` envs in other processes, which have proved to be like those made here. `sample` is closed."""
    code, masked, processes = sample.code(), sample.masked, min(processes, count)
    limits.check_copies(count, spaces.bytes_of(sample.env_spaces.observation))
    limits.check_room("processes", processes, _BYTES_PER_PROCESS)
    started = time.perf_counter()
    candidates = sample.env_spaces.candidates
    first = replay(make, Variables(make, code), masked, None, candidates)
    original, slowest = Original(make, code), time.perf_counter() - started

    def there(child: Child) -> Replay:
        with closing(SpreadEnvs(sample.envs[0], 1, masked, original, [child])) as trial:
            trial.make([None])
            trial.pick_from(candidates)
            return _play(trial, first.steps)

    with ExitStack() as cleanup:
        # Each process has a core, so a library's threads would only be in each other's way.
        variables, children = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}, []
        for _ in range(processes):
            children.append(Child(Share, variables, slowest))
            cleanup.callback(children[-1].close)
        for child in children:
            cleanup.callback(child.hang_up)  # It runs before any `close`, so that all end at the same time.
            child.send("unpack", original.parcel, {*wanted, *UNASKED}, masked)
        for child in children:
            child.receive(is_start=True)
        trials = [functools.partial(there, child) for child in children[:2]]
        check_replays(first, lambda: replay(make, Variables(make, code), masked, first.steps, candidates), trials)
        envs = SpreadEnvs(sample.envs[0], count, masked, original, children)
        envs.make(np.random.default_rng(seed).integers(2**32, size=processes).tolist())
        envs.cleanup = cleanup.pop_all()
    return envs


class SpreadEnvs(EnvList):
    """`count` envs like `sample`, shared among `children` that have unpacked the original's parcel."""

    def __init__(self, sample: gym.Env, count: int, masked: bool, original: Original, children: list[Child]) -> None:
        super().__init__([sample] * count, masked, owned=False)
        self._original = original
        shares = np.array_split(np.arange(count), len(children))
        self._shares = {child: share.tolist() for child, share in zip(children, shares, strict=True)}
        self._results = [_Results() for _ in range(count)]
        self._envs = self._results  # type: ignore[assignment]
        self._has_failed = False
        self.cleanup = ExitStack()
        """Runs once the envs are closed."""

    def make(self, seeds: Sequence[int | None]) -> None:
        """`seeds` has one for each process, as `Share.seed` takes it."""
        self._ask("seed", {child: [seed] for child, seed in zip(self._shares, seeds, strict=True)})
        for made in self._one_by_one("make"):
            try:
                self._own_spaces.check_matches(EnvSpaces(*made), "There it", "here it is")
            except ValueError as error:
                raise NotTheSameError(f"it is another env in a new process. {error}") from None

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        actions = self._unbatch(action)
        own = {child: {i: actions[i] for i in share if i not in self._over} for child, share in self._shares.items()}
        self._take(self._ask("step", {child: [x, hold_after_end] for child, x in own.items()}))
        return super().step(action, hold_after_end)

    def method(self, name: str) -> Callable[..., Any] | None:
        return remote_method(functools.partial(next(iter(self._shares)).call, "run_on_first"), name)

    def begin_epoch(self) -> None:
        self._original.check_unchanged()

    def end_epoch(self) -> None:
        for records in self._ask("changes", {child: [] for child in self._shares}):
            self._original.take(records)

    def pause(self) -> None:
        self.end_epoch()

    @property
    def owned(self) -> list[Any]:
        return self._results

    def close(self) -> None:
        with self.cleanup:
            super().close()
            # After a failure, the envs are closed as their processes end.
            if not self._has_failed:
                self._one_by_one("close_one")
                self.end_epoch()
            self._shares = {}

    def _reset(self, seed: int | None) -> View:
        self._take(self._ask("reset", {child: [seed] for child in self._shares}))
        return super()._reset(seed)

    def _one_by_one(self, method: str) -> list[Any]:
        """A call for each env, so that each has the whole of a process's time to answer."""
        answers = []
        for indices in itertools.zip_longest(*self._shares.values()):
            pairs = zip(self._shares, indices, strict=True)
            answers += self._ask(method, {child: [index] for child, index in pairs if index is not None})
        return answers

    def _ask(self, method: str, arguments: dict[Child, list[Any]]) -> list[Any]:
        self._has_failed = True
        for child, own in arguments.items():
            child.send(method, *own)
        answers = [child.receive() for child in arguments]
        self._has_failed = False
        return answers

    def _take(self, answers: list[dict[int, list[bytes]]]) -> None:
        for answer in answers:
            for index, results in answer.items():
                self._results[index].waiting = deque(results)


class _Results:
    """Stands in for one env, whose process has already made the calls."""

    waiting: deque[bytes]

    def step(self, *_: Any, **__: Any) -> Any:
        return pickle.loads(self.waiting.popleft())

    reset = step

    def has_wrapper_attr(self, name: str) -> bool:
        return False
