"""The scores of several candidates over seeds, with the statistics of Agarwal et al. (2021)."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from tfagents_lite import checks
from tfagents_lite.analysis import readable
from tfagents_lite.atomic import replacing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `rl.compare`. It prints as a table.

    Attributes:
        returns: for each candidate, the mean return of each seed. That of a seed which failed is NaN.
        info: for each candidate and each of `info_metrics`, the same.
        curves: for each agent that was trained, `[epochs, 2]` of each seed: env steps and the training return.
        failures: the error of each `(name, seed)` that failed.
    """

    returns: dict[str, np.ndarray]
    info: dict[str, dict[str, np.ndarray]]
    curves: dict[str, list[np.ndarray]]
    failures: dict[tuple[str, int], str]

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
        figures |= {key: float(np.ma.masked_invalid(x).mean()) for key, x in self.info[name].items()}
        return figures | {f"beats {x}": np.nan if x == name else self.chance(name, x) for x in self.returns}

    def _scores(self, name: str) -> np.ndarray:
        return self.returns[name][~np.isnan(self.returns[name])]


def _interquartile_mean(scores: np.ndarray, axis: int = -1) -> Any:
    return stats.trim_mean(scores, 0.25, axis=axis)
