"""The files of a run, written in an order that a kill at any moment cannot leave inconsistent."""

import csv
import itertools
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tfagents_lite.atomic import DRAFT_PREFIX, replacing
from tfagents_lite.cli.config import Config

Row = dict[str, float]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.agent, self.best, self.export = path / "agent.keras", path / "best.keras", path / "export"
        self.config, self.log, self.curve = path / "config.json", path / "log.csv", path / "curve.png"
        self._files = (self.agent, self.best, self.log, self.curve, self.config)
        self._rows: list[Row] = []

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
            if self.export.exists() and not self.export.is_dir():
                raise ValueError(f"{self.export} is a file, where the run needs a folder.")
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

    def begin(self, config: Config, agent: Any) -> None:
        """Makes the folder agree with the agent: emptied for a new one, and cut back to a resumed one's step."""
        if agent.env_steps:
            self._rows = [row for row in read_log(self.log) if row["env_steps"] <= agent.env_steps]
            self._write_log()
            self._keep_if_best(agent)
        else:
            self.clear()
        with replacing(self.config) as draft:
            draft.write_text(config.to_json(), "utf-8")

    def clear(self) -> None:
        """Exports stay, since a server may be reading them: the next one gets the next number."""
        for path in self._files:
            path.unlink(missing_ok=True)

    def checkpoint(self, agent: Any, logs: Row) -> None:
        """The row goes first: `begin` can drop a row that has no checkpoint, but could not invent a missing one."""
        self._rows.append({"epoch": len(self._rows), **logs})
        try:
            self._write_log()
            agent.save(self.agent, replay=True)
            self._keep_if_best(agent)
        except OSError as error:
            kept = ", and the last checkpoint is whole: --resume goes on from it" if self.agent.exists() else ""
            raise OSError(f"Cannot save in {self.path} ({error.strerror or error}){kept}.") from None

    def _keep_if_best(self, agent: Any) -> None:
        scores = [row.get("val_episode_return", row["episode_return"]) for row in self._rows]
        # Ties go to the later agent, as does the time before any episode has ended.
        if scores and not any(score > scores[-1] for score in scores):
            agent.save(self.best)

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
