"""The files of a run, written in an order that a kill at any moment cannot leave inconsistent."""

import csv
import itertools
import math
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tfagents_lite.atomic import DRAFT_PREFIX, keep_aside, link_or_copy, replacing
from tfagents_lite.cli.config import Config
from tfagents_lite.serving import versions

Row = dict[str, float]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.agent, self.best, self.previous = path / "agent.keras", path / "best.keras", path / "previous.keras"
        self.config, self.log, self.curve = path / "config.json", path / "log.csv", path / "curve.png"
        self.export = path / "export"
        self._version_at_checkpoint = path / ".version_at_checkpoint"
        # In the order of clearing: a kill half-way leaves a run that `--resume` can take.
        self._files = (self.previous, self.best, self.log, self.curve, self.agent, self.config)
        self._rows: list[Row] = []
        self._score = "episode_return"

    @classmethod
    def by_default(cls, agent: str, env: str, resume: bool) -> "RunFolder":
        """runs/ppo-CartPole-v1, then runs/ppo-CartPole-v1-2 and so on: a new one, or the last one to resume."""
        name = re.sub(r"[^\w.-]+", "-", f"{agent.lower()}-{env}")
        if resume:
            found = [re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name) for path in Path("runs").glob("*")]
            if numbered := [(int(match[1] or 1), match[0]) for match in found if match]:
                return cls(Path("runs", max(numbered)[1]))
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = Path("runs", name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):  # Making it claims it, when several seeds start at once.
                path.mkdir()
                break
        return cls(path)

    def holds_a_run(self) -> bool:
        return any(path.exists() for path in self._files)

    @contextmanager
    def locked(self) -> Iterator["RunFolder"]:
        """Proves that the folder can be written, and keeps other runs out. A folder left empty is removed."""
        import filelock

        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(f"Another process is training in {self.path}.") from None
        except OSError as error:
            raise OSError(error.errno, f"Cannot use {self.path} as a run folder: {error.strerror}") from None
        try:
            versions.check_writable(self.export)
            for path in filter(Path.is_dir, self._files):
                raise ValueError(f"{path} is a folder, where the run needs a file.")
            for draft in self.path.glob(f"{DRAFT_PREFIX}*"):  # Left by a kill.
                shutil.rmtree(draft)
            yield self
        finally:
            lock.release()
            if not self.holds_a_run():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    self.path.rmdir()

    def read_config(self) -> Config:
        return Config.read(self.config)

    def read_rows(self) -> list[Row]:
        return read_log(self.log) if self.log.exists() else []

    def begin(self, config: Config, agent: Any) -> None:
        """Makes the folder agree with the agent, by cutting the log back to its step. What that would lose is kept."""
        self._score = "val_episode_return" if config.validation_episodes else "episode_return"
        rows = self.read_rows()
        self._rows = [row for row in rows if row["env_steps"] <= agent.env_steps]
        is_cut, best = len(self._rows) < len(rows), self._best_of(rows)
        at_risk = {self.log: is_cut, self.best: best is None or best["env_steps"] > agent.env_steps}
        if kept := [keep_aside(path).name for path, risk in at_risk.items() if risk and path.exists()]:
            what = " and ".join(kept)
            warnings.warn(f"The log does not match step {agent.env_steps:,}. The old files are {what}.", stacklevel=2)
        if is_cut:
            self._write_log()
        if best and best["env_steps"] == agent.env_steps:  # A kill may have come before this was written.
            agent.save(self.best)
        with replacing(self.config) as draft:
            draft.write_text(config.to_json(), "utf-8")

    def clear(self) -> None:
        """Exports stay, since a server may be reading them: the next one gets the next number."""
        for path in (*self._files, self._version_at_checkpoint):
            path.unlink(missing_ok=True)

    def checkpoint(self, agent: Any, logs: Row | None) -> None:
        """The row goes first: `begin` can drop a row that has no checkpoint, but could not invent a missing one."""
        try:
            if logs:
                # A stop during a long validation has written this step's row already, without the score.
                self._rows = [row for row in self._rows if row["env_steps"] < logs["env_steps"]]
                self._rows.append({"epoch": len(self._rows), **logs})
                self._write_log()
            if self.agent.exists():
                self.previous.unlink(missing_ok=True)
                link_or_copy(self.agent, self.previous)
            with replacing(self._version_at_checkpoint) as draft:
                draft.write_text(str(versions.last_number(self.export)))
            agent.save(self.agent, replay=True)
            if logs and self._best_of(self._rows) is self._rows[-1]:
                agent.save(self.best)
        except OSError as error:
            kept = ", and the last checkpoint is whole: --resume goes on from it" if self.agent.exists() else ""
            raise OSError(f"Cannot save in {self.path} ({error.strerror or error}){kept}.") from None

    def best_validation_score(self) -> float | None:
        score = (self._best_of(self._rows) or {}).get("val_episode_return", math.nan)
        return None if math.isnan(score) else score

    def released_since_checkpoint(self) -> bool:
        """Whether `export/` has got a version, by an export or a rollback, since the agent was last saved."""
        before = int(self._version_at_checkpoint.read_text()) if self._version_at_checkpoint.exists() else 0
        return versions.last_number(self.export) > before

    def _best_of(self, rows: list[Row]) -> Row | None:
        """Ties go to the later row, as does the time before there is any score."""

        def score(row: Row) -> float:
            return -math.inf if math.isnan(value := row.get(self._score, math.nan)) else value

        return max(reversed(rows), key=score, default=None)

    def _write_log(self) -> None:
        columns = list(dict.fromkeys(itertools.chain(["epoch", "env_steps"], *self._rows)))
        with replacing(self.log) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, restval=math.nan)
            writer.writeheader()
            for row in self._rows:
                writer.writerow({name: int(x) if float(x).is_integer() else x for name, x in row.items()})


def read_log(path: Path) -> list[Row]:
    """Also reads what Keras's CSVLogger writes, which has "NA" for a missing value."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        try:
            rows = [{name: float("nan" if x == "NA" else x) for name, x in row.items()} for row in csv.DictReader(file)]
        except (TypeError, ValueError, csv.Error) as error:
            raise ValueError(f"{path} is not a training log: {error}.") from None
    if rows and "env_steps" not in rows[0]:
        raise ValueError(f"{path} is not a training log: it has no env_steps column.")
    return rows
