"""`compare`: several candidates over several seeds, with the statistics of Agarwal et al. (2021)."""

import dataclasses
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from tqdm.auto import tqdm

from tfagents_lite import checks
from tfagents_lite.acting.evaluation import evaluate
from tfagents_lite.acting.players import shared_candidates
from tfagents_lite.agents.agent import Agent
from tfagents_lite.analysis import readable
from tfagents_lite.analysis.process_pool import in_processes, on_cluster
from tfagents_lite.compiling import devices
from tfagents_lite.copies.env_transfer import Copy, NotTheSameError, Original, Parcel, Records
from tfagents_lite.copies.variables import Variables
from tfagents_lite.core.constraints import Limit
from tfagents_lite.envs import opening
from tfagents_lite.envs.host import info_metrics as metrics
from tfagents_lite.envs.ids import game_or_same
from tfagents_lite.sources import ray_cluster
from tfagents_lite.sources.env_processes import Replay, replay
from tfagents_lite.system import limits
from tfagents_lite.system.atomic import replacing

_FIRST_SCORING_SEED = 2**32
"""Apart from those of validation, whose episodes may have chosen a fitted agent."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `rl.compare`. It prints as a table.

    Attributes:
        returns: for each candidate, the mean return of each seed. That of a seed which failed is NaN.
        info: for each candidate, and each of `info_metrics` and of any agent's `constraints`, the same.
        curves: for each agent that was trained, `[epochs, 2]` of each seed: env steps and the training return.
        failures: the error of each `(name, seed)` that failed.
        limits: for each agent that has some, its constraints.
    """

    returns: dict[str, np.ndarray]
    info: dict[str, dict[str, np.ndarray]]
    curves: dict[str, list[np.ndarray]]
    failures: dict[tuple[str, int], str]
    limits: dict[str, dict[str, Limit]] = dataclasses.field(default_factory=dict)

    def interval(self, name: str) -> tuple[float, float, float]:
        """The interquartile mean of a candidate's seeds, and the ends of its 95% bootstrap interval."""
        scores = self._scores(name)
        if len(set(scores)) < 2:
            return (float(scores[0]) if len(scores) else np.nan,) * 3
        options = {"method": "percentile", "n_resamples": 2000, "random_state": 0}
        low, high = stats.bootstrap([scores], _interquartile_mean, **options).confidence_interval
        return float(_interquartile_mean(scores)), float(low), float(high)

    def chance(self, name: str, other: str) -> float:
        """The chance that a run of one candidate beats a run of the other. A tie counts as half."""
        gaps = self._scores(name)[:, None] - self._scores(other)
        return float(np.mean((1 + np.sign(gaps)) / 2)) if gaps.size else np.nan

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each candidate."""
        frame = checks.require("pandas", "csv").DataFrame(list(map(self._row, self.returns)), index=list(self.returns))
        return frame.rename_axis("candidate")

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each agent's median training return, in a band from its worst seed to its best, and rules as lines."""
        import matplotlib
        from matplotlib.figure import Figure

        with matplotlib.rc_context({"text.parse_math": False}):  # Names may hold "$".
            figure = Figure(figsize=(7, 4), layout="constrained")
            axes, lines = figure.add_subplot(xlabel="env steps", ylabel="return"), []
            for index, name in enumerate(self.returns):
                colour, curves = f"C{index % 10}", self.curves.get(name)
                if not curves:
                    lines.append(axes.axhline(self.interval(name)[0], color=colour, linestyle="--"))
                    continue
                steps = curves[0][:, 0]
                values = np.array([np.interp(steps, *curve.T) for curve in curves])
                lines += axes.plot(steps, np.median(values, axis=0), color=colour, marker="." if len(steps) < 3 else "")
                axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.2, lw=0)
            axes.grid(alpha=0.3)
            axes.legend(lines, list(self.returns))
            with replacing(Path(path)) as draft:
                figure.savefig(draft, dpi=100)

    def __repr__(self) -> str:
        rows = {name: self._row(name) for name in self.returns}
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        cells = [["", *columns]]
        for name, row in rows.items():
            cells.append([name, *("" if np.isnan(row.get(x, np.nan)) else readable(row[x]) for x in columns)])
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in cells]
        return "\n".join(lines + [f"{name}, seed {seed}, failed: {why}" for (name, seed), why in self.failures.items()])

    def _row(self, name: str) -> dict[str, float]:
        if not len(scores := self._scores(name)):
            return {"seeds": 0}
        figures = dict(zip(("iqm", "low", "high"), self.interval(name), strict=True))
        figures |= {"mean": float(scores.mean()), "seeds": len(scores)}
        own = self.limits.get(name, {})
        for key, values in self.info[name].items():
            figures[key] = float(np.ma.masked_invalid(values).mean())
            for held in (x[key] for x in self.limits.values() if key in x):  # Every row has them, to keep their place.
                figures[f"{key} {held.words}"] = own[key].limit if type(own.get(key)) is type(held) else np.nan
        if self.limits:
            kept = [[x.share_over(value) == 0 for value in self.info[name][key]] for key, x in own.items()]
            figures["seeds within"] = int(np.all(kept, axis=0).sum()) if own else np.nan
        return figures | {f"beats {x}": np.nan if x == name else self.chance(name, x) for x in self.returns}

    def _scores(self, name: str) -> np.ndarray:
        return self.returns[name][~np.isnan(self.returns[name])]


def _interquartile_mean(scores: np.ndarray, axis: int = -1) -> Any:
    return stats.trim_mean(scores, 0.25, axis=axis)


class _Run(NamedTuple):
    score: float = np.nan
    info: Mapping[str, float] = {}
    curve: np.ndarray | None = None
    warned: Sequence[str] = ()
    failure: str = ""

    @classmethod
    def failed(cls, error: Exception) -> "_Run":
        return cls(warned=[f"It failed with {_sentence(error)}"], failure=_sentence(error))


class _Plan(NamedTuple):
    candidates: dict[str, Any]
    steps: int
    episodes: int
    info_metrics: dict[str, str]
    picks_from: Any


_Job = tuple[str, int]
"""A candidate's name, and a seed."""


def compare(
    candidates: Mapping[str, Any],
    env: Any,
    steps: int = 100_000,
    *,
    seeds: int | Sequence[int] = 5,
    episodes: int = 20,
    info_metrics: Any = None,
    picks_from: Any = None,
    verbose: bool = True,
) -> Comparison:
    """Trains each agent once for each seed, on all cores, and scores all candidates on the same new episodes.

    After `ray.init`, or with `RAY_ADDRESS`, the seeds train on that cluster.

    Args:
        candidates: by name, an unfitted agent, which is copied and left as it is; or "random", a function from an
            observation to an action, or a fitted agent, which are only scored.
        env: as for `fit`. The seeds run in turn in this process if it is an object of yours, if another process does
            not replay it exactly, or if there is a GPU and no cluster.
        steps: of each training run.
        seeds: how many, counted from 0; or a list. They replace the agents' own.
        episodes: greedy episodes in each score.
        info_metrics: as for `evaluate`.
        picks_from: `evaluate`'s `candidates`, for "random" and functions. By default it is the agents' `candidates`.
        verbose: whether to show a progress bar.
    """
    checks.instance(Mapping, "a dict from a name to an agent or a rule")("candidates", candidates)
    for name, candidate in candidates.items():
        if isinstance(candidate, type) or not (callable(candidate) or str(candidate) == "random"):
            raise TypeError(
                f'Candidate {name!r} must be an agent such as rl.PPO(), "random" or a function, not {candidate!r}.'
            )
    steps, episodes = checks.integer()("steps", steps), limits.episodes("episodes", episodes)
    listed = seeds if isinstance(seeds, Sequence | np.ndarray) else range(checks.integer(1, 10_000)("seeds", seeds))
    numbers = checks.sequence(checks.integer(0, 2**32 - 1))("seeds", list(listed))
    if not candidates or not numbers or len(set(numbers)) < len(numbers):
        raise ValueError("compare needs at least one candidate and one seed, and no seed twice.")
    game_or_same(env)  # It refuses an unknown id.
    picks_from = shared_candidates("picks_from", picks_from, candidates.values())
    held_to = {
        name: x.settings.constraints
        for name, x in candidates.items()
        if isinstance(x, Agent) and x.settings.constraints
    }
    wanted = metrics.with_limits(metrics.check(info_metrics), *held_to.values())
    plan = _Plan(dict(candidates), steps, episodes, wanted, picks_from)
    # A wrong key would otherwise show only after the training.
    if wanted:
        evaluate("random", env, 1, seed=0, info_metrics=wanted, candidates=picks_from)

    jobs = [(name, seed) for seed in numbers for name in candidates]
    runs = dict(tqdm(_finished(env, plan, jobs, verbose), "compare", len(jobs), unit="run", disable=not verbose))
    failures = {key: runs[key].failure for key in jobs if runs[key].failure}
    if len(failures) == len(jobs):
        raise RuntimeError(f"Every run failed. The first: {next(iter(failures.values()))}")
    for name, seed in jobs:
        for text in runs[name, seed].warned:
            warnings.warn(f"{name}, seed {seed}: {text}", stacklevel=2)
    returns, info, curves = {}, {}, {}
    for name in candidates:
        own = [runs[name, seed] for seed in numbers]
        returns[name] = np.array([run.score for run in own])
        info[name] = {key: np.array([x.info.get(key, np.nan) for x in own]) for run in own for key in run.info}
        if trained := [run.curve for run in own if run.curve is not None]:
            curves[name] = trained
    return Comparison(returns, info, curves, failures, held_to)


def _is_untrained(candidate: Any) -> bool:
    return isinstance(candidate, Agent) and not candidate.built


def _finished(env: Any, plan: _Plan, jobs: list[_Job], verbose: bool) -> Iterator[tuple[_Job, _Run]]:
    """Agents train in other processes for as long as the env proves to be the same there. All else runs here."""
    untrained = {name: x for name, x in plan.candidates.items() if _is_untrained(x)}
    left = dict.fromkeys(jobs)
    try:
        if untrained and (ray_cluster.is_given() or not devices.has_accelerator()):
            trainings = [job for job in jobs if job[0] in untrained]
            for job, run in _run_apart(env, plan._replace(candidates=untrained), trainings):
                del left[job]
                yield job, run
    except NotTheSameError as error:
        if verbose:
            tqdm.write(f"The runs take turns in this process: {error.args[0]}")
    yield from ((job, _run(env, plan, job)) for job in left)


def _run_apart(env: Any, plan: _Plan, jobs: list[_Job]) -> Iterator[tuple[_Job, _Run]]:
    if not opening.is_remade(env):
        raise NotTheSameError("the env is one object. Pass a function that makes it.")
    try:
        with closing(opening.open_one(env, masked=True)) as sample:
            code = sample.code()
        first = replay(env, Variables(env, code), masked=True, candidates=plan.picks_from)
        original = Original(env, code, plan)
        again = replay(env, Variables(env, code), masked=True, steps=first.steps, candidates=plan.picks_from)
    except NotTheSameError:
        raise
    except Exception as error:  # The candidates may avoid what random play ran into.
        raise NotTheSameError(f"random play failed with {_sentence(error)}") from None
    if not first.is_like(again):
        raise NotTheSameError("the env ignores its seed, so nothing can show that it is the same in another.")
    original.check_unchanged()
    run_all = on_cluster if ray_cluster.is_given() else in_processes
    with closing(run_all(pickle.dumps(_Runs(original.parcel, first)), jobs)) as results:
        for index, result in results:
            if isinstance(result, NotTheSameError):
                raise result
            run, records = (_Run.failed(result), {}) if isinstance(result, Exception) else result
            original.take(records)
            yield jobs[index], run


class _Runs:
    """Does jobs in another process."""

    def __init__(self, parcel: Parcel, expected: Replay) -> None:
        self._parcel, self._expected = parcel, expected
        self._copy: Copy | None = None

    def __call__(self, job: _Job) -> tuple[_Run, Records]:
        if self._copy is None:
            self._copy = self._unpack()
        self._copy.variables().seed(job[1])
        return _run(self._copy.env, self._copy.more, job), self._copy.changes()

    def _unpack(self) -> Copy:
        unpacked = Copy(self._parcel)
        try:
            played = replay(unpacked.env, unpacked.variables(), True, self._expected.steps, unpacked.more.picks_from)
        except Exception as error:
            raise NotTheSameError(f"in another the env fails with {_sentence(error)}") from None
        if not played.is_like(self._expected):
            raise NotTheSameError("in another the env plays differently.")
        unpacked.settle()
        return unpacked


def _run(env: Any, plan: _Plan, job: _Job) -> _Run:
    (candidates, steps, episodes, wanted, picks_from), (name, seed) = plan, job
    candidate = candidates[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            curve = None
            if _is_untrained(candidate):
                candidate = candidate.unfitted_copy(seed=seed)
                logs = candidate.fit(env, steps, verbose=0).history
                curve = np.column_stack([logs["env_steps"], logs["episode_return"]])
            told, first = None if isinstance(candidate, Agent) else picks_from, _FIRST_SCORING_SEED + seed
            result = evaluate(candidate, env, episodes, seed=first, info_metrics=wanted, candidates=told)
        except Exception as error:
            return _Run.failed(error)
    warned = dict.fromkeys(str(x.message) for x in caught if x.category is UserWarning)
    return _Run(result.mean, result.info_means(), curve, list(warned))


def _sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
