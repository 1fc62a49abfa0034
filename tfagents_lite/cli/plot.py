"""Learning curves, for the `plot` command and for the end of a run."""

import argparse
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite import checks
from tfagents_lite.cli.run_folder import Row, RunFolder, read_log
from tfagents_lite.system.atomic import replacing


def plot(options: argparse.Namespace) -> None:
    """Draw the learning curve of one run, or of several seeds with a band."""
    first, *others = options.runs
    name = "curve.png" if options.metric in (None, "episode_return") else f"{Path(options.metric).name}.png"
    out = options.out or (first / name if first.is_dir() and not others else Path(name))
    check_picture(out)
    draw(options.runs, out, options.metric)
    print(out)


def check_picture(out: Path) -> None:
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--out must end in .png, .svg or .pdf, not {out.name!r}.")


def draw(runs: list[Path], out: Path, metric: str | None = None) -> None:
    """With no `metric`, a panel for the return and one for each figure from the env's info."""
    import matplotlib
    from matplotlib.figure import Figure

    metrics = [metric] if metric else _usual_metrics(runs)
    with matplotlib.rc_context({"text.parse_math": False}):  # Names may hold "$".
        figure = Figure(figsize=(6, 1 + 2.5 * len(metrics)), layout="constrained")
        for place, name in enumerate(metrics, start=1):
            _panel(figure.add_subplot(len(metrics), 1, place), runs, name)
        with replacing(out) as draft:
            figure.savefig(draft, dpi=100)


def _panel(axes: Any, runs: list[Path], metric: str) -> None:
    from matplotlib.ticker import EngFormatter

    lines, labels = [], []
    for label, members in _groups(runs).items():
        steps, values = _aligned([_curve(member, metric) for member in members])
        lines += axes.plot(steps, values.mean(axis=0), marker="." if len(steps) < 3 else "")
        labels.append(f"{label}: mean and range of {len(members)} runs" if len(members) > 1 else label)
        if len(members) > 1:
            axes.fill_between(steps, values.min(0), values.max(0), color=lines[-1].get_color(), alpha=0.2, lw=0)
        if (limit := (_rows(members[0]) or [{}])[-1].get(f"{metric}_limit")) is not None:
            lines.append(axes.axhline(limit, color=lines[-1].get_color(), linestyle="--", linewidth=1))
            labels.append(f"its limit: {limit:g}")
    axes.set(xlabel="env steps", ylabel=metric.replace("_", " "))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend(lines, [textwrap.fill(label, 70) for label in labels], fontsize=9)


def _usual_metrics(runs: list[Path]) -> list[str]:
    folder, shared = RunFolder(runs[0]), set.intersection(*(set(_rows(run)[0]) for run in runs))
    asked = folder.config.is_file() and folder.read_config().info_metrics
    limited = sorted(name for name in shared if {f"{name}_limit", f"{name}_multiplier"} <= shared)
    wanted = dict.fromkeys(["episode_return", "success_rate", *limited, *(asked or ())])
    return [name for name in wanted if name in shared] or ["loss"]


def _groups(runs: list[Path]) -> dict[str, list[Path]]:
    """Runs that differ only in their seed or length share a curve. Its label names what sets it apart."""
    configs = {run: RunFolder(run).read_config() for run in runs if RunFolder(run).config.is_file()}
    settings = {
        run: {name: getattr(config, name) for name in ("num_envs", "demonstrations", "start_from")} | config.arguments
        for run, config in configs.items()
    }
    found = defaultdict(list)
    for run in runs:
        if run not in configs:
            found[str(run.with_suffix(""))].append(run)
            continue
        agent, env = configs[run].agent, configs[run].env
        rivals = [settings[other] for other, config in configs.items() if (config.agent, config.env) == (agent, env)]
        own = [
            f"{k}={v}" for k, v in sorted(settings[run].items()) if any(x.get(k) != v for x in rivals) and v is not None
        ]
        found[", ".join([f"{agent} on {env}", *own])].append(run)
    return found


def _aligned(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Curves `[rows, 2]` on one grid, over the steps that all of them cover."""
    if not all(map(len, curves)):  # No episode has ended.
        return np.empty(0), np.empty((len(curves), 0))
    steps = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    steps = steps[(steps >= max(curve[0, 0] for curve in curves)) & (steps <= min(curve[-1, 0] for curve in curves))]
    return steps, np.array([np.interp(steps, *curve.T) for curve in curves])


def _rows(run: Path) -> list[Row]:
    path = RunFolder(run).log if run.is_dir() else run
    rows = read_log(path) if path.is_file() else []
    if not rows:
        raise ValueError(f"There is no training log at {path}, or it has no rows yet.")
    return rows


def _curve(run: Path, metric: str) -> np.ndarray:
    if metric not in (rows := _rows(run))[0]:
        raise ValueError(f"The log of {run} has no column {metric!r}.{checks.suggestion(metric, rows[0])}")
    curve = np.array([(row["env_steps"], row[metric]) for row in rows])
    return curve[np.isfinite(curve[:, 1])]
