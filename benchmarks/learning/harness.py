"""Runs learning benchmarks over seeds, keeps each finished run, prints a table and draws the curves."""

import argparse
import dataclasses
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

OUTPUT = Path(__file__).parents[1] / "output"
IMAGES = Path(__file__).parents[2] / "docs" / "images"

# Sums depend on the number of threads, so one thread makes a run repeatable.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")


@dataclasses.dataclass
class Case:
    """`run(seed)` returns a dict with "score", and optionally "curve": [[env steps, return], ...]."""

    panel: str
    label: str
    run: Callable[[int], dict]
    passes_at: float | None = None
    seeds: int = 5

    @property
    def name(self):
        return f"{self.panel}: {self.label}"


def train_and_score(make_agent, env, steps, episodes=20, scoring_env=None, **fit_options):
    """The usual run: `make_agent(seed=seed)`, trained, then scored greedily on episodes that it has not seen."""

    def run(seed):
        agent = make_agent(seed=seed)
        logs = agent.fit(env, steps, verbose=0, **fit_options).history
        score = agent.evaluate(scoring_env or env, episodes, seed=10_000 + 1000 * seed).mean
        return {"score": score, "curve": list(zip(logs["env_steps"], logs["episode_return"], strict=True))}

    return run


def main(title, cases):
    parser = argparse.ArgumentParser(description=f"Learning benchmark: {title}.")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 0 to 4. Tune on other seeds")
    parser.add_argument("--resume", action="store_true", help="keep the runs that are already finished")
    options = parser.parse_args()

    def path(case, seed):
        return OUTPUT / title / f"{''.join(c if c.isalnum() else '_' for c in case.name)}-{seed}.json"

    for case in cases:
        for seed in options.seeds or range(case.seeds):
            if options.only in case.name and not (options.resume and path(case, seed).exists()):
                started = time.process_time()
                result = case.run(seed) | {"cpu_seconds": time.process_time() - started}
                path(case, seed).parent.mkdir(parents=True, exist_ok=True)
                path(case, seed).write_text(json.dumps(result, default=float))
                print(f"{case.name}, seed {seed}: {result['score']:.4g} ({result['cpu_seconds']:.0f} s)", flush=True)

    finished = []
    for case in cases:
        paths = [path(case, seed) for seed in options.seeds or range(case.seeds)]
        if runs := [json.loads(file.read_text()) for file in paths if file.exists()]:
            finished.append((case, runs))
    print_table(finished)
    if not options.seeds:
        draw_curves(finished, IMAGES / f"{title}.png")


def print_table(finished):
    print("\n| Task | Agent | Score by seed | Target | Seeds that reach it |\n|---|---|---|---|---|")
    for case, runs in finished:
        scores = [run["score"] for run in runs]
        target = "| |"
        if case.passes_at is not None:
            target = f"{case.passes_at:g} | {sum(score >= case.passes_at for score in scores)} of {len(scores)} |"
        print(f"| {case.panel} | {case.label} | {', '.join(f'{score:.4g}' for score in scores)} | {target}")


def draw_curves(finished, image):
    """One panel for each task: the median over seeds, in a band from the worst to the best."""
    from matplotlib.figure import Figure

    finished = [(case, runs) for case, runs in finished if runs[0].get("curve")]
    panels = list(dict.fromkeys(case.panel for case, _ in finished))
    if not panels:
        return
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    axes = {panel: figure.add_subplot(rows, columns, place + 1, title=panel) for place, panel in enumerate(panels)}
    for case, runs in finished:
        steps = np.array(runs[0]["curve"], float)[:, 0]
        curves = np.array([np.interp(steps, *np.array(run["curve"], float).T) for run in runs])
        (line,) = axes[case.panel].plot(steps, np.median(curves, axis=0), label=case.label)
        axes[case.panel].fill_between(steps, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.15, lw=0)
    for panel in axes.values():
        panel.set(xlabel="env steps", ylabel="training return")
        panel.ticklabel_format(axis="x", style="sci", scilimits=(0, 0))
        panel.legend(fontsize=8)
    image.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(image, dpi=80)
