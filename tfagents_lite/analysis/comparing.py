"""`compare`: agents and rules on the same episodes, over several seeds."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from tqdm.auto import tqdm

from tfagents_lite import checks, limits
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.scoring import evaluate
from tfagents_lite.analysis.comparison import Comparison
from tfagents_lite.analysis.processes import in_processes
from tfagents_lite.compiling import devices
from tfagents_lite.envs import info_metrics as metrics
from tfagents_lite.envs.ids import pinned

_FIRST_SCORING_SEED = 2**32
"""Apart from those of validation, whose episodes may have chosen a fitted agent."""


class _Run(NamedTuple):
    score: float = np.nan
    info: Mapping[str, float] = {}
    curve: np.ndarray | None = None
    warned: Sequence[str] = ()
    failure: str | None = None


def compare(
    candidates: Mapping[str, Any],
    env: Any,
    steps: int = 100_000,
    *,
    seeds: int | Sequence[int] = 5,
    episodes: int = 20,
    info_metrics: Any = None,
    verbose: bool = True,
) -> Comparison:
    """Trains each agent once for each seed, on all cores, and scores all candidates on the same new episodes.

    Args:
        candidates: by name, an unfitted agent, which is copied and left as it is; or "random", a function from an
            observation to an action, or a fitted agent, which are only scored.
        env: as for `fit`. If it cannot be pickled, or if there is a GPU, the seeds run in turn in this process.
        steps: of each training run.
        seeds: how many, counted from 0; or a list. They replace the agents' own.
        episodes: greedy episodes in each score.
        info_metrics: as for `evaluate`.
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
    run = functools.partial(_run, pinned(env), steps, episodes, metrics.check(info_metrics))
    # A wrong key would otherwise show only after the training.
    if info_metrics:
        evaluate("random", env, 1, seed=0, info_metrics=info_metrics)

    jobs = {(name, seed): functools.partial(run, x, seed) for seed in numbers for name, x in candidates.items()}
    runs = dict(tqdm(_finished(jobs), "compare", len(jobs), unit="run", disable=not verbose))
    failures = {key: str(runs[key].failure) for key in jobs if runs[key].failure}
    if len(failures) == len(jobs):
        raise RuntimeError(f"Every run failed. The first: {next(iter(failures.values()))}")
    for (name, seed), done in ((key, runs[key]) for key in jobs):
        for text in [*done.warned, *[f"It failed with {done.failure}"] * bool(done.failure)]:
            warnings.warn(f"{name}, seed {seed}: {text}", stacklevel=2)
    return _gathered({name: [runs[name, seed] for seed in numbers] for name in candidates}, failures)


def _is_untrained(candidate: Any) -> bool:
    return isinstance(candidate, Agent) and not candidate.built


def _finished(jobs: dict[Any, Any]) -> Iterator[tuple[Any, _Run]]:
    pickled = {key: _pickled(job) for key, job in jobs.items() if _is_untrained(job.args[-2])}
    apart = {key: job for key, job in pickled.items() if job and not devices.has_accelerator()}
    yield from ((key, job()) for key, job in jobs.items() if key not in apart)
    for index, result in in_processes(list(apart.values())) if apart else ():
        yield list(apart)[index], result if isinstance(result, _Run) else _Run(failure=_sentence(result))


def _pickled(job: Callable[[], _Run]) -> bytes | None:
    try:
        return cloudpickle.dumps(job)
    except Exception:
        return None


def _run(env: Any, steps: int, episodes: int, wanted: dict[str, str], candidate: Any, seed: int) -> _Run:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            curve = None
            if _is_untrained(candidate):
                candidate = type(candidate)(**copy.deepcopy(candidate)._state.arguments | {"seed": seed})
                logs = candidate.fit(env, steps, verbose=0).history
                curve = np.column_stack([logs["env_steps"], logs["episode_return"]])
            result = evaluate(candidate, env, episodes, seed=_FIRST_SCORING_SEED + seed, info_metrics=wanted)
        except Exception as error:
            return _Run(failure=_sentence(error))
    warned = dict.fromkeys(str(x.message) for x in caught if x.category is UserWarning)
    return _Run(result.mean, result.info_means(), curve, list(warned))


def _sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _gathered(runs: dict[str, list[_Run]], failures: dict[tuple[str, int], str]) -> Comparison:
    def info(own: list[_Run]) -> dict[str, np.ndarray]:
        return {key: np.array([x.info.get(key, np.nan) for x in own]) for done in own for key in done.info}

    curves = {name: [x.curve for x in own if x.curve is not None] for name, own in runs.items()}
    returns = {name: np.array([x.score for x in own]) for name, own in runs.items()}
    return Comparison(
        returns, {name: info(own) for name, own in runs.items()}, {k: x for k, x in curves.items() if x}, failures
    )
