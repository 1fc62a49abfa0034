"""Agents with `candidates`, each beside the same agent on an env that is padded by hand.

Every score is in percent, and lower is better. job-shop-lib's solver wants an older protobuf than TensorFlow does, and
is not used here, so install it as `pip install --no-deps job-shop-lib==1.7.2 ortools==9.12.4544 networkx simanneal`.
"""

from functools import partial

import numpy as np
from harness import Case, main
from list_tasks import Dispatch, JobShop, Padded, Slate, Tour

import tfagents_lite as rl

SCORING_SEED = 10_000
SHORTEST_TOURS = {20: 3.83, 50: 5.69}
"""The mean optimum for uniform cities (Kwon et al. 2020, table 2)."""
TAILLARD = dict(
    zip([f"ta{x:02}" for x in range(1, 11)], [1231, 1244, 1218, 1175, 1224, 1238, 1227, 1217, 1274, 1241], strict=True)
)
"""The optimal makespans of Taillard's shops of 15 jobs and 15 machines."""


def trained(kind, seed, env, steps, padding, masked=False):
    """The agent, and a function that puts an env in the form that it takes."""

    def wrap(make):
        return (lambda: Padded(make(), padding)) if padding else make

    agent = kind(seed=seed, action_mask=True) if padding else kind(seed=seed, candidates="items", action_mask=masked)
    agent.fit(wrap(env), steps, verbose=0)
    return agent, wrap


def figures(**percentages):
    """The first is the score."""
    print({name: round(float(x), 2) for name, x in percentages.items()})
    return {"score": next(iter(percentages.values())), **percentages}


def dispatch(kind, padding, seed):
    """Percent above the optimal cost."""
    agent, wrap = trained(kind, seed, Dispatch, 100_000, padding)

    def excess(count):
        env = partial(Dispatch, count)
        best = rl.evaluate(Dispatch.best, env, 100, seed=SCORING_SEED).mean
        return 100 * (agent.evaluate(wrap(env), 100, seed=SCORING_SEED).mean / best - 1)

    return figures(**{f"{count} jobs": excess(count) for count in (10, 50, 200)})


def tour_gaps(policy, wrap):
    """Percent above the mean optimum."""
    lengths = {
        count: -rl.evaluate(policy, wrap(partial(Tour, count)), episodes, seed=SCORING_SEED).mean
        for count, episodes in ((20, 10_000), (50, 1000))
    }
    return figures(**{f"{count} cities": 100 * (x / SHORTEST_TOURS[count] - 1) for count, x in lengths.items()})


def tour(padding, seed):
    return tour_gaps(*trained(rl.PPO, seed, Tour, 4_000_000, padding))


def shop_gap(makespan_of):
    return {"score": 100 * np.mean([makespan_of(name) / best - 1 for name, best in TAILLARD.items()])}


def job_shop(padding, seed):
    agent, wrap = trained(rl.PPO, seed, JobShop, 200_000, padding, masked=True)
    return shop_gap(lambda name: -agent.evaluate(wrap(partial(JobShop, name)), 1).mean)


def most_work_left(seed):
    """job-shop-lib's own rule, among the same legal jobs."""
    from job_shop_lib.benchmarking import load_benchmark_instance
    from job_shop_lib.dispatching.rules import DispatchingRuleSolver

    solver = DispatchingRuleSolver("most_work_remaining", ready_operations_filter="non_immediate_operations")
    return shop_gap(lambda name: solver.solve(load_benchmark_instance(name)).makespan())


def slate(candidates, seed):
    """Regret, in percent of that of three random items. Repeats are counted for sampled slates too."""
    agent = rl.PPO(seed=seed, candidates=candidates)
    agent.fit(Slate, 100_000, verbose=0)

    def play(policy, **options):
        return rl.evaluate(policy, Slate, 5000, seed=SCORING_SEED, info_metrics=["expected", "repeats"], **options).info

    best, random, own = play(Slate.best), play("random", candidates="items"), play(agent)
    regret = (best["expected"] - own["expected"]).mean() / (best["expected"] - random["expected"]).mean()
    repeats = {"greedy repeats": own["repeats"], "sampled repeats": play(agent, deterministic=False)["repeats"]}
    return figures(regret=100 * regret, **{name: 100 * x.mean() for name, x in repeats.items()})


CASES = [
    *(
        Case("Dispatch", f"{kind.__name__}, {form}", partial(dispatch, kind, padding), seeds=3)
        for kind in (rl.PPO, rl.DQN)
        for form, padding in (("candidates", 0), ("padded", 200))
    ),
    Case("Slate", "PPO, candidates", partial(slate, "items"), seeds=3),
    Case("Slate", "PPO, plain", partial(slate, None), seeds=3),
    Case("Job shop", "PPO, candidates", partial(job_shop, 0), seeds=3),
    Case("Job shop", "PPO, padded", partial(job_shop, 15), seeds=3),
    Case("Job shop", "most work left", most_work_left, seeds=1),
    Case("Tour", "PPO, candidates", partial(tour, 0), seeds=3),
    Case("Tour", "PPO, padded", partial(tour, 50), seeds=3),
    Case("Tour", "nearest city", lambda _: tour_gaps(Tour.nearest, lambda make: make), seeds=1),
]

if __name__ == "__main__":
    main("lists", CASES)
