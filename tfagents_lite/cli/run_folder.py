"""The files of a run: its config, its log, its checkpoints and its exports."""

import csv
import dataclasses
import itertools
import json
import math
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tfagents_lite as rl
from tfagents_lite import checks
from tfagents_lite.agents import argument_text
from tfagents_lite.serving import versions
from tfagents_lite.system import atomic

Row = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Config:
    """`config.json`: all that is needed to repeat the run."""

    agent: str
    env: str
    seed: int
    steps: int = 100_000
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The agent's, from the recipe and `--set`. Parts are kept as text."""
    num_envs: int | None = None
    epochs: int = 20
    validation_episodes: int = 0
    workers: int = 0
    demonstrations: str | None = None
    info_metrics: dict[str, str] | None = None
    log: dict[str, Any] | None = None
    """Where `env` is a log file, which column is what. A journal needs none, so it may be empty."""
    processes: int = 1
    keep: str = "best"
    start_from: str | None = None
    start_log: dict[str, Any] | None = None
    """Where `start_from` is a log file, which column is what."""
    version: str = rl.__version__

    def __post_init__(self) -> None:
        text = checks.instance(str, "text")
        object.__setattr__(self, "agent", argument_text.agent_name(text("agent", self.agent)))
        text("env", self.env)
        for name in ("demonstrations", "start_from"):
            checks.optional(text)(name, getattr(self, name))
        checks.instance(dict, "a JSON object")("arguments", self.arguments)
        for name in ("log", "start_log"):
            checks.optional(checks.instance(dict, "a JSON object"))(name, getattr(self, name))
        checks.integer(0, 2**32 - 1)("seed", self.seed)
        checks.optional(checks.integer())("num_envs", self.num_envs)
        checks.one_of("best", "last")("keep", self.keep)
        if self.processes is None:  # As in the run folders of version 0.1.
            object.__setattr__(self, "processes", 1)
        for name, low in {"steps": 1, "epochs": 1, "validation_episodes": 0, "workers": 0, "processes": 1}.items():
            checks.integer(low)(name, getattr(self, name))

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a run's config: {str(error).removeprefix('Config.__init__() ')}") from None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"


class RunFolder:
    """It writes its files in an order that a kill at any moment cannot leave inconsistent."""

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
        self._limits: dict[str, Any] = {}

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

    @classmethod
    def around(cls, run: Path) -> "RunFolder":
        """The folder of a saved agent, which is named by its file or by that folder."""
        return cls(_agent_file(run).parent)

    def holds_a_run(self) -> bool:
        return any(path.exists() for path in self._files)

    @contextmanager
    def locked(self) -> Iterator[None]:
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
            for draft in self.path.glob(f"{atomic.DRAFT_PREFIX}*"):  # Left by a kill.
                shutil.rmtree(draft)
            yield
        finally:
            lock.release()
            if not self.holds_a_run():
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    self.path.rmdir()

    def read_config(self) -> Config:
        return Config.read(self.config)

    def env_name(self) -> str:
        if not self.config.exists():
            raise ValueError(f"{self.path} has no config.json to name the agent's env: add ENV to the command.")
        return self.read_config().env

    def read_rows(self) -> list[Row]:
        return read_log(self.log) if self.log.exists() else []

    def check_resumable(self) -> None:
        """Starting afresh is right only for a run that never reached a checkpoint."""
        if self.agent.exists():
            return
        if spares := self._spares():
            raise ValueError(
                f"{self.agent} is missing, but the run has trained. To go on, copy {' or '.join(map(str, spares))} to "
                "that name; to start again, use --overwrite in place of --resume."
            )
        if len(self.read_rows()) > 1 or self.agent.is_symlink():  # One row is written before the first checkpoint.
            raise ValueError(
                f"The run in {self.path} has trained, but has neither agent.keras nor best.keras to go on from. "
                "To start again, use --overwrite in place of --resume, or choose another --out."
            )

    def last_good_agent(self) -> Any:
        """The checkpoint. If it is damaged, the furthest spare that is whole takes its place."""
        if _is_whole(self.agent):
            return load_agent(self.agent)
        agents = {path: load_agent(path) for path in self._spares() if _is_whole(path)}
        if not agents:
            raise ValueError(
                f"{self.agent} is cut off or damaged, and the run has no whole previous.keras or best.keras to go on "
                "from. To start again, use --overwrite in place of --resume."
            )
        spare = max(agents, key=lambda path: agents[path].env_steps)
        kept = atomic.keep_aside(self.agent)
        atomic.copy(spare, self.agent)
        source = f"{spare}, which holds no replay" if spare == self.best else spare
        warnings.warn(f"{self.agent} is damaged, and is kept as {kept.name}. Going on from {source}.", stacklevel=2)
        return agents[spare]

    def _spares(self) -> list[Path]:
        return [path for path in (self.previous, self.best) if path.exists()]

    def begin(self, config: Config, agent: Any) -> None:
        """Makes the folder agree with the agent, by cutting the log back to its step. What that would lose is kept."""
        self._score = "val_episode_return" if config.validation_episodes else "episode_return"
        rows, self._limits = self.read_rows(), agent.settings.constraints or {}
        self._rows = [row for row in rows if row["env_steps"] <= agent.env_steps]
        is_cut, best = len(self._rows) < len(rows), self._best_of(rows)
        at_risk = {self.log: is_cut, self.best: best is None or best["env_steps"] > agent.env_steps}
        if kept := [atomic.keep_aside(path).name for path, risk in at_risk.items() if risk and path.exists()]:
            what = " and ".join(kept)
            warnings.warn(f"The log does not match step {agent.env_steps:,}. The old files are {what}.", stacklevel=2)
        if is_cut:
            self._write_log()
        if best and best["env_steps"] == agent.env_steps:  # A kill may have come before this was written.
            agent.save(self.best)
        with atomic.replacing(self.config) as draft:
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
                atomic.link_or_copy(self.agent, self.previous)
            with atomic.replacing(self._version_at_checkpoint) as draft:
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
        """Ties go to the later row, as does the time before there is any score.

        With constraints, the figures of training are of many policies and a validation is short. So the winner of a
        trial comes first, and then whichever is least outside the limits.
        """

        def rank(row: Row) -> tuple[float, ...]:
            score, was_tried = row.get(self._score, math.nan), row.get("trial_episodes", 0) > 0
            over = row.get("over_limits", 0)
            if not was_tried:
                over += sum(x.share_over(row.get(f"val_{key}", x.limit)) for key, x in self._limits.items())
            return was_tried, *(-math.inf if math.isnan(x) else x for x in (-over, 0 if was_tried else score))

        return max(reversed(rows), key=rank, default=None)

    def _write_log(self) -> None:
        columns = list(dict.fromkeys(itertools.chain(["epoch", "env_steps"], *self._rows)))
        with atomic.replacing(self.log) as draft, draft.open("w", newline="", encoding="utf-8") as file:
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


def load_agent(run: Path) -> Any:
    path = _agent_file(run)  # First, since `rl.load` takes seconds to import.
    return rl.load(path)


def _agent_file(run: Path) -> Path:
    path = RunFolder(run).agent if run.is_dir() else run
    if not path.is_file():
        raise ValueError(f"There is no saved agent at {path}.")
    return path


def _is_whole(path: Path) -> bool:
    """By its checksums. A whole file that does not load, say for a missing class, is the user's to mend."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return "config.json" in archive.namelist() and archive.testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            return False
